"""Reads a database whose encoding lets in bytes that have no UTF-8 form.

PostgreSQL fails a whole statement for one such byte. So their text is fetched as bytes, and decoded here.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tieout.model import flaws
from tieout.pg.db import Database, quote, quote_all
from tieout.pg.row_sql import printed

_TAIL = r"[\x80-\xbf]"
_UTF8 = (
    rf"^(?:[\x01-\x7f]|[\xc2-\xdf]{_TAIL}|(?:\xe0[\xa0-\xbf]|\xed[\x80-\x9f]|[\xe1-\xec\xee\xef]{_TAIL}"
    rf"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3]{_TAIL}|\xf4[\x80-\x8f]){_TAIL}){_TAIL})*$"
)
_PARAMETER = re.compile(r'"[^"]*"|\$(\d+)')


class Charset:
    """This one is for an encoding that has no such bytes, and it changes nothing. `sql` is an expression of text."""

    has_gaps = False

    def fits(self, sql: str) -> str:
        return "true"

    def shown(self, sql: str) -> str:
        """For people: a text that does not fit has octal escapes."""
        return sql

    def exact(self, sql: str) -> str:
        """What to select for `decode`."""
        return sql

    def decode(self, value: Any) -> Any:
        return value

    def columns(self, names: Sequence[str]) -> str:
        """What to select for `literals`."""
        return quote_all(names)

    def literals(self, db: Database, select: str, parameters: Sequence[str | None] | None) -> Iterator[Any]:
        """Rows of text literals."""
        return db.literals().stream(db.text(select), parameters or None, size=100)


class _WithGaps(Charset):
    has_gaps = True

    def __init__(self, codec: str, test: str) -> None:
        self._codec, self._test = codec, test

    def fits(self, sql: str) -> str:
        return f'(({sql}) collate "C" {self._test}) is not false'

    def shown(self, sql: str) -> str:
        return f"case when {self.fits(sql)} then {sql} else encode({self.exact(sql)}, 'escape') end"

    def exact(self, sql: str) -> str:
        return f"convert_to({sql}, 'SQL_ASCII')"  # which converts nothing

    def decode(self, value: Any) -> Any:
        return value.decode(self._codec, flaws.MARKING) if type(value) is bytes else value

    def columns(self, names: Sequence[str]) -> str:
        return ", ".join(self.exact(printed(quote(name))) for name in names)

    def literals(self, db: Database, select: str, parameters: Sequence[str | None] | None) -> Iterator[Any]:
        if parameters and any("\0" in (text or "") for text in parameters):  # no parameter can carry such a byte back
            given = list(map(_constant, parameters))
            select = _PARAMETER.sub(lambda found: given[int(found[1]) - 1] if found[1] else found[0], select)
            parameters = None
        return (tuple(map(self.decode, row)) for row in db.stream(select, *(parameters or ())))


def _constant(text: str | None) -> str:
    return "null" if text is None else "E'" + flaws.spelled(text.replace("\\", "\\\\").replace("'", "''")) + "'"


def charset_of(db: Database) -> Charset:
    return _named(db.conn.info.parameter_status("server_encoding") or "")


@functools.cache
def _named(encoding: str) -> Charset:
    if encoding == "SQL_ASCII":
        return _WithGaps("utf-8", f"~ '{_UTF8}'")
    if encoding.startswith(("WIN", "LATIN", "ISO")):  # Python's tables for these are the same as PostgreSQL's
        codec = encoding.replace("WIN", "cp")
        if gaps := "".join(rf"\x{byte:x}" for byte in range(128, 256) if not bytes([byte]).decode(codec, "ignore")):
            return _WithGaps(codec, f"!~ '[{gaps}]'")
    return Charset()
