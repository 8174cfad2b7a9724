"""`tieout run`: a consumer, the jobs beside it, and the server that shows how they are."""

import contextlib
import gc
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from tieout.apply import replaced
from tieout.capture import load
from tieout.capture.trigger import audit
from tieout.guards import hazards, identity
from tieout.handlers import handled
from tieout.handlers.loading import load_app
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ConfigError, Halt, counted, nearest
from tieout.model.messages import aggregate_stream, table_stream
from tieout.model.problems import Problem, refuse
from tieout.model.retry import is_outage, wait_until, waiting_out_outages
from tieout.model.times import duration
from tieout.ops.recovery import reconciliation
from tieout.ops.setup import replicas
from tieout.ops.status import inspector, notify
from tieout.pg import dumps
from tieout.pg.db import Database, target_of
from tieout.pg.snapshots import take_snapshot
from tieout.pipeline import fence, inputs
from tieout.pipeline.direction import Direction
from tieout.runtime import server
from tieout.runtime.consumer import Consumer
from tieout.runtime.jobs import AUDIT_LOCK, LOAD_LOCK, Jobs
from tieout.runtime.supervisor import Supervisor
from tieout.store import beats, jobs, queue, registry, state
from tieout.telemetry import metrics, traces
from tieout.telemetry.traces import Tracer

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, direction: Direction, stop: threading.Event, tracer: Tracer | None = None) -> None:
        self.direction = direction
        self.config = config = direction.config
        self.stop = stop
        self.app = load_app(config)
        self.tracer = tracer or traces.tracer(config.name)
        self.jobs = Jobs(direction, self.app, self.tracer, stop)
        self.consumer = Consumer(direction, self.app, self.tracer, stop) if config.kafka and config.target else None
        self.back = Pipeline(direction.back, stop, self.tracer) if direction.back else None
        self._both = [self, self.back] if self.back else [self]
        if config.notify:
            notify.channels(config)

    def run(self, listen: tuple[str, int] | None = None) -> None:
        """Until stopped. A halt does not end it, so that an orchestrator does not restart it over and over."""
        with self._running(listen), Supervisor(self.stop) as supervisor, contextlib.ExitStack() as stack:
            supervisor.start(self.direction, self.jobs.all(observed=listen is not None))
            if self.back:
                supervisor.start(self.back.direction, self.back.jobs.all())
                stack.enter_context(self.back._consuming(exit_on_halt=False))
            if self.consumer:
                self.consumer.run(exit_on_halt=False)
            else:
                self.stop.wait()

    def run_until_idle(self, listen: tuple[str, int] | None = None) -> list[Problem]:
        """Until all that the source had at the start is loaded and applied. Returns what is wrong then."""
        if self.config.target is None:
            raise ConfigError("With no [target] there is nothing to catch up with. Leave out --until-idle.")
        with self._running(listen, needs_source=True):
            with contextlib.suppress(Halt), self._all_consuming():  # a halt is on record, and status tells of it
                for pipeline in (*self._both, *self._both)[: 3 if self.back else 1]:  # a write may cause one back
                    pipeline._catch_up_patiently()
                self._await_sinks()
            now = inspector.gather(self.direction)
            if self.config.notify:
                with target_of(self.config) as target:
                    notify.tell_once(self.config, target, now)
            for sink in now.activity.sinks:
                left = f"The sink {sink.sink} has {counted(sink.calls, 'call')} left."
                now.add("sink", sink.sink, f"{left} {sink.error or ''}")
            # All that was sent at the start has arrived. It is no fault that more has come since we stopped.
            return [problem for problem in now.problems if problem.code not in ("connect", "consumer", "behind")]

    def someone_consuming(self) -> contextlib.AbstractContextManager[None]:
        """Run a consumer for the block, unless another process does."""
        with self.direction.connected() as (_, target):
            if self.consumer is None or fence.consumers(target):
                return contextlib.nullcontext()
            handled.require(self.config, self.app, target)
            return self._all_consuming()

    @contextlib.contextmanager
    def _all_consuming(self) -> Iterator[None]:
        with Supervisor(self.stop) as supervisor, contextlib.ExitStack() as stack:
            for pipeline in self._both:
                stack.enter_context(pipeline._consuming(exit_on_halt=True))
                supervisor.start(pipeline.direction, [job for job in pipeline.jobs.all() if job.feeds])
            yield

    @contextlib.contextmanager
    def _consuming(self, *, exit_on_halt: bool) -> Iterator[None]:
        """Consume in the background while the block runs. If the consumer fails, that is the error raised."""
        if self.consumer is None:
            yield
            return
        with ThreadPoolExecutor(1, "consumer") as pool:
            consuming = pool.submit(self.consumer.run, exit_on_halt=exit_on_halt)
            consuming.add_done_callback(lambda _: self.stop.set())
            try:
                wait_until(lambda: self.stop.is_set() or (self.consumer and self.consumer.announced), 30, 0.01)
                yield
            finally:
                self.stop.set()
                consuming.result()

    def _catch_up_patiently(self) -> None:
        with self.direction.connected() as (source, target):
            try:
                self._patiently(lambda: self._catch_up(source, target), source, target)
            except Halt as halt:
                state.record(target, halt)
                raise

    def _await_sinks(self) -> None:
        if self.app.sinks:
            with target_of(self.config) as target:
                while queue.is_flowing(target, list(self.app.sinks)) and not self.stop.wait(0.05):
                    pass

    @contextlib.contextmanager
    def _running(self, listen: tuple[str, int] | None, *, needs_source: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self.tracer.close)
            stack.callback(self.stop.set)
            if listen:
                stack.enter_context(server.serving(listen, self.config, self.consumer, self.jobs))
            for pipeline in self._both:
                with pipeline.direction.naming_errors():
                    pipeline._begin(needs_source=needs_source)
            # Batches are many small objects without cycles, which the collector would walk again and again. And a
            # writer that wakes from the database must not wait the default 5 ms for the decoder to yield.
            gc.freeze()
            gc.set_threshold(200_000, 20, 20)
            sys.setswitchinterval(0.0005)
            yield

    def _begin(self, *, needs_source: bool) -> None:
        with self.direction.connected() as (source, target):
            # A wrong address is reported at once. Once we have been through, an outage is waited out.
            for db in (source, target) if needs_source or not self.config.kafka else (target,):
                db.run("select")
            if self.config.kafka:
                Cluster(self.config).brokers()
            if self.config.target:
                self._patiently(lambda: self._prepare(source, target), source, target)

    def _patiently(self, work: Callable[[], None], *databases: Database) -> None:
        def rest(seconds: float) -> None:
            for db in databases:
                db.close()
            self.stop.wait(seconds)

        waiting_out_outages("tieout", rest, self.stop.is_set)(work)

    def _prepare(self, source: Database, target: Database) -> None:
        config = self.config
        if config.kafka is None:
            reconciliation.register(self.direction, source, target)
            return
        if not target.exists():
            identity.require(config, source, target)
        if not (config.installs or config.tables):  # a subscriber has nothing else to set up
            inputs.require_topics(config, Cluster(config), [*config.subscribed_topics, *config.foreign_topics])
            refuse(() if target.exists() else hazards.of_target(config, target))
            with target.transaction(), dumps.kept_working(target):
                state.migrate(target)
        state.read(target)
        if (self.app.command_handlers or self.app.processes) and not target.beside(config.capture_schema).exists():
            raise ConfigError(
                "A reply or a next step commits with the handler's writes, so commands and processes need the outbox "
                "there. Give [source] and [target] the same database, and run: tieout setup"
            )
        replicas.adopt_declarations(config, target)
        replaced.begin_late(target)
        inputs.follow_new(self.direction, Cluster(config), target)
        tables = registry.read(target)
        for name in self.app.change_handlers.keys() - tables.keys():
            raise ConfigError(f"A handler is for changes to {name!r}, which is not set up.{nearest(name, tables)}")
        handled.require(config, self.app, target)
        registry.note_handled(target, self.app.change_handlers)
        state.lift_for_new_code(target)
        for stream in (*map(table_stream, tables), *(aggregate_stream(name) for name, _ in self.app.event_handlers)):
            metrics.expect_stream(stream)
        try:
            self.jobs.watch(source, target)
        except Halt as halt:
            state.record(target, halt)
        except Exception as error:  # the stream can be applied while the source is away or wrong
            if not (is_outage(error) or isinstance(error, identity.WrongSource)):
                raise

    def _catch_up(self, source: Database, target: Database) -> None:
        config, direction = self.config, self.direction
        if self.consumer is None:
            self.jobs.reconcile_tables([])
            return
        state.require_running(target)
        seen = number = None
        while load.pending(direction, target) and not self.stop.is_set():
            with target.locked(LOAD_LOCK):
                self.jobs.load(source, target)
        if config.installs:
            seen, number = take_snapshot(source), beats.fence(source)
        if config.foreign_topics:  # what the source has now takes a moment to reach them, and no marker says when
            self.stop.wait(duration(config.reconcile.settle).total_seconds())
        for replica in (replica for replica in registry.read(target).values() if replica.is_applied):
            with contextlib.suppress(fence.NotPassed):  # status says why
                direction.capture_of(replica.spec.settings).flush(target, [replica], self.stop)
        ends = fence.ends_of(config, direction.unmarked_topics)
        fence.wait(direction, target, number, self.stop, subscriptions=True, ends=ends, expect_consumer=True)
        self.consumer.release_all()
        if seen:
            with target.locked(AUDIT_LOCK):
                audit.audit(direction, source, target, seen)
        with target.locked("replicas"):
            self.jobs.watch_replicas(source, target)
        with target.locked("touches"):
            self.jobs.touches.run(source, target, eager=True)
        if config.can_reconcile:
            self.jobs.watch(source, target)
            self.jobs.reconcile_due_tables(target, 0)
        jobs.note_done(target, [job.name for job in self.jobs.all() if not job.feeds])
