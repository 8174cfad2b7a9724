"""What one attempt at a transaction knows and has decided."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Literal
from uuid import UUID

from msgspec import Struct, field

from tieout.apply.failures import Policy
from tieout.model.messages import Message
from tieout.pg.db import Database
from tieout.store import state
from tieout.store.held import HeldState, Hold
from tieout.telemetry.traces import Trace

# stream: new messages, or rows of a first load.
# heal: the same, though the pipeline is halted.
# release: held messages, which fail back into their place.
# repair: rows that the caller has compared; a failure is only reported.
Mode = Literal["stream", "heal", "release", "repair"]


class Precautions(Struct):
    """What the next attempt at a transaction does differently, after a failure that no savepoint could contain."""

    savepoints: bool = True  # false where starting again after a rare failure costs less than savepoints do
    check_deferred: bool = False  # COMMIT failed, so check deferred constraints after each write
    one_at_a_time: bool = False  # a batch handler ended the transaction, so give it one event a call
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
        self.holds: list[Hold] = []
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

    def park(self, letter: Hold) -> None:
        letter.trace_id = self.trace.note(letter.message, "parked")
        self.holds.append(letter)
        self.count(letter.message.stream, "parked")

    def hold(self, messages: Iterable[Message], why: HeldState, cause: str, *, claimed: bool = False) -> None:
        for message in messages:
            trace_id = self.trace.note(message, why)
            self.holds.append(Hold(message, why, cause, trace_id=trace_id, claimed=claimed, ordered=claimed))
            self.count(message.stream, "held")

    def halt(self, stream: str, cause: str) -> None:
        if stream not in self.halts:
            state.halt(self.db, stream, cause)
            self.halts[stream] = self.new_halts[stream] = cause

    def check_deferred(self) -> None:
        """Raise now what COMMIT would raise. The rollback leaves the constraints deferred for those who follow."""
        if self.precautions.check_deferred:
            self.db.run("savepoint deferred; set constraints all immediate; rollback to deferred; release deferred")


class TransactionEnded(Exception):
    """A handler ended the transaction. The batch must start again, with the precaution that has been noted."""
