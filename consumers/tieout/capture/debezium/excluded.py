"""Takes a table's excluded columns out of its records, before any of them is stored or shown."""

import functools
import io
from collections.abc import Collection
from typing import Any

import fastavro
import msgspec

from tieout.capture.debezium.formats import Schemas
from tieout.capture.debezium.rows import MALFORMED
from tieout.kafka import avro
from tieout.model.errors import BadMessage, Halt
from tieout.model.messages import Headers, Record, held_as

HEADER = "tieout.withheld"  # lists the columns that a stored record has lost
WITHHELD = b"This value is not kept: it cannot be read, and may hold an excluded column. Kafka has it at this position."

_ROWS = ("before", "after")
_ENVELOPE = (*_ROWS, "source", "op", "ts_ms", "ts_us", "ts_ns", "transaction")
_SAFE_HEADERS = (avro.KEY_HEADER, avro.VALUE_HEADER, "traceparent")
_KEY_HEADERS = ("__debezium.oldkey", "__debezium.newkey")  # Only their presence matters, so their values are dropped.
_BLANKS: dict[str, Any] = {"null": None, "boolean": False, "string": "", "bytes": b"", "array": [], "map": {}}
_members = msgspec.json.Decoder(dict[str, msgspec.Raw] | None).decode  # Raw keeps every digit of the other members
_encode = msgspec.json.Encoder().encode
_NULL = msgspec.Raw(b"null")


def withheld_from(record: Record) -> tuple[str, ...]:
    listed = next((value for name, value in record.headers() or () if name == HEADER), b"[]")
    return msgspec.json.decode(listed, type=tuple[str, ...])


class Censored:
    """A record without these columns. The work is done only when it is asked for, as few records ever are."""

    def __init__(self, record: Record, columns: Collection[str], schemas: Schemas | None) -> None:
        self._record, self._columns, self._schemas = record, columns, schemas
        self.topic, self.partition, self.offset = record.topic, record.partition, record.offset
        self.held = held_as(record)

    def key(self) -> bytes | None:
        return self._without(self._record.key(), avro.KEY_HEADER) or self._record.key()

    def value(self) -> bytes | None:
        value = self._record.value()
        return value and (self._without(value, avro.VALUE_HEADER) or WITHHELD)

    def headers(self) -> Headers:
        """A transform can copy any column into a header."""
        given = self._record.headers() or ()
        return [
            *((name, value) for name, value in given if name in _SAFE_HEADERS),
            *((name, b"") for name, _ in given if name in _KEY_HEADERS),
            (HEADER, _encode(sorted({*self._columns, *withheld_from(self._record)}))),
        ]

    def _without(self, data: bytes | None, header: str) -> bytes | None:
        """None if it cannot be read."""
        is_key = header == avro.KEY_HEADER
        try:
            if data and (framed := avro.unframe(data, self._record.headers(), header)):
                return data.removesuffix(framed[1]) + self._avro(*framed, is_key=is_key)
            return data and self._json(data, is_key=is_key)
        except (BadMessage, *MALFORMED):
            return None

    def _json(self, data: bytes, *, is_key: bool) -> bytes:
        whole: Any = _members(data)
        if whole and whole.keys() >= {"schema", "payload"} and bytes(whole["schema"])[:1] in (b"{", b"n"):
            return _encode(
                {"schema": whole["schema"], "payload": msgspec.Raw(self._json(whole["payload"], is_key=is_key))}
            )
        if is_key:  # it keeps its columns' names, which may be what is wrong with it
            return _encode(whole and whole | dict.fromkeys(whole.keys() & set(self._columns)))
        if not (whole and whole.keys() >= {"op", "source"}):
            raise ValueError("it is no envelope, so a column could be anywhere in it")
        whole = {name: member for name, member in whole.items() if name in _ENVELOPE}
        for side in whole.keys() & set(_ROWS):
            whole[side] = self._rest(_members(whole[side]))
        if (source := _members(whole["source"])) and "query" in source:  # the statement has the row's values too
            whole["source"] = source | {"query": _NULL}
        return _encode(whole)

    def _rest(self, row: dict[str, msgspec.Raw] | None) -> dict[str, msgspec.Raw] | None:
        return row and {name: value for name, value in row.items() if name not in self._columns}

    def _avro(self, schema_id: int, body: bytes, *, is_key: bool) -> bytes:
        """Its schema is the registry's, so each of the columns stays, and is made blank."""
        if self._schemas is None:
            raise Halt(
                f"{self.topic()} holds Avro, and its excluded columns cannot be taken out without its schemas. "
                'Nothing was stored or skipped. Add [registry] with url = "...", and restart.'
            )
        parsed, expanded = _schema(self._schemas(schema_id))
        datum = avro.read(body, parsed)
        fields = _fields(expanded)
        if is_key:
            _blank(datum, fields, self._columns)
        else:
            _blank(datum["source"], _fields(fields["source"]), ["query"])
            _blank(datum, fields, fields.keys() - set(_ENVELOPE))
            for side in _ROWS:
                _blank(datum[side], _fields(fields[side]), self._columns)
        fastavro.schemaless_writer(written := io.BytesIO(), parsed, datum)
        return written.getvalue()


@functools.lru_cache(maxsize=32)
def _schema(text: str) -> tuple[Any, Any]:
    schema = avro.load(text)
    return avro.parse(schema, avro.without_logical_type), avro.expand(schema)


def _fields(node: Any) -> dict[str, Any]:
    branches = node if isinstance(node, list) else [node]
    return {field["name"]: field["type"] for branch in branches for field in branch.get("fields", ())}


def _blank(row: dict[str, Any] | None, fields: dict[str, Any], names: Collection[str]) -> None:
    for name in names:
        if row and name in fields:
            row[name] = _blank_of(fields[name])


def _blank_of(node: Any) -> Any:
    if isinstance(node, list):
        return None if any(branch["type"] == "null" for branch in node) else _blank_of(node[0])
    if node["type"] == "record":
        return {name: _blank_of(type) for name, type in _fields(node).items()}
    if node["type"] == "enum":
        return node["symbols"][0]
    return bytes(node["size"]) if node["type"] == "fixed" else _BLANKS.get(node["type"], 0)
