"""What the user declares: handlers, receivers of commands, processes and sinks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from uuid import UUID, uuid5

from msgspec import Struct

from tieout.handlers.emit import encode, new_id, traceparent
from tieout.handlers.handler import Handler, Schema
from tieout.model.errors import ConfigError, Drift, TieoutError
from tieout.model.messages import RawEvent
from tieout.model.times import duration

F = TypeVar("F", bound=Callable[..., Any])


class Run(Struct):
    """One process, as a step's `payload` function and `on_end` see it."""

    id: UUID
    key: str
    input: Any
    results: dict[str, Any]  # by step
    state: str
    failure: str | None


class Step(Struct, frozen=True):
    """A command to send. `undo` is the type of the command that compensates for it, to the same receiver."""

    name: str
    receiver: str
    type: str
    undo: str | None = None
    payload: Callable[[Run], object] | None = None  # by default, the process's input
    undo_payload: Callable[[Run], object] | None = None  # by default, as `payload`
    timeout: str = "1m"
    retries: int = 2

    def __post_init__(self) -> None:
        _seconds(self.timeout, f"The step {self.name}")
        if not all(0 < len(text) <= 100 for text in (self.name, self.receiver, self.type, self.undo or "-")):
            raise ConfigError(f"The step {self.name!r} needs a name, a receiver and types of 1 to 100 characters.")


class Process:
    def __init__(self, name: str, steps: Sequence[Step], on: tuple[str, str] | None) -> None:
        self.name, self.on = name, on
        self.steps = {step.name: step for step in steps}
        self.ending: Handler | None = None
        if not steps or len(self.steps) < len(steps):
            raise ConfigError(f"The process {name} needs steps, each with a name of its own.")

    def on_end(self, function: F) -> F:
        """Call `function(run, tx)` in the transaction in which a process first comes to its end."""
        self.ending = Handler(function, takes=("run", "tx"))
        return function


class Sink:
    """A function that is called after the commit, for each call that a handler has queued."""

    def __init__(self, name: str, function: Callable[..., Any], attempts: int, timeout: str, threads: int) -> None:
        self.name, self.attempts, self.threads = name, attempts, threads
        self.timeout = _seconds(timeout, f"The sink {name}")
        self.handler = Handler(function, takes=("call",))
        if min(attempts, threads) < 1:
            raise ConfigError(f"The sink {name} needs at least one attempt and one thread.")

    def __call__(self, call: Any) -> Any:
        return self.handler.function(call)

    def enqueue(self, tx: Any, key: object, payload: object = None) -> None:
        """Have the sink called if `tx` commits, after the calls that this key has already."""
        from tieout.store import queue  # here, so that `import tieout` loads no database driver

        if (db := getattr(tx, "database", None)) is None:
            raise TieoutError("Only a handler can queue a call. Pass the `tx` that it was given.")
        if len(key := str(key)) > 255:
            raise TieoutError("A call's key has at most 255 characters. Shorten it.")
        tx.calls += 1  # an event that is handled again, as by a restored target, makes the same calls
        identity = uuid5(tx.cause, f"{db.schema} {self.name} {tx.calls}") if tx.cause else new_id()
        parent = traceparent(self.name, key, "call", identity)
        queue.add_one(db, self.name, key, identity, encode(payload), parent)


def defer(tx: Any, statement: Any, parameters: Any = ()) -> None:
    """In a handler: like `tx.execute`, for a statement whose result is not needed, and several times as fast.

    It is sent together with others, before the next use of `tx` at the latest. If it fails, so does its handler.
    """
    try:
        tx.deferred.append((statement, copy.copy(parameters)))
    except AttributeError:
        raise TieoutError("Only a handler can defer a statement. Pass the `tx` that it was given.") from None


def _seconds(text: str, whose: str) -> float:
    try:
        return duration(str(text)).total_seconds()
    except ValueError as error:
        raise ConfigError(f"{whose} has a wrong timeout: {error}.") from None


class App:
    """A set of handlers. Each gets a message and the batch's transaction, and takes effect once per `event_id`."""

    def __init__(self) -> None:
        self.event_handlers: dict[tuple[str, str | None], Handler] = {}
        self.change_handlers: dict[str, Handler] = {}
        self.declared: dict[str, set[str]] = {}
        self.command_handlers: dict[tuple[str, str], Handler] = {}
        self.reply_handlers: dict[tuple[str, str | None], Handler] = {}
        self.processes: dict[str, Process] = {}
        self.sinks: dict[str, Sink] = {}
        # A running pipeline adds these: who takes each kind of message besides events, and who sees all new ones.
        self.routers: dict[str, Callable[[RawEvent], Handler | None]] = {}
        self.observers: list[Callable[[list[RawEvent], Any], None]] = []

    @property
    def has_handlers(self) -> bool:
        return any(
            (self.event_handlers, self.change_handlers, self.command_handlers, self.reply_handlers, self.processes)
        )

    def on(self, aggregate: str, *types: str, avro_schema: Schema | None = None) -> Callable[[F], F]:
        """Call `handler(event, tx)` for these event types, or for every type that has no handler of its own.

        An Avro payload is resolved against `avro_schema`, if one is given, before it is typed.
        """
        return self._register(self.event_handlers, [(aggregate, type) for type in types or [None]], False, avro_schema)

    def on_batch(self, aggregate: str, *types: str, avro_schema: Schema | None = None) -> Callable[[F], F]:
        """Like `on`, but call `handler(events, tx)` with a list, in which each key's events are in order."""
        return self._register(self.event_handlers, [(aggregate, type) for type in types or [None]], True, avro_schema)

    def on_change(self, table: str) -> Callable[[F], F]:
        """Call `handler(change, tx)` for each change that the stream brings to this table."""
        return self._register(self.change_handlers, [table], False, None)

    def command(self, receiver: str, type: str) -> Callable[[F], F]:
        """Call `handler(command, tx)`. What it returns is the reply, and `raise tieout.Refuse(why)` is a refusal."""
        return self._register(self.command_handlers, [(receiver, type)], False, None)

    def on_reply(self, receiver: str, *types: str) -> Callable[[F], F]:
        """Call `handler(reply, tx)` when a command that `tieout.send` sent from this source is answered."""
        return self._register(self.reply_handlers, [(receiver, type) for type in types or [None]], False, None)

    def process(self, name: str, steps: Sequence[Step], *, on: tuple[str, str] | None = None) -> Process:
        """Declare a process. `tieout.start` begins one, and so does each event of the aggregate and type in `on`."""
        if name in self.processes:
            raise ConfigError(f"Two processes are named {name}. Rename one.")
        return self.processes.setdefault(name, Process(name, steps, on))

    def sink(
        self, name: str, *, attempts: int = 8, timeout: str = "60s", threads: int = 8
    ) -> Callable[[Callable[..., Any]], Sink]:
        """Make `function(call)` a sink. A handler queues a call with `function.enqueue(tx, key, payload)`."""
        if name in self.sinks:
            raise ConfigError(f"Two sinks are named {name}. Rename one.")
        return lambda function: self.sinks.setdefault(name, Sink(name, function, attempts, timeout, threads))

    def declare(self, aggregate: str, *types: str) -> None:
        """Pass over these event types. Halt this aggregate on any that is neither listed nor named by a handler."""
        self.declared.setdefault(aggregate, set()).update(types)

    def handler_for(self, aggregate: str, type: str) -> Handler | None:
        if handler := self.event_handlers.get((aggregate, type)):
            return handler
        if aggregate in self.declared and type not in self.declared[aggregate]:
            raise Drift(f"Unknown event type {type!r}. Handle it or add it to app.declare(), and restart the consumer.")
        return self.event_handlers.get((aggregate, None))

    def expects(self, aggregate: str) -> bool:
        """Whether an event with no handler may yet get one: the app has some for its aggregate, and declares none."""
        return aggregate not in self.declared and any(name == aggregate for name, _ in self.event_handlers)

    def _register(
        self, handlers: dict[Any, Handler], keys: list[Any], batch: bool, schema: Schema | None
    ) -> Callable[[F], F]:
        def register(function: F) -> F:
            handler = Handler(function, batch=batch, avro_schema=schema)
            for key in keys:
                if key in handlers:
                    raise ConfigError(
                        f"Both {handlers[key].name} and {handler.name} handle {key}. Call one from the other."
                    )
                handlers[key] = handler
            return function

        return register
