"""Writes one table's changes: into the ledger where they are news, and from there into the replica."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator

import psycopg

from tieout.apply import images
from tieout.apply.failures import dead_letter
from tieout.apply.images import UNFIT, Prepared
from tieout.apply.replaced import Replaced
from tieout.apply.transaction import Again, Transaction
from tieout.capture.debezium import key_spellings, ordering, unchanged
from tieout.config import Config
from tieout.model.errors import BadMessage, Drift, TieoutError
from tieout.model.messages import Change, split_log_version, table_stream
from tieout.model.retry import is_outage, summary
from tieout.store import registry
from tieout.store.ledger import Guard
from tieout.store.registry import Replica

Attempt = Callable[[list[Change]], None]

HALTED = "Its stream is halted"
BEGAN_ANEW = "Its log's positions have started again, as after a failover or a reset binlog. Recover with: tieout heal"
_INCOMPLETE = "It leaves a large value unchanged, and waits for the message or the load that has that value"
_NO_BASE = (
    "It leaves a large value unchanged, no earlier image has that value, and there is no source to read it from. "
    "Edit this, or have the connector take a snapshot of the row"
)
_CUT_OVER = "The source wrote this after the table was cut over. Stop that writer, and carry the change over by hand"
_GUARDS = {"stream": Guard.NEWER, "heal": Guard.NEWER, "release": Guard.RELEASED, "repair": Guard.ALWAYS}
_PART = 128  # a failing batch goes straight to parts this small: halving would redo its good changes many times
_STRUCTURAL = ("42", "0A", "3F")  # a missing table, column or right: no change is to blame
_CONFLICTS = (psycopg.errors.UniqueViolation, psycopg.errors.ExclusionViolation)


def refuse_after_cutover(tx: Transaction, replica: Replica, changes: list[Change]) -> None:
    """The target is the master now. What the source still writes is kept for a person to see, and is not applied."""
    keyed = [change for change in changes if len(change.key) == len(replica.key_types)]
    known = dict(zip(map(id, keyed), replica.ledger.versions(tx.db, [c.key for c in keyed]), strict=True))
    news = [change for change in changes if change.version > max(replica.floor, known.get(id(change)) or 0)]
    tx.hold(changes if tx.mode == "repair" else news, "dead", _CUT_OVER)
    changes.clear()


class TableWriter:
    _passing: tuple[type[Exception], ...] = _CONFLICTS  # the row that has the value may be about to give it up

    def __init__(self, tx: Transaction, replica: Replica, config: Config | None = None) -> None:
        """With `config`, `write` can read from the source what a change leaves out."""
        self.tx = tx
        self.replica = replica
        self.stream = table_stream(replica.name)
        self._config = config
        self._from_log = replica.spec.settings.kind in ("wal", "topic")

    def truncate(self, truncate: Change) -> None:
        tx, name = self.tx, self.replica.name

        def attempt(_: list[Change]) -> None:
            self.replica.projection.truncate(tx.db, truncate.version)
            registry.note_truncate(tx.db, name, truncate.version)
            tx.floors[name] = truncate.version

        if self._from_log and (self.stream in tx.halts or self._truncates_anew(truncate)):
            self._halt_anew([truncate])
        elif truncate.version <= tx.floors[name]:
            tx.count(self.stream, "stale")
        else:
            tx.count(self.stream, "applied", len(self._isolate([truncate], attempt)))

    @contextlib.contextmanager
    def keeping_replaced(self, changes: list[Change]) -> Iterator[list[Change]]:
        """Record the rows of someone else's that the block replaces. Yields the changes that are fit to write."""
        if self.replica.load_run is None or self.tx.mode == "repair":
            yield changes
            return
        replaced = Replaced(self.tx.db, self.replica, released=self.tx.mode == "release")
        yield self._isolate(changes, replaced.look)
        replaced.record()

    def _truncates_anew(self, truncate: Change) -> bool:
        """Whether its position is below that of a truncate or a row that is older."""
        if truncate.origin:
            return False
        if truncate.version <= (floor := self.tx.floors[self.replica.name]):
            return ordering.defies_truncate(truncate, floor)
        return self.replica.ledger.outlasts(self.tx.db, truncate.version, split_log_version(truncate.version)[2])

    def _halt_anew(self, changes: list[Change]) -> None:
        if changes:
            self.tx.halt(self.stream, BEGAN_ANEW)
            self.tx.hold(changes, "halted", HALTED)

    def write(self, changes: list[Change], prepared: Prepared | None) -> None:
        tx, offered, held_before = self.tx, len(changes), len(self.tx.holds)
        tx.policy.succeeded(self.stream, offered)
        if self.stream in tx.halts:
            tx.hold(changes, "halted", HALTED)
            return
        floor = tx.floors[self.replica.name]
        anew: list[Change] = []
        if self._from_log and tx.mode != "repair" and changes[0].event_id:  # a loaded row has no place in the log
            if (sound := ordering.before_anew(changes, floor)) < offered:
                changes, anew = changes[:sound], changes[sound:]
            if ordering.needs_ledger(changes):
                changes, prepared = self._resolve(changes, floor), None
            if self.replica.ledger.loose and changes:
                changes, prepared = self._break_ties(changes, prepared)
        if floor:
            changes = [change for change in changes if change.version >= floor]
        drift: Drift | None = None
        after_drift: list[Change] = []
        if prepared is None or prepared.revision != self.replica.revision or len(changes) < offered:
            prepared, drift, after_drift = self._prepare(changes)
        tx.expects_new = tx.expects_new and self._try(lambda _: self._insert(prepared), prepared.changes) is None
        news = prepared.changes if tx.expects_new else self._claim(prepared)
        written = news if tx.expects_new else self._project(prepared, news)
        duplicates = self._judge_losers(prepared.changes, news)
        if drift:
            tx.halt(self.stream, str(drift))
            tx.hold(after_drift, "halted", HALTED)
        self._halt_anew(anew)
        if self.replica.spec.source.origin != "catalog" and (fields := prepared.unknown - set(self.replica.unknown)):
            registry.note_unknown(tx.db, self.replica.name, fields)
            tx.new_fields[self.replica.name] = sorted(fields)
        tx.count(self.stream, "applied", len(written))
        tx.count(self.stream, "duplicate", duplicates)
        tx.count(self.stream, "stale", max(0, offered - len(written) - duplicates - (len(tx.holds) - held_before)))

    def reproject(self, entries: list[Change]) -> None:
        """Write the ledger's own entries into the replica again."""
        if self.replica.cut_at:
            raise TieoutError(f"{self.replica.name} has just been cut over, so nothing more is written to it.")
        prepared, drift, _ = self._prepare(entries)
        self._project(prepared, prepared.changes)
        if drift:
            self.tx.halt(self.stream, str(drift))

    def _break_ties(self, changes: list[Change], prepared: Prepared | None) -> tuple[list[Change], Prepared | None]:
        left: list[Change] = []
        self._isolate(changes, lambda part: left.extend(key_spellings.break_ties(self.tx.db, self.replica, part)))
        same = len(left) == len(changes) and all(map(operator.is_, left, changes))
        return left, prepared if same else None

    def _resolve(self, changes: list[Change], floor: int) -> list[Change]:
        waiting: list[Change] = []
        fetch = unchanged.reader(self._config, self.tx.db, self.replica.spec) if self._config else None
        readable = self._isolate(
            changes, lambda part: waiting.extend(ordering.resolve(self.tx.db, self.replica, floor, part, fetch))
        )
        self.tx.hold(waiting, "blocked", _INCOMPLETE)
        dropped = set(map(id, waiting))
        # With no earlier image, a partial one can update a row, but inserting it would invent NULLs.
        if partial := [change for change in readable if change.partial and id(change) not in dropped]:
            lacking = self.replica.projection.lacks(self.tx.db, [change.key for change in partial])
            versions = self.replica.ledger.versions(self.tx.db, [change.key for change in partial])
            for change, lacks, version in zip(partial, lacking, versions, strict=True):
                if lacks and change.version >= max(floor, version or 0):
                    self.tx.fail(dead_letter(change, BadMessage(_NO_BASE)))
                    registry.mark_unverified(
                        self.tx.db, self.replica.name, "a change came without one of its large values"
                    )
                    dropped.add(id(change))
        return [change for change in readable if id(change) not in dropped]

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

    def _insert(self, prepared: Prepared) -> None:
        self.replica.ledger.insert(self.tx.db, prepared.claim)
        self.replica.projection.insert(self.tx.db, prepared.rows(prepared.changes))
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
        self.replica.projection.write(self.tx.db, prepared.rows(part), rewrite=rewrite)
        self.tx.check_deferred()

    def _isolate(self, changes: list[Change], attempt: Attempt, on_conflict: Attempt | None = None) -> list[Change]:
        """Try ever smaller parts, under savepoints, until the changes that fail stand alone. Returns the rest."""
        if self.stream in self.tx.halts:
            self.tx.hold(changes, "halted", HALTED)
            return []
        error = self._try(attempt, changes) if changes else None
        if on_conflict and len(changes) > 1 and isinstance(error, _CONFLICTS):
            error = self._try(on_conflict, changes)
        if error is None:
            return changes
        if isinstance(error, psycopg.Error) and (error.sqlstate or "").startswith(_STRUCTURAL):
            remedy = "Mend the table or the role's rights, and run: tieout setup"
            self.tx.halt(self.stream, f"{self.replica.spec.target} cannot be written: {summary(error)}. {remedy}")
        elif len(changes) == 1:
            self._fail(changes[0], error)
            return []
        size = _PART if len(changes) > 4 * _PART else -(-len(changes) // 4)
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
            self.tx.fail(letter)

    def _judge_losers(self, offered: list[Change], news: list[Change]) -> int:
        """Count the changes that the ledger has already, and halt if any lost only because the log began anew."""
        if len(news) == len(offered) or offered[0].event_id is None:
            return 0
        settled = {*map(id, news), *(id(hold.message) for hold in self.tx.holds)}
        lost = [change for change in offered if id(change) not in settled]
        pairs = list(
            zip(
                lost,
                self.replica.ledger.entries(self.tx.db, [change.key for change in lost], images=False),
                strict=True,
            )
        )
        if self._from_log:
            self._halt_anew([change for change, entry in pairs if ordering.began_anew(change, entry[0] or 0)])
        return sum(change.event_id == entry[1] for change, entry in pairs)
