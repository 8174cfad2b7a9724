"""One function of the user's, and how a payload becomes the type that it asks for."""

import inspect
import sys
import typing
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from tieout.model.errors import BadMessage, ConfigError, Drift, Outage
from tieout.model.messages import Call, Command, Event, RawEvent, Reply

Schema = dict[str, Any]

_untyped = msgspec.json.Decoder(float_hook=Decimal)


class Handler:
    def __init__(
        self,
        function: Callable[..., Any],
        *,
        batch: bool = False,
        avro_schema: Schema | None = None,
        takes: tuple[str, ...] = ("event", "tx"),
    ) -> None:
        self.function = function
        self.avro_schema = avro_schema
        self.batch = batch
        self.name: str = getattr(function, "__name__", repr(function))
        self._decode: Callable[[bytes], Any] | None = None
        lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(test(function) for test in lazy):
            raise ConfigError(f"The handler {self.name} would never run. Make it a plain function: no async, no yield.")
        try:
            inspect.signature(function).bind(*takes)
        except TypeError:
            raise ConfigError(
                f"The handler {self.name} must take just these arguments: ({', '.join(takes)})."
            ) from None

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
        return typing.get_args(annotation)[0] if typing.get_origin(annotation) in (Event, Command, Reply, Call) else Any

    def event(self, raw: RawEvent, json: bytes) -> Any:
        """The function's first argument."""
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


class RawHandler(Handler):
    """One of our own, which takes messages as they are."""

    def event(self, raw: RawEvent, json: bytes) -> RawEvent:
        return raw
