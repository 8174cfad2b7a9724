"""Notices what happens to the source and sends no message: a restore, a lost slot, a changed table."""

import logging
import time
from collections.abc import Iterable, Iterator

import msgspec

from tieout.apply.applier import report_new_columns
from tieout.apply.failures import containing
from tieout.capture import declared
from tieout.capture.base import Signature
from tieout.capture.steps import SourceTable
from tieout.model.errors import ConfigError, Drift
from tieout.model.messages import table_stream
from tieout.model.problems import Problem
from tieout.model.tables import Table
from tieout.pg import catalog
from tieout.pg.db import Database
from tieout.pg.fingerprints import Fingerprint, take
from tieout.pipeline.direction import Direction
from tieout.store import fingerprints, registry, state
from tieout.store.registry import Replica

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 300  # a domain or a role can change too, which no table's digest shows


def check_source(direction: Direction, source: Database, target: Database) -> None:
    """Raise Gap unless the stream can carry on from where it is."""
    for capture in direction.captures:
        capture.check_source(source, target)


def signatures(direction: Direction, source: Database, replicas: Iterable[Replica]) -> dict[str, Signature]:
    groups = direction.by_capture(replicas)
    return {
        name: one for capture, its in groups for name, one in capture.signatures(source, [r.spec for r in its]).items()
    }


def new_columns(table: str, names: list[str]) -> Problem:
    remedy = f"If it is not wanted, `exclude` it. Otherwise run: tieout setup --adopt {table}"
    return Problem("column", table, f"{table} has the column {', '.join(names)}, which the replica lacks.", remedy)


def unsent_columns(source: Database, table: Table) -> list[str]:
    """With `exclude`, a column that is newer than set-up stays in the source."""
    one_way = table.settings.exclude and not table.settings.owners and table.source.origin == "catalog"
    relation = catalog.find(source, str(table.source), views=True) if one_way else None
    named = {*table.source.names, *table.settings.exclude}
    return [name for name in relation.shape.names if name not in named] if relation else []


def unseen_changes(
    direction: Direction, source: Database, replicas: list[Replica], recorded: dict[int, Fingerprint]
) -> dict[str, Problem | None]:
    """For each table that the source's catalog describes, what has changed since it was checked. Writes nothing."""
    known = {replica.name: replica for replica in replicas}
    found: dict[str, Problem | None] = {name: None for name, r in known.items() if r.spec.source.origin == "catalog"}
    signed = signatures(direction, source, known.values())
    changed = {name for name, (_, storage) in signed.items() if storage != known[name].storage}
    changed |= {r.name for r, _, differs in _fingerprint_changes(direction, source, replicas, recorded) if differs}
    for name in found:
        if unsent := unsent_columns(source, known[name].spec):
            found[name] = new_columns(name, unsent)
    for name in (name for name in changed if not known[name].unverified_because):
        cause = f"{name} has changed in the {source.side} in a way that sends no message."
        remedy = "`tieout run` compares it, and so does: tieout reconcile --repair"
        found[name] = Problem("capture", name, cause, remedy, "pending")
    for name in (name for name, (firing, _) in signed.items() if not firing):
        cause = f"The capture of {name} is disabled or gone, so its changes are missed."
        found[name] = Problem("capture", name, cause, "Restore it with: tieout setup")
    return found


def _fingerprint_changes(
    direction: Direction, source: Database, replicas: Iterable[Replica], recorded: dict[int, Fingerprint]
) -> Iterator[tuple[Replica, Fingerprint | None, bool]]:
    """The tables whose fingerprint is not on record, each with it and with whether its rows may have changed."""
    tables = [r for r in replicas if r.is_applied and direction.capture_of(r.spec.settings).compares_in_place(r.spec)]
    taken = take(source, [(r.spec.source, r.spec.source.names, r.spec.key) for r in tables], as_source=True)
    for replica, now in zip(tables, taken, strict=True):
        if now is None or now != (old := recorded.get(replica.id)):
            yield replica, now, now is None or bool(old and now.change_since(old))


def note_fingerprints(direction: Direction, source: Database, target: Database, replicas: Iterable[Replica]) -> None:
    for replica, now, changed in _fingerprint_changes(direction, source, replicas, fingerprints.read(target, "source")):
        with target.transaction():
            if now:
                fingerprints.save(target, replica.id, "source", now)
            if now and changed:
                registry.mark_unverified(target, replica.name, registry.CHANGED_UNSEEN, cause_known=True)


class TableWatch:
    """Follows each change of columns that is safe to follow, and halts a table whose replica would go wrong."""

    def __init__(self, direction: Direction) -> None:
        self._direction = direction
        self._sound: dict[str, object] = {}  # how each table stood when it was last found to be so
        self._last: dict[str, object] = {}  # each table's digests at the last look, or None if it had drifted
        self._recheck_at = 0.0

    def check(self, source: Database, target: Database) -> None:
        followed = self.follow_columns(source, target)
        for name, signature in signatures(self._direction, source, followed.values()).items():
            registry.note_storage(target, followed[name], signature.storage)
        note_fingerprints(self._direction, source, target, followed.values())

    def follow_columns(self, source: Database, target: Database, only: str | None = None) -> dict[str, Replica]:
        """Returns the tables that are sound."""
        if time.monotonic() > self._recheck_at:
            self._sound, self._recheck_at = {}, time.monotonic() + _RECHECK_SECONDS
        replicas = [
            r for r in registry.read(target, only).values() if r.is_applied and r.spec.source.origin == "catalog"
        ]
        in_source = catalog.digests(source, [r.spec.source for r in replicas])
        in_target = catalog.digests(target, [r.spec.target for r in replicas])
        followed = {}
        for replica, *digests in zip(replicas, in_source, in_target, strict=True):
            stream = table_stream(replica.name)
            with containing(target, replica.name, f"The columns of {replica.name} cannot be followed"):
                try:
                    if self._sound.pop(replica.name, None) != (replica.revision, digests):
                        replica.spec = self._follow(source, target, replica)
                    if self._last.get(replica.name, digests) != digests:
                        state.retry(target, stream)
                    self._last[replica.name] = digests
                    self._sound[replica.name], followed[replica.name] = (replica.revision, digests), replica
                except (Drift, ConfigError) as drift:
                    self._last[replica.name] = None
                    cause = str(drift) if "tieout setup" in str(drift) else f"{drift} Then run: tieout setup"
                    if not any(halt.stream == stream for halt in state.halts(target)):
                        log.error("Halted %s: %s", stream, cause)
                        registry.mark_unverified(target, replica.name, "it was halted after a change to its definition")
                    state.halt(target, stream, cause, retried=True)
        return followed

    def _follow(self, source: Database, target: Database, replica: Replica) -> Table:
        old, capture = replica.spec, self._direction.capture_of(replica.spec.settings)
        relation = capture.relocate(source, old)
        for reason in capture.cannot_capture(SourceTable(old.name, old.settings, relation)):
            raise Drift(reason)
        if (table := declared.replan(target, old, relation, old.shaped_at)) == old:
            return old
        if table.is_reshaped_from(old):
            table = msgspec.structs.replace(table, shaped_at=capture.now(source))
        if added := [name for name in table.unmapped if name not in old.unmapped]:
            report_new_columns(table.name, added)
        with target.transaction():
            registry.lock(target, [table.name], [table.name])
            now = registry.find(target, table.name)
            if now and now.revision == replica.revision:  # set-up has not changed it meanwhile
                registry.save(target, table, replica)
                state.lift(target, table_stream(table.name))
        return table
