"""A look at the end of a topic, outside the consumer group."""

import time
from typing import Any

from confluent_kafka import Consumer, KafkaError, TopicPartition

from tieout.config import Config
from tieout.errors import Outage
from tieout.kafka import settings
from tieout.kafka.cluster import Cluster
from tieout.messages import Record

_PER_PARTITION = 200
_SECONDS = 30


def latest_records(config: Config, topic: str) -> list[Record]:
    """The last few records of each partition that are not tombstones, newest first."""
    cluster = Cluster(config)
    topics = cluster.topics([topic]).values()
    starts, ends = cluster.starts(topics), cluster.ends(topics)
    unread = {at for at in ends if ends[at] > starts[at]}
    consumer = settings.client(Consumer, settings.consumer(config) | {"enable.partition.eof": True})
    consumer.assign([TopicPartition(*at, max(starts[at], ends[at] - _PER_PARTITION)) for at in unread])
    records: list[Any] = []
    deadline = time.monotonic() + _SECONDS
    try:
        while unread:
            if time.monotonic() > deadline:
                raise Outage(f"Kafka did not deliver the end of {topic} in {_SECONDS} s. Check our right to read it.")
            for record in consumer.consume(_PER_PARTITION, 0.05):
                at, error = (topic, record.partition() or 0), record.error()
                if (error and error.code() == KafkaError._PARTITION_EOF) or (record.offset() or 0) >= ends[at]:
                    unread.discard(at)
                elif not error and record.value():
                    records.append(record)
    finally:
        consumer.close()
    return sorted(records, key=lambda record: (record.timestamp()[1], record.offset()), reverse=True)
