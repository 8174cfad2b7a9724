"""OData's data model: what $metadata says of an entity set, and its values in JSON and in $filter."""

import base64
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from xml.etree import ElementTree

from msgspec import Struct

from tieout.capture.row_text import literal
from tieout.model.errors import ConfigError, Outage, nearest

# Where several have one PostgreSQL type, the last stands for it.
TYPES = {
    "String": "text",
    "Boolean": "boolean",
    "Byte": "smallint",
    "SByte": "smallint",
    "Int16": "smallint",
    "Int32": "integer",
    "Int64": "bigint",
    "Decimal": "numeric",
    "Single": "real",
    "Double": "double precision",
    "Guid": "uuid",
    "Binary": "bytea",
    "Date": "date",
    "DateTime": "timestamp without time zone",
    "DateTimeOffset": "timestamp with time zone",
    "TimeOfDay": "time without time zone",
    "Time": "interval",
    "Duration": "interval",
    "Json": "jsonb",  # complex types, collections and geography
}
_BY_TYPE = {type: kind for kind, type in TYPES.items()} | {
    "int": "Int32",
    "int4": "Int32",
    "int8": "Int64",
    "bool": "Boolean",
    "decimal": "Decimal",
    "timestamp": "DateTime",
    "timestamptz": "DateTimeOffset",
    "time": "TimeOfDay",
    "json": "Json",
}
_EPOCH = datetime(1970, 1, 1)
_ticks = re.compile(r"/Date\((-?\d+)([+-]\d+)?\)/").fullmatch
_stamp = re.compile(r"(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::\d\d)?)(\.\d+)?)?(Z|[+-]\d\d(?::\d\d)?)?").fullmatch


class Model(Struct, frozen=True):
    modern: bool  # version 4
    kinds: dict[str, str]  # property -> a key of TYPES, or an enumeration's full name
    key: list[str]
    required: frozenset[str] = frozenset()


def kind_of(type: str) -> str:
    return _BY_TYPE.get(re.sub(r"\(.*\)", "", type).strip().lower(), "String")


class _NoDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise ElementTree.ParseError("it has a DOCTYPE")  # which is where entities are declared


def parse(document: bytes, entity_set: str) -> Model:
    try:
        root = ElementTree.fromstring(document, ElementTree.XMLParser(target=_NoDoctype()))
        if not root.tag.endswith("Edmx"):
            raise ElementTree.ParseError("it is not EDMX")
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise Outage(f"The service's $metadata cannot be read: {error}. Check odata.url and the credentials.") from None
    declared = {
        f"{prefix}.{element.get('Name')}": element
        for schema in root.iterfind("{*}DataServices/{*}Schema")
        for prefix in (schema.get("Namespace"), schema.get("Alias"))
        for element in schema
        if prefix and element.tag.endswith(("Type", "TypeDefinition"))
    }
    sets = {found.get("Name", ""): found.get("EntityType", "") for found in root.iterfind(".//{*}EntitySet")}
    if sets.get(entity_set) not in declared:
        hint = nearest(entity_set, sets.keys() - {entity_set})
        raise ConfigError(f"The service describes no entity set {entity_set!r}.{hint} Name it in the table's `entity`.")
    lineage, name = [], sets[entity_set]
    while name in declared:
        lineage.append(declared.pop(name))
        name = lineage[-1].get("BaseType", "")

    def kind(type: str) -> str:
        if (found := declared.get(type)) is not None:
            if found.tag.endswith("EnumType"):
                return type
            type = found.get("UnderlyingType", "")
        return type[4:] if type.startswith("Edm.") and type[4:] in TYPES else "Json"

    properties = {found.get("Name", ""): found for entity in lineage[::-1] for found in entity.iterfind("{*}Property")}
    kinds = {
        name: kind(found.get("Type", "")) for name, found in properties.items() if found.get("Type") != "Edm.Stream"
    }
    required = frozenset(name for name, found in properties.items() if found.get("Nullable") == "false")
    key = [found.get("Name", "") for entity in lineage for found in entity.iterfind("{*}Key/{*}PropertyRef")]
    return Model(root.get("Version", "").startswith("4"), kinds, key, required)


def reader(kind: str) -> Callable[[Any], str | None]:
    """What turns a JSON value other than null into a PostgreSQL literal."""
    return _READERS.get(kind, _plain)


def _plain(value: Any) -> str | None:
    return str(value) if type(value) in (str, int, Decimal) else literal(value)  # 1e999999 stays short


def _float(value: Any) -> str:
    return {"INF": "Infinity", "-INF": "-Infinity"}.get(value) or str(value)


def _moment(suffix: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if found := _ticks(value):  # the ticks are local time, and the offset is in minutes
            offset = int(found[2] or 0) if suffix else 0
            return f"{_EPOCH + timedelta(milliseconds=int(found[1]), minutes=-offset)}{suffix}"
        text = value.replace("T", " ")
        return text[:-1] + suffix if text.endswith("Z") else text

    return read


def _duration(value: str) -> str:
    """PostgreSQL wants the sign on each part."""
    return re.sub(r"[\d.]+", r"-\g<0>", value[1:]) if value.startswith("-") else value


def _bare(value: Any) -> Any:
    """Without the protocol's own notes, which hold addresses and tags that change when the data does not."""
    if isinstance(value, list):
        return list(map(_bare, value))
    if not isinstance(value, dict):
        return value
    kept = {name: _bare(item) for name, item in value.items() if name != "__metadata" and "@" not in name}
    return kept["results"] if list(kept) == ["results"] and "__metadata" in value else kept


_READERS: dict[str, Callable[[Any], str | None]] = {
    "Single": _float,
    "Double": _float,
    "Guid": str.lower,
    "Binary": lambda value: literal(base64.urlsafe_b64decode(value + "==")),
    "Date": lambda value: _moment("")(value).partition(" ")[0],
    "DateTime": _moment(""),
    "DateTimeOffset": _moment("+00"),
    "Time": _duration,
    "Duration": _duration,
    "Json": lambda value: (literal([_bare(value)]) or "")[1:-1],
}


def spell(kind: str, text: str, modern: bool) -> str:
    """A PostgreSQL literal as $filter takes it. Only a string has quotes to hold it, so all else is checked."""
    quoted = "'" + text.replace("'", "''") + "'"
    if kind == "String" or kind not in TYPES:
        return quoted if kind == "String" else kind + quoted
    if kind == "Boolean":
        return "true" if text in ("t", "true") else "false"
    if TYPES[kind] in ("smallint", "integer", "bigint"):
        return str(int(re.sub(r"\.0*$", "", text))) + ("L" if kind == "Int64" and not modern else "")
    if kind in ("Decimal", "Single", "Double"):
        if not (number := Decimal(text)).is_finite() or abs(number.adjusted()) > 400:
            raise ValueError(text)
        digits = f"{number:f}".rstrip("0").rstrip(".") if "." in f"{number:f}" else f"{number:f}"
        return digits + ("" if modern else {"Decimal": "M", "Single": "f", "Double": "d"}[kind])
    if kind == "Guid":
        return str(UUID(text)) if modern else f"guid'{UUID(text)}'"
    if kind == "Binary":
        raw = bytes.fromhex(text[2:])
        return f"binary'{base64.urlsafe_b64encode(raw).decode() if modern else raw.hex()}'"
    if kind.startswith("Date") and (found := _stamp(text)):
        day, clock, fraction, offset = found.groups("")
        stamp = f"{day}T{clock or '00:00:00'}{fraction.rstrip('0').rstrip('.')}"
        offset = "Z" if offset in ("", "Z", "+00", "+00:00") else offset if ":" in offset else f"{offset}:00"
        if modern:
            return day if kind == "Date" else stamp + offset
        return f"datetimeoffset'{stamp}{offset}'" if kind == "DateTimeOffset" else f"datetime'{stamp}'"
    if kind == "TimeOfDay" and re.fullmatch(r"[\d:.]+", text):
        return text
    if kind in ("Time", "Duration"):
        if found := re.fullmatch(r"(\d+):(\d+):([\d.]+)", text):
            quoted = "'PT{}H{}M{}S'".format(*found.groups())
        return kind.lower() + quoted
    raise ValueError(text)
