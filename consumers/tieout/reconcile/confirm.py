"""Tells a key that has diverged from one that the stream has yet to catch up with."""

import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from tieout.model.messages import table_stream
from tieout.model.times import duration
from tieout.pg.db import Database
from tieout.pg.snapshots import take_snapshot
from tieout.pipeline import fence
from tieout.pipeline.direction import Direction
from tieout.reconcile.compare import Candidate, Comparison, Stopped
from tieout.reconcile.sides import Seen, Side
from tieout.reconcile.stage import Stage
from tieout.store import held, registry, state
from tieout.store.registry import Replica
from tieout.store.verdicts import Kind

_ROUNDS = 3


class Diverged(Struct):
    candidate: Candidate
    version: int | None  # the ledger's, read before the source was
    stamp: int  # the highest version of the key that the source's row is known to cover

    @property
    def kind(self) -> Kind:
        return "extra" if self.candidate.source is None else "missing" if self.candidate.target is None else "changed"

    @property
    def is_flawed(self) -> bool:
        return bool(self.candidate.source and self.candidate.source.is_flawed)


def differ(source: Seen | None, target: Seen | None) -> bool:
    return (source and source.hash) != (target and target.hash)


class Marks(NamedTuple):
    """A moment, and the oldest transaction that was then open in each database."""

    at: float
    source: int
    target: int

    @classmethod
    def take(cls, source: Database, target: Database) -> "Marks":
        oldest = [take_snapshot(db).xmin for db in (source, target)]
        return cls(time.monotonic(), *oldest)

    def follow(self, candidate: Candidate) -> bool:
        """Whether its rows were written before this. One that the source lacks may have been deleted at any time."""
        if candidate.source is None or candidate.source.is_flawed:
            return False
        pairs = ((candidate.source, self.source), (candidate.target, self.target))
        return all(0 < (xid - int(row.xmin)) % 2**32 < 2**31 for row, xid in pairs if row)


class Confirmer:
    def __init__(
        self,
        direction: Direction,
        replica: Replica,
        sides: tuple[Side, Side],
        stop: threading.Event,
        stage: Stage | None,
        marks: Marks | None,
    ) -> None:
        self._marks = None if stage else marks  # a staged copy's rows have no age
        self._stage = stage
        self._horizon: int | None = None  # a version from here on may be newer than the staged copy
        self.direction, self.config = direction, direction.config
        self.capture = direction.capture_of(replica.spec.settings)
        self.replica = replica
        self.source, self.target = sides
        self.stop = stop
        self.unconfirmed = 0
        self.overtaken = 0  # keys that the stream rewrote meanwhile, from a newer image of the whole row
        self.obstacle: str | None = None
        self._stalled = False
        self.fenced = self.config.kafka is not None and self.capture.can_fence

    def diverged(self, comparison: Comparison) -> Iterator[list[Diverged]]:
        if self._stage and not self._stage.fetches and comparison.candidates:
            self._scan_again(self._stage)
        if self.fenced:
            # A change that was on its way may be older than a column, and lack it. One from a later round cannot be.
            for _ in range(2):
                self.overtaken = 0
                for page in comparison.pages():
                    yield self._behind_fence(page, comparison)
        elif comparison.candidates:
            yield from self._after_settling(comparison)

    def _scan_again(self, stage: Stage) -> None:
        """Rows cannot be fetched one by one. So all are read once more, and then the stream catches up once."""
        self._await_pushes()
        horizon = stage.fill()
        if self.fenced and self._pass_fence():
            self._horizon = horizon

    def _await_pushes(self) -> None:
        if self._horizon is None:
            writer = self.direction.writer_of(self.replica)
            writer.await_writes_to_source(self.direction, self.replica.spec, self.target.db, self.stop)

    def _look_at_target(self, keys: list[tuple[str, ...]]) -> list[tuple[Seen | None, int | None]]:
        with self.target.db.snapshot():
            return list(zip(self.target.look(keys), self.replica.ledger.versions(self.target.db, keys), strict=True))

    def _behind_fence(self, page: list[Candidate], comparison: Comparison) -> list[Diverged]:
        """Read the target, then the source, then let the stream catch up, and read the target again.

        Whatever the source's row owed to a change that the ledger lacked has arrived by then, and moved the ledger.
        So a key whose ledger entry and row stood still, and which differed, has diverged.
        """
        source, target, name = self.source.db, self.target.db, self.replica.name
        audited, floor = state.read(target).audited, registry.require(target, name).floor
        keys = [candidate.key for candidate in page]
        before = self._look_at_target(keys)
        self._await_pushes()
        with source.snapshot():
            found = [
                Diverged(candidate._replace(source=seen, target=copy), version, max(version or 0, floor))
                for candidate, seen, (copy, version) in zip(page, self.source.look(keys), before, strict=True)
                if differ(seen, copy) and (self.replica.spec.compares_rows or (seen and copy))
            ]
            if not found:
                return []
            keys = [one.candidate.key for one in found]
            logged, truncated = self.capture.logged_versions(source, name, audited, keys)
        # With nothing on its way to a key, there is nothing to wait for, and no consumer need be running.
        on_its_way = [
            not self.capture.has_changelog or self.replica.ledger.loose or max(version, truncated) > one.stamp
            for one, version in zip(found, logged, strict=True)
        ]
        caught_up = not any(on_its_way) or self._pass_fence()
        parked = held.covered(target, table_stream(name), keys)
        confirmed, overtaken = [], []
        for one, now, waits, version, kept in zip(
            found, self._look_at_target(keys), on_its_way, logged, parked, strict=True
        ):
            newer = self._horizon is not None and (one.version or 0) >= self._horizon
            if newer or now[1] != one.version or (now[0] != one.candidate.target and waits):
                overtaken.append(one.candidate)
            elif now[0] != one.candidate.target:
                self.unconfirmed += 1
                self.obstacle = self.obstacle or "Something other than the stream is writing to the replica."
            elif waits and not caught_up:
                self.unconfirmed += 1
            else:
                one.stamp = max(one.stamp, version, truncated, kept)
                confirmed.append(one)
        self.overtaken += len(overtaken)
        comparison.look_again(overtaken)
        return confirmed

    def _pass_fence(self) -> bool:
        if self._stalled or self._horizon is not None:
            return not self._stalled
        try:
            running = bool(fence.consumers(self.target.db))  # with no job running, nothing more will be sent
            fence.catch_up(self.direction, self.source.db, self.target.db, [self.replica], self.stop, flush=running)
        except fence.NotPassed as error:
            if self.stop.is_set():
                raise Stopped("The reconciliation was stopped.") from None
            self.obstacle, self._stalled = str(error), True
        return not self._stalled

    def _after_settling(self, comparison: Comparison) -> Iterator[list[Diverged]]:
        """With no fence, a key has diverged if both of its rows stood still for the settling time, and differ.

        Rows that are older than the run have been standing still all through the scan, so they get an early round.
        """
        settle, seen_at = duration(self.config.reconcile.settle).total_seconds(), time.monotonic()
        for marks in [self._marks] * bool(self._marks) + [None] * _ROUNDS:
            if self.stop.wait((marks.at if marks else seen_at) + settle - time.monotonic()):
                raise Stopped("The reconciliation was stopped.")
            self.unconfirmed = 0
            if self.config.kafka and not self._pass_fence():  # what is in Kafka by now must be applied
                self.unconfirmed = comparison.candidates
                return
            for page in comparison.pages():
                yield self._standing_still(page, comparison, marks)
            if not self.unconfirmed:
                return
            seen_at = seen_at if marks else time.monotonic()
        self.obstacle = "They kept changing, and were never seen to agree. Try again when the table is quieter."

    def _standing_still(self, page: list[Candidate], comparison: Comparison, marks: Marks | None) -> list[Diverged]:
        floor = registry.require(self.target.db, self.replica.name).floor
        keys = [candidate.key for candidate in page]
        copies = self._look_at_target(keys)
        still, later = [], []
        for was, seen, (copy, version) in zip(page, self.source.look(keys), copies, strict=True):
            now = was._replace(source=seen, target=copy)
            if differ(seen, copy) and now == was and (marks is None or marks.follow(now)):
                still.append(Diverged(now, version, max(version or 0, floor)))
            elif differ(seen, copy):
                later.append(was if marks else now)
        comparison.look_again(later)
        self.unconfirmed += len(later)
        return still
