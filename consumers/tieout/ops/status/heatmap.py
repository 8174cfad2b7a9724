"""Stored verdicts, laid out for reading: buckets as a grid, and the keys of one bucket."""

import contextlib
from collections import defaultdict
from datetime import date, timedelta
from decimal import Decimal

from msgspec import Struct

from tieout.capture import declared
from tieout.ops.status.report import TableStatus
from tieout.pg.arrays import arrays
from tieout.pg.db import Database, reader_of
from tieout.pipeline.direction import Direction
from tieout.reconcile import sides
from tieout.store import registry, touches, verdicts
from tieout.store.verdicts import Bucket, Difference, Verdict

_MOST_COLUMNS = 31
_MOST_ROWS = 40
_FEWEST_DAYS = 7


class Cell(Struct):
    """Each figure is the replica's, less the source's. Both can be 0 while other values differ."""

    rows: int = 0
    amount: Decimal = Decimal(0)


class Grid(Struct):
    """The first column of `by` runs across, and the second down. Any further ones are added up."""

    across: list[str | None]
    down: list[tuple[str | None, ...]]
    cells: dict[tuple[str | None, ...], Cell]
    measure: str | None  # the sum that `amount` is of
    hidden: int  # differing buckets that it does not show


def tables(db: Database, runs: int) -> list[tuple[TableStatus, list[Verdict]]]:
    """Each table, with its last few verdicts."""
    touched, latest = touches.summarise(db), verdicts.latest(db)
    return [
        (TableStatus.of(replica, latest.get(name), touched.get(name)), verdicts.history(db, name, runs))
        for name, replica in registry.read(db).items()
        if not replica.spec.settings.pushes
    ]


def gap(bucket: Bucket, measure: str) -> Decimal:
    source, replica = (Decimal(total) for total in bucket.sums[measure])
    return replica - source if source.is_finite() and replica.is_finite() else Decimal(0)


def grid(verdict: Verdict) -> Grid | None:
    if not (verdict.by and verdict.buckets):
        return None
    measure = next(iter(verdict.buckets[0].sums), None)
    cells: dict[tuple[str | None, ...], Cell] = defaultdict(Cell)
    for bucket in verdict.buckets:
        cell = cells[tuple(bucket.by[:2])]
        cell.rows += bucket.rows[1] - bucket.rows[0]
        cell.amount += gap(bucket, measure) if measure else 0
    across = _days_filled(sorted({at[0] for at in cells}, key=_natural)[-_MOST_COLUMNS:], verdict.at.date())
    down = sorted({at[1:] for at in cells if at[0] in across}, key=lambda at: list(map(_natural, at)))[:_MOST_ROWS]
    shown = sum(bucket.by[0] in across and tuple(bucket.by[1:2]) in down for bucket in verdict.buckets)
    return Grid(across, down, dict(cells), measure, verdict.differing_buckets - shown)


def _natural(label: str | None) -> tuple[int, str]:
    return len(label) if label and label.isdecimal() else 0, label or ""


def _days_filled(labels: list[str | None], today: date) -> list[str | None]:
    """Only differing buckets are stored, so the days between them are put back, where they fit."""
    with contextlib.suppress(ValueError, OverflowError):
        days = [date.fromisoformat(label or "") for label in labels]
        if [day.isoformat() for day in days] == labels and (days[-1] - days[0]).days < _MOST_COLUMNS:
            last = max(days[-1], today) if (today - days[0]).days < _MOST_COLUMNS else days[-1]
            count = max((last - days[0]).days + 1, _FEWEST_DAYS)
            return [(last - timedelta(back)).isoformat() for back in reversed(range(count))]
    return labels


def in_bucket(direction: Direction, target: Database, verdict: Verdict, label: list[str | None]) -> list[Difference]:
    """Those of its stored keys whose row, on either side, is now in a bucket that starts with this label."""
    keys, inside = [one.key for one in verdict.differences], set()
    if not keys:
        return []
    table = registry.require(target, verdict.table).spec
    readable = table.source.origin == "catalog"  # any other kind of source is not asked
    with reader_of(direction.config) if readable else contextlib.nullcontext(target) as source:
        table = declared.table(direction, source, target, table) if readable else table
        for side in sides.both(table, source, target, 0)[0 if readable else 1 :]:
            by = [f"{side.values[name].sql}::text" for name in verdict.by[: len(label)] if name in side.values]
            found = side.db.column(side.by_keys(f"array[{', '.join(by)}]::text[]"), *arrays(keys, len(side.key)))
            inside |= {place for place, theirs in enumerate(found) if theirs == label}
    if not readable:  # and so a row that only it has may be in any bucket
        inside |= {place for place, one in enumerate(verdict.differences) if one.kind == "missing"}
    return [verdict.differences[place] for place in sorted(inside)]
