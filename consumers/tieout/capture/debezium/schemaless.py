"""Reads a JSON value that has neither a schema nor a hint, where there is only one way to read it."""

import re
from functools import partial
from typing import Any

from tieout.capture.debezium import encodings
from tieout.capture.debezium.encodings import TIME, TIMESTAMP, TIMESTAMPTZ, TIMETZ, WORDS, Ambiguous, Encoding, as_is
from tieout.capture.debezium.logical import AS_BYTES
from tieout.model.tables import NUMBERS
from tieout.pg import literals

# The replica's type -> how text is read, and a word to suggest for a number.
_TEMPORAL = {
    "date": ("date_iso", "date"),
    TIME: ("time_iso", "time_us"),
    TIMETZ: ("time_zoned", "time_us"),
    TIMESTAMP: ("timestamp_iso", "timestamp_us"),
    TIMESTAMPTZ: ("timestamp_zoned", "timestamp_us"),
    "interval": ("interval_iso", "interval_us"),
}
_BINARY = {
    "bytea": "bytes",
    **dict.fromkeys(("bit", '"bit"', "bit varying"), "bits(8)"),
    **dict.fromkeys(AS_BYTES, "bytes_as_text"),
}
_FLOATS = {"real": literals.real, "double precision": literals.double}
_may_be_base64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?").fullmatch


def unhinted(target: str | None) -> Encoding:
    """`target` is the column's type in the replica. It shows what a value cannot plainly be, and never what it is."""
    if target and target.endswith("[]"):
        return Encoding(None, list, encodings.array(unhinted(target[:-2])).convert, target[:-2] in _TEMPORAL)
    if target in _TEMPORAL:
        return Encoding(None, None, _temporal(*_TEMPORAL[target]), fine=True)
    if target in _BINARY:
        return Encoding(None, None, _binary(_BINARY[target]))
    if target in NUMBERS or target == "money":
        return Encoding(None, None, partial(_float, _FLOATS[target]) if target in _FLOATS else _number)
    is_hstore = target and target.rpartition(".")[2] == "hstore"  # an extension's type comes with its schema
    return Encoding(None, None, literals.hstore if is_hstore else _plain)


def _plain(value: Any) -> str:
    if type(value) is str:
        return value
    if type(value) is not dict:
        return as_is(value)
    if value.keys() == {"scale", "value"}:
        return literals.variable_decimal(value)
    raise Ambiguous(
        "it is an object", "point" if "x" in value else "geometry" if "wkb" in value else "timestamp_struct"
    )


def _number(value: Any) -> str:
    if type(value) is int:
        return str(value)
    if type(value) is not str:
        return _plain(value)
    if _may_be_base64(value):
        raise Ambiguous('it is a decimal in base64, of unknown scale, or one in digits ("decimal_text")', "decimal(2)")
    return literals.decimal_text(value)


def _float(convert: encodings.Convert, value: Any) -> str:
    return _number(value) if type(value) in (str, dict) and value != "Infinity" else convert(value)


def _temporal(for_text: str, for_number: str) -> encodings.Convert:
    from_text = WORDS[for_text].convert

    def literal(value: Any) -> str:
        if type(value) is str:
            return from_text(value)
        if type(value) is dict:
            raise Ambiguous("it is an object", for_text.removesuffix("_iso") + "_struct")
        raise Ambiguous("it is a number, and its unit is unknown", for_number)

    return literal


def _binary(word: str) -> encodings.Convert:
    def literal(value: Any) -> str:
        if type(value) is bool:  # a single bit
            return str(int(value))
        raise Ambiguous("it is binary, and its encoding is unknown", word)

    return literal
