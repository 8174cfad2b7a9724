"""Polls by a column that rises with each change, without losing what commits late.

The watermark is a moment by the source's own clock, read before the rows are, and held behind any transaction that is
known to be open. A poll reads all that is stamped after the watermark less the overlap. So neither a tie, a row dated
in the future nor our own clock can move it past a change.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

import msgspec
from msgspec import Struct, field

from tieout.errors import ConfigError, nearest
from tieout.source import Key, Page, Row, Source
from tieout.sources.literals import literal
from tieout.tables import INTEGERS, Settings, duration, zone

Bound = datetime | date | int
_LONG_AGO = datetime(1970, 1, 2, tzinfo=UTC)
_MOST_MARKS = 200


class Clock(Struct):
    now: datetime
    open: dict[str, datetime | None] = field(default_factory=dict)  # transactions, and when each began if that is known


class _Cursor(Struct):
    looked: datetime | None = None  # when the last whole poll began
    watermark: datetime | None = None
    open: dict[str, datetime] = field(default_factory=dict)  # the earliest that each open transaction can have begun
    marks: list[tuple[datetime, int]] = field(default_factory=list)  # the highest number there was at each moment
    # Of a poll that is under way: what follows once it ends, and the last row that it has published.
    next: "_Cursor | None" = None
    after: list[str] | None = None


class CursorSource(Source):
    """A source with `cursor = "..."`. Subclasses say what time it is, and read rows in order."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings

    def clock(self) -> Clock:
        raise NotImplementedError

    def cursor_type(self) -> str:
        """The PostgreSQL type of the cursor's column, without its size."""
        raise NotImplementedError

    def highest(self) -> int | None:
        """The greatest value in the cursor's column, if that is a number."""
        raise NotImplementedError

    def read(self, since: Bound | None, after: Sequence[str] | None) -> Iterator[list[Row]]:
        """Rows in pages of bounded size, past the one whose ordering columns are `after`.

        With `since`, those whose cursor is at least that, from the change table if there is one, ordered by cursor
        and key. Without, all of the table, ordered by key.
        """
        raise NotImplementedError

    def scan(self) -> Iterable[Row]:
        return itertools.chain.from_iterable(self.read(None, None))

    def has(self, method: str) -> bool:
        return super().has(method) and (method != "poll" or self.settings.cursor is not None)

    def check(self, columns: Iterable[str]) -> None:
        """Refuse a cursor that cannot be followed. `columns` are those of the table that has it."""
        cursor, place = self.settings.cursor, f"[tables.{self.name}]"
        if cursor not in (columns := list(columns)):
            raise ConfigError(
                f"`cursor` of {place} names {cursor!r}, which is no column.{nearest(cursor or '', columns)}"
            )
        type = self.cursor_type()
        if not (self._counts(type) or type.startswith(("timestamp", "date"))):
            raise ConfigError(f"The cursor of {place} is {type}. Choose a timestamp or a whole number.")
        if not (self._counts(type) or type == "timestamp with time zone" or self.settings.timezone):
            raise ConfigError(
                f"{cursor} of {place} has no time zone, and a wrong guess would skip rows. "
                'Say which zone its writers use, such as timezone = "Europe/Riga".'
            )

    @staticmethod
    def _counts(type: str) -> bool:
        return type in INTEGERS or type == "numeric"

    def poll(self, cursor: Any) -> Iterator[Page]:
        saved, type = msgspec.convert(cursor or {}, _Cursor), self.cursor_type()
        following = saved.next or self._look(saved, self._counts(type))
        since = self._since(saved, following, type)
        order = list(self.key) if since is None else [self.settings.cursor or "", *self.key]
        lateness = self._lateness(saved.looked) if saved.looked and type.startswith("timestamp") else None
        for rows in self.read(since, saved.after):
            after = [literal(rows[-1][name]) or "" for name in order]
            page = self._current(rows) if self.settings.changes and since is not None else Page(rows, lateness=lateness)
            page.cursor = msgspec.to_builtins(msgspec.structs.replace(saved, next=following, after=after))
            yield page
        yield Page(cursor=msgspec.to_builtins(following))

    def _look(self, saved: _Cursor, counts: bool) -> _Cursor:
        highest = self.highest() if counts else None  # first: whoever took a lower number had begun by the clock's time
        clock = self.clock()
        # One that we have not seen before began after the last look, or is the prepared end of one that was open then.
        unknown = saved.watermark or _LONG_AGO
        still = {name: began or saved.open.get(name, unknown) for name, began in clock.open.items()}
        watermark = min([clock.now, *still.values()])
        settled = watermark - duration(self.settings.overlap)
        marks = [mark for mark in saved.marks if mark[0] <= settled][-1:] + [m for m in saved.marks if m[0] > settled]
        if highest is not None and (not marks or highest > marks[-1][1]):
            marks = [*marks[:: 1 + (len(marks) > _MOST_MARKS)], (clock.now, highest)]
        elif marks and highest is not None and highest < marks[0][1]:  # the numbers have started again
            marks = [(clock.now, highest)]
        return _Cursor(clock.now, watermark, still, marks)

    def _since(self, saved: _Cursor, following: _Cursor, type: str) -> Bound | None:
        if saved.watermark is None or following.looked is None:
            return None
        since = min(saved.watermark, following.looked) - duration(self.settings.overlap)
        if self._counts(type):
            settled = [number for moment, number in saved.marks if moment <= since]
            rewound = settled and following.marks and following.marks[-1][1] < settled[-1]
            return settled[-1] + 1 if settled and not rewound else -(1 << 63)
        if type == "timestamp with time zone":
            return since
        # When the clocks go back, later rows get earlier stamps.
        local = zone(self.settings.timezone or "UTC")
        moments = (since, min(since + timedelta(days=1), following.looked + timedelta(hours=2)))
        since += min(moment.astimezone(local).utcoffset() or timedelta() for moment in moments)
        return since.date() if type == "date" else since.replace(tzinfo=None)

    def _lateness(self, looked: datetime) -> Any:
        column, local = self.settings.cursor or "", zone(self.settings.timezone or "UTC")

        def seconds(row: Row) -> float:
            try:
                stamp = datetime.fromisoformat(literal(row[column]) or "")
            except ValueError:  # infinity, for one
                return 0
            return (looked - (stamp if stamp.tzinfo else stamp.replace(tzinfo=local, fold=1))).total_seconds()

        return seconds

    def _current(self, entries: list[Row]) -> Page:
        """A change table says which keys to look at. The table itself says what they are now."""

        def key(row: Row) -> Key:
            return tuple(literal(row[name]) or "" for name in self.key)

        named = {key(entry): entry for entry in entries}
        rows = list(self.fetch(list(named)))
        for row in rows:
            named.pop(key(row), None)
        return Page(rows, gone=list(named.values()))
