"""Runs the user's handlers, once per `event_id` and in each key's order."""

import functools
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from psycopg.pq import TransactionStatus

from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.failures import dead_letter
from tieout.apply.transaction import HALTED, Transaction, TransactionEnded
from tieout.config import Config
from tieout.handlers.app import App
from tieout.handlers.handler import Handler
from tieout.kafka.schema_registry import shared_registry
from tieout.model.errors import BadMessage, Drift, Outage, forget_frames
from tieout.model.messages import Change, RawEvent, held_as
from tieout.model.retry import is_outage
from tieout.pipeline.direction import Direction
from tieout.store import held, inbox, situation
from tieout.store.held import Hold

if TYPE_CHECKING:
    from tieout.handlers.avro_payloads import AvroPayloads

Line = tuple[str, str]  # stream and key
Place = tuple[float, int]  # among the held messages, then in the batch

# A savepoint for each event would halve the speed. With one for each chunk, a failure makes those before it in the
# chunk run a second time, and no more.
_CHUNK = 50
_FIRST_BACKOFF = 0.01
_LOST = "The connection to the target was lost"
_WAITING = "It waits behind an earlier message of its key"
_TOO_OLD = "The event is older than the inbox remembers, so it may have been handled. Replay it if it has not"


class _Call(Struct, gc=False):
    message: Any
    handler: Handler
    argument: Any
    line: Line
    place: Place
    failures: int = 0


def applier_for(direction: Direction, app: App) -> Applier:
    """One that runs the app's handlers in each batch's transaction."""

    def handle(tx: Transaction, batch: Batch) -> None:
        # Only what the stream brought is a change to a handler; a row that was loaded or repaired is not.
        wanted = app.change_handlers
        for name in batch.packs.keys() & wanted:
            batch.open(name)
        tables = [name for name in batch.changes if name in tx.floors and (name in wanted or tx.mode == "release")]
        changes = [
            c for name in tables for c in batch.changes[name] if c.at and (name in wanted or held_as(c.record).is_owed)
        ]
        if changes or batch.events:
            if batch.tables:
                tx.count_own_writes()
                situation.hand_over(tx.db)
            HandlerRunner(tx, app, direction.config).run([*changes, *batch.events])

    return Applier(direction, handle)


class HandlerRunner:
    def __init__(self, tx: Transaction, app: App, config: Config) -> None:
        self.tx = tx
        self.app = app
        self.attempts = config.dead_letters.attempts
        self._registry = config.registry
        self._stopped: dict[Line, Place] = {}  # the place of each line's first held message
        self._unhandled: Counter[tuple[str, str]] = Counter()

    def run(self, messages: Sequence[RawEvent | Change]) -> None:
        tx = self.tx
        unprojected = {id(hold.message): hold for hold in tx.holds}
        fresh = self._claim([message for message in messages if id(message) not in unprojected])
        if tx.any_held:
            firsts = held.first_held(tx.db, {(message.stream, message.ordering_key) for message in messages})
            self._stopped = {line: (first, -1) for line, first in firsts.items()}
        if routed := [m for m in messages if type(m) is RawEvent and m.kind != "event" and id(m) in fresh]:
            for observe in self.app.observers:
                observe(routed, tx.db)
        calls, releasing = [], tx.mode == "release"
        streams = [message.stream for message in messages]
        for stream, count in Counter(itertools.compress(streams, map(fresh.__contains__, map(id, messages)))).items():
            tx.policy.succeeded(stream, count)
        for number, message in enumerate(messages):
            line = (streams[number], message.ordering_key)
            place = (held_as(message.record).id if releasing else math.inf, number)
            if id(message) in fresh:
                if call := self._call_for(message, line, place):
                    calls.append(call)
            elif hold := unprojected.get(id(message)):  # its handler runs when it is released
                hold.ordered = True
                self._stop(line, place)
        if calls:
            situation.forbid_commit(tx.db)
            for lane in _lanes(calls):
                self._run_lane(lane)
            situation.allow_commit(tx.db)
        if self._unhandled:
            inbox.count_unhandled(tx.db, self._unhandled)

    def _claim(self, messages: Sequence[RawEvent | Change]) -> set[int]:
        """Claim the messages in the inbox. Returns the `id()` of each that is new."""
        first = {message.event_id.int: message for message in reversed(messages) if message.event_id}
        ordered = list(first.values())[::-1]  # ids start with the time, so this fills the index's last page
        for seen in inbox.claim(self.tx.db, [m.event_id for m in ordered], [m.at for m in ordered]):
            del first[seen.int]
        fresh = set(map(id, first.values()))
        if len(fresh) < len(messages):
            for message in messages:
                if id(message) not in fresh and isinstance(message, RawEvent):
                    self.tx.count(message.stream, "duplicate")
                    self.tx.trace.note(message, "duplicate")
        return fresh

    def _call_for(self, message: RawEvent | Change, line: Line, place: Place) -> _Call | None:
        tx = self.tx
        if line[0] in tx.halts:
            tx.hold([message], "halted", HALTED, claimed=True)
            return None
        try:
            if isinstance(message, Change):
                handler = self.app.change_handlers.get(message.table)
            elif message.flaw:
                raise BadMessage(message.flaw)
            elif message.kind == "event":
                handler = self.app.handler_for(message.aggregate, message.type)
            else:
                handler = self.app.routers[message.kind](message)
            if handler is None:
                self._pass_over(message, line, place)
                return None
            if tx.inbox_horizon and tx.is_first_try and message.at and message.at < tx.inbox_horizon:
                raise BadMessage(_TOO_OLD)
            return _Call(message, handler, self._argument(handler, message), line, place)
        except Drift as drift:
            tx.halt(line[0], str(drift))
            tx.hold([message], "halted", HALTED, claimed=True)
        except BadMessage as error:
            self._park(dead_letter(message, error), line, place)
        return None

    def _pass_over(self, message: RawEvent | Change, line: Line, place: Place) -> None:
        """No handler takes this message. Keep it whole if one is owed it, and count an event that is not."""
        event = message if isinstance(message, RawEvent) and message.kind == "event" else None
        if held_as(message.record).is_owed or (event and self.app.expects(event.aggregate)):
            what = repr(message.type) if isinstance(message, RawEvent) else "its changes"
            cause = f"No handler takes {what}. Add one and replay, or discard"
            # It is not the message's fault, so it halts nothing. It holds up its key only if it did so before.
            ordered = held_as(message.record).was_ordered and held_as(message.record).is_owed
            self.tx.park(Hold(message, "dead", cause, cause, claimed=True, ordered=ordered))
            if ordered:
                self._stop(line, place)
        elif event:  # a command or a reply is for someone else
            self._unhandled[event.aggregate, event.type] += 1
            self.tx.count(line[0], "unhandled")
            self.tx.trace.note(message, "unhandled")

    def _run_lane(self, calls: list[_Call]) -> None:
        tx = self.tx
        size = 1 if tx.precautions.one_at_a_time else len(calls) if calls[0].handler.batch else _CHUNK
        chunks = deque(calls[start : start + size] for start in range(0, len(calls), size))
        while chunks:
            chunk = chunks.popleft()
            if self._stopped or tx.precautions.ended_by:
                chunk = [call for call in chunk if self._may_run(call)]
            if not chunk:
                continue
            if (failure := self._attempt(chunk)) is None:
                for stream, count in Counter([call.line[0] for call in chunk]).items():
                    tx.count(stream, "handled" if stream.startswith("table ") else "applied", count)
                continue
            culprit, error = failure
            # A handler may have changed the payload that it was given.
            for call in chunk if culprit is None else chunk[: culprit + 1]:
                call.argument = self._argument(call.handler, call.message)
            if culprit is None:
                chunks.extendleft([chunk[len(chunk) // 2 :], chunk[: len(chunk) // 2]])
            else:
                (call := chunk[culprit]).failures += 1
                if len(chunk) > 1:
                    chunks.extendleft([chunk[culprit + 1 :], [call], chunk[:culprit]])
                elif call.failures < self.attempts:
                    time.sleep(_FIRST_BACKOFF * 2 ** (call.failures - 1))
                    chunks.appendleft(chunk)
                else:
                    self._park(dead_letter(call.message, error, call.handler.name), call.line, call.place)
            forget_frames(error)

    def _may_run(self, call: _Call) -> bool:
        if call.line in self._stopped and self._stopped[call.line] < call.place:
            self.tx.hold([call.message], "waiting", _WAITING, claimed=True)
            return False
        if letter := self.tx.precautions.ended_by.get(call.message.event_id):
            self._park(msgspec.structs.replace(letter, message=call.message), call.line, call.place)
            return False
        return True

    def _attempt(self, chunk: list[_Call]) -> tuple[int | None, BaseException] | None:
        """Run a chunk under a savepoint. If it fails, return which call is to blame, where that is known, and why."""
        tx, conn = self.tx, self.tx.db.conn
        handler, running = chunk[0].handler, None
        tx.db.run("savepoint handlers")
        try:
            if handler.batch:
                conn.cause = None
                with tx.trace.handling([call.message for call in chunk], handler.name, chunk[0].failures):
                    handler.function([call.argument for call in chunk], conn)
                    require_transaction(conn.pgconn.transaction_status)
            else:
                for running, call in enumerate(chunk):  # noqa: B007  (it names the culprit below)
                    conn.cause, conn.calls = call.message.event_id, 0
                    with tx.trace.handling((call.message,), call.handler.name, call.failures):
                        call.handler.function(call.argument, conn)
                        require_transaction(conn.pgconn.transaction_status)
            running = None
            conn.flush()
            tx.check_deferred()
            tx.db.run("release handlers")
        except (Exception, SystemExit) as error:
            if conn.closed:
                raise Outage(_LOST) from error
            if is_outage(error) and conn.pgconn.transaction_status != TransactionStatus.IDLE:
                raise  # outside a transaction our session is read-only, and that is no outage
            culprit = 0 if len(chunk) == 1 else running
            self._roll_back(None if culprit is None else chunk[culprit], error)
            return culprit, error
        return None

    def _roll_back(self, culprit: _Call | None, error: BaseException) -> None:
        if self.tx.db.roll_back_to("handlers"):
            return
        if self.tx.db.conn.closed:
            raise Outage(_LOST) from error
        if culprit:
            self.tx.precautions.ended_by[culprit.message.event_id] = dead_letter(
                culprit.message, error, culprit.handler.name
            )
        else:
            self.tx.precautions.one_at_a_time = True
        raise TransactionEnded from error

    def _park(self, letter: Hold, line: Line, place: Place) -> None:
        letter.claimed = letter.ordered = True
        self.tx.fail(letter)
        self._stop(line, place)

    def _stop(self, line: Line, place: Place) -> None:
        self._stopped[line] = min(place, self._stopped.get(line, place))

    def _argument(self, handler: Handler, message: RawEvent | Change) -> Any:
        if isinstance(message, Change):
            return message
        if message.payload[:1] != b"\0":  # no JSON starts so, and all Avro in the Confluent wire format does
            return handler.event(message, message.payload)
        if self._registry is None:
            raise Drift('Its payloads are Avro. Add [registry] with url = "...", and restart the consumer.')
        return handler.event(message, _avro(self._registry.url).to_json(message.payload, handler.avro_schema))


@functools.cache
def _avro(url: str) -> "AvroPayloads":
    from tieout.handlers.avro_payloads import AvroPayloads

    return AvroPayloads(shared_registry(url).schema)


def require_transaction(status: int) -> None:
    if status == TransactionStatus.INERROR:
        raise BadMessage("it caught an SQL error and went on. Wrap such a statement in `with tx.transaction():`")
    if status != TransactionStatus.INTRANS:
        raise BadMessage("it ended the transaction. Raise an exception to undo a handler's work")


def _lanes(calls: list[_Call]) -> list[list[_Call]]:
    """Group the calls of each batch handler, and those of all other handlers, as far as each key's order allows."""
    if len({call.handler if call.handler.batch else None for call in calls}) == 1:
        return [calls]
    lanes: list[list[_Call]] = []
    open_lane: dict[Handler | None, int] = {}
    last_lane: dict[Line, int] = {}
    for call in calls:
        kind = call.handler if call.handler.batch else None
        if open_lane.get(kind, -1) < last_lane.get(call.line, 0):
            open_lane[kind] = len(lanes)
            lanes.append([])
        lanes[open_lane[kind]].append(call)
        last_lane[call.line] = open_lane[kind]
    return lanes
