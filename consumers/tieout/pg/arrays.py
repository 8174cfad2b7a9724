"""Sends a column of values as one array parameter, at the speed of a JSON encoder."""

import re
from collections.abc import Sequence

import msgspec

_encode = msgspec.json.Encoder().encode
_CONTROL = re.compile(rb"\\(u00..|[bfnrt\\])")
_NAMED = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"\\": b"\\\\"}


def array(values: Sequence[object]) -> str:
    """An array literal of strings, numbers, UUIDs, timestamps and None.

    JSON and PostgreSQL quote alike. They differ only in their brackets, and in that JSON escapes control characters.
    """
    return _literal(_encode(values)[1:-1])


def _literal(body: bytes) -> str:
    if b"\\" in body:
        body = _CONTROL.sub(lambda found: _NAMED.get(found[1]) or bytes([int(found[1][1:], 16)]), body)
    return (b"{%b}" % body).decode()


class Transposer:
    """Like `arrays`, for rows that come a few at a time. Columns past `width` are left out."""

    def __init__(self, width: int) -> None:
        self._pieces: list[list[bytes]] = [[] for _ in range(width)]

    def add(self, rows: Sequence[Sequence[object]]) -> None:
        for pieces, column in zip(self._pieces, zip(*rows, strict=True), strict=False):
            pieces.append(_encode(column)[1:-1])

    def arrays(self) -> list[str]:
        return [_literal(b",".join(pieces)) for pieces in self._pieces]


def arrays(rows: Sequence[Sequence[object]], width: int) -> list[str]:
    """One array for each column of `rows`."""
    return [array(column) for column in zip(*rows, strict=True)] if rows else ["{}"] * width


def unnest(types: Sequence[str], names: Sequence[str], first: int = 1) -> str:
    """A select list that turns the arrays in parameters `first`... back into typed rows."""
    pairs = enumerate(zip(types, names, strict=True), first)
    return ", ".join(f"unnest(${number}::text[])::{type} as {name}" for number, (type, name) in pairs)
