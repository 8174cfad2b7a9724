"""Finds a payment's trace in Jaeger, and outlines it for the demo."""

from collections.abc import Iterator
from typing import Any

from tieout.model.retry import wait_until
from tieout.stack.jaeger import Jaeger

Trace = dict[str, Any]
_WHOLE = [
    "receive payment",
    "emit counterparty",
    "process erp.changes",
    "process erp.events",
    *["COMMIT", "commit offsets"] * 2,
]


def a_payment(jaeger: Jaeger, since: float) -> Trace | None:
    """The quickest whose spans have all arrived: a killed consumer takes its last few seconds of them with it."""

    def find() -> Trace | None:
        traces = jaeger.search("erp", operation="receive payment", start=int(since * 1e6), limit=1000)
        whole = (t for t in traces if sorted(span["operationName"] for span in t["spans"]) == sorted(_WHOLE))
        return min(whole, key=_length, default=None)

    return find() if wait_until(find, 10, 0.5) else None


def _length(trace: Trace) -> int:
    starts: list[int] = [span["startTime"] for span in trace["spans"]]
    return max(starts) - min(starts)


def outline(trace: Trace) -> Iterator[str]:
    spans = sorted(trace["spans"], key=lambda span: span["startTime"])

    def parent(span: dict[str, Any]) -> str | None:
        return next((ref["spanID"] for ref in span["references"] if ref["refType"] == "CHILD_OF"), None)

    def below(span_id: str | None, depth: int) -> Iterator[str]:
        for span in spans:
            if parent(span) == span_id:
                service = trace["processes"][span["processID"]]["serviceName"]
                at, took = (span["startTime"] - spans[0]["startTime"]) / 1000, span["duration"] / 1000
                yield f"{'  ' * depth + span['operationName']:<26}{service:<12}at {at:>7,.1f} ms, for {took:,.1f} ms"
                yield from below(span["spanID"], depth + 1)

    return below(None, 0)
