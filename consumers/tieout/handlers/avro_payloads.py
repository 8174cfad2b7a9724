"""An Avro event's payload as JSON, from which a handler's type is decoded like any other."""

from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from math import isfinite
from typing import Any

import msgspec
from fastavro.read import LOGICAL_READERS

from tieout.kafka import avro
from tieout.model.errors import BadMessage, ConfigError
from tieout.model.messages import Headers
from tieout.pg import literals

_SCHEMAS_KEPT = 256
_encode = msgspec.json.Encoder(decimal_format="number").encode


def _decimal(data: bytes, writer: avro.Node, reader: avro.Node | None) -> Decimal:
    return Decimal(literals.decimal(writer.get("scale", 0))(data))


# fastavro's own reader rounds a decimal to its declared precision, and takes any length.
LOGICAL_READERS["bytes-tieout-decimal"] = LOGICAL_READERS["fixed-tieout-decimal"] = _decimal  # type: ignore[assignment]


def _edit(node: avro.Node) -> avro.Node:
    if node["type"] == "enum":  # its default would stand in for an unknown symbol, in silence
        return {key: value for key, value in node.items() if key != "default"}
    return node | {"logicalType": "tieout-decimal"} if node.get("logicalType") == "decimal" else node


@lru_cache(_SCHEMAS_KEPT)
def _reader(text: bytes) -> Any:
    try:
        return avro.parse(msgspec.json.decode(text), _edit)
    except BadMessage as error:
        raise ConfigError(f"The handler's schema is wrong. {error}") from None


def _is_finite(datum: Any) -> bool:
    if isinstance(datum, dict | list):
        return all(map(_is_finite, datum.values() if isinstance(datum, dict) else datum))
    return not isinstance(datum, float) or isfinite(datum)


class AvroPayloads:
    def __init__(self, schemas: Callable[[int], str]) -> None:
        self._writer = lru_cache(_SCHEMAS_KEPT)(lambda schema_id: avro.parse(avro.load(schemas(schema_id)), _edit))

    def to_json(self, value: bytes, reader_schema: avro.Node | None = None, headers: Headers | None = None) -> bytes:
        """Decimals are exact numbers, dates and times are ISO text, and bytes are base64.

        Raises Drift for a payload that `reader_schema` cannot take, such as one with an unknown enum symbol.
        """
        framed = avro.unframe(value, headers, avro.VALUE_HEADER)
        if framed is None:
            raise BadMessage("The payload is not Avro in the Confluent wire format. Edit or discard it.")
        reader = _reader(_encode(reader_schema)) if reader_schema else None
        datum = avro.read(framed[1], self._writer(framed[0]), reader)
        try:
            text = _encode(datum)
        except (TypeError, ValueError):
            raise BadMessage("The Avro payload has no JSON form. Mend the producer's schema.") from None
        if b"null" in text and not _is_finite(datum):
            raise BadMessage(
                "The payload holds NaN or an infinity, which a handler cannot be given. Edit or discard it."
            )
        return text
