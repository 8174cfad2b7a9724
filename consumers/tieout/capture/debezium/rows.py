"""Turns the values of a row or a key into PostgreSQL text literals, with converters that are chosen once."""

import hashlib
import struct
from typing import Any, TypedDict
from uuid import UUID

import msgspec

from tieout.capture.debezium import encodings, logical, schemaless, temporal
from tieout.capture.debezium.encodings import Ambiguous, Convert, Encoding, Hint
from tieout.capture.debezium.logical import Schema
from tieout.model.errors import BadMessage, ConfigError, Drift
from tieout.pg import literals
from tieout.pg.literals import PLACEHOLDER

Row = dict[str, Any]
MALFORMED = (
    msgspec.MsgspecError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    struct.error,
)

_MOST_COLUMNS = 4096
_typed_dict: Any = TypedDict  # type checkers take only a literal set of keys
_MARK = PLACEHOLDER.encode()
# What Debezium puts for a large value that an update did not touch, as each type's converter prints it.
UNCHANGED = frozenset(
    {
        PLACEHOLDER,
        literals.bytea(_MARK),
        literals.array([PLACEHOLDER]),
        literals.array([literals.bytea(_MARK)]),
        literals.array(map(str, _MARK)),
        literals.array(map(temporal.date, _MARK)),
        literals.array([str(UUID(bytes=hashlib.md5(_MARK, usedforsecurity=False).digest(), version=3))]),
        literals.hstore({PLACEHOLDER: PLACEHOLDER}),
        msgspec.json.encode({PLACEHOLDER: PLACEHOLDER}).decode(),
    }
)


class Hints(msgspec.Struct, frozen=True):
    """The user's settings for one topic."""

    table: str
    key: tuple[str, ...] = ()  # in the order wanted; empty for the order of the Kafka key's fields
    types: dict[str, str] = {}  # column -> how it is encoded, where the message does not say
    target_types: dict[str, str] = {}  # column -> base type in the replica; only to notice an ambiguous value
    exclude: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for column in self.types:
            self.of(column)

    def of(self, column: str) -> Hint:
        try:
            return encodings.hint(self.types[column]) if column in self.types else Hint()
        except ValueError as error:
            raise ConfigError(f"In `types` of [tables.{self.table}], {column}: {error}") from None

    def blame(self, column: str, error: Exception) -> Exception:
        if isinstance(error, Ambiguous):
            doubt, word = error.args
            name, section = (text if text.isidentifier() else f'"{text}"' for text in (column, self.table))
            return Drift(
                f"{self.table}.{column} is ambiguous: {doubt}. Say how it is encoded in [tables.{section}], for "
                f'example types = {{ {name} = "{word}" }}, and run: tieout setup'
            )
        problem = str(error)[:300] if type(error) is ValueError else "it does not have the form of its type"
        return BadMessage(f"{self.table}.{column} cannot be read exactly: {problem}.")


class Described:
    """The columns of one schema."""

    def __init__(self, hints: Hints, schema: Schema, connector: str, exclude: tuple[str, ...]) -> None:
        if not 0 < len(schema.fields) <= _MOST_COLUMNS:
            raise ValueError(f"its schema must have 1 to {_MOST_COLUMNS} columns")
        self._hints = hints
        self._encodings: dict[str, Encoding] = {}
        for column in schema.fields:
            if column.field not in exclude:
                hint = hints.of(column.field)
                self._encodings[column.field] = hint.settle(logical.encoding_of(column, connector, hint))
        self._converters = [(name, e.convert) for name, e in self._encodings.items() if not _is_text(e)]
        wires = {name: e.wire | None if e.wire else Any for name, e in self._encodings.items()}
        # Decoding into this type checks what the converters take on trust, and drops the excluded columns.
        self.type: Any = _typed_dict("Row", wires)

    def literals(self, row: Row) -> Row:
        """`row` is of `self.type`, and is changed in place."""
        try:
            for name, convert in self._converters:
                if (value := row[name]) is not None:
                    row[name] = convert(value)
        except (Ambiguous, *MALFORMED) as error:
            raise self._hints.blame(name, error) from None
        return row

    def types(self, row: Row | None) -> dict[str, str | None]:
        return {name: encoding.type for name, encoding in self._encodings.items()}


def _is_text(encoding: Encoding) -> bool:
    return encoding.wire is str and encoding.convert is str


class Undescribed:
    """The columns of messages with no schema, as they turn up."""

    type: Any = Row

    def __init__(self, hints: Hints, exclude: tuple[str, ...]) -> None:
        self._hints, self._exclude = hints, exclude
        self._converters: dict[str, Convert] = {}

    def _encoding(self, name: str) -> Encoding:
        hint = self._hints.of(name)
        return hint.settle(hint.encoding or schemaless.unhinted(self._hints.target_types.get(name)))

    def _learn(self, name: str) -> Convert:
        if len(self._converters) >= _MOST_COLUMNS or len(name) > 256:
            self._converters.clear()
        convert = self._converters[name] = self._encoding(name).checked()
        return convert

    def literals(self, row: Row) -> Row:
        for name in self._exclude:
            row.pop(name, None)
        known = self._converters.get
        try:
            for name, value in row.items():
                if value is not None:
                    row[name] = (known(name) or self._learn(name))(value)
        except (Ambiguous, *MALFORMED) as error:
            raise self._hints.blame(name, error) from None
        return row

    def types(self, row: Row | None) -> dict[str, str | None]:
        return {name: self._encoding(name).type for name in row or () if name not in self._exclude}


Columns = Described | Undescribed
