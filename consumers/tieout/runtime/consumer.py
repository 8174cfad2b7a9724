"""The consumer's loop.

This thread owns the Kafka client: it reads and decodes the next batch while a writer thread applies the last. Any
failure or rebalance throws away what was read ahead, and reading resumes from the target's own record of progress.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

from tieout.apply.batch import Batch
from tieout.apply.failures import MessageHalt
from tieout.apply.release import Releaser
from tieout.handlers.app import App
from tieout.handlers.runner import applier_for
from tieout.kafka.cluster import Cluster
from tieout.kafka.reader import Reader
from tieout.kafka.records import Decoders, decode
from tieout.model.errors import ConfigError, Halt, StandingHalt, forget_frames
from tieout.model.messages import STREAMS, Change, Pack, Partition
from tieout.model.retry import is_outage, waiting_out_outages
from tieout.pg.db import source_of
from tieout.pipeline import fence, inputs
from tieout.pipeline.direction import Direction
from tieout.runtime.intake import Intake
from tieout.store import changelog, progress, state
from tieout.store.progress import Step
from tieout.telemetry import metrics
from tieout.telemetry.traces import Tracer

T = TypeVar("T")
log = logging.getLogger(__name__)

_BATCH_RECORDS = 10_000
_BACKLOG_ROWS = 300  # After a read of this many rows or events, the next read runs beside the write.
_BATCH_BYTES = 5_000_000
_ENVELOPE_BATCH_BYTES = 12_000_000  # most of an envelope is its schema, which is never copied
_BATCH_SECONDS = 0.5  # handlers get as many messages a batch as they can do in about this long
_QUIET_SECONDS = 2
_GATE_SECONDS = 0.005  # how often we ask whether another consumer has applied what our events wait for
_LONG_WRITE_SECONDS = 10  # past this, we poll while we wait, so as not to hold up the group


class Consumer:
    def __init__(self, direction: Direction, app: App, tracer: Tracer, stop: threading.Event) -> None:
        self.direction = direction
        self.config = config = direction.config
        self.stop = stop
        self.halted: Halt | None = None
        self.waiting = False  # it is waiting for an outage to end
        self.alive_at = time.monotonic()
        self._app = app
        self._tracer = tracer
        self._applier = applier_for(direction, app)
        self._releaser = Releaser(self._applier, tracer)
        self._source = source_of(config) if config.installs else None
        self._cluster = Cluster(config)
        self._writer = ThreadPoolExecutor(1, "writer")
        self._writing: Future[None] | None = None
        self._ahead = Intake(config, [])
        self._backlog = False
        self._positions: dict[Partition, int] = {}
        self._replicas: object = None
        self._decoders: Decoders = {}
        self._handler_limit = 8
        self._placed_at = self._asked_at = 0.0
        self.announced: object = None  # the connection on which fences can see us

    @property
    def ready(self) -> bool:
        return hasattr(self, "_reader") and self._reader.joined and not (self.halted or self.waiting)

    def run(self, *, exit_on_halt: bool) -> None:
        """Consume until `stop` is set, then finish the batch that is being written."""
        starting = waiting_out_outages("The consumer", time.sleep, self.stop.is_set)
        self._target_id = starting(state.read, self._applier.db).id
        starting(self._require_one_target)
        self._reader = Reader(self.config, self._target_id)
        self._follow(starting(self._inputs))
        retrying = waiting_out_outages("The consumer", self._rest, self.stop.is_set)
        try:
            while not (self.stop.is_set() and self._writing is None):
                try:
                    retrying(self._step)
                except Halt as halt:
                    self._halt(halt)
                    if exit_on_halt:
                        raise
                except Exception as error:
                    if not is_outage(error):  # an outage gets this far only when we are stopping
                        raise
        finally:
            self._writer.shutdown()
            self._reader.close()
            self._applier.db.close()

    def release_all(self) -> None:
        """From another thread: apply every held message that can be applied now."""
        self._writer.submit(self._releaser.sweep).result()

    def _apply_then_commit_offsets(self, batch: Batch) -> None:
        """The order that everything rests on. A crash between the two leaves Kafka behind, which is harmless."""
        trace = self._tracer.batch(batch.messages)
        try:
            self._applier.apply(batch, self._fetch, trace)  # 1. rows, inbox and progress commit together
        except BaseException as error:
            trace.end(error)
            raise
        trace.committing_offsets()
        self._reader.commit(batch.ends(), trace.end)  # 2. and only then, the offsets

    def _fetch(self, pointer: Change) -> bytes | None:
        return changelog.oversize(self._source, pointer) if self._source else None

    def _write(self, batch: Batch, handled: int) -> None:
        began = time.monotonic()
        try:
            self._apply_then_commit_offsets(batch)
        except MessageHalt as halt:
            with contextlib.suppress(StopIteration, progress.Moved):
                if (sound := batch.before(halt.message)).items:
                    self._write(sound, 0)
            raise
        except Exception:
            self._handler_limit = 1  # so that the events in front of one that meets an outage get through
            raise
        self.waiting = False
        if handled:
            fitting = int(handled * _BATCH_SECONDS / max(time.monotonic() - began, 1e-3))
            self._handler_limit = max(1, min(fitting, max(self._handler_limit, handled * 4), _BATCH_RECORDS))
        metrics.observe_latency(batch.messages)
        for step in batch.steps:
            metrics.count_records(step.topic, step.partition, step.end - step.start)

    def _step(self) -> None:
        self.alive_at = time.monotonic()
        try:
            if self.stop.is_set():
                self._finish_writing()
            elif self.halted:
                self._rest(0.1)
                with contextlib.suppress(StandingHalt):
                    self._in_writer(lambda: state.require_running(self._applier.db))
                    log.info("The halt has been lifted")
                    self.halted = None
            elif self._reader.placed:
                self._advance()
            else:
                self._finish_writing()
                self._place()
        except BaseException as error:
            self._reader.placed = False
            if is_outage(error) and not isinstance(error, progress.Moved):
                self.waiting = True
                metrics.outages.inc()
            raise

    def _advance(self) -> None:
        if not (self._ahead or self._backlog):  # read now, and what comes during this write would wait for two more
            self._finish_writing()
        if not self._ahead:
            self._read()
        batch, handled = self._take()
        self._finish_writing()
        if self._ahead.is_waiting and time.monotonic() - self._asked_at > _GATE_SECONDS:
            self._asked_at = time.monotonic()
            self._ahead.learn(self._in_writer(lambda: progress.read(self._applier.db)))
        if self._releaser.due():
            if self._follow(self._in_writer(self._tend)):
                return
            if not batch.items and self._reader.placed:
                batch.steps = self._empty_steps()
        if not batch.steps and self._reader.placed and time.monotonic() - self._placed_at > _QUIET_SECONDS:
            self.waiting = False  # nothing has come to be written, and nothing has failed
        if batch.steps and self._reader.placed and not self.stop.is_set():
            self._positions |= batch.ends()
            self._writing = self._writer.submit(self._write, batch, handled)

    def _read(self) -> None:
        size = _ENVELOPE_BATCH_BYTES if self._decoders else _BATCH_BYTES
        self._reader.hold_back(self._ahead.crowded)
        patience = 0 if self._writing else _GATE_SECONDS if self._ahead.is_waiting else 0.1
        messages = decode(self._reader.read(_BATCH_RECORDS, size, patience), self._decoders)
        self._backlog = sum(len(one.rows) if type(one) is Pack else 1 for one in messages) >= _BACKLOG_ROWS
        self._ahead.add(messages)

    def _empty_steps(self) -> list[Step]:
        """Past offsets that hold no record. Without markers, nothing else would take a foreign topic to its end."""
        reached = self._reader.positions()
        foreign = [at for at in reached if at[0] in self.config.foreign_topics]
        return [Step(*at, self._positions[at], reached[at]) for at in foreign if reached[at] > self._positions[at]]

    def _inputs(self) -> list[str] | None:
        """The topics to read, if set-up has changed the tables since we last asked."""
        self._applier.refresh()
        if self._applier.replicas is self._replicas:
            return None
        topics, self._replicas = self.direction.topics(self._applier.db), self._applier.replicas
        return topics

    def _follow(self, topics: list[str] | None) -> bool:
        """Returns whether what has been read ahead was decoded for tables that have changed, and must be read again."""
        if topics is None:
            return False
        # The old decoders stay, since records of a topic that we leave can come until the rebalance.
        self._decoders = {**self._decoders, **self.direction.decoders(self._applier.replicas.values())}
        self._reader.subscribe(topics)
        if self._decoders:
            self._reader.placed = False
        return bool(self._decoders)

    def _take(self) -> tuple[Batch, int]:
        """As much of what was read as the handlers can do in good time, and how many messages of it they get."""
        app = self._app
        items, handled = self._ahead.take(self._handler_limit if app.has_handlers else math.inf, app.change_handlers)
        return Batch(items, dict(self._positions)).prepare(self.direction, self._applier.replicas), handled

    def _place(self) -> None:
        self._ahead, self._placed_at = Intake(self.config, []), time.monotonic()
        self._follow(self._in_writer(self._inputs))
        if not self._reader.assigned:
            self._in_writer(self._announce)
            self._reader.idle(0.02)
            self._reader.placed = self._reader.joined and not self._reader.assigned
            return
        generation, partitions = self._reader.generation, set(self._reader.assigned)

        def take_over() -> list[progress.Progress]:
            self._announce()
            rows = progress.take_over(self._applier.db, partitions)
            inputs.verify(self.direction, self._cluster, self._applier.db)
            self._require_one_target()
            return rows

        rows = self._in_writer(take_over)
        self._positions = {(row.topic, row.partition): row.next_offset for row in rows}
        self._ahead = Intake(self.config, rows, partial(fence.ends_of, self.config, [self.config.changes_topic]))
        if self._reader.generation == generation:
            self._reader.place(self._positions)

    def _tend(self) -> list[str] | None:
        """Between batches: release what can be, and notice a halt that another process has recorded."""
        self._announce()
        state.require_running(self._applier.db)
        for halt in state.halts(self._applier.db):  # during a deployment, older code may have halted what ours can do
            if halt.stream.partition(" ")[0] in STREAMS.values() and halt.stream not in self._applier.halted_here:
                with self._applier.db.transaction():
                    state.lift(self._applier.db, halt.stream)
        self._releaser.sweep(_BATCH_SECONDS)
        return self._inputs()

    def _announce(self) -> None:
        if self.announced is not self._applier.db.conn:
            fence.announce_consumer(self._applier.db)
            self.announced = self._applier.db.conn

    def _require_one_target(self) -> None:
        if any(not member.endswith(str(self._target_id)) for member in self._cluster.members()):
            raise ConfigError(
                f"Another pipeline named {self.config.name!r} is reading into a different target, and the two would "
                "split the messages between them. Give one of them another `name`."
            )

    def _halt(self, halt: Halt) -> None:
        log.error("Halted: %s", "\n".join([str(halt), *getattr(halt, "__notes__", ())]))
        self.halted = halt
        forget_frames(halt)
        retrying = waiting_out_outages("The consumer", self._rest, self.stop.is_set)
        retrying(self._in_writer, lambda: state.record(self._applier.db, halt))

    def _in_writer(self, work: Callable[[], T]) -> T:
        return self._result(self._writer.submit(work))

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            self._result(writing)

    def _result(self, future: Future[T]) -> T:
        wait([future], _LONG_WRITE_SECONDS)
        while not future.done():
            self.alive_at = time.monotonic()
            self._reader.idle(0.1)
        if is_outage(error := future.exception()) and not isinstance(error, progress.Moved):
            self._applier.db.close()  # after a failover the old session would stay read-only
        return future.result()

    def _rest(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self.stop.is_set():
            self.alive_at = time.monotonic()
            self._reader.idle(min(left, 0.1))
