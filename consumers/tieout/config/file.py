"""Reads tieout.toml, and says exactly where it is wrong."""

import os
import re
import tomllib
import typing
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from tieout.config import Config, SourceSection, rules
from tieout.config.kinds import PollSettings, settings_type
from tieout.model.errors import ConfigError, nearest
from tieout.model.settings import Settings

_NO_KEYS = ("folder", "loaded_from", "other_source", "is_back", "sides")
_LARGEST_FILE = 1_000_000


def load(path: Path) -> Config:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ConfigError(f"{path} is larger than 1 MB, the limit for a configuration. Is it the right file?")
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise ConfigError(f"There is no {path}. Write one with `tieout init`, or name it with --config.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read as TOML: {error}.") from None
    try:
        return msgspec.structs.replace(parse(document, path.resolve().parent), loaded_from=str(path.absolute()))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def parse(document: dict[str, Any], folder: Path) -> Config:
    document = _expand(document, "")
    if isinstance(document.get("kafka"), dict):
        document["kafka"] = _flatten(document["kafka"])
    for section in ("config", "back"):
        if isinstance(connect := document.get("connect"), dict) and isinstance(connect.get(section), dict):
            connect[section] = _flatten(connect[section])
    config: Config = _convert(document, Config, "")
    if config.source and re.match(r"(?!postgres(ql)?://)[\w+]+://", config.source.dsn):
        if config.connect or config.source != SourceSection(config.source.dsn):
            raise ConfigError("Only a PostgreSQL source takes [connect], `relay`, `outbox` or `emitters`. Remove it.")
        config = msgspec.structs.replace(config, source=None, other_source=config.source.dsn)
    if config.kafka is None and "repair" not in document.get("reconcile", {}):
        config = msgspec.structs.replace(config, reconcile=msgspec.structs.replace(config.reconcile, repair=False))
    rules.hide_secrets(config)
    rules.check(config)
    return msgspec.structs.replace(config, folder=str(folder))


def _expand(value: Any, where: str) -> Any:
    """Replace ${NAME} from the environment. Connect's own ${provider:...} has a colon, and passes through."""

    def variable(found: re.Match[str]) -> str:
        if not os.environ.get(found[1]):
            local = ' For the local stack: eval "$(tieout stack env)"' if found[1].startswith("TIEOUT_") else ""
            raise ConfigError(f"{where} reads ${{{found[1]}}}, which is not set. Export it.{local}")
        return os.environ[found[1]]

    if where.count(".") > 20:
        raise ConfigError(f"{where} is nested more deeply than any setting.")
    if isinstance(value, dict):
        return {key: _expand(item, f"{where}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, where) for item in value]
    return re.sub(r"\$\{(\w+)\}", variable, value) if isinstance(value, str) else value


def _flatten(settings: dict[str, Any]) -> dict[str, Any]:
    """TOML reads an unquoted bootstrap.servers as a nested table."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= {f"{key}.{k}": v for k, v in _flatten(value).items()} if isinstance(value, dict) else {key: value}
    return flat


def _convert(section: Any, model: type[Any], where: str) -> Any:
    """Convert one section, inner ones first, so that an error can say exactly where it is."""
    place = f"[{where}]" if where else "the top level"
    if not isinstance(section, dict):
        raise ConfigError(f"{where} must be a section: write {place} on a line of its own.")
    model = settings_type(section, place) if model is Settings else model
    fields = {known.name: known.type for known in msgspec.structs.fields(model) if known.name not in _NO_KEYS}
    values = dict(section)
    for key, value in section.items():
        inner = f"{where}.{key}".lstrip(".")
        if key not in fields:
            raise ConfigError(f"Unknown key {key!r} in {place}.{_suggestion(key, fields, model)}")
        if fields[key] == dict[str, Settings] and isinstance(value, dict):
            values[key] = {name: _convert(table, Settings, f"{inner}.{name}") for name, table in value.items()}
        for option in (fields[key], *typing.get_args(fields[key])):
            if isinstance(option, type(Struct)) and option is not Settings:
                values[key] = _convert(value, option, inner)
    tables = values.pop("tables", {}) if model is Config and isinstance(values.get("tables"), dict) else None
    try:
        converted = msgspec.convert(
            values, model, strict=False
        )  # it would turn each table's settings into the base class
        return msgspec.structs.replace(converted, tables=tables) if tables else converted
    except msgspec.ValidationError as error:
        text = str(error).replace("$.", "").replace("Object missing", "Missing")
        raise ConfigError(f"In {place}: {text}.{_choices(text, fields)}") from None


def _choices(error: str, fields: dict[str, Any]) -> str:
    kind = next((kind for name, kind in fields.items() if error.endswith(f"`{name}`")), None)
    for option in (kind, *typing.get_args(kind)):
        if typing.get_origin(option) is typing.Literal:
            return f" Choose from {', '.join(map(repr, typing.get_args(option)))}."
    return ""


def _suggestion(key: str, fields: dict[str, Any], model: type[Any]) -> str:
    is_table = issubclass(model, Settings)
    if is_table and key in PollSettings.__struct_fields__:
        return f' `{key}` is for a polled table. Set capture = "poll", or remove it.'
    if is_table and key == "owner":
        return " Did you mean 'owners'? The pipeline's `owner` belongs at the top of the file."
    if model is not Config and key in Config.__struct_fields__:
        return " It belongs at the top of the file, above the first section."
    dotted = ' For a table in a schema, quote its name: [tables."schema.table"].' if is_table else ""
    return (
        nearest(key, [*fields, *("topic", *PollSettings.__struct_fields__) * is_table])
        or f" The keys here are {', '.join(fields)}.{dotted}"
    )
