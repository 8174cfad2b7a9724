"""Which PostgreSQL columns arrive exactly through connectors/postgres.json, and what the decoder must be told."""

from collections.abc import Iterable

from tieout.capture.debezium.encodings import TIME, TIMESTAMP, TIMESTAMPTZ, TIMETZ
from tieout.capture.debezium.logical import AS_BYTES, AS_TEXT
from tieout.model.tables import NUMBERS, Column
from tieout.pg.literals import MOST_BITS

_TEXTS = {"text", "character varying", "bpchar"}
_EXACT = {
    *NUMBERS,
    *_TEXTS,
    *AS_TEXT,
    *AS_BYTES,
    *("boolean", "oid", "money", '"char"', "name", "bytea", "uuid", '"bit"'),
    *("date", TIME, TIMESTAMP, TIMESTAMPTZ, "interval"),
    *("point", "line", "lseg", "box", "circle"),
    *("hstore", "citext", "ltree"),
}
_ELEMENTS = {*_TEXTS, "integer", "bigint", "bytea", "uuid", "json", "jsonb", "date"}
_NO_PLACEHOLDER = "Debezium loses a large value of this type when an update leaves it unchanged"
_LOSSES = {
    TIMETZ: "Debezium moves it to UTC, and its offset is lost",
    "bit varying": "Debezium drops its leading zeros",
    "polygon": "Debezium closes its ring, and a repeated first point is lost",
    "path": _NO_PLACEHOLDER,
}
_DOMAIN_WORDS = {"numeric": "decimal_text", "bytea": "bytes", "hstore": "hstore"}


def _base(column: Column) -> str:
    return column.base.rpartition(".")[2] if column.category in ("U", "S") else column.base


def _is_domain(column: Column) -> bool:
    return column.type != column.sized


def unsupported(column: Column) -> str | None:
    """Why this column cannot arrive exactly, given the `types` that `hinted_types` makes. None if it can."""
    base = _base(column)
    if column.generated:
        return "PostgreSQL does not stream a generated column"
    if base.endswith("[]"):
        return None if base[:-2] in _ELEMENTS and not _is_domain(column) else _NO_PLACEHOLDER
    if base in _LOSSES:
        return _LOSSES[base]
    if column.sized == "bit(1)" and _is_domain(column):
        return "Debezium sends a domain over one bit as a boolean"
    if base == '"bit"' and int(column.sized.strip('bit()"') or 1) > MOST_BITS:
        return f"it has more than {MOST_BITS} bits"
    if base in _EXACT or (not column.builtin and column.category in ("E", "C", "R")):
        return None
    return f"{column.base} is not among the types that are known to pass through Debezium unchanged"


def hinted_types(columns: Iterable[Column]) -> dict[str, str]:
    """`types` for the columns whose type a message names and does not explain: domains, composites and ranges."""
    words = {}
    for column in columns:
        if _is_domain(column) and _base(column) in _DOMAIN_WORDS:
            words[column.name] = _DOMAIN_WORDS[_base(column)]
        elif column.base in AS_BYTES or (not column.builtin and column.category in ("C", "R")):
            words[column.name] = "bytes_as_text"
    return words
