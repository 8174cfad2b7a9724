"""Python's values as PostgreSQL text literals."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from operator import itemgetter
from typing import Any

import msgspec

from tieout.model.errors import TieoutError
from tieout.model.source import Row

Literals = tuple[str | None, ...]

_json = msgspec.json.Encoder(decimal_format="number").encode
_CHUNK_BYTES = 6_000_000
_TEXT = {str, type(None)}
_WRITERS: dict[type, Callable[[Any], str]] = {
    bool: lambda value: "t" if value else "f",
    Decimal: lambda value: f"{value:f}",
    datetime: lambda value: value.isoformat(" "),
    date: date.isoformat,
    time: time.isoformat,
    timedelta: lambda value: f"{value.days * 86400 + value.seconds} seconds {value.microseconds} microseconds",
    bytes: lambda value: "\\x" + value.hex(),
    bytearray: lambda value: "\\x" + value.hex(),
    memoryview: lambda value: "\\x" + value.hex(),
    dict: lambda value: _json(value).decode(),
    list: lambda value: _json(value).decode(),
}


def literal(value: Any) -> str | None:
    return None if value is None else _WRITERS.get(type(value), str)(value)


def chunked(rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
    """Chunks start small and grow, up to `size` rows or a few megabytes."""
    rows, limit = iter(rows), 100
    while chunk := list(itertools.islice(rows, limit)):
        yield chunk
        sample = chunk[:: len(chunk) // 10 + 1]
        width = sum(len(value) for row in sample for value in row.values() if isinstance(value, str | bytes))
        limit = max(1, min(size, limit * 10, _CHUNK_BYTES * len(sample) // (width + 1)))


def tuples(rows: Sequence[Row], names: Sequence[str]) -> list[Literals]:
    """These columns of each row. A column is converted as a whole, and one that is text already costs nothing."""
    try:
        columns = [list(map(itemgetter(name), rows)) for name in names]
    except KeyError as error:
        raise TieoutError(
            f"A row has no column {error}. If the source has dropped or renamed it, do the same to the replica "
            "and run: tieout setup"
        ) from None
    return list(zip(*(c if set(map(type, c)) <= _TEXT else map(literal, c) for c in columns), strict=True))
