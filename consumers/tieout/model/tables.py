"""A replicated table: what the user asked for, what both databases hold, and how one maps to the other."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from tieout.model.settings import Settings

INTEGERS = {"smallint", "integer", "bigint"}
NUMBERS = INTEGERS | {"numeric", "real", "double precision"}
_MOST_HARMED = 10_000  # A repair that would delete or overwrite more rows than this must ask, however large the table.
# The way back to a polled side has an empty table in place of a replica. Its name starts with this.
PLACEHOLDER_PREFIX = "to_"


def is_mass_change(harmed: int, rows: int) -> bool:
    """Whether so many of a table's rows would be deleted or overwritten that the source is more likely to be wrong."""
    return harmed > min(max(rows / 4, 2), _MOST_HARMED) or harmed == rows > 1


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
        return (
            self.target.name.removeprefix(PLACEHOLDER_PREFIX)
            if self.settings.pushes
            else self.settings.target or self.name
        )

    @property
    def theirs(self) -> dict[str, str]:
        """The replica's columns that it owns, with their names in the source. Only a new row takes their values."""
        return {self.settings.target_name(name): name for name in self.settings.owned("target")}

    def is_reshaped_from(self, old: "Table") -> bool:
        """Whether a change that was made for `old` may lack columns."""
        return (old.mapping, old.source.names) != (self.mapping, self.source.names)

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
