"""Runs jobs, each in a thread with connections of its own, and records how each run ended."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

import psycopg

from tieout.model.errors import Halt, StandingHalt, TieoutError
from tieout.model.retry import is_outage, summary
from tieout.pg.db import Database, target_of
from tieout.pipeline.direction import Direction
from tieout.pipeline.job import Job
from tieout.store import jobs, state
from tieout.store.jobs import JobReport

log = logging.getLogger(__name__)

_LONGEST_REST = 10  # A failing job rests a second longer each time, up to this.
_RECORD_SECONDS = 2
_JOIN_SECONDS = 5  # jobs work in transactions, so one that is still busy after this can die with the process

_STEADY_SECONDS = 5  # A job that feeds may run until it is stopped. After this long it counts as working.


@dataclass
class _Runs:
    """One job's in this process, by the monotonic clock."""

    job: Job
    began: float | None = None  # of the one that is under way
    succeeded: float | None = None
    failed: float | None = None
    error: str | None = None
    failures: int = 0  # in a row, not counting outages

    def report(self, since: float, now: float) -> JobReport:
        steady = self.job.feeds and now - (self.began or now) > _STEADY_SECONDS
        succeeded, failed = (now - at if at and at >= since else None for at in (self.succeeded, self.failed))
        error = None if failed is None else self.error
        return JobReport(self.job.name, self.job.age_limit, 0 if steady else succeeded, failed, error, self.failures)


class Supervisor:
    """Leaving its block stops every job that it has started, in either direction, and waits for them."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def start(self, direction: Direction, wanted: Iterable[Job]) -> None:
        everything = [_Runs(job) for job in wanted]
        threads = [self._spawn(runs.job.name, partial(self._repeat, direction, runs)) for runs in everything]
        if direction.config.target and threads:
            self._spawn("job records", partial(self._record, direction, everything, threads))

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        self._threads.append(thread := threading.Thread(target=work, name=name, daemon=True))
        thread.start()
        return thread

    def _repeat(self, direction: Direction, runs: _Runs) -> None:
        source, target = direction.databases(only_reads=(job := runs.job).only_reads)
        complaint, rest = None, 0
        with source, target:
            while not self._stop.is_set():
                try:
                    _run_once(runs, source, target)
                    complaint, rest = None, 0
                except Exception as error:
                    source.close()  # after a failover the old sessions would stay read-only
                    target.close()
                    if self._stop.is_set():
                        return
                    if complaint != (complaint := summary(error)):
                        expected = isinstance(error, TieoutError | psycopg.Error)
                        log.warning("The %s job will try again: %s", job.name, complaint, exc_info=not expected)
                    runs.error, runs.failures = complaint, runs.failures + (not is_outage(error))
                    runs.failed, rest = time.monotonic(), min(rest + 1, _LONGEST_REST)
                self._stop.wait(rest or job.every)

    def _record(self, direction: Direction, everything: list[_Runs], threads: list[threading.Thread]) -> None:
        """In a thread of its own, so that a target which hangs holds up no job that can do without it."""
        written, stopping = 0.0, False
        with target_of(direction.config) as target:
            while not stopping:
                if stopping := self._stop.wait(_RECORD_SECONDS):
                    for thread in threads:
                        thread.join()
                now = time.monotonic()
                try:
                    jobs.record(target, [runs.report(written, now) for runs in everything])
                    written = now
                except (TieoutError, psycopg.Error):  # status reports a target that is away
                    target.close()


def _run_once(runs: _Runs, source: Database, target: Database) -> None:
    """It is neither a success nor a failure if another process has the job, or if the pipeline was halted already."""
    try:
        with target.locked(runs.job.lock, wait=False) if runs.job.lock else nullcontext(True) as ours:
            if ours:
                runs.began = time.monotonic()
                runs.job.run(source, target)
                runs.succeeded, runs.failures = time.monotonic(), 0
    except StandingHalt:
        pass
    except Halt as halt:
        state.record(target, halt)
        raise
    finally:
        runs.began = None
