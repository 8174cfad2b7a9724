"""Runs jobs, each in a thread with connections of its own, and records how each run ended."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Self

import psycopg

from tieout.model.errors import Halt, StandingHalt, TieoutError
from tieout.model.retry import summary
from tieout.pg.db import Database, target_of
from tieout.pipeline.direction import Direction
from tieout.pipeline.job import Job
from tieout.store import jobs, state

log = logging.getLogger(__name__)

_LONGEST_REST = 10  # A failing job rests a second longer each time, up to this.
_RECORD_SECONDS = 2
_JOIN_SECONDS = 5  # jobs work in transactions, so one that is still busy after this can die with the process

Ended = dict[tuple[str, bool], tuple[float, str | None]]  # by job and whether it failed: when, and its error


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
        ended: Ended = {}
        threads = [self._spawn(job.name, partial(self._repeat, direction, job, ended)) for job in wanted]
        if direction.config.target and threads:
            self._spawn("job records", partial(self._record, direction, ended, threads))

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        self._threads.append(thread := threading.Thread(target=work, name=name, daemon=True))
        thread.start()
        return thread

    def _repeat(self, direction: Direction, job: Job, ended: Ended) -> None:
        source, target = direction.databases(only_reads=job.only_reads)
        complaint, failures = None, 0
        with source, target:
            while not self._stop.is_set():
                try:
                    if _run_once(job, source, target):
                        ended[job.name, False] = time.monotonic(), None
                    complaint, failures = None, 0
                except Exception as error:
                    source.close()  # after a failover the old sessions would stay read-only
                    target.close()
                    if self._stop.is_set():
                        return
                    if complaint != (complaint := summary(error)):
                        expected = isinstance(error, TieoutError | psycopg.Error)
                        log.warning("The %s job will try again: %s", job.name, complaint, exc_info=not expected)
                    ended[job.name, True], failures = (time.monotonic(), complaint), failures + 1
                self._stop.wait(max(job.every, min(failures, _LONGEST_REST)))

    def _record(self, direction: Direction, ended: Ended, threads: list[threading.Thread]) -> None:
        """In a thread of its own, so that a target which hangs holds up no job that can do without it."""
        written: Ended = {}
        stopping = False
        with target_of(direction.config) as target:
            while not stopping:
                if stopping := self._stop.wait(_RECORD_SECONDS):
                    for thread in threads:
                        thread.join()
                latest, now = dict(ended), time.monotonic()
                news = [(name, now - at, error) for (name, _), (at, error) in latest.items() - written.items()]
                try:
                    if news:
                        jobs.record(target, news)
                    written = latest
                except (TieoutError, psycopg.Error):  # status reports a target that is away
                    target.close()


def _run_once(job: Job, source: Database, target: Database) -> bool:
    """Returns false if another process has the job, or if the pipeline was halted already."""
    try:
        with target.locked(job.lock, wait=False) if job.lock else nullcontext(True) as ours:
            if ours:
                job.run(source, target)
            return ours
    except StandingHalt:
        return False
    except Halt as halt:
        state.record(target, halt)
        raise
