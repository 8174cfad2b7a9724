"""The configuration's tables, as the source's catalog or their topics' messages describe them."""

from tieout.capture.connector.streams import Stream
from tieout.capture.patterns import expand, matches
from tieout.capture.steps import SourceTable
from tieout.config import Config
from tieout.model.errors import ConfigError
from tieout.pg import catalog
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.store import registry


def table_names(config: Config, source: Database) -> list[str]:
    if config.other_source is None:
        return catalog.table_names(source)
    from tieout.capture.sql import alchemy  # it needs an extra

    return alchemy.table_names(config.other_source)


def candidates(config: Config, source: Database) -> list[str]:
    """The tables that a pattern can match."""
    outbox = catalog.split((config.source and config.source.outbox) or "")
    return [name for name in catalog.table_names(source) if catalog.split(name) != outbox]


def from_source(direction: Direction, source: Database) -> list[SourceTable]:
    """Those that are in a PostgreSQL source."""
    config = direction.config
    names = candidates(config, source)
    for pattern in config.tables:
        if "*" in pattern and not any(matches(pattern, name) for name in names):
            raise ConfigError(f"No table in the source matches {pattern!r}. Check the pattern and its schema.")
    tables = [
        SourceTable(name, settings, direction.capture_of(settings).locate(source, name, settings))
        for name, settings in expand(config, names).items()
        if not settings.has_own_source
    ]
    _require_distinct(f"are one table in the {source.side}", tables, [table.relation.oid for table in tables])
    return _distinct_targets(tables)


def everything(direction: Direction, source: Database | None, target: Database) -> list[SourceTable]:
    known = registry.read(target) if target.exists() else {}
    tables = from_source(direction, source) if source and direction.config.source else []
    for name, settings in direction.config.tables.items():
        if not (capture := direction.capture_of(settings)).in_postgres(settings):
            tables.append(SourceTable(name, settings, capture.describe(target, name, settings, known.get(name))))
    return _distinct_targets(tables)


def streams(direction: Direction, source: Database, tables: list[SourceTable] | None = None) -> list[Stream]:
    """The connectors or the relay that carry these tables, or all. The first carries the outbox too."""
    tables = from_source(direction, source) if tables is None else tables
    return [stream for capture in direction.captures if (stream := capture.stream(source, tables))]


def source_calls(direction: Direction, source: Database, tables: list[SourceTable]) -> dict[str, str]:
    return {text: call for one in direction.captures for text, call in one.source_calls(source, tables).items()}


def _distinct_targets(tables: list[SourceTable]) -> list[SourceTable]:
    _require_distinct("have one replica", tables, [catalog.split(t.settings.target or t.name) for t in tables])
    _require_distinct(
        "read one topic", tables, [getattr(table.settings, "topic", None) or (table.name,) for table in tables]
    )
    return tables


def _require_distinct(clash: str, tables: list[SourceTable], identities: list[object]) -> None:
    seen: dict[object, str] = {}
    for table, identity in zip(tables, identities, strict=True):
        if seen.setdefault(identity, table.name) != table.name:
            raise ConfigError(f"[tables.{seen[identity]}] and [tables.{table.name}] {clash}. Change or remove one.")


def cannot_capture(direction: Direction, tables: list[SourceTable]) -> list[str]:
    return [reason for table in tables for reason in direction.capture_of(table.settings).cannot_capture(table)]
