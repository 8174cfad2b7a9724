"""Avro in the Confluent wire format.

fastavro reads in compiled code that believes every count and follows every recursion, so a schema is used only if
no bytes can make it do work out of proportion to their length.
"""

import io
from collections.abc import Callable
from typing import Any

import fastavro
import msgspec
from fastavro.read import SchemaResolutionError

from tieout.model.errors import BadMessage, Drift, TieoutError
from tieout.model.messages import Headers

KEY_HEADER, VALUE_HEADER = "__key_schema_id", "__value_schema_id"
GUID = 1 << 128  # added to a schema's GUID, so that it can stand where an id does

Node = dict[str, Any]

_PRIMITIVES = {"null", "boolean", "int", "long", "float", "double", "bytes", "string"}
_NAMED = ("record", "enum", "fixed")
_MOST_NODES, _MOST_DEPTH = 50_000, 64
_MOST_VALUES_A_BYTE = 8


def unframe(data: bytes, headers: Headers | None, header: str) -> tuple[int, bytes] | None:
    """The schema's id and the body, or None if this is not framed Avro."""
    for name, value in headers or ():
        if name == header and value:
            if (value[0], len(value)) not in ((0, 5), (1, 17)):
                raise BadMessage(f"The header {header} holds no schema id. Edit or discard the record.")
            return int.from_bytes(value[1:]) + (GUID if value[0] else 0), data
    return (int.from_bytes(data[1:5]), data[5:]) if len(data) >= 5 and data[0] == 0 else None


def encode(schema_id: int, schema: Any, datum: Any) -> bytes:
    """`schema` is its JSON as Python values. One from `fastavro.parse_schema` saves parsing it on each call."""
    body = io.BytesIO()
    try:
        fastavro.schemaless_writer(body, schema, datum, strict_allow_default=True)
    except Exception as error:  # fastavro has no root for its errors
        raise TieoutError(f"The payload does not fit its Avro schema: {str(error)[:300]}") from None
    return b"\0" + schema_id.to_bytes(4) + body.getvalue()


def load(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise BadMessage("The record's schema is not JSON, so it is not Avro. Discard the record.") from None


def without_logical_type(node: Node) -> Node:
    return {key: value for key, value in node.items() if key != "logicalType"}


def parse(schema: Any, edit: Callable[[Node], Node]) -> Any:
    """A schema that is safe to give to `read`, with `edit` applied to each of its types."""
    try:
        expanded = expand(schema)
        _weigh(expanded, 0, [_MOST_NODES])
        return fastavro.parse_schema(_contract(expanded, edit, set()))
    except Exception as error:
        raise BadMessage(f"The Avro schema cannot be used: {str(error)[:300]}. Mend the producer's schema.") from None


def read(body: bytes, writer: Any, reader: Any = None) -> Any:
    stream = io.BytesIO(body)
    try:
        datum = fastavro.schemaless_reader(stream, writer, reader)
    except SchemaResolutionError as error:
        raise Drift(
            f"The Avro payload does not fit the handler's schema: {str(error)[:300]}. Bring that schema up to date."
        ) from None
    except Exception as error:
        raise BadMessage(f"The bytes do not fit their Avro schema ({type(error).__name__}). Discard them.") from None
    if stream.tell() != len(body):
        raise BadMessage("The bytes go on past the end of their Avro schema. Discard them.")
    return datum


def expand(schema: Any, namespace: str = "", known: dict[str, Node | None] | None = None) -> Any:
    """The schema with full names, each type as an object, and each use of a name replaced by its definition."""
    known = {} if known is None else known
    if isinstance(schema, list):
        return [expand(branch, namespace, known) for branch in schema]
    node: Node = {"type": schema} if isinstance(schema, str) else dict(schema)
    kind = node["type"]
    if not isinstance(kind, str):
        return expand(kind, namespace, known)
    if kind in _NAMED:
        space = node.pop("namespace", namespace)
        name = node["name"] = f"{space}.{node['name']}" if space and "." not in node["name"] else node["name"]
        if name in known:
            raise ValueError(f"it defines {name} twice")
        known[name] = None
        if kind == "record":
            inner = name.rpartition(".")[0]
            node["fields"] = [field | {"type": expand(field["type"], inner, known)} for field in node["fields"]]
        known[name] = node
    elif kind in ("array", "map"):
        part = "items" if kind == "array" else "values"
        node[part] = expand(node[part], namespace, known)
    elif kind not in _PRIMITIVES:
        name = f"{namespace}.{kind}" if f"{namespace}.{kind}" in known else kind
        if known.get(name) is None:
            raise ValueError(f"{name} contains itself" if name in known else f"it does not define {name}")
        return known[name]
    return node


def _weigh(node: Any, depth: int, budget: list[int]) -> int:
    """The most values that reading this type can make beyond those that its bytes pay for."""
    budget[0] -= 1
    if budget[0] < 0 or depth > _MOST_DEPTH:
        raise ValueError("it is too large, or nested too deeply")
    if isinstance(node, list):
        return max(_weigh(branch, depth + 1, budget) for branch in node) - _MOST_VALUES_A_BYTE
    kind = node["type"]
    if kind == "record":
        return 1 + sum(_weigh(field["type"], depth + 1, budget) for field in node["fields"])
    if kind in ("array", "map"):
        item = _weigh(node["items" if kind == "array" else "values"], depth + 1, budget)
        if item > (0 if kind == "array" else _MOST_VALUES_A_BYTE):
            raise ValueError("it has a collection whose items take next to no bytes")
    return 1 if kind == "null" or (kind == "fixed" and node["size"] < 1) else 1 - _MOST_VALUES_A_BYTE


def _contract(node: Any, edit: Callable[[Node], Node], defined: set[str]) -> Any:
    """The reverse of `expand`."""
    if isinstance(node, list):
        return [_contract(branch, edit, defined) for branch in node]
    kind, node = node["type"], dict(edit(node))
    if kind in _NAMED:
        if node["name"] in defined:
            return node["name"]
        defined.add(node["name"])
        node["namespace"] = ""
    if kind == "record":
        node["fields"] = [field | {"type": _contract(field["type"], edit, defined)} for field in node["fields"]]
    elif kind in ("array", "map"):
        part = "items" if kind == "array" else "values"
        node[part] = _contract(node[part], edit, defined)
    return kind if kind in _PRIMITIVES and "logicalType" not in node else node
