"""Spans for batches and events. They carry ids, keys and outcomes, and never a payload or an error's text."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from tieout.model.messages import Message

_NO_SPAN = contextlib.nullcontext()


class Trace:
    """One batch's trace. This one records nothing, and OpenTelemetry is not even imported."""

    def handling(self, messages: Sequence[Message], handler: str, failures: int) -> AbstractContextManager[object]:
        return _NO_SPAN

    def note(self, message: Message, outcome: str) -> str | None:
        """Record that a message was not handled, and why. Returns the id of its trace."""
        return None

    def committed(self, began: int, counts: Mapping[tuple[str, str], int]) -> None:
        """The commit that began at this time, in nanoseconds, has ended. `counts` are by stream and outcome."""

    def committing_offsets(self) -> None: ...

    def end(self, error: object = None) -> None:
        """The offsets are committed, or the batch has failed."""


UNTRACED = Trace()


class Tracer:
    def batch(self, messages: Sequence[Message]) -> Trace:
        return UNTRACED

    def calling(self, sink: str, key: str, traceparent: str | None) -> AbstractContextManager[object]:
        return _NO_SPAN

    def close(self) -> None: ...


def tracer(pipeline: str) -> Tracer:
    endpoint = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    disabled = (
        os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    )
    if disabled or not endpoint:
        return Tracer()
    from tieout.telemetry.otel import OtelTracer

    return OtelTracer(pipeline)
