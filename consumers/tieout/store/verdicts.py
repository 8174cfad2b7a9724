"""Reconciliations' dated results."""

from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct, field

from tieout.pg.db import Database

Kind = Literal["missing", "changed", "extra"]
Outcome = Literal["agreed", "repaired", "diverged", "unverified"]

_STORED_KEYS = 200
_STORED_BUCKETS = 2000
_KEPT_RUNS = 1000


class Bucket(Struct):
    """A bucket that holds a confirmed difference. Each pair is source, then replica."""

    by: list[str | None]
    rows: tuple[int, int]
    sums: dict[str, tuple[str, str]]


class Difference(Struct):
    key: list[str]
    kind: Kind
    columns: dict[str, tuple[str | None, str | None]]


class Verdict(Struct):
    run: int
    table: str
    at: datetime
    verdict: Outcome = "unverified"
    summary: str = ""
    complete: bool = True
    covered: str = "all rows"
    touched: bool = False  # it covered only rows that someone else had written, and says nothing of the rest
    left_out: dict[str, str] = field(default_factory=dict)  # the source's columns that were not compared, and why
    seconds: float = 0
    source_rows: int = 0
    replica_rows: int = 0
    differing_buckets: int = 0
    missing: int = 0
    changed: int = 0
    extra: int = 0
    repaired: int = 0
    has_remedy: bool = False  # a plain repair would not do, and its summary says what would
    unconfirmed: int = 0
    notes: list[str] = field(default_factory=list)
    by: tuple[str, ...] = ()
    buckets: list[Bucket] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)

    @property
    def diverged(self) -> int:
        return self.missing + self.changed + self.extra

    @property
    def is_good(self) -> bool:
        return self.verdict in ("agreed", "repaired")


def next_run(db: Database) -> int:
    return int(db.value("select nextval($1)", f"{db.schema}.runs"))


def save(db: Database, verdict: Verdict) -> None:
    stored = msgspec.structs.replace(
        verdict, buckets=verdict.buckets[:_STORED_BUCKETS], differences=verdict.differences[:_STORED_KEYS]
    )
    brief = msgspec.structs.replace(verdict, buckets=[], differences=[])
    db.run(
        "insert into @.verdicts values ($1, $2, $3, $4, $5, $6, $7, $8)",
        *(verdict.run, verdict.table, verdict.verdict, verdict.complete, verdict.at),
        *(msgspec.json.encode(report).decode() for report in (brief, stored)),
        verdict.touched,
    )
    db.run(
        """delete from @.verdicts where table_name = $1 and touched = $3 and run <= (
               select run from @.verdicts where table_name = $1 and touched = $3
               order by run desc offset $2 limit 1)""",
        *(verdict.table, _KEPT_RUNS, verdict.touched),
    )


def latest(db: Database) -> dict[str, Verdict]:
    """Each table's last verdict, without its buckets and keys."""
    last = "select brief from @.verdicts where table_name = name and not touched order by run desc limit 1"
    found = msgspec.convert(
        db.column(f"select brief from @.tables, lateral ({last}) as v where not removed"), list[Verdict]
    )
    return {verdict.table: verdict for verdict in found}


def last(db: Database, table: str) -> Verdict | None:
    brief = db.value(
        "select brief from @.verdicts where table_name = $1 and not touched order by run desc limit 1", table
    )
    return msgspec.convert(brief, Verdict) if brief else None


def last_complete(db: Database, table: str) -> datetime | None:
    at: datetime | None = db.value(
        "select max(at) from @.verdicts where table_name = $1 and complete and verdict <> 'unverified'", table
    )
    return at


def history(db: Database, table: str, limit: int) -> list[Verdict]:
    """A table's last verdicts, oldest first, without their buckets and keys."""
    briefs = db.column("select brief from @.verdicts where table_name = $1 order by run desc limit $2", table, limit)
    return msgspec.convert(briefs[::-1], list[Verdict])


def read(db: Database, table: str, run: int) -> Verdict | None:
    report = db.value("select report from @.verdicts where table_name = $1 and run = $2", table, run)
    return msgspec.convert(report, Verdict | None)
