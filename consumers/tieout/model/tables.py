"""A replicated table: what the user asked for, what both databases hold, and how one maps to the other."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
from msgspec import Meta, Struct, field

INTEGERS = {"smallint", "integer", "bigint"}
NUMBERS = INTEGERS | {"numeric", "real", "double precision"}
_MOST_HARMED = 10_000  # rows that one repair may delete or overwrite unasked, however large the table
OUTLINE = "to_"  # starts the name of the empty table that stands for a polled side, on the way back to it
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def duration(text: str) -> timedelta:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(ms|s|m|h|d|w)", text.strip().lower())
    if not found:
        raise ValueError(f'{text!r} is not a duration. Write a number and a unit, such as "30s", "5m", "12h" or "7d"')
    return timedelta(seconds=float(found[1]) * _UNITS[found[2]])


def is_mass_change(harmed: int, rows: int) -> bool:
    """Whether so many of a table's rows would be deleted or overwritten that the source is more likely to be wrong."""
    return harmed > min(max(rows / 4, 2), _MOST_HARMED) or harmed == rows > 1


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f'{name!r} is not a time zone. Use a name such as "Europe/Riga"') from None


class Buckets(Struct, frozen=True):
    """`reconcile = { ... }` of a table. Columns go by their names in the target."""

    by: tuple[str, ...] = ()
    sum: tuple[str, ...] = ()
    lookback: str | None = None
    date: str | None = None  # the column that the lookback applies to; by default the first date in `by`
    tolerance: Annotated[float, Meta(ge=0)] = 0  # for numbers with a fraction
    every: str | None = None  # a schedule of its own, or "never"
    repair: bool | None = None  # whether scheduled runs repair

    def __post_init__(self) -> None:
        for interval in (self.lookback, self.every != "never" and self.every):
            if interval:
                duration(interval)


class Owners(Struct, frozen=True):
    """`owners = { ... }` of a table that both sides write."""

    rows: Literal["source", "target"]  # the side that creates and deletes
    source: tuple[str, ...] = ()
    target: tuple[str, ...] = ()


class Files(Struct, frozen=True):
    """`file = { ... }` of a table that comes as exports."""

    snapshots: str | None = None  # a pattern, from the folder of tieout.toml
    increments: str | None = None
    deleted: str | None = None  # the column that flags a deleted row
    order: Literal["name", "modified"] = "name"
    settle: str = "2s"  # how long a file must have stood still
    encoding: str = "utf-8-sig"
    separator: Annotated[str, Meta(pattern=r'^[^\w"\r\n ]$')] | None = None
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["dmy", "mdy", "ymd"] | None = None
    nulls: tuple[str, ...] = ()
    trim: bool = True
    totals: tuple[str, ...] = ("total", "totals", "subtotal", "grand total", "sum", "summe", "gesamt", "итого", "всего")

    def __post_init__(self) -> None:
        duration(self.settle)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f'{self.encoding!r} is not an encoding. Use a name such as "cp1251"') from None


_POLLING = dict.fromkeys(("cursor", "changes", "interval", "expect", "source", "entity")) | {
    "overlap": "5m",
    "file": Files(),
}


class Settings(Struct, frozen=True):
    """A `[tables.NAME]` section."""

    capture: Literal["trigger", "wal", "poll", "file", "odata"] = "trigger"
    topic: str | None = None
    types: dict[str, str] = field(default_factory=dict)
    target: str | None = None
    key: tuple[str, ...] = ()
    columns: dict[str, str] = field(default_factory=dict)
    exclude: tuple[str, ...] = ()
    where: str | None = None
    mark_deleted: str | None = None
    enums: dict[str, tuple[str, ...]] = field(default_factory=dict)
    reconcile: Buckets = Buckets()
    # Of a table that both sides write.
    owners: Owners | None = None
    round: dict[str, Annotated[int, Meta(ge=0, le=30)]] = field(default_factory=dict)
    sink: str | None = None
    # Of a table that is polled.
    cursor: str | None = None
    overlap: str = "5m"
    timezone: str | None = None
    changes: str | None = None  # a change table that has the cursor and the key's columns
    interval: str | None = None
    expect: str | None = None  # the longest that it goes without news
    source: str | None = None  # "module:Class", a `tieout.Source`
    entity: str | None = None  # OData's name for it
    file: Files = Files()

    def __post_init__(self) -> None:
        if self.topic is not None and (
            self.capture != "trigger" or not re.fullmatch(r"[\w.-]{1,249}", self.topic, re.ASCII)
        ):
            raise ValueError("`topic` must be a topic's name, and leaves nothing to `capture`")
        for interval in filter(None, (self.overlap, self.interval, self.expect)):
            duration(interval)
        if self.timezone:
            zone(self.timezone)
        for name, value in msgspec.structs.asdict(self).items():
            if name in _POLLING and value != _POLLING[name] and self.kind != "poll":
                raise ValueError(f'`{name}` is for a polled table. Set capture = "poll", or remove it')
        if self.changes and not self.cursor:
            raise ValueError("`changes` needs `cursor`, the column that orders the change table")
        if self.owners:
            self._check_sharing()
        elif self.round or self.sink:
            raise ValueError("`round` and `sink` are for a table that both sides write. Give it `owners`")

    def _check_sharing(self) -> None:
        if self.kind not in ("trigger", "poll") or self.where or self.mark_deleted:
            raise ValueError("A table with `owners` takes triggers or polling, and no `where` or `mark_deleted`")
        if self.kind == "poll" and not self.sink:
            raise ValueError("A polled side cannot be written to. Name the `sink` that takes the target's changes")
        if twice := set(self.owned("source")) & set(self.owned("target")):
            raise ValueError(f"{min(twice)} has two owners. List it under `source` or under `target`, not both")
        for name in self.round:
            if self.source_name(name, "source") not in (*self.owned("source"), *self.owned("target")):
                raise ValueError(f"`round` names {name!r}, which `owners` does not. Give it an owner")

    def source_name(self, name: str, side: str) -> str:
        """A shared field may go by either of its names. Where that is ambiguous, it is `side`'s."""
        return name if side == "source" and name in self.columns.values() else self.columns.get(name, name)

    def target_name(self, source_column: str) -> str:
        return next((name for name, origin in self.columns.items() if origin == source_column), source_column)

    def owned(self, side: Literal["source", "target"]) -> list[str]:
        """The fields that a side owns, by their names in the source."""
        return [self.source_name(name, side) for name in getattr(self.owners, side, ())]

    @property
    def digits(self) -> dict[str, int]:
        """`round`, by the source's names."""
        return {self.source_name(name, "source"): digits for name, digits in self.round.items()}

    @property
    def pushes(self) -> bool:
        """Whether this is the way back to a polled side, which has a sink in place of a replica."""
        return self.sink is not None and self.kind == "trigger"

    @property
    def poll_interval(self) -> timedelta:
        """A whole scan is the only way to poll where there is no cursor, and it is not cheap."""
        usual = (
            "5s" if self.capture == "file" else "1m" if not self.cursor else "10s" if self.capture == "odata" else "1s"
        )
        return duration(self.interval or usual)

    def silences(self, replica: "Shape") -> bool:
        """Whether our writes must turn the replica's triggers and foreign keys off, at least for the first load."""
        return replica.has_foreign_keys if self.owners else replica.has_triggers

    @property
    def is_captured(self) -> bool:
        """Whether we have put something in the source for it."""
        return self.kind in ("trigger", "wal")

    @property
    def makes_rows(self) -> bool:
        return self.owners is None or self.owners.rows == "source"

    @property
    def kind(self) -> Literal["trigger", "wal", "topic", "poll"]:
        """How its changes reach Kafka."""
        if self.topic:
            return "topic"
        return "trigger" if self.capture == "trigger" else "wal" if self.capture == "wal" else "poll"


class Column(Struct, frozen=True):
    name: str
    number: int  # stays the same when the column is renamed
    type: str  # as declared
    sized: str  # with domains resolved: numeric(12,2)
    base: str  # and without its size: numeric
    category: str  # pg_type.typcategory
    builtin: bool
    collation: str | None
    nullable: bool
    has_default: bool
    generated: bool
    always_identity: bool

    @property
    def portable(self) -> str:
        """A type that holds this column's values in any database."""
        return self.base if self.builtin else "text"


class Shape(Struct, frozen=True):
    """One table, as its database's catalog describes it."""

    schema: str
    name: str
    columns: tuple[Column, ...]
    has_foreign_keys: bool = False
    key_order: tuple[
        str, ...
    ] = ()  # the key's columns in the order of its index, which is the only cheap order to page in
    origin: Literal["catalog", "source", "messages", "replica"] = (
        "catalog"  # "source" is a `Source`; the last two, none
    )
    is_view: bool = False
    has_triggers: bool = False  # counting those that enforce foreign keys, and not those that are enabled ALWAYS

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)


class Table(Struct, frozen=True):
    name: str
    settings: Settings
    source: Shape  # without the excluded columns
    target: Shape
    key: tuple[str, ...]  # in the source
    target_key: tuple[str, ...]
    mapping: dict[str, str]  # target column -> source column or SQL expression
    former_names: dict[str, str] = field(default_factory=dict)  # of renamed source columns: old -> present
    # A change up to this version (for a log, this source time in milliseconds) is older than these columns.
    shaped_at: int = 0
    shares_replica: bool = False  # the replica's rows whose keys `where` leaves out are another pipeline's

    @property
    def key_columns(self) -> list[Column]:
        return [self.source.column(name) for name in self.key]

    @property
    def unmapped(self) -> list[str]:
        """Source columns that the ledger keeps and the replica does not use."""
        used = self.inputs(list(self.mapping))
        return [name for name in self.source.names if name not in used]

    @property
    def recipe(self) -> object:
        """All that decides what the replica makes of an image."""
        return self.mapping, self.settings.where, self.settings.mark_deleted, str(self.target), self.settings.owners

    @property
    def filters_by_key(self) -> bool:
        """Whether it has a `where` that reads nothing but the key."""
        return bool(self.settings.where) and set(self.inputs([])) <= set(self.key)

    @property
    def has_source(self) -> bool:
        """Whether there is anything to compare it with."""
        return self.source.origin in ("catalog", "source") and not self.settings.pushes

    @property
    def is_plain_table(self) -> bool:
        """Whether its source is a PostgreSQL table, on which our SQL can run."""
        return self.source.origin == "catalog" and not self.source.is_view

    @property
    def compares_rows(self) -> bool:
        """Whether a row that only one side has is this direction's to report."""
        return self.settings.makes_rows or self.settings.sink is not None

    @property
    def name_across(self) -> str:
        """What the other direction's pipeline calls this table."""
        return self.target.name.removeprefix(OUTLINE) if self.settings.pushes else self.settings.target or self.name

    @property
    def theirs(self) -> dict[str, str]:
        """The replica's columns that it owns, with their names in the source. Only a new row takes their values."""
        return {self.settings.target_name(name): name for name in self.settings.owned("target")}

    def is_plain(self, target_column: str) -> bool:
        return self.mapping[target_column] in self.source.names

    def inputs(self, target_columns: Sequence[str]) -> list[str]:
        """The source columns that it takes to filter a row and to compute these target columns."""
        plain = {self.mapping[name] for name in target_columns if self.is_plain(name)}
        sql = " ".join([self.settings.where or "", *(self.mapping[n] for n in target_columns if not self.is_plain(n))])
        return [
            name
            for name in self.source.names
            if name in plain or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.IGNORECASE)
        ]
