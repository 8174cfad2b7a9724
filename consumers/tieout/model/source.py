"""What tieout needs of a system that has state and no events: a table, a folder of exports, an endpoint."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from tieout.model.messages import Key

# Values are None, text as PostgreSQL reads it, or bool, int, float, Decimal, date, time, datetime, timedelta, UUID,
# bytes, and dict or list for JSON.
Row = Mapping[str, Any]


class Page(Struct):
    """Part of a poll. Nothing is published before a page with a `cursor`, so a poll that fails first has no effect."""

    rows: Sequence[Row] = ()  # they may be unchanged: only those that differ from what was last sent go out
    cursor: Any = None  # JSON, which the next poll gets once Kafka has this page and those before it
    gone: Sequence[Row] = ()  # the key's columns of deleted rows
    whole: bool = False  # the pages since the last cursor hold every row there is, so any other is deleted
    sealed: bool = True  # false if `whole` may have been cut short unnoticed, as a CSV file can be
    lateness: Callable[[Row], float] | None = None  # how many seconds before the previous poll a row was stamped


class Source:
    """Subclass it, give `key` and `columns`, and write `scan`. Without `poll`, each poll is a whole scan.

    Raise `tieout.Retry` while the system is away. Any exception ends a poll or a scan without effect.
    """

    key: Sequence[str] = ()
    columns: Mapping[str, str | None] = {}  # name -> PostgreSQL type, or None to take the replica's

    # tieout sets these two before it scans or polls.
    types: Mapping[str, str] = {}  # the columns that are wanted, as they were set up: name -> type without its size
    cursor: Any = None  # the last that was saved

    def describe(self) -> tuple[Mapping[str, str | None], Sequence[str]]:
        """The columns and the key. Override it to ask the system."""
        return self.columns, self.key

    def scan(self) -> Iterable[Row]:
        """Every row. It must raise if it cannot get them all: a row that it leaves out counts as deleted."""
        raise NotImplementedError

    def poll(self, cursor: Any) -> Iterable[Page]:
        """The rows that may have changed since `cursor`, and all of them if it is None."""
        raise NotImplementedError

    def fetch(self, keys: Sequence[Key]) -> Iterable[Row]:
        """Those of these rows that exist. Without it, reconciliation confirms a difference by a second scan."""
        raise NotImplementedError

    def close(self) -> None: ...

    def has(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Source, method)
