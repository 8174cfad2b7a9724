"""Work that a running pipeline repeats beside its consumer. `runtime/supervisor.py` runs it."""

from collections.abc import Callable
from typing import NamedTuple

from tieout.pg.db import Database


class Job(NamedTuple):
    name: str
    run: Callable[[Database, Database], object]  # it takes the source and the target
    every: float  # seconds of rest after each run
    lock: str | None = None  # an advisory lock that keeps it to one process. Other versions of tieout must use the same
    feeds: bool = False  # without it a message would not reach Kafka, a sink or its timeout, so a catch-up runs it too
    only_reads: bool = False  # its session in the source cannot write
    age_limit: float | None = None  # seconds without a success that turn status red. None if its work has its own limit
