"""The work beside the consumer. Each job has a thread, and an advisory lock that keeps it to one process at a time."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable

import psycopg

from tieout.apply.applier import Applier
from tieout.capture import load, watch
from tieout.capture.poll import poller
from tieout.capture.trigger import audit, published, relay
from tieout.config import Config
from tieout.guards import copies, history, identity
from tieout.handlers import mediator
from tieout.handlers.app import App, Sink
from tieout.handlers.sinks import Dispatcher
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ConfigError, Drift, Halt, TieoutError
from tieout.model.messages import table_stream
from tieout.model.retry import summary, wait_until
from tieout.ops.recovery import reconciliation
from tieout.ops.status import notify
from tieout.ops.status.inspector import Inspector
from tieout.ops.status.report import Status
from tieout.pg.db import Database, reader_of, source_of, target_of
from tieout.pg.snapshots import Snapshot, take_snapshot
from tieout.pipeline import fence, inputs
from tieout.reconcile import schedule
from tieout.runtime import prune
from tieout.store import accounts, beats, registry, state, verdicts
from tieout.store.registry import Replica
from tieout.store.verdicts import Verdict
from tieout.telemetry.traces import Tracer

log = logging.getLogger(__name__)

Job = Callable[[Database, Database], None]  # it takes the source and the target

_RETRY_UNVERIFIED_SECONDS = 60
_SOUND_SECONDS = 300
_CONFIRM_SECONDS = 150  # two of Connect's default offset flushes


class Jobs:
    def __init__(self, config: Config, app: App, tracer: Tracer, stop: threading.Event) -> None:
        self._tracer = tracer
        self.config = config
        self.app = app
        self.stop = stop
        self.status: Status | None = None  # the latest that this process has seen
        self._told: set[str] = set()
        self._sound: dict[str, object] = {}
        self._sound_until = 0.0
        self._threads: list[threading.Thread] = []

    @functools.cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self.config)

    @functools.cached_property
    def _inspector(self) -> Inspector:
        return Inspector(self.config)

    def start(self, *, observed: bool) -> None:
        config = self.config
        self.start_feeding()
        for job, seconds, wanted in (
            (self.load, 1, config.installs and config.target),
            (self.watch, 3, config.kafka and config.target),
            (self.account, 30, config.kafka),
            (self.reconcile, 1, config.can_reconcile),
        ):
            if wanted:
                self._spawn(job.__name__, seconds, job)
        if config.has_wal:
            self._spawn("publication", 2, functools.partial(watch.stand_aside, config), everywhere=True)
        if observed or config.notify:
            self._spawn("status", 3, self.observe, everywhere=True)

    def start_feeding(self) -> None:
        """The jobs without which a message would not reach Kafka, a sink, or its timeout."""
        config, stop = self.config, self.stop
        if config.relays:
            relaying = relay.Relay(config, stop)
            self._spawn("relay", 0.002, lambda source, _: relaying.run(source), everywhere=True)
        for share in range(poller.WORKERS if config.polled_topics else 0):
            self._spawn("poll", 0.05, poller.Poller(config, share, stop).run, everywhere=True, only_reads=True)
        for sink in self.app.sinks.values():
            self._spawn(f"sink {sink.name}", 0.5, functools.partial(self._dispatch, sink))
        if config.installs and config.target and not config.is_back:  # also for processes that are no longer declared
            self._spawn("timeouts", 0.5, lambda source, target: mediator.fire_timeouts(config, source, target, stop))

    def _dispatch(self, sink: Sink, _: Database, target: Database) -> None:
        Dispatcher(self.config, sink, self._tracer, self.stop).run(target)

    def join(self, seconds: float) -> None:
        """Jobs work in transactions, so one that is still busy after this can be left to die with the process."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def databases(self, *, only_reads: bool = False) -> tuple[Database, Database]:
        """Source and target. A pipeline that has only one gets it twice, and its jobs do not use the other."""
        config = self.config
        first = (reader_of if only_reads else source_of)(config) if config.source else target_of(config)
        return first, target_of(config) if config.source and config.target else first

    def _spawn(
        self, name: str, seconds: float, job: Job, *, everywhere: bool = False, only_reads: bool = False
    ) -> None:
        source, target = self.databases(only_reads=only_reads)

        def loop() -> None:
            complaint, failures = None, 0
            while not self.stop.is_set():
                try:
                    self._singleton(name, job, source, target, everywhere=everywhere)
                    complaint, failures = None, 0
                except Exception as error:
                    failures += 1
                    if complaint != (complaint := summary(error)) and not self.stop.is_set():
                        expected = isinstance(error, TieoutError | psycopg.Error)
                        log.warning("The %s job will try again: %s", name, complaint, exc_info=not expected)
                self.stop.wait(max(seconds, min(failures, 10)))
            source.close()
            target.close()

        self._threads.append(threading.Thread(target=loop, name=name, daemon=True))
        self._threads[-1].start()

    def _singleton(self, name: str, job: Job, source: Database, target: Database, *, everywhere: bool) -> None:
        try:
            if everywhere:
                job(source, target)
            else:
                with target.locked(name, wait=False) as ours:
                    if ours:
                        job(source, target)
        except Halt as halt:
            state.record(target, halt)
        except Exception:
            source.close()  # after a failover the old sessions would stay read-only
            target.close()
            raise

    def load(self, source: Database, target: Database) -> None:
        def pass_fence() -> None:
            fence.wait(self.config, target, beats.fence(source), self.stop, expect_consumer=True)

        refusals = []
        for replica in load.pending(target):
            identity.require_source(self.config, source, target)
            watch.check_tables(source, target, self._sound)
            try:
                with Applier(self.config) as applier:
                    load.load(applier, source, registry.require(target, replica.name), self.stop, pass_fence)
            except (ConfigError, Drift) as refusal:  # the other tables need not wait for this one
                refusals.append(refusal)
        if refusals and load.pending(target):
            raise refusals[0]

    def watch(self, source: Database, target: Database) -> None:
        if any(halt.needs_heal for halt in state.halts(target)):
            return
        with target.locked("setup", wait=False, shared=True) as quiet:  # set-up and heal pass through odd states
            if quiet:
                inputs.verify(self.config, self._cluster, target)
                if self.config.installs:
                    watch.check_source(self.config, source, target)
                    history.settle(self.config, source, target)
                identity.require(self.config, source, target)
                if self.config.source:
                    if time.monotonic() > self._sound_until:  # a domain or a role can change too
                        self._sound, self._sound_until = {}, time.monotonic() + _SOUND_SECONDS
                    watch.check_tables(source, target, self._sound)
                    for step in copies.remove(self.config, source, target):
                        log.warning("Had to %s", step)

    def account(self, source: Database, target: Database) -> None:
        config = self.config
        if config.installs:
            seen, number = take_snapshot(source), beats.fence(source)
            if config.target:
                with contextlib.suppress(fence.NotPassed):  # status has more to say about that
                    fence.wait(config, target, number, self.stop, expect_consumer=True)
                    self.audit(source, target, seen)
            elif config.relays:
                published.audit(config, source, Snapshot(accounts.read(source, config).relay_cursor))
            elif self._slot_confirms(source):
                published.audit(config, source, seen)
        prune.prune(config, source if config.installs else None, target if config.target else None, self.stop)
        if config.polled_topics:
            with contextlib.suppress(fence.NotPassed):
                prune.forget_pushes(config, target, self.stop)

    def _slot_confirms(self, source: Database) -> bool:
        passed = "select confirmed_flush_lsn >= $2::text::pg_lsn from pg_replication_slots where slot_name = $1"
        here = source.value("select pg_current_wal_lsn()::text")
        wait_until(lambda: self.stop.is_set() or source.value(passed, self.config.slot, here), _CONFIRM_SECONDS, 1)
        return bool(source.value(passed, self.config.slot, here))

    def audit(self, source: Database, target: Database, seen: Snapshot) -> None:
        """A lost change is delivered at once: versions keep it in order. What has a handler waits for a person."""
        config = self.config
        whole = bool(state.read(target).missing)
        missing = audit.find(config, source, target, seen, whole_outbox=whole)
        if changes := [change for change in missing.changes if change[2] not in self.app.change_handlers]:
            log.warning("%s changes never came through Kafka, and are being read from the source", f"{len(changes):,}")
            audit.record(config, source, target, seen, missing)
            with Applier(config) as applier:
                audit.deliver(config, source, applier, audit.Missing([], changes))
            missing = audit.find(config, source, target, seen, whole_outbox=whole)
        audit.record(config, source, target, seen, missing)

    def reconcile(self, source: Database, target: Database) -> None:
        config = self.config
        upcoming = schedule.next_after(config.reconcile, state.read(target).scheduled_at)
        now = target.value("select now()")
        if upcoming and upcoming <= now and not load.pending(target):
            replicas = self._comparable(target)
            names = [
                r.name
                for r in replicas
                if schedule.of_table(config.reconcile, r.spec).schedule == config.reconcile.schedule
            ]
            if not config.tables and not config.kafka:
                self.reconcile_all()  # which looks for new tables too
            elif names:
                self._reconcile(names)
            if config.installs:
                reconciliation.audit_outbox(config, source, target, None, self.stop)
            state.update(target, scheduled_at=now)
        else:
            self.reconcile_due_tables(target, _RETRY_UNVERIFIED_SECONDS, scheduled=True)

    def _comparable(self, target: Database) -> list[Replica]:
        return [replica for replica in registry.read(target).values() if replica.is_comparable]

    def reconcile_due_tables(self, target: Database, retry_after: float, *, scheduled: bool = False) -> None:
        """Reconcile the tables that are in doubt, that the last try could not check, or whose own time has come."""
        halts = state.halts(target)
        if any(halt.stream == state.PIPELINE for halt in halts):
            return
        halted, latest, names = {halt.stream for halt in halts}, verdicts.latest(target), []
        for replica in self._comparable(target):
            settings, last = self.config.reconcile, latest.get(replica.name)
            checkable = (replica.loaded or not self.config.kafka) and table_stream(replica.name) not in halted
            due = scheduled and schedule.is_due_alone(settings, replica.spec, last)
            repairs = schedule.of_table(settings, replica.spec).repair
            if checkable and (due or schedule.wants_another_look(replica, last, retry_after, repairs)):
                names.append(replica.name)
        if names:
            self._reconcile(names)

    def reconcile_all(self) -> None:
        self._reconcile([])

    def _reconcile(self, names: list[str]) -> None:
        def report(verdict: Verdict) -> None:
            level = logging.INFO if verdict.verdict == "agreed" else logging.WARNING
            log.log(level, "Run %s, %s: %s. %s", verdict.run, verdict.table, verdict.verdict, verdict.summary)

        reconciliation.reconcile(
            self.config, names, functools.partial(schedule.request_for, self.config.reconcile), self.stop, report
        )

    def observe(self, _: Database, target: Database) -> None:
        self.status = now = self._inspector.status()
        if self.config.notify and not self.config.target:  # with nowhere to record them, each process tells its own
            self._told = notify.tell(self.config, now, self._told)
        elif self.config.notify and now.reachable["target"]:
            notify.tell_once(self.config, target, now)
