"""The one write path. Stream, first load, repair, replay and re-derivation all end here."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Self

import psycopg

from tieout.apply.batch import Batch, Fetch
from tieout.apply.failures import Policy, dead_letter, describe, unexpected
from tieout.apply.projection import Projection
from tieout.apply.transaction import HALTED, Again, Mode, Precautions, Transaction, TransactionEnded
from tieout.apply.writer import ReplicaWriter
from tieout.kafka import records
from tieout.model.errors import BadMessage, Drift, Halt, StandingHalt
from tieout.model.messages import Change, Message, Record, table_stream
from tieout.model.retry import is_outage, summary
from tieout.pg.db import target_of
from tieout.pipeline.direction import Direction
from tieout.store import archive, held, markers, progress, receipts, registry, situation, state
from tieout.store.registry import Replica
from tieout.telemetry import metrics
from tieout.telemetry.traces import UNTRACED, Trace

log = logging.getLogger(__name__)

# Outside our own transactions nothing can be written, so a handler that ends one cannot leave effects behind.
_SESSION = {"default_transaction_read_only": "on", "statement_timeout": "0", "idle_session_timeout": "0"}
_IMAGE_GONE = (
    "This large row's image has been pruned from the changelog. Discard this, and run: tieout reconcile --repair"
)
_UNCAPTURED = (
    "The write could not be captured: a row is too large, its key is gone, or row-level security hides it. "
    "Mend that, discard this, and run: tieout reconcile --repair"
)
_SMALL_BATCH = 300
_BATCHES_WITH_SAVEPOINTS = 20


def report_new_columns(table: str, names: Sequence[str]) -> None:
    remedy = f"The ledger keeps it; to add it to the replica: tieout setup --adopt {table}"
    log.warning("%s has the new column %s. %s", table, ", ".join(names), remedy)


@contextlib.contextmanager
def _containing(tx: Transaction, table: str) -> Iterator[None]:
    """An error that no one change is to blame for halts its table, and the batch starts again without it."""
    try:
        yield
    except (Again, Halt):
        raise
    except Exception as error:
        if is_outage(error) or tx.mode == "repair":  # a repair has someone to tell
            raise
        tx.precautions.broken[table] = unexpected(f"Changes to {table} cannot be applied", error)
        raise Again from error


class Applier:
    """Owns one connection to the target, and is used by one thread at a time."""

    def __init__(self, direction: Direction, handle: Callable[[Transaction, Batch], None] | None = None) -> None:
        """`handle` runs the handlers. With none it writes rows only, and may not idle in a transaction for long."""
        self.direction, self.config, self._handle = direction, direction.config, handle
        # The way back has no handlers to wait for, and its locks are in the source.
        idle = {"idle_in_transaction_session_timeout": "0" if handle and not self.config.is_back else "60s"}
        self.db = target_of(self.config, _SESSION | idle, writes=True)
        self.replicas: dict[str, Replica] = {}
        self.projections: dict[str, Projection] = {}
        self.halted_here: set[str] = set()  # streams that this process's own code has halted
        self._decoders = direction.decoders(())
        self._policy = Policy(self.config)
        self._reported: set[tuple[str, str]] = set()
        self._savepoint_batches = 0  # batches still to write under savepoints, because one has failed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.db.close()

    def refresh(self) -> None:
        """Learn of tables that set-up has added, changed or removed."""
        if registry.revision(self.db) != sum(r.revision for r in self.replicas.values()):
            self._reload()

    def _reload(self) -> None:
        self.replicas = registry.read(self.db, removed=True)
        self.projections = {
            name: self.direction.writer_of(r).projection_type(r) for name, r in self.replicas.items() if not r.removed
        }
        self._decoders = self.direction.decoders(self.replicas.values())

    def decode(self, stored: Sequence[Record]) -> list[Message]:
        self.refresh()
        return records.decode(stored, self._decoders)

    def apply(self, batch: Batch, fetch: Fetch, trace: Trace = UNTRACED) -> Transaction:
        """Record a batch's progress, write it and commit."""

        def work(tx: Transaction) -> None:
            if batch.steps:
                progress.advance(tx.db, batch.steps)
                if ours := [m for m in batch.markers if m.at and m.record.topic() in self.config.own_topics]:
                    markers.add(tx.db, ours)
            self.write_parts(tx, batch, fetch, exclusive=not batch.steps)

        is_small = len(batch.messages) <= _SMALL_BATCH and not batch.receipts
        savepoints = batch.has_parts or (self._savepoint_batches > 0 and not is_small)
        tx = self.transact("stream", work, trace, savepoints=savepoints)
        self._savepoint_batches = (
            _BATCHES_WITH_SAVEPOINTS
            if tx.holds or tx.precautions.savepoints != savepoints
            else self._savepoint_batches - 1
        )
        return tx

    def transact(
        self, mode: Mode, work: Callable[[Transaction], None], trace: Trace = UNTRACED, *, savepoints: bool = True
    ) -> Transaction:
        """Run `work` and commit. It runs again if a failure took the whole transaction with it."""
        precautions = Precautions(savepoints)
        while True:
            tx = Transaction(self.db, mode, self._policy.copy(), precautions, trace)
            commit_began = 0
            try:
                with self.db.transaction():
                    work(tx)
                    tx.count_own_writes()
                    commit_began = time.time_ns()
            except Again:
                precautions.savepoints = True
            except TransactionEnded:
                self.db.close()  # its session is in a state that we did not choose
            except psycopg.Error as error:
                if not commit_began or is_outage(error):
                    raise
                if precautions.check_deferred:
                    raise Halt(
                        f"The {self.db.side} refuses to commit: {summary(error)}. Mend the cause and restart."
                    ) from error
                precautions.check_deferred = True
            else:
                tx.trace.committed(commit_began, tx.counts)
                self._policy = tx.policy.settle()
                self._report(tx)
                return tx

    def lock(self, tx: Transaction, tables: Collection[str], exclusive: Collection[str]) -> None:
        """Lock these tables, then learn what may have changed while we waited."""
        if tables:
            loose = [name for name in tables if name in self.replicas and self.replicas[name].ledger.loose]
            registry.lock(tx.db, tables, {*exclusive, *loose})
        shapes = [(name, r.spec.target.schema, r.spec.target.name) for name in tables if (r := self.replicas.get(name))]
        shapes += [(name, "", "") for name in tables if name not in self.replicas]
        known, halts, tx.inbox_horizon, tx.any_held, triggers = situation.read(tx.db, shapes)
        tx.halts = halts or {}
        tx.floors = {name: floor for name, (_, floor) in (known or {}).items()}
        revisions = {name: replica.revision for name, replica in self.replicas.items()}
        if any(revisions.get(name) != revision for name, (revision, _) in (known or {}).items()):
            self._reload()
            self.lock(tx, tables, exclusive)  # its replica may be another table now
            return
        for name in tx.floors:  # a trigger that was made a moment ago must not fire either
            if name in self.projections:
                self.projections[name].note_triggers(*(triggers or {}).get(name) or (False, ""))
        tx.begin_counting(self.replicas[name] for name in tx.floors)
        for name, cause in tx.precautions.broken.items():
            tx.halt(table_stream(name), cause, retried=True)
        if state.PIPELINE in tx.halts and tx.mode == "stream":
            raise StandingHalt(tx.halts[state.PIPELINE])

    def _lock_for(self, tx: Transaction, batch: Batch, *, exclusive: bool) -> None:
        tables = batch.tables
        self.lock(tx, tables, tables if exclusive else batch.needed_alone & tables)

    def write_parts(self, tx: Transaction, batch: Batch, fetch: Fetch, *, exclusive: bool = True) -> None:
        """`write`, for a batch that may not be all in memory."""
        if not batch.has_parts:
            self.write(tx, batch, exclusive=exclusive)
            return
        self._lock_for(tx, batch, exclusive=exclusive)  # all at once, and so in the order that everyone keeps
        for part in batch.parts(fetch):
            tx.holds = []
            self.write(tx, part, exclusive=exclusive)

    def write(self, tx: Transaction, batch: Batch, *, exclusive: bool = True) -> None:
        self._lock_for(tx, batch, exclusive=exclusive)
        batch.prepare_packs(self.direction, self.replicas)
        for name in sorted(tx.floors.keys() & self.projections.keys()):
            table = self.replicas[name].spec
            batch.drop_other_topics(name, self.direction.topic_of(table))
            if name not in tx.precautions.broken:
                with _containing(tx, name):
                    self.direction.capture_of(table.settings).settle_versions(tx, self.replicas[name], batch)
        self._refuse_unusable(tx, batch)
        for truncate in batch.truncates:
            if writer := self._writer(tx, [truncate]):
                with _containing(tx, truncate.table):
                    writer.truncate(truncate)
        for name in sorted({*batch.changes, *batch.packs}):
            with _containing(tx, name):
                self._write_table(tx, batch, name)
        if batch.receipts:
            receipts.add(tx.db, batch.receipts)
        if self._handle:
            self._handle(tx, batch)
        elif batch.events:
            raise ValueError("An applier with no handlers would drop these events")
        if tx.holds and tx.mode != "repair":
            order = {id(message): place for place, message in enumerate(batch.messages)}
            held.add(tx.db, sorted(tx.holds, key=lambda hold: order.get(id(hold.message), 0)))
        if self.config.keep.messages and tx.is_first_try:
            for name in list(batch.packs):
                batch.open(name)
            archive.add(tx.db, [*itertools.chain(*batch.changes.values()), *batch.truncates, *batch.events])

    def _refuse_unusable(self, tx: Transaction, batch: Batch) -> None:
        unusable: list[tuple[Message, Exception]] = [(one, one.error) for one in batch.unreadable]
        for message, error in (*unusable, *((one, BadMessage(_UNCAPTURED)) for one in batch.uncaptured)):
            if isinstance(error, Drift):
                tx.halt(message.stream, str(error))
                tx.hold([message], "halted", HALTED)
            elif message.stream in map(table_stream, self.replicas):
                tx.fail_change(dead_letter(message, error))
            else:
                tx.fail(dead_letter(message, error))
        for pointer in batch.pointers:  # `Batch.parts` has followed all that can be
            tx.fail(dead_letter(pointer, BadMessage(_IMAGE_GONE)))

    def _write_table(self, tx: Transaction, batch: Batch, name: str) -> None:
        if packed := batch.packed.get(name):
            if name in tx.floors and name in self.projections and self.writer(tx, name).apply_packs(packed):
                return
            batch.open(name)
        if writer := self._writer(tx, batch.changes[name]):
            writer.apply(batch.changes[name], batch.prepared.get(name))

    def _writer(self, tx: Transaction, changes: list[Change]) -> ReplicaWriter | None:
        name = changes[0].table
        if name not in tx.floors:
            for change in changes:
                tx.fail(dead_letter(change, BadMessage("The table is not set up. Run: tieout setup")))
            return None
        if name in tx.precautions.broken:
            tx.hold(changes, "halted", HALTED)
            return None
        return None if self.replicas[name].removed else self.writer(tx, name)

    def writer(self, tx: Transaction, name: str) -> ReplicaWriter:
        """For a table that `tx` has locked."""
        return self.direction.writer_of(replica := self.replicas[name])(
            self.direction, tx, replica, self.projections[name]
        )

    def _report(self, tx: Transaction) -> None:
        metrics.count_messages(tx.counts)
        self.halted_here.update(tx.new_halts)
        for stream, cause in tx.new_halts.items():
            log.error("Halted %s: %s", stream, cause)
        for table, fields in tx.new_fields.items():
            report_new_columns(table, fields)
        tx.parked |= {hold.cause: hold for hold in tx.holds if hold.state == "dead"}
        for cause, hold in tx.parked.items() if tx.is_first_try else ():
            if (hold.message.stream, cause) not in self._reported:
                log.error("Parked %s: %s", describe(hold.message), cause, extra={"trace_id": hold.trace_id})
            if hold.claimed and not hold.ordered:  # every event of a type with no handler is parked: once is enough
                self._reported.add((hold.message.stream, cause))
