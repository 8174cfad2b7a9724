"""A replicated table: what the user asked for, what both databases hold, and how one maps to the other."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Literal

from msgspec import Struct, field

INTEGERS = {"smallint", "integer", "bigint"}
NUMBERS = INTEGERS | {"numeric", "real", "double precision"}
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def duration(text: str) -> timedelta:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(ms|s|m|h|d|w)", text.strip().lower())
    if not found:
        raise ValueError(f'{text!r} is not a duration. Write a number and a unit, such as "30s", "5m", "12h" or "7d"')
    return timedelta(seconds=float(found[1]) * _UNITS[found[2]])


class Buckets(Struct, frozen=True):
    """`reconcile = { ... }` of a table. Columns go by their names in the target."""

    by: tuple[str, ...] = ()
    sum: tuple[str, ...] = ()
    lookback: str | None = None
    date: str | None = None  # the column that the lookback applies to; by default the first date in `by`

    def __post_init__(self) -> None:
        if self.lookback:
            duration(self.lookback)


class Settings(Struct, frozen=True):
    """A `[tables.NAME]` section."""

    capture: Literal["trigger", "wal"] = "trigger"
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

    def __post_init__(self) -> None:
        if self.topic is not None and (
            self.capture != "trigger" or not re.fullmatch(r"[\w.-]{1,249}", self.topic, re.ASCII)
        ):
            raise ValueError("`topic` must be a topic's name, and leaves nothing to `capture`")

    @property
    def kind(self) -> Literal["trigger", "wal", "topic"]:
        return "topic" if self.topic else self.capture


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
    origin: Literal["catalog", "messages", "replica"] = "catalog"  # the last two where there is no source to ask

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
        return self.mapping, self.settings.where, self.settings.mark_deleted, str(self.target)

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
