"""The user's handlers, and how a payload becomes the type that a handler asks for."""

import inspect
import sys
import typing
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from tieout.errors import BadMessage, ConfigError, Drift, Outage
from tieout.messages import Event, RawEvent

F = TypeVar("F", bound=Callable[..., Any])
Schema = dict[str, Any]

_untyped = msgspec.json.Decoder(float_hook=Decimal)


class Handler:
    def __init__(self, function: Callable[..., Any], *, batch: bool, avro_schema: Schema | None) -> None:
        self.function = function
        self.avro_schema = avro_schema
        self.batch = batch
        self.name: str = getattr(function, "__name__", repr(function))
        self._decode: Callable[[bytes], Any] | None = None
        lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(test(function) for test in lazy):
            raise ConfigError(f"The handler {self.name} would never run. Make it a plain function: no async, no yield.")
        try:
            inspect.signature(function).bind(None, None)
        except TypeError:
            raise ConfigError(f"The handler {self.name} must take two arguments: (event, tx).") from None

    def decoder(self) -> Callable[[bytes], Any]:
        """Made on first use, since an annotation may name a class that is defined below the handler."""
        if self._decode is None:
            try:
                self._decode = _decoder_for(self._payload_type())
            except (NameError, TypeError) as error:
                raise ConfigError(f"The payload type of the handler {self.name} cannot be used: {error}.") from None
        return self._decode

    def _payload_type(self) -> Any:
        annotation = next(iter(inspect.signature(self.function).parameters.values())).annotation
        if isinstance(annotation, str):  # only this one is evaluated: the type of `tx` may not be imported
            annotation = eval(annotation, inspect.unwrap(self.function).__globals__)
        if self.batch:
            annotation = next(iter(typing.get_args(annotation)), None)
        return typing.get_args(annotation)[0] if typing.get_origin(annotation) is Event else Any

    def event(self, raw: RawEvent, json: bytes) -> Event[Any]:
        return Event(raw.event_id, raw.aggregate, raw.key, raw.type, self.decoder()(json), raw.at)


def _decoder_for(model: Any) -> Callable[[bytes], Any]:
    pydantic = sys.modules.get("pydantic")  # whoever has a model has imported it
    if pydantic and inspect.isclass(model) and issubclass(model, pydantic.BaseModel):
        typed, validate = _untyped, pydantic.TypeAdapter(model).validate_python
    else:
        typed, validate = msgspec.json.Decoder(model, float_hook=Decimal), None

    def decode(payload: bytes) -> Any:
        try:
            return validate(typed.decode(payload)) if validate else typed.decode(payload)
        except Outage:
            raise
        except Exception as error:  # a validator of the user's can raise anything
            raise _payload_error(error) from error

    return decode


def _payload_error(error: Exception) -> Exception:
    remedy = "Add the value to the payload's type and restart the consumer."
    if hasattr(error, "errors"):  # pydantic
        problems = error.errors()
        for problem in problems:
            if problem["type"] in ("enum", "literal_error", "union_tag_invalid"):
                return Drift(f"Unknown value {problem['input']!r} at {'.'.join(map(str, problem['loc']))}. {remedy}")
        fields = "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems)
        return BadMessage(f"The payload does not fit its type: {fields}")
    if str(error).startswith(("Invalid enum value", "Invalid value")):
        return Drift(f"{error}. {remedy}")
    return BadMessage(f"The payload does not fit its type: {error if isinstance(error, ValueError) else repr(error)}")


class App:
    """A set of handlers. Each gets a message and the batch's transaction, and takes effect once per `event_id`."""

    def __init__(self) -> None:
        self.event_handlers: dict[tuple[str, str | None], Handler] = {}
        self.change_handlers: dict[str, Handler] = {}
        self.declared: dict[str, set[str]] = {}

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

    def declare(self, aggregate: str, *types: str) -> None:
        """Halt this aggregate on any event type that is neither listed here nor named by a handler."""
        self.declared.setdefault(aggregate, set()).update(types)

    def handler_for(self, aggregate: str, type: str) -> Handler | None:
        if handler := self.event_handlers.get((aggregate, type)):
            return handler
        if aggregate in self.declared and type not in self.declared[aggregate]:
            raise Drift(f"Unknown event type {type!r}. Handle it or add it to app.declare(), and restart the consumer.")
        return self.event_handlers.get((aggregate, None))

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
