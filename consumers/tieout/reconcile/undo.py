"""Puts back the rows that a repair or a first load replaced, unless they have changed since."""

from datetime import UTC, datetime
from uuid import UUID

import msgspec
from msgspec import Struct

from tieout.apply.applier import Applier
from tieout.apply.cut_over import CutOverWriter
from tieout.apply.transaction import Transaction
from tieout.apply.writer import ReplicaWriter
from tieout.config.kinds import TriggerSettings
from tieout.model.errors import ConfigError, Referenced, TieoutError, counted
from tieout.model.messages import NO_IMAGE, Change
from tieout.model.settings import Owners
from tieout.model.tables import Table
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.store import registry, repairs, state, verdicts
from tieout.store.ledger import Guard
from tieout.store.registry import Replica
from tieout.store.verdicts import Verdict


class Undone(Struct):
    table: str
    restored: int
    left: int  # they have changed since the repair


def undoable(db: Database, run: int) -> dict[str, int]:
    """By table, how many rows the run replaced."""
    state.read(db)
    if not (counts := repairs.counts(db, run)):
        runs = repairs.latest_runs(db)
        remedy = f"The latest runs with repairs: {', '.join(map(str, runs))}." if runs else "No run has any."
        raise ConfigError(f"Run {run} has no repairs to undo. {remedy}")
    return counts


def undo(direction: Direction, run: int) -> list[Undone]:
    with Applier(direction) as applier:
        return [_undo_table(applier, run, name, count) for name, count in undoable(applier.db, run).items()]


def _undo_table(applier: Applier, run: int, name: str, count: int) -> Undone:
    registry.require_applying(applier.db, name)
    done: list[int] = []
    restored = after = 0

    def work(tx: Transaction) -> None:
        applier.lock(tx, [name], [name])
        done[:] = _restore(applier, tx, name, run, after)

    with applier.db.locked(f"reconcile {name}"):
        while applier.transact("repair", work) and done:
            restored, after = restored + len(done), done[-1]
        if restored:
            with applier.db.transaction():
                summary = f"The repair of {counted(restored, 'row')} by run {run} was undone."
                verdicts.save(
                    applier.db, Verdict(verdicts.next_run(applier.db), name, datetime.now(UTC), "diverged", summary)
                )
    return Undone(name, restored, count - restored)


def _restore(applier: Applier, tx: Transaction, name: str, run: int, after: int) -> list[int]:
    replica, projection = applier.replicas[name], applier.projections[name]
    if not (rows := repairs.undoable(tx.db, replica, run, after)):
        return []

    def change(key: list[str], image: str | None, version: int = 0, event_id: UUID | None = None) -> Change:
        return Change(
            1, "change", replica.name, tuple(key), version, event_id, msgspec.Raw(image.encode()) if image else NO_IMAGE
        )

    try:
        projection.refuse_cascade(tx.db, [key for _, key, row, *_ in rows if row is None])
    except Referenced as error:
        raise TieoutError(f"{error}, and undo again.") from None
    verbatim = _verbatim(replica, projection.has_triggers)
    writer = CutOverWriter if replica.cut_at else ReplicaWriter
    writer(applier.direction, tx, verbatim, type(projection)(verbatim)).reproject(
        [change(key, row) for _, key, row, *_ in rows]
    )
    if tx.holds or tx.new_halts:
        cause = tx.holds[0].error or next(iter(tx.halts.values()), "")
        raise TieoutError(f"A row of {replica.spec.target} cannot be put back: {cause}. Mend that, and undo again.")
    entries = [
        change(key, image, version, event_id) for _, key, _, version, event_id, image in rows if version is not None
    ]
    replica.ledger.claim(tx.db, entries, replica.ledger.parameters(entries), Guard.ALWAYS)
    replica.ledger.remove(tx.db, [row.key for row in rows if row.version is None])
    repairs.mark_undone(tx.db, ids := [row.id for row in rows])
    return ids


def _verbatim(replica: Replica, has_triggers: bool) -> Replica:
    """The replica as a copy of itself: a recorded row has the replica's columns, not the source's."""
    shape = msgspec.structs.replace(replica.spec.target, has_triggers=has_triggers)
    key = replica.spec.target_key
    columns = {column.name: column.name for column in shape.columns if not column.generated}
    settings = TriggerSettings(owners=replica.spec.settings.owners and Owners("source"))  # not sent back
    return msgspec.structs.replace(replica, spec=Table(replica.name, settings, shape, shape, key, key, columns))
