"""Tells a key's or value's format from its bytes, and reads it. Each schema is parsed once."""

from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from tieout.capture.debezium.avro_schemas import connect_schema
from tieout.capture.debezium.logical import Schema
from tieout.capture.debezium.rows import Columns
from tieout.kafka import avro
from tieout.model.errors import Drift
from tieout.model.messages import Record

Schemas = Callable[[int], str]
Layout = Callable[[Schema | None], tuple[Any, Columns]]  # a schema -> the type to decode into, and its columns

_SCHEMAS_KEPT = 32
_PREFIXES_KEPT = 4
_LARGEST_SCHEMA = 2_000_000


class _Wrapped(msgspec.Struct):
    schema: msgspec.Raw = msgspec.Raw()
    payload: msgspec.Raw = msgspec.Raw()


class _Plan(NamedTuple):
    read: Callable[[Any], Any]
    columns: Columns


_unwrap = msgspec.json.Decoder(_Wrapped | None).decode
_schema = msgspec.json.Decoder(Schema).decode


class Reader:
    """Reads one side of a topic's records: `header` is the one that may carry that side's schema id."""

    def __init__(self, layout: Layout, schemas: Schemas | None, header: str) -> None:
        self._layout, self._schemas, self._header = layout, schemas, header
        self._prefixes: list[tuple[bytes, int, Callable[[Any], Any], Columns]] = []
        self._json = lru_cache(_SCHEMAS_KEPT)(self._plan_json)
        self._avro = lru_cache(_SCHEMAS_KEPT)(self._plan_avro)
        self._bare = self._plan_json(b"null")

    def read(self, data: bytes, record: Record) -> tuple[Any, Columns]:
        for prefix, length, read, columns in self._prefixes:
            if data.startswith(prefix) and data[-1] == 125:  # the closing brace
                try:
                    return read(data[length:-1]), columns
                except msgspec.DecodeError:  # something may follow the payload
                    break
        headers = record.headers() if self._schemas else None
        if (headers or data[:1] == b"\0") and (framed := avro.unframe(data, headers, self._header)):
            read, columns = self._avro(framed[0])
            return read(framed[1]), columns
        read, columns = self._bare
        if not data.startswith(b'{"before":') and (wrapped := _unwrap(data)) and wrapped.schema and wrapped.payload:
            schema = bytes(wrapped.schema)
            if schema.startswith(b"{") or (schema == b"null" and bytes(wrapped.payload)[0] in b"{n"):
                read, columns = self._json(schema)
                prefix = b'{"schema":' + schema + b',"payload":'
                if data.startswith(prefix) and all(prefix != known[0] for known in self._prefixes):
                    self._prefixes = [(prefix, len(prefix), read, columns), *self._prefixes][:_PREFIXES_KEPT]
                return read(wrapped.payload), columns
        return read(data), columns

    def _plan_json(self, schema: bytes) -> _Plan:
        if len(schema) > _LARGEST_SCHEMA:
            raise ValueError("its schema is larger than 2 MB")
        type, columns = self._layout(None if schema == b"null" else _schema(schema))
        return _Plan(msgspec.json.Decoder(type | None, float_hook=Decimal).decode, columns)

    def _plan_avro(self, schema_id: int) -> _Plan:
        if self._schemas is None:
            raise Drift('The topic holds Avro, whose schemas are in a registry. Add [registry] with url = "...".')
        schema = avro.load(self._schemas(schema_id))
        parsed = avro.parse(schema, avro.without_logical_type)
        type, columns = self._layout(connect_schema(schema))
        optional = type | None
        return _Plan(lambda body: msgspec.convert(avro.read(body, parsed), optional), columns)
