"""A look at part of a topic, outside the consumer group."""

import time
from collections.abc import Generator, Mapping
from typing import Any

from confluent_kafka import Consumer, KafkaError, TopicPartition

from tieout.config import Config
from tieout.kafka import settings
from tieout.kafka.cluster import Cluster
from tieout.model.errors import Outage
from tieout.model.messages import Partition, Record

_PER_PARTITION = 200
_AT_ONCE = 500
_SECONDS = 30


def latest_records(config: Config, topic: str) -> list[Record]:
    """The last few records of each partition that are not tombstones, newest first."""
    cluster = Cluster(config)
    ends = cluster.ends(cluster.topics([topic]).values())
    spans = {at: range(end - _PER_PARTITION, end) for at, end in ends.items()}
    records: list[Any] = [record for lot in read(config, spans) for record in lot if record.value()]
    return sorted(records, key=lambda record: (record.timestamp()[1], record.offset()), reverse=True)


def read(config: Config, spans: Mapping[Partition, range]) -> Generator[list[Record], None, None]:
    """Those records at these offsets that Kafka still has, some at a time."""
    cluster = Cluster(config)
    starts = cluster.starts(cluster.topics({topic for topic, _ in spans}).values())
    unread = {
        at: first for at, span in spans.items() if (first := max(span.start, starts.get(at, span.stop))) < span.stop
    }
    if not unread:
        return
    consumer = settings.client(Consumer, settings.consumer(config) | {"enable.partition.eof": True})
    consumer.assign([TopicPartition(*at, first) for at, first in unread.items()])
    deadline = time.monotonic() + _SECONDS
    try:
        while unread:
            records: list[Any] = []
            for record in consumer.consume(_AT_ONCE, 0.05):
                at, error = (record.topic() or "", record.partition() or 0), record.error()
                if not error and record.offset() in spans[at]:
                    records.append(record)
                if error.code() == KafkaError._PARTITION_EOF if error else record.offset() not in spans[at][:-1]:
                    unread.pop(at, None)
            if records:
                yield records
                deadline = time.monotonic() + _SECONDS
            elif unread and time.monotonic() > deadline:
                raise Outage(f"Kafka did not deliver {min(unread)[0]} in {_SECONDS} s. Check our right to read it.")
    finally:
        consumer.close()
