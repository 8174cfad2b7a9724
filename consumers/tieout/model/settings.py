"""What tieout.toml says about one table, whatever its kind of capture."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

from tieout.model.times import duration, zone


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


class Settings(Struct, frozen=True):
    """A `[tables.NAME]` section. Each kind of capture has a subclass, which adds its own keys."""

    version_type: ClassVar[str] = "numeric"  # of its versions in the ledger. A log's are wider than 64 bits
    installs: ClassVar[bool] = False  # it needs our schema in a PostgreSQL source
    can_be_two_way: ClassVar[bool] = False

    capture: str = "trigger"
    timezone: str | None = None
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

    def __post_init__(self) -> None:
        if self.timezone:
            zone(self.timezone)
        if self.owners:
            self._check_sharing()
        elif self.round or self.sink:
            raise ValueError("`round` and `sink` are for a table that both sides write. Give it `owners`")

    def _check_sharing(self) -> None:
        if not self.can_be_two_way or self.where or self.mark_deleted:
            raise ValueError("A table with `owners` takes triggers or polling, and no `where` or `mark_deleted`")
        if not (self.installs or self.sink):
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
        return self.sink is not None and self.installs

    @property
    def has_own_source(self) -> bool:
        """Whether its rows come from somewhere other than source.dsn."""
        return False

    @property
    def what_is_captured(self) -> tuple[object, ...]:
        """If this changes, only set-up can follow."""
        return self.capture, self.key, self.exclude, self.owners

    @property
    def makes_rows(self) -> bool:
        return self.owners is None or self.owners.rows == "source"
