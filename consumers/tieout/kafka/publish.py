"""Sends records to the partitions that the connector would have chosen."""

from collections.abc import Iterable

from confluent_kafka import KafkaError, Producer

from tieout.config import Config
from tieout.errors import Outage
from tieout.kafka import settings
from tieout.messages import Record

_SETTINGS = {"partitioner": "murmur2_random", "enable.idempotence": True, "acks": "all", "message.timeout.ms": 60000}


def publish(config: Config, batches: Iterable[Iterable[Record]]) -> None:
    """Returns only when the broker has confirmed every record: `flush` alone says nothing of rejections."""
    producer = settings.client(Producer, settings.common(config) | _SETTINGS)
    errors: list[KafkaError | None] = []
    for batch in batches:
        for record in batch:
            headers = list(record.headers() or ())
            producer.produce(
                record.topic(),
                record.value(),
                record.key(),
                headers=headers,
                on_delivery=lambda error, _: errors.append(error),
            )
        producer.flush()
        if error := next(filter(None, errors), None):
            raise Outage(f"Kafka did not take a message: {error.str()}. Mend the topic or the brokers, and try again.")
        errors.clear()
