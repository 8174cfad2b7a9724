"""Numbers, bytes and collections as PostgreSQL prints them. A value that is not what it should be raises."""

import re
import struct
from binascii import a2b_base64
from collections.abc import Callable, Iterable
from decimal import Decimal
from math import isfinite
from operator import index
from typing import Any

import msgspec

PLACEHOLDER = "__debezium_unavailable_value"
MOST_BITS = 4096

_MOST_SCALE, _MOST_DIGITS = 16_383, 131_072  # what PostgreSQL's numeric holds after and before the point
_MOST_BYTES = 8192  # Printing a decimal takes quadratic time, so a longer one is refused.
_MOST_ZEROS = 130  # A number with more zeros keeps its exponent, so that a few bytes never become many.
_SPECIAL = {
    "NaN": "NaN",
    "NAN": "NaN",
    "Infinity": "Infinity",
    "POSITIVE_INFINITY": "Infinity",
    "-Infinity": "-Infinity",
    "NEGATIVE_INFINITY": "-Infinity",
    PLACEHOLDER: PLACEHOLDER,
}
_from_bytes = int.from_bytes
_FLOAT4 = struct.Struct("f")
_is_plain_number = re.compile(r"-?\d+(?:\.\d+)?", re.ASCII).fullmatch
_needs_quotes = re.compile(r'[{},"\\\s]|\A(?:null)?\Z', re.ASCII | re.IGNORECASE).search
_pairs = msgspec.json.Decoder(dict[str, str | None]).decode


def binary(value: bytes | str) -> bytes:
    """Avro has bytes, and JSON has base64."""
    return value if isinstance(value, bytes) else a2b_base64(value, strict_mode=True)


def bytea(value: bytes | str) -> str:
    return "\\x" + binary(value).hex()


def hex_bytea(text: str) -> str:
    return text if text == PLACEHOLDER else bytea(bytes.fromhex(text))


def bits(length: int) -> Callable[[Any], str]:
    if not 0 < length <= MOST_BITS:
        raise ValueError(f"a bit string must have 1 to {MOST_BITS} bits")

    def literal(value: bytes | str) -> str:
        number = int.from_bytes(binary(value), "little")
        if number.bit_length() > length:
            raise ValueError(f"it has more than {length} bits")
        return f"{number:0{length}b}"

    return literal


def number(value: Decimal | int) -> str:
    if type(value) not in (int, Decimal):
        raise ValueError("it is not a number")
    exact = Decimal(value)
    if not -_MOST_SCALE <= exact.adjusted() < _MOST_DIGITS:
        raise ValueError("it is outside the range of numeric")
    return f"{exact:f}" if abs(exact.adjusted()) <= _MOST_ZEROS else f"{exact:e}"


def decimal_text(text: str) -> str:
    return text if _is_plain_number(text) else _SPECIAL.get(text) or number(Decimal(text))


def decimal(scale: int) -> Callable[[Any], str]:
    if abs(index(scale)) > _MOST_SCALE:
        raise ValueError(f"a decimal's scale must be at most {_MOST_SCALE}")

    def literal(value: Any) -> str:
        if type(value) is str:
            value = a2b_base64(value, strict_mode=True)
        elif type(value) is not bytes:  # decimal.format=NUMERIC
            return number(value)
        whole = _from_bytes(value, signed=True)
        if 0 < len(value) < 256:
            digits = str(abs(whole))
        elif 0 < len(value) <= _MOST_BYTES:
            digits = str(Decimal(abs(whole)))  # str refuses a very long int
        else:
            raise ValueError(f"a decimal must have 1 to {_MOST_BYTES} bytes")
        if not -_MOST_ZEROS <= scale <= _MOST_ZEROS + len(digits):
            digits = f"{digits}e{-scale}"
        elif scale > 0:
            digits = digits.zfill(scale + 1)
            digits = f"{digits[:-scale]}.{digits[-scale:]}"
        elif whole:
            digits += "0" * -scale
        return "-" + digits if whole < 0 else digits

    return literal


def variable_decimal(value: dict[str, Any]) -> str:
    return decimal(value["scale"])(binary(value["value"]))


def _not_finite(value: Any) -> str:
    if isinstance(value, str):
        return _SPECIAL[value]
    if not isinstance(value, float):
        raise ValueError("it is outside the range of a float")
    return "NaN" if value != value else "Infinity" if value > 0 else "-Infinity"


def _scientific(text: str) -> str:
    mantissa, exponent = f"{Decimal(text).normalize():e}".split("e")
    return f"{mantissa}e{int(exponent):+03}"


def double(value: Any) -> str:
    if isinstance(value, str) or not isfinite(value):
        return _not_finite(value)
    text = repr(float(value))
    return _scientific(text) if abs(value) >= 1e15 else text.removesuffix(".0")


def real(value: Any) -> str:
    if isinstance(value, str) or not isfinite(value):
        return _not_finite(value)
    packed = _FLOAT4.pack(value)
    (single,) = _FLOAT4.unpack(packed)
    if not isfinite(single):
        raise ValueError("it is outside the range of real")
    for digits in range(6 if abs(single) > 1e-37 else 1, 10):
        text = f"{single:.{digits}g}"
        if _FLOAT4.pack(float(text)) == packed:
            break
    return _scientific(text) if abs(single) >= 1e6 else text


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def array(items: Iterable[str | None]) -> str:
    shown = ("NULL" if item is None else _quoted(item) if _needs_quotes(item) else item for item in items)
    return "{" + ",".join(shown) + "}"


def hstore(value: str | dict[str, str | None]) -> str:
    if value == PLACEHOLDER:
        return PLACEHOLDER
    pairs = _pairs(value) if isinstance(value, str) else value
    keys = sorted(pairs, key=lambda key: (len(key.encode()), key.encode()))
    return ", ".join(f"{_quoted(key)}=>{'NULL' if (item := pairs[key]) is None else _quoted(item)}" for key in keys)


def vector(item: Callable[[Any], str]) -> Callable[[list[Any]], str]:
    return lambda values: f"[{','.join(map(item, values))}]"


def sparse_vector(value: dict[str, Any]) -> str:
    """A map with integer keys is a list of pairs in JSON, and a list of records in Avro."""
    pairs = [(pair["key"], pair["value"]) if isinstance(pair, dict) else pair for pair in value["vector"]]
    listed = ",".join(f"{index(place)}:{double(item)}" for place, item in sorted(pairs))
    return f"{{{listed}}}/{index(value['dimensions'])}"
