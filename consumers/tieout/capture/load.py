"""The first load. Its rows carry the lowest version, so it runs beside the stream, and it resumes where it stopped."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial

from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.failures import unexpected
from tieout.apply.transaction import Transaction
from tieout.capture import declared
from tieout.capture.sql import rows as postgres
from tieout.capture.watch import TableWatch
from tieout.guards import identity
from tieout.model.errors import Gap, StandingHalt
from tieout.model.lifecycle import TableState, Transition
from tieout.model.messages import table_stream
from tieout.model.retry import is_outage
from tieout.pg import catalog
from tieout.pg.db import Database, reader_of
from tieout.pg.snapshots import Snapshot, take_snapshot
from tieout.pipeline import fence
from tieout.pipeline.direction import Direction
from tieout.store import registry, state
from tieout.store.registry import Replica

log = logging.getLogger(__name__)

_REPORT_SECONDS = 2
_CAUTIOUS_CHUNKS = 10
_LOCK_PATIENCE = "2s"  # then the other tables have their turn


def pending(direction: Direction, target: Database, name: str | None = None) -> list[Replica]:
    """The tables that wait for a scan, and are not halted."""
    halted = {halt.stream for halt in state.halts(target)}
    loading = [
        r
        for r in registry.read(target, name).values()
        if r.state is TableState.LOADING and state.PIPELINE not in halted
    ]
    return [
        r for r in loading if direction.capture_of(r.spec.settings).loads_by_scan and table_stream(r.name) not in halted
    ]


def load_pending(
    direction: Direction, watch: TableWatch, stop: threading.Event, source: Database, target: Database
) -> None:
    """A table that fails is halted. One that has to wait is passed over, and the reason is raised at the end."""
    waits, session = [], target.conn
    for name in [replica.name for replica in pending(direction, target)]:
        identity.require_source(direction.config, source, target)
        with target.locked("setup", wait=False, shared=True) as quiet:  # or it could halt what set-up has just mended
            if quiet:
                watch.follow_columns(source, target, name)
        if not (replica := next(iter(pending(direction, target, name)), None)):
            continue
        pass_fence = partial(fence.catch_up, direction, source, target, [replica], stop, expect_consumer=True)
        try:
            with Applier(direction) as applier:
                load(applier, source, replica, stop, pass_fence)
        except (StandingHalt, Gap, fence.NotPassed):  # these are about the whole stream
            raise
        except Exception as error:
            if session.closed or stop.is_set():  # the job's lock has gone with its session
                raise
            if is_outage(error) or isinstance(error, declared.Undeclared):
                waits.append(error)
            else:
                _halt(target, replica, error)
    if waits and pending(direction, target):
        raise waits[0]


def _halt(target: Database, replica: Replica, error: Exception) -> None:
    cause = unexpected(f"The load of {replica.name} failed", error)
    with target.transaction():
        if _is_unchanged(target, replica):
            log.error("Halted %s: %s", table_stream(replica.name), cause)
            state.halt(target, table_stream(replica.name), cause)


def _is_unchanged(db: Database, replica: Replica) -> bool:
    """Whether set-up has left it alone since it was read. That holds until the transaction ends."""
    registry.lock(db, [replica.name], ())
    now = registry.find(db, replica.name)
    return now is not None and (now.id, now.spec) == (replica.id, replica.spec)


def load(
    applier: Applier, source: Database, replica: Replica, stop: threading.Event, pass_fence: Callable[[], None]
) -> None:
    """Load a table to its end, unless it halts or we are stopped. One chunk is read while the last is written."""
    name, rows = replica.name, replica.loaded_rows
    applier.db.run(f"set lock_timeout = '{_LOCK_PATIENCE}'")
    reader = reader_of(applier.config, {"lock_timeout": _LOCK_PATIENCE})
    with reader:
        table = declared.table(applier.direction, reader, applier.db, replica.spec)
        expected, _ = catalog.estimate(reader, table.source)
    began = reported = time.monotonic()

    caution = 0  # chunks still to write the slower way, which allows for keys that the replica has

    def write(batch: Batch) -> bool:
        nonlocal caution

        def work(tx: Transaction) -> None:
            tx.expects_new = not caution
            applier.write(tx, batch)
            registry.note_loaded(tx.db, replica, len(batch.messages), list(batch.changes[name][-1].key))
            # A crash loses rows and cursor together, and the commit that ends the load waits for all before it.
            tx.db.run("set local synchronous_commit = off")

        tx = applier.transact("stream", work)
        caution = caution - 1 if caution else 0 if tx.expects_new else _CAUTIOUS_CHUNKS
        return table_stream(name) not in tx.halts and applier.replicas[name].revision == replica.revision

    audited = state.read(applier.db).audited or 3
    seen = Snapshot(f"{audited}:{audited}:")
    chunks = postgres.scan(reader, table, replica.load_cursor, replica.load_version)
    with reader, closing(chunks), ThreadPoolExecutor(1, "load") as writer:
        writing: Future[bool] | None = None
        for chunk in chunks:
            batch = Batch(chunk).prepare(applier.direction, {name: replica}, in_order=True)
            # A row that we have read may be newer than a change on its way, which would then outrank it.
            before, seen = seen, take_snapshot(source)
            if applier.direction.capture_of(table.settings).may_have_changed(source, name, before):
                pass_fence()
            if (writing and not writing.result()) or stop.is_set():
                return
            writing = writer.submit(write, batch)
            rows += len(chunk)
            if (now := time.monotonic()) - reported > _REPORT_SECONDS:
                reported = now
                log.info("Loading %s: %s of about %s rows", name, f"{rows:,}", f"{max(rows, expected):,}")
        if writing and not writing.result():
            return
    with applier.db.transaction():
        if not _is_unchanged(applier.db, replica):
            return
        registry.move(applier.db, name, Transition.END_LOAD)
    log.info("Loaded %s: %s rows, in %.1f s", name, f"{rows:,}", time.monotonic() - began)
