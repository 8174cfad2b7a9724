"""What one attempt at a transaction knows and has decided."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Literal
from uuid import UUID

from msgspec import Struct, field

from tieout.apply.failures import MessageHalt, Policy
from tieout.model.messages import Message
from tieout.pg.db import Database
from tieout.store import state, write_counts
from tieout.store.held import HeldState, Hold
from tieout.store.registry import Replica
from tieout.telemetry.traces import Trace

# stream: new messages, or rows of a first load.
# heal: the same, though the pipeline is halted.
# release: held messages, which fail back into their place.
# repair: rows that the caller has compared; a failure is only reported.
Mode = Literal["stream", "heal", "release", "repair"]

HALTED = "Its stream is halted"


class Precautions(Struct):
    """What the next attempt at a transaction does differently, after a failure that no savepoint could contain."""

    savepoints: bool = True  # false where starting again after a rare failure costs less than savepoints do
    check_deferred: bool = False  # COMMIT failed, so check deferred constraints after each write
    one_at_a_time: bool = False  # a batch handler ended the transaction, so give it one event a call
    broken: dict[str, str] = field(default_factory=dict)  # tables that met an unexpected error, which halts them
    ended_by: dict[UUID | None, Hold] = field(default_factory=dict)  # the letters of events whose handlers ended it


class Again(Exception):
    """A write with no savepoint has failed. The batch must start again, with them."""


class Transaction:
    def __init__(self, db: Database, mode: Mode, policy: Policy, precautions: Precautions, trace: Trace) -> None:
        self.db = db
        self.mode = mode
        self.policy = policy
        self.precautions = precautions
        self.trace = trace
        self.may_halt = self.is_first_try  # whether a failure can halt the pipeline
        self.floors: dict[str, int] = {}
        self.halts: dict[str, str] = {}
        self.new_halts: dict[str, str] = {}
        self.new_fields: dict[str, list[str]] = {}
        self.inbox_horizon: datetime | None = None
        self.any_held = False
        self.expects_new = False  # that no key is in the target yet; it turns false if that proves wrong
        self.holds: list[Hold] = []  # of the part that is being written
        self.parked: dict[str, Hold] = {}  # one dead letter for each cause
        self._uncounted: dict[int, tuple[Replica, int]] = {}  # with what the session had written to each before
        self.counts: Counter[tuple[str, str]] = Counter()  # by stream and outcome

    @property
    def is_first_try(self) -> bool:
        return self.mode in ("stream", "heal")

    def count(self, stream: str, outcome: str, messages: int = 1) -> None:
        if messages:
            self.counts[stream, outcome] += messages

    def fail(self, letter: Hold) -> None:
        if self.may_halt:
            self.policy.admit(letter)
        self.park(letter)

    def fail_change(self, letter: Hold) -> None:
        """For a change that its replica cannot take. If it may not be parked, only its table halts."""
        stream = letter.message.stream
        try:
            if stream not in self.halts:
                self.fail(letter)
                return
        except MessageHalt as halt:
            self.halt(stream, str(halt), retried=True)
        self.hold([letter.message], "halted", HALTED)

    def park(self, letter: Hold) -> None:
        letter.trace_id = self.trace.note(letter.message, "parked")
        self.holds.append(letter)
        self.parked[letter.cause] = letter
        self.count(letter.message.stream, "parked")

    def hold(self, messages: Iterable[Message], why: HeldState, cause: str, *, claimed: bool = False) -> None:
        for message in messages:
            trace_id = self.trace.note(message, why)
            self.holds.append(Hold(message, why, cause, trace_id=trace_id, claimed=claimed, ordered=claimed))
            self.count(message.stream, "held")

    def halt(self, stream: str, cause: str, *, retried: bool = False) -> None:
        if stream not in self.halts:
            state.halt(self.db, stream, cause, retried=retried)
            self.halts[stream] = self.new_halts[stream] = cause

    def begin_counting(self, replicas: Iterable[Replica]) -> None:
        """Where the server's statistics watch a replica, our own writes must be told from the rest."""
        if new := [one for one in replicas if one.counted_writes is not None and one.id not in self._uncounted]:
            before = write_counts.in_this_session(self.db, new)
            self._uncounted |= {one.id: (one, before[one.id]) for one in new}

    def count_own_writes(self) -> None:
        if self._uncounted:
            now = write_counts.in_this_session(self.db, [replica for replica, _ in self._uncounted.values()])
            write_counts.add_own(self.db, {id: now[id] - before for id, (_, before) in self._uncounted.items()})
            self._uncounted = {}

    def check_deferred(self) -> None:
        """Raise now what COMMIT would raise. The rollback leaves the constraints deferred for those who follow."""
        if self.precautions.check_deferred:
            self.db.run("savepoint deferred; set constraints all immediate; rollback to deferred; release deferred")


class TransactionEnded(Exception):
    """A handler ended the transaction. The batch must start again, with the precaution that has been noted."""
