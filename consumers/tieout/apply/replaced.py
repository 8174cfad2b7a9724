"""Rows that were in the replica before tieout, kept as they were so that a first load can be undone like a repair."""

import contextlib
from collections.abc import Sequence

import msgspec
import psycopg

from tieout.apply.projection import Projection
from tieout.model.messages import Change
from tieout.model.tables import Table
from tieout.pg.catalog import qualified
from tieout.pg.db import Database
from tieout.pg.row_sql import ROW_DIGEST, image_of, live
from tieout.store import registry, repairs, verdicts
from tieout.store.registry import Replica


def begin(db: Database, table: Table) -> int | None:
    """If the replica has rows, keep from now on those that get replaced. Returns the run that undoes it."""
    if not db.value(f"select exists (select from {qualified(table.target)} t where {live(table)})"):
        return None
    registry.mark_unverified(db, table.name, "its replica had rows before set-up")
    return registry.set_load_run(db, table.name, verdicts.next_run(db))


def begin_late(db: Database) -> None:
    """The same for rows that have come since set-up, into a replica that tieout has not written yet."""
    for replica in registry.read(db).values():
        if not (replica.loaded or replica.load_run) and replica.ledger.is_empty(db):
            # A replica that is gone halts its table later, with the remedy.
            with contextlib.suppress(psycopg.ProgrammingError), db.transaction():
                begin(db, replica.spec)


class Replaced:
    """Call `look` before changes are written, and `record` afterwards."""

    def __init__(self, db: Database, replica: Replica, projection: Projection, *, released: bool) -> None:
        """A change that is `released` may be in the ledger already, with its row still untouched."""
        self._db, self._replica, self._projection, self._released = db, replica, projection, released
        self._before: dict[tuple[str, ...], list[str]] = {}  # the row's digest and image

    def look(self, changes: Sequence[Change]) -> None:
        db, replica = self._db, self._replica
        known = zip(changes, replica.ledger.versions(db, [change.key for change in changes]), strict=True)
        keys = [c.key for c, version in known if version is None or (self._released and version == c.version)]
        names = [column.name for column in replica.spec.target.columns if not column.generated]
        rows = self._projection.look(db, keys, f"array[{ROW_DIGEST}, {image_of(names)}::text]") if keys else []
        self._before |= {key: row for key, row in zip(keys, rows, strict=True) if row}

    def record(self) -> None:
        if not (keys := list(self._before)):
            return
        db, replica = self._db, self._replica
        after = zip(keys, self._projection.look(db, keys, ROW_DIGEST), replica.ledger.versions(db, keys), strict=True)
        rows = [
            (msgspec.json.encode(key).decode(), self._before[key][1], version, digest)
            for key, digest, version in after
            if digest != self._before[key][0] and version is not None
        ]
        repairs.add_loaded(db, replica, rows)
