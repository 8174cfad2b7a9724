"""Writes one table's changes: into the ledger where they are news, and from there into the replica."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import ClassVar

import psycopg

from tieout.apply import images
from tieout.apply.failures import dead_letter
from tieout.apply.images import UNFIT, Prepared
from tieout.apply.packed import Packed
from tieout.apply.projection import Projection
from tieout.apply.replaced import Replaced
from tieout.apply.transaction import HALTED, Again, Transaction
from tieout.model.errors import Drift, forget_frames
from tieout.model.messages import Change, Pack, table_stream
from tieout.model.retry import is_outage, summary
from tieout.model.tables import Table
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.store import registry
from tieout.store.ledger import Entry, Guard
from tieout.store.registry import Replica

Attempt = Callable[[list[Change]], None]

BEGAN_ANEW = "Its log's positions have started again, as after a failover or a reset binlog. Recover with: tieout heal"
_GUARDS = {"stream": Guard.NEWER, "heal": Guard.NEWER, "release": Guard.RELEASED, "repair": Guard.ALWAYS}
_RETRY_PART = 128  # A failing batch is cut into parts of this size. Halving it would redo its good changes many times.
# These SQLSTATE classes mean a missing table, column or right, so no one change is to blame.
_TABLE_ERRORS = ("42", "0A", "3F")
_CONFLICTS = (psycopg.errors.UniqueViolation, psycopg.errors.ExclusionViolation)


class ReplicaWriter:
    """The plain writer, which lasts for one transaction. `plan.py` chooses between it and its subclasses."""

    projection_type: ClassVar[type[Projection]] = Projection
    _passing: tuple[type[Exception], ...] = _CONFLICTS  # the row that has the value may be about to give it up

    def __init__(self, direction: Direction, tx: Transaction, replica: Replica, projection: Projection) -> None:
        self.direction, self.tx, self.replica, self.projection = direction, tx, replica, projection
        self.stream = table_stream(replica.name)

    @classmethod
    def check(cls, db: Database, replica: Replica) -> None:
        """At set-up: have PostgreSQL check every statement, on no rows."""
        cls.projection_type(replica).check(db)

    @classmethod
    def can_prepare(cls, changes: list[Change]) -> bool:
        """Whether these changes can be turned into parameters before the transaction begins."""
        return True

    @classmethod
    def prepare_packs(cls, replica: Replica, packs: Sequence[Pack]) -> Packed | None:
        """None if they must be opened into changes."""
        return None

    def apply_packs(self, packed: Packed) -> bool:
        """Write all of them, or else nothing. They are then opened, and `apply` gets their changes."""
        return False

    @classmethod
    def await_writes_to_source(
        cls, direction: Direction, table: Table, target: Database, stop: threading.Event
    ) -> None:
        """Before a comparison: return once the source has all that we have yet to write there."""

    def truncate(self, truncate: Change) -> None:
        tx, name = self.tx, self.replica.name

        def attempt(_: list[Change]) -> None:
            self.projection.truncate(tx.db, truncate.version)
            registry.note_truncate(tx.db, name, truncate.version)
            tx.floors[name] = truncate.version

        if truncate.version <= tx.floors[name]:
            tx.count(self.stream, "stale")
        else:
            tx.count(self.stream, "applied", len(self._isolate([truncate], attempt)))

    def apply(self, changes: list[Change], prepared: Prepared | None) -> None:
        """Write the changes. Where the replica had rows of someone else's, record those that they replace."""
        if self.replica.load_run is None or self.tx.mode == "repair":
            self.write(changes, prepared)
            return
        replaced = Replaced(self.tx.db, self.replica, self.projection, released=self.tx.mode == "release")
        sound = self._isolate(changes, replaced.look)
        self.write(sound, prepared if len(sound) == len(changes) else None)
        replaced.record()

    def write(self, changes: list[Change], prepared: Prepared | None) -> None:
        tx, offered, held_before = self.tx, len(changes), len(self.tx.holds)
        tx.policy.succeeded(self.stream, offered)
        if self.stream in tx.halts:
            tx.hold(changes, "halted", HALTED)
            return
        floor = tx.floors[self.replica.name]
        changes, prepared = self._before_write(changes, prepared)
        if floor:
            changes = [change for change in changes if change.version >= floor]
        drift: str | None = None
        after_drift: list[Change] = []
        if prepared is None or prepared.revision != self.replica.revision or len(changes) < offered:
            prepared, drift, after_drift = self._prepare(changes)
        if tx.expects_new:
            tx.expects_new = self._try(lambda _: self._insert(prepared), prepared.changes) is None
        news = prepared.changes if tx.expects_new else self._claim(prepared)
        written = news if tx.expects_new else self._project(prepared, news)
        stale = self._stale(prepared.changes, news)
        duplicates = sum(change.event_id == entry[1] for change, entry in stale)
        if drift:
            tx.halt(self.stream, drift)
            tx.hold(after_drift, "halted", HALTED)
        self._after_write(stale)
        if self.replica.spec.source.origin != "catalog" and (fields := prepared.unknown - set(self.replica.unknown)):
            registry.note_unknown(tx.db, self.replica.name, fields)
            tx.new_fields[self.replica.name] = sorted(fields)
        tx.count(self.stream, "applied", len(written))
        tx.count(self.stream, "duplicate", duplicates)
        tx.count(self.stream, "stale", max(0, offered - len(written) - duplicates - (len(tx.holds) - held_before)))

    def reproject(self, entries: list[Change]) -> None:
        """Write the ledger's own entries into the replica again."""
        prepared, drift, _ = self._prepare(entries)
        self._project(prepared, prepared.changes)
        if drift:
            self.tx.halt(self.stream, drift)

    def _prepare(self, changes: list[Change]) -> tuple[Prepared, str | None, list[Change]]:
        """Prepare the sound changes up to the first that shows drift, which is returned with all that follow it."""
        try:
            return Prepared(self.replica, changes), None, []
        except UNFIT:
            sound: list[Change] = []
        for place, change in enumerate(changes):
            try:
                images.check(self.replica.spec, change)
            except Drift as drift:
                return Prepared(self.replica, sound), str(drift), changes[place:]
            except UNFIT as error:
                self.tx.fail_change(dead_letter(change, error))
            else:
                sound.append(change)
        return Prepared(self.replica, sound), None, []

    def _insert(self, prepared: Prepared) -> None:
        self.replica.ledger.insert(self.tx.db, prepared.claim)
        self.projection.insert(self.tx.db, prepared.rows(prepared.changes))
        self.tx.check_deferred()

    def _claim(self, prepared: Prepared) -> list[Change]:
        ledger, news = self.replica.ledger, []

        def attempt(changes: list[Change]) -> None:
            parameters = prepared.claim if changes is prepared.changes else ledger.parameters(changes)
            news.extend(ledger.claim(self.tx.db, changes, parameters, _GUARDS[self.tx.mode]))

        self._isolate(prepared.changes, attempt)
        return news

    def _project(self, prepared: Prepared, changes: list[Change]) -> list[Change]:
        """Write these of the prepared changes into the replica, and return those that went in."""

        write = functools.partial(self._write_rows, prepared)
        return self._isolate(changes, write, functools.partial(write, rewrite=True))

    def _write_rows(self, prepared: Prepared, part: list[Change], *, rewrite: bool = False) -> None:
        self.projection.write(self.tx.db, prepared.rows(part), rewrite=rewrite)
        self.tx.check_deferred()

    def _isolate(self, changes: list[Change], attempt: Attempt, on_conflict: Attempt | None = None) -> list[Change]:
        """Try ever smaller parts, under savepoints, until the changes that fail stand alone. Returns the rest."""
        if self.stream in self.tx.halts:
            self.tx.hold(changes, "halted", HALTED)
            return []
        error = self._try(attempt, changes) if changes else None
        if on_conflict and len(changes) > 1 and isinstance(error, _CONFLICTS):
            forget_frames(error)
            error = self._try(on_conflict, changes)
        if error is None:
            return changes
        if isinstance(error, psycopg.Error) and (error.sqlstate or "").startswith(_TABLE_ERRORS):
            remedy = "Mend the table or the role's rights, and run: tieout setup"
            cause = f"{self.replica.spec.target} cannot be written: {summary(error)}. {remedy}"
            self.tx.halt(self.stream, cause, retried=True)
        elif len(changes) == 1:
            self._fail(changes[0], error)
            return []
        forget_frames(error)
        size = _RETRY_PART if len(changes) > 4 * _RETRY_PART else -(-len(changes) // 4)
        parts = (changes[start : start + size] for start in range(0, len(changes), size))
        return [change for part in parts for change in self._isolate(part, attempt, on_conflict)]

    def _try(self, attempt: Attempt, changes: list[Change]) -> Exception | None:
        try:
            with self.tx.db.savepoint() if self.tx.precautions.savepoints else contextlib.nullcontext():
                attempt(changes)
        except (psycopg.Error, *UNFIT) as error:
            if is_outage(error):
                raise
            if not self.tx.precautions.savepoints:
                raise Again from error
            return error
        return None

    def _fail(self, change: Change, error: Exception) -> None:
        letter = dead_letter(change, error)
        if isinstance(error, self._passing):
            letter.state = "blocked"
            self.tx.holds.append(letter)
            self.tx.count(self.stream, "held")
        else:
            self.tx.fail_change(letter)

    def _stale(self, offered: list[Change], news: list[Change]) -> list[tuple[Change, Entry]]:
        """The changes that the ledger did not take, each with the entry that it has."""
        if len(news) == len(offered) or offered[0].event_id is None:
            return []
        settled = {*map(id, news), *(id(hold.message) for hold in self.tx.holds)}
        lost = [change for change in offered if id(change) not in settled]
        entries = self.replica.ledger.entries(self.tx.db, [change.key for change in lost], images=False)
        return list(zip(lost, entries, strict=True))

    def _before_write(self, changes: list[Change], prepared: Prepared | None) -> tuple[list[Change], Prepared | None]:
        """For a subclass whose changes cannot be judged by their versions as they come."""
        return changes, prepared

    def _after_write(self, stale: list[tuple[Change, Entry]]) -> None:
        """For a subclass that must know why a change was stale."""
