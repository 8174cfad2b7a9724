"""The Connect schema that an Avro converter started from."""

from typing import Any

import msgspec

from tieout.capture.debezium.logical import Schema
from tieout.kafka import avro

_TYPES = {"int": "int32", "long": "int64", "record": "struct", "enum": "string", "fixed": "bytes"}
# For a writer that gives only Avro's own logical types.
_LOGICAL = {
    "decimal": "org.apache.kafka.connect.data.Decimal",
    "uuid": "io.debezium.data.Uuid",
    "date": "io.debezium.time.Date",
    "time-millis": "io.debezium.time.Time",
    "time-micros": "io.debezium.time.MicroTime",
    **{
        f"{zone}timestamp-{unit}": f"io.debezium.time.{name}Timestamp"
        for zone in ("", "local-")
        for unit, name in (("millis", ""), ("micros", "Micro"), ("nanos", "Nano"))
    },
}


def connect_schema(schema: Any) -> Schema:
    """`schema` has passed `avro.parse`, so it is of bounded size and does not contain itself."""
    return msgspec.convert(_translate(avro.expand(schema)), Schema)


def _translate(node: Any) -> dict[str, Any]:
    if isinstance(node, list):
        branches = [branch for branch in node if branch["type"] != "null"]
        return _translate(branches[0]) if len(branches) == 1 else {"type": "union"}
    kind, logical = node["type"], node.get("logicalType")
    parameters = {"scale": str(node.get("scale", 0))} if logical == "decimal" else {}
    if kind != "record":  # columns share a record's definition, so its parameters may be another column's
        parameters |= node.get("connect.parameters", {})
    return {
        "type": node.get("connect.type") or _TYPES.get(kind, kind),
        "name": node.get("connect.name") or (node["name"] if kind == "record" else _LOGICAL.get(logical, logical)),
        "parameters": parameters,
        "fields": [_translate(field["type"]) | {"field": field["name"]} for field in node.get("fields", ())],
        "items": _translate(node["items"]) if kind == "array" else None,
    }
