"""Polls by a column that rises with each change, without losing what commits late.

The watermark is a moment by the source's own clock, read before the rows are, and held behind any transaction that is
known to be open. A poll reads all that is stamped after the watermark less the overlap. So neither a tie, a row dated
in the future nor our own clock can move it past a change.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

import msgspec
from msgspec import Struct, field

from tieout.capture.row_text import literal
from tieout.config.kinds import PollSettings, TopicSettings
from tieout.model.errors import ConfigError, nearest
from tieout.model.messages import Key
from tieout.model.settings import Settings
from tieout.model.source import Page, Row, Source
from tieout.model.tables import INTEGERS
from tieout.model.times import duration, zone

Bound = datetime | date | int
_LONG_AGO = datetime(1970, 1, 2, tzinfo=UTC)
_LONGEST_OVERLAP = timedelta(days=36_500)
LOWEST = -(1 << 63)
_MOST_MARKS = 200
_UNSTAMPED_ROWS_PER_SECOND = 1000
_ZONED = "timestamp with time zone"
_STAMPS = (_ZONED, "timestamp without time zone")


class Clock(Struct):
    now: datetime
    open: dict[str, datetime | None] = field(default_factory=dict)  # transactions, and when each began if that is known


class _Cursor(Struct):
    by: list[str | None] = field(default_factory=list)  # the settings that give the rest its meaning
    looked: datetime | None = None  # when the last whole poll began
    watermark: datetime | None = None
    # The earliest that each open transaction can have begun: under this name, and under another before it was prepared.
    open: dict[str, tuple[datetime, datetime]] = field(default_factory=dict)
    marks: list[tuple[datetime, int]] = field(default_factory=list)  # the highest number there was at each moment
    rested: datetime | None = None  # when rows without a stamp are next read
    # Of a poll that is under way: what follows once it ends, and the last row that it has published.
    next: "_Cursor | None" = None
    after: list[str] | None = None


class CursorSource(Source):
    """A source with `cursor = "..."`. Subclasses say what time it is, and read rows in order."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, PollSettings.of(settings)
        self.given = settings  # which may be those of another kind of capture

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

    def unstamped(self) -> Iterator[list[Row]]:
        """Pages of the rows whose cursor is NULL, as it is until the first edit in many tables."""
        return iter(())

    def scan(self) -> Iterable[Row]:
        return itertools.chain.from_iterable(self.read(None, None))

    def has(self, method: str) -> bool:
        return super().has(method) and (method != "poll" or self.settings.cursor is not None)

    def chosen(self, columns: Mapping[str, str], primary: Sequence[str]) -> dict[str, str]:
        """The source's columns as `exclude` and `types` leave them. It settles `key` too."""
        settings, place = self.settings, f"[tables.{self.name}]"
        types = (
            {} if isinstance(self.given, TopicSettings) else settings.types
        )  # a topic's `types` say how its messages are encoded
        for setting, names in (("key", settings.key), ("exclude", settings.exclude), ("types", types)):
            for name in names:
                if name not in columns:
                    raise ConfigError(
                        f"`{setting}` of {place} names {name!r}, which is no column.{nearest(name, columns)}"
                    )
        self.key = settings.key or tuple(primary)
        if not self.key:
            raise ConfigError(f'{self.name} has no primary key. Name unique columns in {place}: key = ["..."].')
        if hidden := set(self.key) & set(settings.exclude):
            raise ConfigError(f"{min(hidden)} is in the key of {place}. Remove it from `exclude`.")
        return {name: types.get(name, type) for name, type in columns.items() if name not in settings.exclude}

    def check(self, columns: Iterable[str]) -> None:
        """Refuse a cursor that cannot be followed. `columns` are those of the table that has it."""
        cursor, place = self.settings.cursor, f"[tables.{self.name}]"
        if cursor not in (columns := list(columns)):
            raise ConfigError(
                f"`cursor` of {place} names {cursor!r}, which is no column.{nearest(cursor or '', columns)}"
            )
        type = self.cursor_type()
        if not (self._counts(type) or type in (*_STAMPS, "date")):
            raise ConfigError(f"The cursor of {place} is {type}. Choose a timestamp or a whole number.")
        if not (self._counts(type) or type == _ZONED or self.settings.timezone):
            raise ConfigError(
                f"{cursor} of {place} has no time zone, and a wrong guess would skip rows. "
                'Say which zone its writers use, such as timezone = "Europe/Riga".'
            )

    @staticmethod
    def _counts(type: str) -> bool:
        return type in INTEGERS or type == "numeric"

    def poll(self, cursor: Any) -> Iterator[Page]:
        settings, type = self.settings, self.cursor_type()
        by = [settings.changes, settings.cursor, type, settings.timezone, *self.key]
        saved = msgspec.convert(cursor, _Cursor) if cursor and cursor.get("by") == by else _Cursor(by)
        following = saved.next or self._look(saved, self._counts(type))
        since = self._since(saved, following, type)
        order = list(self.key) if since is None else [settings.cursor or "", *self.key]
        lateness = self._lateness(saved.looked) if saved.looked and type in _STAMPS else None
        progress = msgspec.structs.replace(saved, next=following)
        for rows in self.read(since, saved.after):
            progress.after = [literal(rows[-1][name]) or "" for name in order]
            page = self._current(rows) if settings.changes and since is not None else Page(rows, lateness=lateness)
            page.cursor = msgspec.to_builtins(progress)
            yield page
        now = following.looked or _LONG_AGO
        if since is not None and not settings.changes and (saved.rested or now) <= now:
            count = 0
            for rows in self.unstamped():
                count += len(rows)
                yield Page(rows, msgspec.to_builtins(progress))
            following.rested = (
                now + timedelta(seconds=count // _UNSTAMPED_ROWS_PER_SECOND)
                if count >= _UNSTAMPED_ROWS_PER_SECOND
                else None
            )
        yield Page(cursor=msgspec.to_builtins(following))
        if saved.next:  # that only finished an earlier poll, and whoever asked for this one wants all that there is now
            yield from CursorSource.poll(self, msgspec.to_builtins(following))

    @property
    def _overlap(self) -> timedelta:
        return min(duration(self.settings.overlap), _LONGEST_OVERLAP)

    def _look(self, saved: _Cursor, counts: bool) -> _Cursor:
        highest = self.highest() if counts else None  # first: whoever took a lower number had begun by the clock's time
        clock = self.clock()
        clock.now = clock.now.astimezone(UTC)  # in a zone, sums go by the wall clock
        # One that is new to us began after the last look, or is the prepared end of one that has gone since. That
        # happens once at most: were the start handed on further, a busy source would never let the watermark move.
        new = saved.looked or _LONG_AGO
        former = min([new, *(own for name, (own, _) in saved.open.items() if name not in clock.open)])
        still = {n: (began, began) if began else saved.open.get(n, (new, former)) for n, began in clock.open.items()}
        watermark = min([clock.now, *(earliest for _, earliest in still.values())])
        settled = watermark - self._overlap
        marks = [mark for mark in saved.marks if mark[0] < settled][-1:] + [m for m in saved.marks if m[0] >= settled]
        # Numbers above the highest may be given out again, and if none is left below it they have started again.
        marks = [mark for mark in marks if highest is not None and mark[1] <= highest]
        if highest is not None and (not marks or highest > marks[-1][1]):
            marks = [*marks[:: 1 + (len(marks) > _MOST_MARKS)], (clock.now, highest)]
        return _Cursor(saved.by, clock.now, watermark, still, marks, saved.rested)

    def _since(self, saved: _Cursor, following: _Cursor, type: str) -> Bound | None:
        if saved.watermark is None or following.looked is None:
            return None
        since = min(saved.watermark, following.looked) - self._overlap
        if self._counts(type):  # the settled number itself is read again, since more rows may get it
            settled = [number for moment, number in saved.marks if moment < since]
            return settled[-1] if settled and following.marks and following.marks[-1][1] >= settled[-1] else LOWEST
        since = since.astimezone(UTC).replace(microsecond=0)  # the column may have no fraction
        if type == _ZONED:
            return since
        # When the clocks go back, later rows get earlier stamps.
        local = zone(self.settings.timezone or "UTC")
        since += min(
            moment.astimezone(local).utcoffset() or timedelta() for moment in (since, since + timedelta(hours=2))
        )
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

        named = {key(entry): entry for entry in entries if all(entry[name] is not None for name in self.key)}
        rows = list(self.fetch(list(named)))
        found = set(map(key, rows))
        gone = [name for name in named if name not in found]
        if not found <= named.keys():  # the two tables spell keys differently, as with 1.0 and 1.00
            gone = [name for name in gone if not list(self.fetch([name]))]
        return Page(rows, gone=[named[name] for name in gone])
