"""`tieout cutover`: proves that a group of tables is whole in the target, and makes the target their master."""

import contextlib
import fnmatch
import threading
import time
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from tieout.capture import watch
from tieout.capture.steps import Report
from tieout.capture.trigger import audit
from tieout.config import Config
from tieout.guards import claims, identity
from tieout.model.errors import ConfigError, TieoutError, counted, nearest
from tieout.model.lifecycle import Transition
from tieout.model.messages import table_stream
from tieout.model.tables import Shape
from tieout.pg import catalog
from tieout.pg.arrays import array
from tieout.pg.db import Database, quote, source_of, target_of
from tieout.pg.snapshots import Snapshot, take_snapshot
from tieout.pipeline import fence
from tieout.pipeline.direction import Direction
from tieout.reconcile import replica_watch, touched
from tieout.reconcile.request import Request
from tieout.reconcile.table import Reconciler
from tieout.store import changelog, cutovers, held, registry, state, touches, verdicts
from tieout.store.registry import Replica

# Those that a column owns, as a serial or an identity, and those that its default draws on.
_SEQUENCES = """
select a.attname::text as column, s.seqrelid::regclass::text as name, s.seqincrement > 0 as rises,
       case when has_sequence_privilege(s.seqrelid, 'select, usage') then pg_sequence_last_value(s.seqrelid) end as
         last,
       has_sequence_privilege(s.seqrelid, 'select, usage') as readable
from (select refobjsubid, objid from pg_depend where (refclassid, refobjid, classid) = ('pg_class'::regclass,
  $1::regclass, 'pg_class'::regclass)
      union select adnum, refobjid from pg_attrdef join pg_depend on (classid, objid) = ('pg_attrdef'::regclass,
        pg_attrdef.oid)
      where adrelid = $1::regclass
     ) as uses (attnum, relation)
join pg_sequence s on s.seqrelid = relation join pg_attribute a on (a.attrelid, a.attnum) = ($1::regclass, uses.attnum)
"""


class Refused(TieoutError):
    def __str__(self) -> str:
        return f"Nothing was cut over. {super().__str__()}"


class _Sequence(Struct):
    column: str
    name: str
    rises: bool
    last: int | None
    readable: bool


def choose(known: Collection[str], patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if pattern not in known and not fnmatch.filter(known, pattern):
            raise ConfigError(f"No table that is set up matches {pattern!r}.{nearest(pattern, known)}")
    return [
        name for name in known if any(name == p or (p not in known and fnmatch.fnmatchcase(name, p)) for p in patterns)
    ]


class Cutover:
    def __init__(self, direction: Direction, patterns: Sequence[str], report: Report) -> None:
        config = direction.config
        if config.kafka is None:
            raise ConfigError("With no stream there is nothing to cut over. Compare the tables with: tieout reconcile")
        self.direction, self.config, self.report = direction, config, report
        self.source, self.target = direction.databases()[0], target_of(config)
        state.read(self.target)
        known = registry.read(self.target)
        self.replicas = [known[name] for name in choose(known, patterns) if not known[name].cut_at]
        self.names = [replica.name for replica in self.replicas]
        for replica in self.replicas:
            if replica.spec.settings.owners:
                raise ConfigError(
                    f"Both sides write {replica.name}. Give its fields to the target in `owners` instead."
                )
            if not replica.spec.has_source:
                raise ConfigError(f"{replica.name} cannot be compared with anything. Add its database as [source].")

    def close(self) -> None:
        self.source.close()
        self.target.close()

    def check(self) -> None:
        """The slow part, which can be done while the source is still written to."""
        replica_watch.look(self.target)
        self._require_agreement(self.replicas)
        self._require_nothing_held()
        with self.target.transaction():
            self._advance_sequences(dry_run=True)

    def run(self, *, quiet: timedelta, trust: timedelta) -> None:
        config, source, target = self.config, self.source, self.target
        unlogged = [replica for replica in self.replicas if not self._has_changelog(replica)]
        identity.require_source(config, source, target)
        seen = take_snapshot(source) if config.installs else None
        self._require_no_writer(seen)
        began = time.monotonic()
        self._catch_up()
        newest = self._newest(unlogged)
        self._require_nothing_held()
        self._require_agreement([replica for replica in self._current() if not self._trusted(replica, trust)])
        if seen and (missing := [c for c in audit.find(config, source, target, seen).changes if c[2] in self.names]):
            raise Refused(f"{counted(len(missing), 'change')} never arrived. Deliver them with: tieout heal")
        time.sleep(max(0, began + quiet.total_seconds() - time.monotonic()))
        if unlogged:
            self._catch_up()
        with target.transaction():
            registry.lock(target, self.names, self.names)
            self._require_no_writer(seen)
            for replica, before, now in zip(unlogged, newest, self._newest(unlogged), strict=True):
                if now != before:
                    raise Refused(f"{replica.name} is still being written to. Stop its writers first.")
            self._require_nothing_held()
            for name, found in touches.summarise(target).items():
                if name in self.names:
                    raise Refused(
                        f"{name} has changed since it was compared: {touched.account(found)}. Run this again."
                    )
            self.report("see that writes have stopped, and that all of them are applied")
            self._advance_sequences()
            for name in self.names:
                if not registry.move(target, name, Transition.CUT_OVER):
                    raise Refused(
                        f"The set-up of {name} has changed meanwhile. Run `tieout setup`, and then this again."
                    )
        self.report(f"stop applying {', '.join(self.names)}")
        replica_watch.tend(target)

    def _has_changelog(self, replica: Replica) -> bool:
        return self.direction.capture_of(replica.spec.settings).has_changelog

    def _current(self) -> list[Replica]:
        return [replica for name, replica in registry.read(self.target).items() if name in self.names]

    def _catch_up(self) -> None:
        current = {replica.name: replica for replica in self._current()}
        for name in (name for name, replica in current.items() if not replica.loaded):
            raise Refused(f"{name} is not loaded yet. `tieout run` loads it.")
        for name, (firing, storage) in watch.signatures(self.direction, self.source, current.values()).items():
            if not firing:
                raise Refused(f"The capture of {name} is disabled or gone. Restore it with: tieout setup")
            registry.note_storage(self.target, current[name], storage)  # what fires no trigger makes it unverified
        watch.note_fingerprints(self.direction, self.source, self.target, current.values())
        replica_watch.look(self.target)
        try:
            fence.catch_up(self.direction, self.source, self.target, self.replicas)
        except fence.NotPassed as error:
            raise Refused(str(error)) from None

    def _newest(self, replicas: list[Replica]) -> list[object]:
        return [replica.ledger.highest(self.target) for replica in replicas]

    def _require_no_writer(self, seen: Snapshot | None) -> None:
        """Locks first: a transaction that ends between the two looks then shows in the second."""
        tables = [catalog.qualified(r.spec.source) for r in self.replicas if r.spec.source.origin == "catalog"]
        writers = """select relation::regclass::text, pid from pg_locks
                     where mode = 'RowExclusiveLock' and coalesce(pg_partition_root(relation),
                       relation) = any ($1::regclass[])
                       and database = (select oid from pg_database where datname = current_database())"""
        for table, pid in self.source.rows(writers, array(tables)) if tables else ():
            raise Refused(f"An open transaction (process {pid}) is writing to {table}. Stop its writers first.")
        if seen and (name := changelog.written_since(self.source, seen, self.names)):
            raise Refused(f"{name} is still being written to. Stop its writers first.")

    def _require_nothing_held(self) -> None:
        streams = [*map(table_stream, self.names), state.PIPELINE]
        for halt in state.halts(self.target):
            if halt.stream in streams:
                raise Refused(f"The {halt.stream} is halted. {halt.cause}")
        if stream := held.any_of(self.target, streams):
            raise Refused(f"The {stream} has dead letters or held messages. See: tieout dlq list")

    def _trusted(self, replica: Replica, trust: timedelta) -> bool:
        """A recent verdict stands, where a changelog accounts for all that has happened since."""
        last = verdicts.last(self.target, replica.name)
        recent = last and last.complete and last.is_good and datetime.now(UTC) - last.at < trust
        in_doubt = replica.unverified_because or touches.see(self.target, replica, keys=False).ids
        return bool(recent) and not in_doubt and self._has_changelog(replica)

    def _require_agreement(self, replicas: list[Replica]) -> None:
        if not replicas:
            return
        with contextlib.closing(Reconciler(self.direction, threading.Event())) as reconciler:
            run = verdicts.next_run(self.target)
            for replica in replicas:
                if not (verdict := reconciler.reconcile(replica.name, run, Request(full=True))).is_good:
                    remedy = f" Mend it with: tieout reconcile {replica.name} --repair --full" * bool(verdict.diverged)
                    raise Refused(f"{replica.name} is {verdict.verdict}. {verdict.summary}{remedy}")
        self.report(f"compare {counted(len(replicas), 'table')}: no difference")

    def _advance_sequences(self, *, dry_run: bool = False) -> None:
        """Past the highest value in the table, and past the source's own sequence, which may have handed out more."""
        for table in (replica.spec for replica in self.replicas):
            ours = _sequences(self.target, table.target)
            theirs = _sequences(self.source, table.source) if ours and table.source.origin == "catalog" else []
            for unreadable in (one.name for one in theirs if not one.readable):
                grant = f"GRANT SELECT ON SEQUENCE {unreadable} TO {quote(self.source.conn.info.user)}"
                raise Refused(f"We may not read {unreadable} in the source. Have its owner run: {grant}")
            for one in ours:
                if not self.target.value("select has_sequence_privilege($1, 'update')", one.name):
                    grant = f"GRANT UPDATE, SELECT ON SEQUENCE {one.name} TO {quote(self.target.conn.info.user)}"
                    raise Refused(f"We may not advance {one.name}. Have its owner run: {grant}")
                used = [other.last for other in theirs if other.column == table.mapping.get(one.column)]
                if table.target.column(one.column).category == "N":
                    extreme = f"{'max' if one.rises else 'min'}({quote(one.column)})::bigint"
                    used.append(self.target.value(f"select {extreme} from {catalog.qualified(table.target)}"))
                if not dry_run and (values := [value for value in (*used, one.last) if value is not None]):
                    bounded = "setval(seqrelid, least(greatest($2, seqmin), seqmax))"
                    last = (max if one.rises else min)(values)
                    last = self.target.value(
                        f"select {bounded} from pg_sequence where seqrelid = $1::regclass", one.name, last
                    )
                    self.report(f"advance {one.name} to {last}")


def _sequences(db: Database, shape: Shape) -> list[_Sequence]:
    return db.structs(_Sequence, _SEQUENCES, catalog.qualified(shape))


def undoable(target: Database, patterns: Sequence[str]) -> dict[str, Replica | None]:
    """Those of the tables that are cut over, each with its replica if it is still set up."""
    known, kept = {}, cutovers.names(target)
    if target.exists() or not kept:  # a cutover outlasts a teardown
        state.read(target)
        known = registry.read(target)
    cut = {*kept, *(name for name, replica in known.items() if replica.cut_at)}
    return {name: known.get(name) for name in choose(sorted({*known, *cut}), patterns) if name in cut}


def undo(config: Config, patterns: Sequence[str]) -> list[str]:
    """Make the source the master again. The reconciliation that follows overwrites what only the target has."""
    with target_of(config) as target, target.transaction():
        names = list(tables := undoable(target, patterns))
        if target.exists():
            cutovers.keep(target)
        cutovers.forget(target, names)
        if target.exists():
            registry.lock(target, names, names)
            for name in names:
                registry.move(target, name, Transition.UNDO_CUTOVER)
        for replica in filter(None, tables.values()):
            with source_of(config) if config.source else contextlib.nullcontext(target) as source:
                if loop := claims.loop(config, source, target, replica.spec):
                    raise ConfigError(loop)
            held.set_state(target, table_stream(replica.name), "waiting")
            registry.mark_unverified(target, replica.name, "its cutover was undone", cause_known=True)
    return names
