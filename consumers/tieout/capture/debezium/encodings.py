"""The ways in which Debezium writes a value, under the words that the `types` setting has for them."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tieout.capture.debezium import geometry, temporal
from tieout.capture.debezium.temporal import MICROS, MILLIS, NANOS
from tieout.model.errors import nearest
from tieout.pg import literals

Convert = Callable[[Any], str]

TIME, TIMETZ = "time without time zone", "time with time zone"
TIMESTAMP, TIMESTAMPTZ = "timestamp without time zone", "timestamp with time zone"

_BELOW_MICROS = re.compile(r"\.([0-9]{6})[0-9]+")
_is_java_array = re.compile(r"\[+(?:L[\w.$]+;|[A-Z])@[0-9a-f]{1,8}").fullmatch


class Ambiguous(Exception):
    """A value can be read in more than one way. Its arguments say why, and give a `types` word that would settle it."""


class Encoding(Struct, frozen=True):
    type: str | None  # the PostgreSQL type that holds it
    wire: Any  # what `convert` must be given; None if it takes several types, and checks for itself
    convert: Convert = str
    fine: bool = False  # whether it can have digits below a microsecond, which PostgreSQL would round away

    def checked(self) -> Convert:
        """`convert`, for values whose type nothing has checked."""
        wire, convert = self.wire, self.convert

        def literal(value: Any) -> str:
            if type(value) is not wire:
                raise ValueError(f"it is {type(value).__name__}, not {getattr(wire, '__name__', '')}")
            return convert(value)

        return literal if wire else convert


WORDS = {
    "text": Encoding("text", str),
    "boolean": Encoding("boolean", bool, {True: "t", False: "f"}.__getitem__),
    "integer": Encoding("bigint", int),
    "unsigned": Encoding("numeric(20,0)", int, lambda value: str(value + 2**64 if value < 0 else value)),
    "real": Encoding("real", None, literals.real),
    "double": Encoding("double precision", None, literals.double),
    "decimal": Encoding("numeric", dict, literals.variable_decimal),
    "decimal_text": Encoding("numeric", str, literals.decimal_text),
    "bytes": Encoding("bytea", None, literals.bytea),
    "bytes_hex": Encoding("bytea", str, literals.hex_bytea),
    "bytes_as_text": Encoding("text", None, lambda value: literals.binary(value).decode()),
    "uuid": Encoding("uuid", str, str.lower),
    "hstore": Encoding("text", None, literals.hstore),
    "date": Encoding("date", int, temporal.date),
    "date_iso": Encoding("date", str, temporal.iso_date),
    "time_ms": Encoding(TIME, int, partial(temporal.clock, unit=MILLIS)),
    "time_us": Encoding(TIME, int, partial(temporal.clock, unit=MICROS)),
    "time_ns": Encoding(TIME, int, partial(temporal.clock, unit=NANOS), fine=True),
    "time_iso": Encoding(TIME, str, temporal.iso_time, fine=True),
    "time_zoned": Encoding(TIMETZ, str, temporal.iso_zoned_time, fine=True),
    "timestamp_ms": Encoding(TIMESTAMP, int, temporal.timestamp(MILLIS)),
    "timestamp_us": Encoding(TIMESTAMP, int, temporal.timestamp(MICROS)),
    "timestamp_ns": Encoding(TIMESTAMP, int, temporal.timestamp(NANOS), fine=True),
    "timestamp_iso": Encoding(TIMESTAMP, str, temporal.iso_timestamp, fine=True),
    "timestamp_zoned": Encoding(TIMESTAMPTZ, str, temporal.iso_zoned_timestamp, fine=True),
    "interval_us": Encoding("interval", int, partial(temporal.clock, unit=MICROS)),
    "interval_ns": Encoding("interval", int, partial(temporal.clock, unit=NANOS), fine=True),
    "interval_iso": Encoding("interval", str, temporal.iso_interval, fine=True),
    "date_struct": Encoding("date", dict, temporal.structured_date),
    "time_struct": Encoding(TIME, dict, temporal.structured_time, fine=True),
    "time_zoned_struct": Encoding(TIMETZ, dict, temporal.structured_zoned_time, fine=True),
    "timestamp_struct": Encoding(TIMESTAMP, dict, temporal.structured_timestamp, fine=True),
    "timestamp_zoned_struct": Encoding(TIMESTAMPTZ, dict, temporal.structured_zoned_timestamp, fine=True),
    "interval_struct": Encoding("interval", dict, temporal.structured_interval, fine=True),
    "point": Encoding("point", dict, geometry.point),
    "line": Encoding("line", dict, geometry.line),
    "circle": Encoding("circle", dict, geometry.circle),
    "geometry": Encoding("text", dict, geometry.geometry),
    "vector": Encoding("text", list, literals.vector(literals.real)),
    "sparse_vector": Encoding("text", dict, literals.sparse_vector),
}


def as_is(value: Any) -> str:
    kind = type(value)
    if kind is str or kind is int:
        return str(value)
    if kind is bool:
        return "t" if value else "f"
    if kind is list:
        return _list(as_is, value)
    if kind is dict:
        raise ValueError("it is an object")
    return literals.double(value) if kind is float else literals.number(value)


WORDS["as_is"] = Encoding(None, None, as_is)


def decimal(scale: int, precision: int = 0) -> Encoding:
    sized = 0 <= scale <= precision <= 1000 and precision
    return Encoding(f"numeric({precision},{scale})" if sized else "numeric", None, literals.decimal(scale))


def bits(length: int) -> Encoding:
    return Encoding(f"bit({length})", None, literals.bits(length))


def array(element: Encoding) -> Encoding:
    if (element.type or "").startswith("bit("):
        return refused(f"{element.type}[]", ValueError, "Debezium does not send arrays of bits")
    return Encoding(element.type and f"{element.type}[]", list, partial(_list, element.checked()), element.fine)


def _list(convert: Convert, values: list[Any]) -> str:
    if any(type(value) is list or (type(value) is str and _is_java_array(value)) for value in values):
        raise ValueError("it is an array of several dimensions, which Debezium garbles")
    return literals.array(None if value is None else convert(value) for value in values)


def refused(type: str | None, error: type[Exception], *arguments: str) -> Encoding:
    """For a column that can be read only while it is NULL."""

    def literal(_: Any) -> str:
        raise error(*arguments)

    return Encoding(type, None, literal)


class Hint(Struct, frozen=True):
    """One entry of `types`: an encoding, what to do with digits below a microsecond, or both."""

    encoding: Encoding | None = None
    digits: str | None = None

    def settle(self, encoding: Encoding) -> Encoding:
        if not encoding.fine:
            return encoding
        if self.digits == "keep":
            return replace(encoding, type="text")
        convert, is_finer, cut = encoding.convert, _BELOW_MICROS.search, self.digits == "cut"

        def literal(value: Any) -> str:
            text = convert(value)
            if not is_finer(text):
                return text
            if not cut:
                raise ValueError(
                    'it has digits below a microsecond. In `types`, add "cut" to drop them, or "keep" for a text column'
                )
            return _BELOW_MICROS.sub(lambda found: f".{found[1]}".rstrip(".0"), text)

        return replace(encoding, convert=literal)


def hint(text: str) -> Hint:
    """Raises ValueError for a word that is not known."""
    words = text.split()
    digits = words.pop() if words and words[-1] in ("cut", "keep") else None
    if digits and not words:
        return Hint(None, digits)
    word = " ".join(words).removesuffix("[]")
    if sized := re.fullmatch(r"(decimal|bits)\((-?\d{1,5})\)", word):
        encoding = (decimal if sized[1] == "decimal" else bits)(int(sized[2]))
    elif word in WORDS:
        encoding = WORDS[word]
    else:
        known = ["decimal(2)", "bits(8)", *WORDS]
        raise ValueError(f"{text!r} is not an encoding.{nearest(word, known) or ' They are ' + ', '.join(known) + '.'}")
    return Hint(array(encoding) if words[-1].endswith("[]") else encoding, digits)
