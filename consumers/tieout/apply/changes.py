"""Writes one table's changes: into the ledger where they are news, and from there into the replica."""

import contextlib
from collections.abc import Callable

import psycopg

from tieout.apply import images
from tieout.apply.failures import dead_letter
from tieout.apply.images import UNFIT, Prepared
from tieout.apply.transaction import Transaction
from tieout.errors import Drift
from tieout.messages import Change, table_stream
from tieout.retry import is_outage, summary
from tieout.store.ledger import Guard
from tieout.store.projection import Rows
from tieout.store.registry import Replica

HALTED = "Its stream is halted"
_GUARDS = {"stream": Guard.NEWER, "heal": Guard.NEWER, "release": Guard.RELEASED, "repair": Guard.ALWAYS}
_SPLIT = 8  # a failing set is cut into this many; halving would redo its good changes more often
_STRUCTURAL = ("42", "0A", "3F")  # a missing table, column or right: no change is to blame
_CONFLICTS = (psycopg.errors.UniqueViolation, psycopg.errors.ExclusionViolation)


class TableWriter:
    def __init__(self, tx: Transaction, replica: Replica) -> None:
        self.tx = tx
        self.replica = replica
        self.stream = table_stream(replica.name)

    def truncate(self, truncate: Change) -> None:
        tx, name = self.tx, self.replica.name

        def attempt(_: list[Change]) -> None:
            self.replica.projection.truncate(tx.db, truncate.version)
            tx.db.run("update @.tables set floor = $2 where name = $1", name, truncate.version)
            tx.floors[name] = truncate.version

        if truncate.version <= tx.floors[name]:
            tx.count(self.stream, "stale")
        else:
            tx.count(self.stream, "applied", len(self._isolate([truncate], attempt)))

    def write(self, changes: list[Change], prepared: Prepared | None) -> None:
        tx, offered, held_before = self.tx, len(changes), len(self.tx.holds)
        tx.policy.succeeded(self.stream, offered)
        if self.stream in tx.halts:
            tx.hold(changes, "halted", HALTED)
            return
        if floor := tx.floors[self.replica.name]:
            changes = [change for change in changes if change.version >= floor]
        drift = None
        if prepared is None or prepared.revision != self.replica.revision or len(changes) < offered:
            prepared, drift, after_drift = self._prepare(changes)
        news = self._claim(prepared)
        written = self._project(news, prepared.rows if len(news) == len(prepared.changes) else None)
        if drift:
            tx.halt(self.stream, str(drift))
            tx.hold(after_drift, "halted", HALTED)
        duplicates = self._duplicates(prepared.changes, news)
        tx.count(self.stream, "applied", len(written))
        tx.count(self.stream, "duplicate", duplicates)
        tx.count(self.stream, "stale", offered - len(written) - duplicates - (len(tx.holds) - held_before))

    def reproject(self, entries: list[Change]) -> None:
        """Write the ledger's own entries into the replica again."""
        prepared, drift, _ = self._prepare(entries)
        self._project(prepared.changes, prepared.rows)
        if drift:
            self.tx.halt(self.stream, str(drift))

    def _prepare(self, changes: list[Change]) -> tuple[Prepared, Drift | None, list[Change]]:
        """Prepare the sound changes up to the first that shows drift, which is returned with all that follow it."""
        try:
            return Prepared(self.replica, changes), None, []
        except UNFIT:
            sound: list[Change] = []
        for place, change in enumerate(changes):
            try:
                images.check(self.replica.spec, change)
            except Drift as drift:
                return Prepared(self.replica, sound), drift, changes[place:]
            except UNFIT as error:
                self.tx.fail(dead_letter(change, error))
            else:
                sound.append(change)
        return Prepared(self.replica, sound), None, []

    def _claim(self, prepared: Prepared) -> list[Change]:
        ledger, news = self.replica.ledger, []

        def attempt(changes: list[Change]) -> None:
            parameters = prepared.claim if changes is prepared.changes else ledger.parameters(changes)
            news.extend(ledger.claim(self.tx.db, changes, parameters, _GUARDS[self.tx.mode]))

        self._isolate(prepared.changes, attempt)
        return news

    def _project(self, changes: list[Change], ready: Rows | None = None) -> list[Change]:
        """Write these changes into the replica, and return those that went in."""
        db, projection = self.tx.db, self.replica.projection

        def attempt(part: list[Change]) -> None:
            rows = ready if ready and part is changes else images.rows(self.replica, part)
            try:
                with db.transaction() if len(part) > 1 else contextlib.nullcontext():
                    projection.write(db, rows)
                    self.tx.check_deferred()
            except _CONFLICTS:
                if len(part) == 1:
                    raise
                projection.write(db, rows, rewrite=True)
                self.tx.check_deferred()

        return self._isolate(changes, attempt)

    def _isolate(self, changes: list[Change], attempt: Callable[[list[Change]], None]) -> list[Change]:
        """Try ever smaller parts, under savepoints, until the changes that fail stand alone. Returns the rest."""
        if self.stream in self.tx.halts:
            self.tx.hold(changes, "halted", HALTED)
            return []
        if not changes:
            return []
        try:
            with self.tx.db.transaction():
                attempt(changes)
        except (psycopg.Error, *UNFIT) as error:
            if is_outage(error):
                raise
            if isinstance(error, psycopg.Error) and (error.sqlstate or "").startswith(_STRUCTURAL):
                remedy = "Mend the table or the role's rights, and run: tieout setup"
                self.tx.halt(self.stream, f"{self.replica.spec.target} cannot be written: {summary(error)}. {remedy}")
            elif len(changes) == 1:
                self._fail(changes[0], error)
                return []
        else:
            return changes
        size = -(-len(changes) // _SPLIT)
        parts = (changes[start : start + size] for start in range(0, len(changes), size))
        return [change for part in parts for change in self._isolate(part, attempt)]

    def _fail(self, change: Change, error: Exception) -> None:
        letter = dead_letter(change, error)
        if isinstance(error, _CONFLICTS):  # the row that has the value may be about to give it up
            letter.state = "blocked"
            self.tx.holds.append(letter)
            self.tx.count(self.stream, "held")
        else:
            self.tx.fail(letter)

    def _duplicates(self, offered: list[Change], news: list[Change]) -> int:
        """How many of the changes that were no news are the very ones that the ledger has."""
        if len(news) == len(offered) or self.tx.holds or offered[0].event_id is None:
            return 0
        won = set(map(id, news))
        lost = [change for change in offered if id(change) not in won]
        versions = self.replica.ledger.versions(self.tx.db, [change.key for change in lost])
        return sum(change.version == version for change, version in zip(lost, versions, strict=True))
