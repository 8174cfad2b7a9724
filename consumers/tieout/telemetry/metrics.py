"""What this process has done. The state of the whole pipeline is measured in `runtime/gauges.py`."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from prometheus_client import Counter, Histogram, disable_created_metrics

from tieout.model.messages import Message

_SAMPLES_PER_BATCH = 20
_OUTCOMES = ("applied", "duplicate", "stale", "parked")

disable_created_metrics()  # type: ignore[no-untyped-call]
_messages = Counter("tieout_messages", "Messages by what became of them", ["stream", "outcome"])
_records = Counter("tieout_partition_records", "Records applied from each partition", ["topic", "partition"])
_latency = Histogram(
    "tieout_latency_seconds",
    "From the write in the source to the commit in the target, for a sample of each batch",
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, 3600),
)
outages = Counter("tieout_outages", "Attempts at a batch that an outage cut short")


def expect_stream(stream: str) -> None:
    """Start a stream's series at zero, so that `rate` sees their first step."""
    for outcome in _OUTCOMES:
        _messages.labels(stream, outcome)


def count_messages(counts: Mapping[tuple[str, str], int]) -> None:
    for labels, count in counts.items():
        _messages.labels(*labels).inc(count)


def count_records(topic: str, partition: int, records: int) -> None:
    _records.labels(topic, partition).inc(records)


def observe_latency(messages: Sequence[Message]) -> None:
    now = datetime.now(UTC).timestamp()
    for message in messages[:: len(messages) // _SAMPLES_PER_BATCH + 1]:
        if (at := getattr(message, "at", None)) and getattr(message, "kind", "") != "marker":
            _latency.observe(max(0, now - at.timestamp()))
