"""The jobs of one direction. Its captures add their own."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator
from functools import partial

from tieout.capture import load, watch
from tieout.capture.trigger import audit, published
from tieout.capture.watch import TableWatch
from tieout.guards import copies, history, identity
from tieout.handlers import mediator
from tieout.handlers.app import App, Sink
from tieout.handlers.sinks import Dispatcher
from tieout.kafka.cluster import Cluster
from tieout.model.messages import table_stream
from tieout.ops.recovery import reconciliation
from tieout.ops.status import notify
from tieout.ops.status.inspector import Inspector
from tieout.ops.status.report import Status
from tieout.pg.db import Database
from tieout.pg.snapshots import take_snapshot
from tieout.pipeline import fence, inputs
from tieout.pipeline.direction import Direction
from tieout.pipeline.job import Job
from tieout.reconcile import replica_watch, schedule
from tieout.reconcile.request import Request
from tieout.reconcile.touched import FollowUp
from tieout.runtime import prune
from tieout.store import beats, registry, state, verdicts
from tieout.store.verdicts import Verdict
from tieout.telemetry.traces import Tracer
from tieout.twoway.polled_side import forget_pushes

log = logging.getLogger(__name__)

_RETRY_UNVERIFIED_SECONDS = 60
LOAD_LOCK, AUDIT_LOCK = "load", "account"


class Jobs:
    def __init__(self, direction: Direction, app: App, tracer: Tracer, stop: threading.Event) -> None:
        self.direction, self.config, self.app, self.stop = direction, direction.config, app, stop
        self.status: Status | None = None  # the latest that this process has seen
        self._tracer = tracer
        self._tables = TableWatch(direction)
        self.load = partial(load.load_pending, direction, self._tables, stop)
        self.touches = FollowUp(direction, stop)
        self._told: set[str] = set()

    @functools.cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self.config)

    @functools.cached_property
    def _inspector(self) -> Inspector:
        return Inspector(self.direction)

    def all(self, *, observed: bool = False) -> Iterator[Job]:
        config, captures = self.config, self.direction.captures
        for capture in captures:
            yield from capture.jobs(self.stop)
        for sink in self.app.sinks.values():
            yield Job(
                f"sink {sink.name}", partial(self._dispatch, sink), every=0.5, lock=f"sink {sink.name}", feeds=True
            )
        if config.installs and config.target and not config.is_back:  # also for processes that are no longer declared
            timeouts = partial(mediator.fire_timeouts, self.direction, self.stop)
            yield Job("timeouts", timeouts, every=0.5, lock="timeouts", feeds=True)
        if config.source and config.target and any(capture.loads_by_scan for capture in captures):
            yield Job("load", self.load, every=1, lock=LOAD_LOCK)
        if config.kafka and config.target:
            yield Job("watch", self.watch, every=3, lock="watch", age_limit=60)
            yield Job("replicas", self.watch_replicas, every=2, lock="replicas", age_limit=60)
            yield Job("touches", self.touches.run, every=1, lock="touches")
        if config.kafka:
            yield Job("audit", self.audit_and_prune, every=30, lock=AUDIT_LOCK, age_limit=600)
        if config.can_reconcile:
            yield Job("reconcile", self.reconcile, every=1, lock="reconcile")
        if observed or config.notify:
            yield Job("status", self.observe, every=3)

    def _dispatch(self, sink: Sink, _: Database, target: Database) -> None:
        Dispatcher(self.config, sink, self._tracer, self.stop).run(target)

    def watch(self, source: Database, target: Database) -> None:
        if any(halt.needs_heal for halt in state.halts(target)):
            return
        with target.locked("setup", wait=False, shared=True) as quiet:  # set-up and heal pass through odd states
            if quiet:
                inputs.verify(self.direction, self._cluster, target)
                watch.check_source(self.direction, source, target)
                if self.config.installs:
                    history.settle(self.config, source, target)
                identity.require(self.config, source, target)
                if self.config.source:
                    self._tables.check(source, target)
                    for step in copies.remove(self.config, source, target):
                        log.warning("Had to %s", step)

    def watch_replicas(self, _: Database, target: Database) -> None:
        """Apart from `watch`, so that it goes on while the source is away."""
        with target.locked("setup", wait=False, shared=True) as quiet:
            if quiet:
                replica_watch.tend(target)
                replica_watch.look(target)

    def audit_and_prune(self, source: Database, target: Database) -> None:
        config = self.config
        if config.installs and config.target:
            seen = take_snapshot(source)
            with contextlib.suppress(fence.NotPassed):  # status has more to say about that
                fence.wait(self.direction, target, beats.fence(source), self.stop, expect_consumer=True)
                audit.audit(self.direction, source, target, seen)
        elif config.installs:
            published.audit_what_is_sent(config, source, self.stop)
        prune.prune(config, source if config.installs else None, target if config.target else None, self.stop)
        if config.target:
            with contextlib.suppress(fence.NotPassed):
                forget_pushes(self.direction, target, self.stop)

    def reconcile(self, source: Database, target: Database) -> None:
        config, now = self.config, target.now()
        upcoming = schedule.next_after(config.reconcile, state.read(target).scheduled_at)
        if not (upcoming and upcoming <= now) or load.pending(self.direction, target):
            self.reconcile_due_tables(target, _RETRY_UNVERIFIED_SECONDS, scheduled=True)
            return
        comparable = [replica.spec for replica in registry.read(target).values() if replica.is_comparable]
        if not config.tables and not config.kafka:
            self.reconcile_tables([])  # which looks for new tables too
        elif names := [
            t.name for t in comparable if schedule.of_table(self.direction, t).schedule == config.reconcile.schedule
        ]:
            self.reconcile_tables(names)
        if config.installs:
            reconciliation.audit_outbox(self.direction, source, target, None, self.stop)
        state.update(target, scheduled_at=now)

    def reconcile_due_tables(self, target: Database, retry_after: float, *, scheduled: bool = False) -> None:
        """Those that are new or unverified, that the last try could not check, or whose own time has come."""
        if state.PIPELINE in (halted := {halt.stream for halt in state.halts(target)}):
            return
        direction, latest, names, spot_checks = self.direction, verdicts.latest(target), [], []
        for name, replica in registry.read(target).items():
            if replica.is_comparable and (replica.loaded or not self.config.kafka) and table_stream(name) not in halted:
                table, last = replica.spec, latest.get(name)
                due = scheduled and schedule.is_due_alone(direction, table, last)
                if due or schedule.wants_another_look(replica, last, retry_after, schedule.of_table(direction, table)):
                    names.append(name)
                elif last and schedule.is_spot_check_due(direction, table, last):
                    spot_checks.append(name)
                elif last and schedule.is_overdue(direction, table, last):
                    names.append(name)
        if names:
            self.reconcile_tables(names)
        if spot_checks:
            request = Request(duty=self.config.reconcile.duty)
            reconciliation.reconcile(direction, spot_checks, lambda *_: request, self.stop, _log_if_bad)

    def reconcile_tables(self, names: list[str]) -> None:
        """With no name, all."""
        reconciliation.reconcile(self.direction, names, partial(schedule.request_for, self.direction), self.stop, _log)

    def observe(self, _: Database, target: Database) -> None:
        self.status = now = self._inspector.status()
        if self.config.notify and not self.config.target:  # with nowhere to record them, each process tells its own
            self._told = notify.tell(self.config, now, self._told)
        elif self.config.notify and now.reachable["target"]:
            notify.tell_once(self.config, target, now)


def _log(verdict: Verdict) -> None:
    level = logging.INFO if verdict.verdict == "agreed" else logging.WARNING
    log.log(level, "Run %s, %s: %s. %s", verdict.run, verdict.table, verdict.verdict, verdict.summary)


def _log_if_bad(verdict: Verdict) -> None:
    if not verdict.is_good:
        _log(verdict)
