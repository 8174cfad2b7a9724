"""psycopg's connection, with statements that are put off and with a limit on how long an answer may take."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast
from uuid import UUID

import psycopg
from psycopg.abc import PQGen

from tieout.model.errors import Outage

if TYPE_CHECKING:
    from tieout.pg.db import Database

T = TypeVar("T")


class Connection(psycopg.Connection[Any]):
    """What handlers get. Ours find their way back to the pipeline's schema through it."""

    database: "Database"
    cause: UUID | None = None  # the one event that is being handled
    calls = 0  # how many calls to sinks that event's handler has queued
    deferred: list[tuple[Any, Any]]  # statements and their parameters, which `tieout.defer` has put off

    patience: float | None = None  # seconds that any answer may take

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return super().wait(self._within(self.patience, gen) if self.patience else gen, *arguments, **options)

    def _within(self, seconds: float, gen: PQGen[T]) -> PQGen[T]:
        """A server that hangs keeps its connections open, and heeds no statement_timeout."""
        deadline = time.monotonic() + seconds
        try:
            wanted = next(gen)
            while time.monotonic() < deadline:
                wanted = gen.send((yield wanted))
        except StopIteration as end:
            return cast(T, end.value)
        self.close()
        raise Outage(
            f"The {self.database.side} has not answered for {seconds:.0f} s. Check its server and the network."
        )

    def flush(self) -> None:
        if self.deferred:
            with self.pipeline(), super().cursor() as cursor:
                for statement, group in itertools.groupby(self.deferred, itemgetter(0)):
                    cursor.executemany(statement, map(itemgetter(1), group))
            self.deferred = []  # only now: a failure that a handler swallows must come again

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        self.flush()
        return super().cursor(*arguments, **options)

    @contextlib.contextmanager
    def transaction(self, *arguments: Any, **options: Any) -> Iterator[psycopg.Transaction]:
        self.flush()
        with super().transaction(*arguments, **options) as transaction:
            try:
                yield transaction
                self.flush()
            finally:
                self.deferred = []
