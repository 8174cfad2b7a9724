"""Envelopes built from the connectors' manuals, as JsonConverter writes them."""

import base64
import json

from tieout.capture.debezium.envelopes import EnvelopeDecoder, Hints
from tieout.model.messages import StoredRecord

TIME, DATA, CONNECT = "io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."
ID = {"type": "int32", "optional": False, "field": "id"}
POSTGRES = {"connector": "postgresql", "lsn": 1000}


def b64(data):
    return base64.b64encode(data).decode()


def unscaled(number):
    return b64(number.to_bytes(number.bit_length() // 8 + 1, signed=True))


def typed(type, name=None, source=None, **parameters):
    """A column's schema. `source` is its declared type, or that with length and scale."""
    declared = zip(("type", "length", "scale"), [source] if isinstance(source, str) else source or (), strict=False)
    parameters |= {f"__debezium.source.column.{key}": value for key, value in declared}
    schema = {"type": type, "optional": True, "parameters": {key: str(value) for key, value in parameters.items()}}
    return schema | ({"name": name} if name else {})


def struct(name, **fields):
    return typed("struct", name) | {"fields": [schema | {"field": field} for field, schema in fields.items()]}


VARIABLE = struct(DATA + "VariableScaleDecimal", scale=typed("int32"), value=typed("bytes"))


def dumps(value):
    return json.dumps(value, separators=(",", ":")).encode()


def envelope(columns=None, *, op="c", source=POSTGRES, id=1, offset=7, sent=1, headers=None, schemas=True):
    """`columns` maps a name to its schema and value."""
    columns = {"id": (ID, id)} | (columns or {})
    source = {"ts_ms": 1_700_000_000_123} | source
    row = struct("erp.Value", **{name: schema for name, (schema, _) in columns.items()})
    origin = {name: typed("int64" if isinstance(value, int) else "string") for name, value in source.items()}
    origin = struct(f"io.debezium.connector.{source['connector']}.Source", **origin)
    schema = struct("erp.Envelope", before=row, after=row, source=origin, op=typed("string"), ts_ms=typed("int64"))
    after = {name: value for name, (_, value) in columns.items()} if op in "cur" else None
    sides = [
        (struct("erp.Key", id=columns["id"][0]), {"id": columns["id"][1]}),
        (schema, {"before": None, "after": after, "source": source, "op": op, "ts_ms": sent}),
    ]
    key, value = (dumps({"schema": s | {"optional": False}, "payload": p} if schemas else p) for s, p in sides)
    return StoredRecord("erp", None if op == "t" else key, value, headers, 0, offset)


def decoder(schemas=None, **hints):
    return EnvelopeDecoder(Hints("docs", **hints), schemas)


def decode(record, **hints):
    return decoder(**hints).decode(record)


def without_schemas(record):
    key, value = (data and data[data.rindex(b',"payload":') + 11 : -1] for data in (record.key(), record.value()))
    return StoredRecord(record.topic(), key, value, record.headers(), record.partition(), record.offset())
