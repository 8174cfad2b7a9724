"""Chooses a column's encoding from its Connect schema."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tieout.capture.debezium import encodings
from tieout.capture.debezium.encodings import WORDS, Ambiguous, Encoding, Hint, refused
from tieout.pg import literals


class Schema(Struct, frozen=True):
    """As JsonConverter writes it."""

    type: str
    name: str | None = None
    field: str = ""
    parameters: dict[str, str] = {}
    fields: "tuple[Schema, ...]" = ()
    items: "Schema | None" = None

    def child(self, field: str) -> "Schema | None":
        return next((child for child in self.fields if child.field == field), None)


_CONNECT, _TIME, _DATA = "org.apache.kafka.connect.data.", "io.debezium.time.", "io.debezium.data."
_NAMED = {
    f"{_CONNECT}Date": "date",
    f"{_CONNECT}Time": "time_ms",
    f"{_CONNECT}Timestamp": "timestamp_ms",
    f"{_TIME}Date": "date",
    f"{_TIME}Time": "time_ms",
    f"{_TIME}MicroTime": "time_us",
    f"{_TIME}NanoTime": "time_ns",
    f"{_TIME}Timestamp": "timestamp_ms",
    f"{_TIME}MicroTimestamp": "timestamp_us",
    f"{_TIME}NanoTimestamp": "timestamp_ns",
    f"{_TIME}ZonedTimestamp": "timestamp_zoned",
    f"{_TIME}IsoDate": "date_iso",
    f"{_TIME}IsoTime": "time_iso",
    f"{_TIME}IsoTimestamp": "timestamp_iso",
    f"{_TIME}Interval": "interval_iso",
    f"{_TIME}StructuredDate": "date_struct",
    f"{_TIME}StructuredTime": "time_struct",
    f"{_TIME}StructuredZonedTime": "time_zoned_struct",
    f"{_TIME}StructuredTimestamp": "timestamp_struct",
    f"{_TIME}StructuredZonedTimestamp": "timestamp_zoned_struct",
    f"{_TIME}StructuredDuration": "interval_struct",
    f"{_DATA}VariableScaleDecimal": "decimal",
    f"{_DATA}Uuid": "uuid",
    f"{_DATA}geometry.Line": "line",
    f"{_DATA}geometry.Circle": "circle",
    f"{_DATA}geometry.Geometry": "geometry",
    f"{_DATA}geometry.Geography": "geometry",
    f"{_DATA}DoubleVector": "vector",
    f"{_DATA}FloatVector": "vector",
    f"{_DATA}SparseDoubleVector": "sparse_vector",
}
_AVERAGED = "Debezium counted its months and days as hours. Set interval.handling.mode=string"
# Name -> its type, what was lost, and the word that accepts the loss.
_LOSSY = {
    f"{_TIME}MicroDuration": ("interval", _AVERAGED, "interval_us"),
    f"{_TIME}NanoDuration": ("interval", _AVERAGED, "interval_ns"),
    f"{_TIME}ZonedTime": (
        encodings.TIMETZ,
        "Debezium moved it to UTC. Set time.precision.mode=structured",
        "time_zoned",
    ),
}
_PLAIN_NAMES = {
    None,
    f"{_TIME}Year",
    *(_DATA + name for name in ["Json", "Xml", "Ltree", "Tsvector", "Enum", "EnumSet"]),
}
_INTEGERS = {"int8": "smallint", "int16": "smallint", "int32": "integer", "int64": "bigint"}
_DECIMALS = {"numeric", "decimal", "decimal unsigned", "number", "money", "smallmoney"}
_BINARIES = {"bytea", "binary", "varbinary", "image", "raw", "tinyblob", "blob", "mediumblob", "longblob"}
# PostgreSQL's own types that Debezium sends as their text, and those that it sends as the bytes of their text.
AS_TEXT = {
    *["json", "jsonb", "xml", "inet", "cidr", "macaddr", "macaddr8", "tsvector"],
    *["int4range", "int8range", "numrange", "daterange", "tsrange", "tstzrange"],
}
AS_BYTES = {
    *["tsquery", "jsonpath", "pg_lsn"],
    *["int4multirange", "int8multirange", "nummultirange", "datemultirange", "tsmultirange", "tstzmultirange"],
}


class _Origin(Struct, frozen=True):
    """The column's declaration in the source, if the connector has column.propagate.source.type."""

    connector: str
    type: str
    length: int
    scale: int

    @property
    def postgres(self) -> bool:
        return self.connector == "postgresql"

    @property
    def binlog(self) -> bool:
        return self.connector in ("mysql", "mariadb")


def encoding_of(schema: Schema, connector: str, hint: Hint) -> Encoding:
    """A hint counts only where the schema leaves a doubt or reports a loss."""
    type, length, scale = (schema.parameters.get(f"__debezium.source.column.{n}") for n in ("type", "length", "scale"))
    origin = _Origin(connector, (type or "").lower(), int(length or 0), int(scale or 0))
    if schema.type != "array" or schema.name or not schema.items:
        return _scalar(schema, origin, hint.encoding)
    if hint.encoding and schema.items.name in (*_PLAIN_NAMES, *_LOSSY):
        return hint.encoding if hint.encoding.wire is list else encodings.array(hint.encoding)
    return encodings.array(_scalar(schema.items, replace(origin, type=origin.type.removeprefix("_")), None))


def _scalar(schema: Schema, origin: _Origin, hinted: Encoding | None) -> Encoding:
    name = schema.name or ""
    if name in _NAMED:
        return _named(name, origin)
    if name == f"{_CONNECT}Decimal":
        precision = int(schema.parameters.get("connect.decimal.precision", 0))
        return encodings.decimal(int(schema.parameters["scale"]), precision)
    if name == f"{_DATA}geometry.Point":
        return WORDS["point" if origin.postgres else "geometry"]
    if hinted:
        return hinted
    if name == f"{_DATA}Bits":
        length = int(schema.parameters["length"])
        if origin.type == "varbit" or length == 2**31 - 1:
            return refused("bit varying", ValueError, "Debezium dropped its leading zeros. Add the column to `exclude`")
        return encodings.bits(length)
    if name in _LOSSY:
        type, loss, word = _LOSSY[name]
        return refused(type, ValueError, f'{loss} on the connector, or accept that with "{word}" in `types`')
    if schema.name not in _PLAIN_NAMES:
        return refused(None, Ambiguous, f"its logical type {name} is not known", "as_is")
    return _plain(schema, origin)


def _named(name: str, origin: _Origin) -> Encoding:
    encoding = WORDS[_NAMED[name]]
    if name.startswith(_CONNECT) and (origin.length if origin.binlog else origin.scale) in range(4, 10):
        return refused(encoding.type, ValueError, "time.precision.mode=connect cut it to milliseconds. Remove that")
    if origin.postgres or origin.binlog:  # which have nothing below a microsecond to look for
        encoding = replace(encoding, fine=False)
    if encoding.type == encodings.TIME and origin.binlog:
        return replace(encoding, type="interval")
    if origin.postgres and origin.type in ("box", "lseg", "path", "polygon"):
        return replace(encoding, type=origin.type)
    return encoding


def _plain(schema: Schema, origin: _Origin) -> Encoding:
    if schema.type in _INTEGERS:
        unsigned = origin.type.startswith("bigint unsigned") or (origin.binlog and origin.type == "serial")
        return WORDS["unsigned"] if unsigned else Encoding(_INTEGERS[schema.type], int)
    if schema.type in ("float", "double"):
        if origin.type in _DECIMALS:
            return refused("numeric", ValueError, "decimal.handling.mode=double rounded it. Set that to string")
        return WORDS["real" if schema.type == "float" else "double"]
    if schema.type == "string":
        return _string(schema, origin)
    if schema.type == "bytes":
        if not origin.postgres or origin.type in ("", "bytea"):
            return WORDS["bytes"]
        if origin.type in AS_BYTES:
            return replace(WORDS["bytes_as_text"], type=origin.type)
        doubt = f'a value of the type {origin.type} may be binary ("bytes") or the bytes of its text'
        return refused(None, Ambiguous, doubt, "bytes_as_text")
    if schema.type == "boolean" and origin.postgres and origin.type in ("bit", "varbit"):
        return Encoding("bit(1)", bool, "01".__getitem__)
    if schema.type in ("boolean", "map"):
        return WORDS["hstore" if schema.type == "map" else "boolean"]
    return refused(None, ValueError, f"a plain {schema.type} has no PostgreSQL type. Add the column to `exclude`")


def _string(schema: Schema, origin: _Origin) -> Encoding:
    if schema.name == f"{_DATA}Json":
        if origin.type == "hstore":
            return WORDS["hstore"]
        return Encoding("jsonb" if origin.type == "jsonb" else "json", str)
    if schema.name is None and origin.type in _DECIMALS:
        if origin.scale > 1000:  # a negative scale, which Debezium misreads and pads to
            return Encoding("numeric", str, _whole)
        return replace(WORDS["decimal_text"], type=encodings.decimal(origin.scale, origin.length).type)
    if schema.name is None and origin.type in _BINARIES:
        return refused("bytea", Ambiguous, 'binary.handling.mode made it hex ("bytes_hex") or base64', "bytes")
    if origin.type == "uniqueidentifier":
        return WORDS["uuid"]
    if origin.postgres and origin.type in ("bpchar", "varchar") and 0 < origin.length <= 10_485_760:
        return Encoding(f"character{' varying' if origin.type == 'varchar' else ''}({origin.length})", str)
    return Encoding(origin.type if origin.postgres and origin.type in AS_TEXT else "text", str)


def _whole(text: Any) -> str:
    return literals.decimal_text(text).partition(".")[0]
