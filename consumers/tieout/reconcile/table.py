"""Reconciles one table, and stores the verdict."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from datetime import UTC, datetime

import msgspec
import psycopg

from tieout.apply.applier import Applier
from tieout.capture import declared, watch
from tieout.guards import identity
from tieout.model.errors import TieoutError
from tieout.model.messages import Key, table_stream
from tieout.model.retry import summary
from tieout.model.times import duration
from tieout.pg.db import reader_of, target_of
from tieout.pg.mapping import lookback_column
from tieout.pipeline.direction import Direction
from tieout.reconcile.compare import Stopped
from tieout.reconcile.conclude import Findings, conclude, is_news, settled
from tieout.reconcile.confirm import Marks
from tieout.reconcile.passes import Passes
from tieout.reconcile.request import Request
from tieout.reconcile.stage import Stage
from tieout.store import registry, state, touches, verdicts
from tieout.store.registry import Replica
from tieout.store.verdicts import Verdict

log = logging.getLogger(__name__)

_READING = {"max_parallel_workers_per_gather": "0", "work_mem": "32MB"}


class Reconciler:
    def __init__(self, direction: Direction, stop: threading.Event) -> None:
        self.direction = direction
        self.config = config = direction.config
        self.stop = stop
        self._stack = ExitStack()
        self.target = self._stack.enter_context(target_of(config, _READING))
        self._staging = self._stack.enter_context(target_of(config, _READING))
        self.source = self._stack.enter_context(reader_of(config, _READING)) if config.source else self._staging
        self._work = self._stack.enter_context(target_of(config, _READING))
        self._applier = self._stack.enter_context(Applier(direction))
        self._marks: Marks | None = None

    def close(self) -> None:
        self._stack.close()

    def reconcile(self, name: str, run: int, request: Request, obstacle: str | None = None) -> Verdict:
        # A look at touched rows changes nothing, and so need not wait for a long comparison of their table.
        with nullcontext() if request.touched and not request.repair else self._work.locked(f"reconcile {name}"):
            began, started_at = time.monotonic(), self.target.value("select clock_timestamp()")
            replica = registry.require(self.target, name)
            seen, found = touches.see(self.target, replica), Findings()
            verdict = Verdict(run, name, started_at, by=replica.spec.settings.reconcile.by)
            if request.touched and not seen.is_whole:
                verdict.touched, verdict.complete, verdict.covered = True, False, "those that others wrote"
            try:
                if obstacle := obstacle or self._obstacle(replica):
                    verdict.summary = obstacle
                else:
                    found = self._check(replica, verdict, request, seen)
            except Stopped:
                raise
            except Exception as error:
                if not isinstance(error, psycopg.Error | TieoutError):
                    log.exception("%s could not be compared", name)
                verdict.summary = f"It could not be checked: {summary(error).rstrip('.')}."
            verdict.seconds = round(time.monotonic() - began, 3)
            self._record(replica, verdict, request, settled(seen, verdict, found))
            return verdict

    def _record(self, replica: Replica, verdict: Verdict, request: Request, right: list[int]) -> None:
        with self.target.transaction():
            if not verdict.touched or is_news(verdict, verdicts.history(self.target, replica.name, 1)):
                verdicts.save(self.target, verdict)
            touches.forget(self.target, replica.id, right)
            if verdict.touched and verdict.is_good and right:
                registry.compare_again(self.target, replica.name, "rows that others wrote have been put back")
            if verdict.complete and (verdict.is_good or (request.repair and verdict.verdict == "diverged")):
                registry.clear_unverified(self.target, replica, verdict.at)
            if verdict.complete and verdict.is_good and replica.load_run:  # every row is the source's now
                registry.set_load_run(self.target, replica.name, None)

    def mend(self, name: str, keys: Sequence[Key]) -> Verdict:
        """Repair these rows, or all. That says nothing of the table, so no verdict is stored."""
        with self._work.locked(f"reconcile {name}"):
            replica = registry.require(self.target, name)
            verdict = Verdict(verdicts.next_run(self.target), name, datetime.now(UTC), covered="those in question")
            if obstacle := self._obstacle(replica):
                raise TieoutError(obstacle)
            self._check(
                replica,
                verdict,
                Request(True, True, mass_change=True, keys=tuple(keys), exact=True),
                touches.Seen([], {}, False),
            )
            return verdict

    def _obstacle(self, replica: Replica) -> str | None:
        for halt in state.halts(self.target):
            if halt.stream == table_stream(replica.name) or halt.needs_heal:
                return f"The {halt.stream} is halted. {halt.cause}"
        if self.config.kafka and not replica.loaded:
            return "It is not loaded yet. `tieout run` loads it."
        return None

    def _window(self, replica: Replica, verdict: Verdict, request: Request) -> str | None:
        """The first day that is covered. A table in doubt, or last found wanting as a whole, is covered whole."""
        lookback, last = replica.spec.settings.reconcile.lookback, verdicts.last(self.target, replica.name)
        if not lookback or request.full or replica.unverified_because or (last and last.complete and not last.is_good):
            return None
        since = str(self.target.value("select (now() - $1::interval)::date", duration(lookback)))
        verdict.complete, verdict.covered = False, f"{lookback_column(replica.spec)} from {since}"
        return since

    def _check(self, replica: Replica, verdict: Verdict, request: Request, seen: touches.Seen) -> Findings:
        identity.require_source(self.config, self.source, self.target)
        self._marks = self._marks or Marks.take(self.source, self.target)
        replica = msgspec.structs.replace(
            replica, spec=declared.table(self.direction, self.source, self.target, replica.spec)
        )
        capture = self.direction.capture_of(replica.spec.settings)
        with ExitStack() as stack:
            stage = None
            if not capture.compares_in_place(replica.spec):
                if (refusal := capture.before_copying(self.target, replica, self.stop)) and not request.mass_change:
                    request = msgspec.structs.replace(request, refusal=refusal)
                reader = stack.enter_context(closing(capture.open(replica.spec, self.source)))
                stage = Stage(stack.enter_context(closing(self._staging)), replica, capture, reader)
                stage.fill(list(seen.by_key) if verdict.touched else request.keys)
            connections = (self._applier, self.source, self.target, self._work)
            passes = Passes(*connections, self.stop, self._marks, replica, stage, verdict)
            if not verdict.touched:
                passes.run(request, None if seen.is_whole else self._window(replica, verdict, request))
            if not verdict.complete and (keys := tuple(seen.by_key.keys() - passes.found.keys)):
                # Someone is known to have written each of these, so their number says nothing against the source.
                passes.run(msgspec.structs.replace(request, keys=keys, mass_change=True))
        conclude(verdict, passes.found, replica, watch.unsent_columns(self.source, replica.spec))
        return passes.found
