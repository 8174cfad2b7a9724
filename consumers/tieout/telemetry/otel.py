"""The traces of `traces.py`, made with OpenTelemetry's SDK and sent by OTLP over HTTP."""

import contextlib
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tieout.model.errors import ConfigError, hide
from tieout.model.messages import Change, Message, Pack, RawEvent
from tieout.telemetry.traces import UNTRACED, Trace, Tracer

_MOST_WRITERS = 32  # A batch of changes joins the traces of at most this many writers.
_MOST_LINKS = 128  # the SDK's own limit
_QUEUED_SPANS = 16_384  # An event has three spans, so the SDK's 2,048 would drop most of a large batch.
_FLUSH_SECONDS = 2
_UNSAMPLED = tuple("02468ace")  # how a traceparent ends when its writer did not keep the trace
_propagator = TraceContextTextMapPropagator()


class OtelTracer(Tracer):
    def __init__(self, pipeline: str) -> None:
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        if protocol not in (None, "", "http/protobuf"):
            raise ConfigError(
                f"Traces go by http/protobuf, not {protocol}. Unset OTEL_EXPORTER_OTLP_PROTOCOL, and use port 4318."
            )
        logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # a dead collector earns a warning for every retry
        _hide_credentials()
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": f"tieout-{pipeline}"}))
        queue = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else _QUEUED_SPANS
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), max_queue_size=queue))
        except ValueError as error:
            raise ConfigError(f"An OTEL_ variable is refused: {str(error).rstrip('.')}. Correct it.") from None
        trace.set_tracer_provider(self._provider)  # so that handlers' own spans are exported too
        self.tracer = self._provider.get_tracer("tieout")
        self.attributes = {"messaging.system": "kafka", "messaging.consumer.group.name": pipeline}

    def batch(self, messages: Sequence[Message]) -> Trace:
        content = [message for message in messages if getattr(message, "kind", "") != "marker"]
        return _BatchTrace(self, content) if content else UNTRACED

    def calling(self, sink: str, key: str, traceparent: str | None) -> contextlib.AbstractContextManager[object]:
        attributes = {"tieout.stream": f"sink {sink}", "messaging.kafka.message.key": key}
        return self.tracer.start_as_current_span(
            f"call {sink}",
            _parent(traceparent),
            SpanKind.CLIENT,
            attributes,
            record_exception=False,
            set_status_on_exception=False,
        )

    def close(self) -> None:
        """Send what is left, but do not wait for a dead collector."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _hide_credentials() -> None:
    for prefix in ("OTEL_EXPORTER_OTLP_", "OTEL_EXPORTER_OTLP_TRACES_"):
        passwords = re.findall(r"//[^:/]*:(.*)@", os.environ.get(f"{prefix}ENDPOINT", ""))
        for secret in (*passwords, *re.findall(r"=\s*([^,]+)", os.environ.get(f"{prefix}HEADERS", ""))):
            hide(secret)
            hide(unquote(secret))


def _parent(traceparent: str | None) -> Context:
    return _propagator.extract({"traceparent": traceparent}, Context()) if traceparent else Context()


class _BatchTrace(Trace):
    def __init__(self, owner: OtelTracer, messages: Sequence[Message]) -> None:
        self._tracer, self._common = owner.tracer, owner.attributes
        self._last: dict[int, Span] = {}  # by message: its latest span, under which its commits are shown
        self._offsets_began = 0
        tables = sorted({message.table for message in messages if isinstance(message, Change | Pack)})
        attributes = {
            **self._operation("process"),
            "messaging.batch.message_count": len(messages),
            "tieout.tables": tables,
        }
        self._span = self._tracer.start_span("process batch", Context(), SpanKind.CONSUMER, attributes)
        self._links = 0
        writers = {m.traceparent: m for m in messages if m.traceparent and isinstance(m, Change | Pack)}
        sampled = [change for parent, change in writers.items() if not parent.endswith(_UNSAMPLED)]
        self._writers = [self._start(change) for change in sampled[:_MOST_WRITERS]]

    def _operation(self, kind: str, name: str | None = None) -> dict[str, Any]:
        return {**self._common, "messaging.operation.type": kind, "messaging.operation.name": name or kind}

    def _start(self, message: Message) -> Span:
        record = message.record
        name = f"process {record.topic()}"
        link = [Link(self._span.get_span_context())]
        parent = _parent(message.traceparent)
        # An event with no writer's trace, or a malformed one, starts a trace that its later attempts join.
        if not parent and (earlier := self._last.get(id(message))):
            parent = trace.set_span_in_context(earlier, parent)
        span = self._tracer.start_span(name, parent, SpanKind.CONSUMER, links=link)
        if span.is_recording():
            span.set_attributes(
                self._operation("process")
                | {
                    "messaging.destination.name": record.topic(),
                    "messaging.destination.partition.id": str(record.partition()),
                    "messaging.kafka.offset": record.offset(),
                    "messaging.kafka.message.key": message.ordering_key[:255],
                    "messaging.message.id": str(message.event_id),
                    "tieout.stream": message.stream,
                }
                | ({"tieout.event_type": message.type} if isinstance(message, RawEvent) else {})
            )
            if id(message) not in self._last and self._links < _MOST_LINKS:
                self._links += 1
                self._span.add_link(span.get_span_context())
            self._last[id(message)] = span
        return span

    @contextlib.contextmanager
    def handling(self, messages: Sequence[Message], handler: str, failures: int) -> Iterator[None]:
        spans = [self._start(message) for message in messages]
        attributes = {"tieout.handler": handler, "tieout.attempt": failures + 1, "tieout.outcome": "handled"}
        try:
            current = spans[0] if len(spans) == 1 else self._span
            with trace.use_span(current, record_exception=False, set_status_on_exception=False):
                yield
        except BaseException as error:
            attributes |= {"tieout.outcome": "failed", "error.type": type(error).__name__}
            raise
        finally:
            for span in spans:
                span.set_attributes(attributes)  # type: ignore[arg-type]
                if "error.type" in attributes:
                    span.set_status(StatusCode.ERROR)
                span.end()

    def note(self, message: Message, outcome: str) -> str | None:
        if isinstance(message, Change) and outcome != "parked":
            span = self._span
        else:
            span = self._start(message)
            span.set_attribute("tieout.outcome", outcome)
            if outcome == "parked":
                span.set_status(StatusCode.ERROR)
            span.end()
        context = span.get_span_context()
        return f"{context.trace_id:032x}" if context.trace_flags.sampled else None

    def _under_each(self, name: str, began: int, attributes: dict[str, Any], *, failed: bool = False) -> None:
        """A step of the whole batch, shown in each message's own trace too."""
        ended = time.time_ns()
        for parent in (self._span, *self._last.values()):
            context = trace.set_span_in_context(parent)
            span = self._tracer.start_span(name, context, SpanKind.CLIENT, attributes, start_time=began)
            if failed:
                span.set_status(StatusCode.ERROR)
            span.end(ended)

    def committed(self, began: int, counts: Mapping[tuple[str, str], int]) -> None:
        for outcome in {outcome for _, outcome in counts}:
            total = sum(count for (_, other), count in counts.items() if other == outcome)
            self._span.set_attribute(f"tieout.count.{outcome}", total)
        self._under_each("COMMIT", began, {"db.system.name": "postgresql", "db.operation.name": "COMMIT"})

    def committing_offsets(self) -> None:
        self._offsets_began = time.time_ns()

    def end(self, error: object = None) -> None:
        if self._offsets_began:
            self._under_each(
                "commit offsets", self._offsets_began, self._operation("settle", "commit"), failed=bool(error)
            )
        for span in (*self._writers, self._span):
            if error and not self._offsets_began:
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(StatusCode.ERROR)
            span.end()
