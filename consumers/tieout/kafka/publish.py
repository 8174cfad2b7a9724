"""Sends records to the partitions that the connector would have chosen."""

from collections.abc import Iterable
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from tieout.config import Config
from tieout.kafka import settings
from tieout.model.errors import Outage
from tieout.model.messages import Record

LARGEST_RECORD = 16_000_000
_DEFAULTS = {"linger.ms": 2, "message.timeout.ms": 30000, "queue.buffering.max.kbytes": 16 << 10}
_GUARANTEES = {
    "partitioner": "murmur2_random",
    "enable.idempotence": True,
    "enable.gapless.guarantee": True,  # a record that fails is not overtaken by those behind it
    # A partition that has never heard from us takes any batch as our first. With two in flight, the second could
    # land after the first was refused by a broker that had yet to learn of the partition. The setting has two names.
    "max.in.flight": 1,
    "max.in.flight.requests.per.connection": 1,
    "acks": "all",
    "message.max.bytes": LARGEST_RECORD + 100_000,
    "delivery.report.only.error": True,
}


class Publisher:
    def __init__(self, config: Config) -> None:
        self._settings = _DEFAULTS | settings.common(config) | _GUARANTEES | {"on_delivery": self._note}
        self._producer: Producer | None = None
        self._error: KafkaError | None = None

    def _note(self, error: KafkaError | None, _: object) -> None:
        self._error = self._error or error

    def publish(self, records: Iterable[Record]) -> int:
        """Returns only when the broker has confirmed every record: `flush` alone says nothing of rejections."""
        producer, self._producer = self._producer or settings.client(Producer, self._settings), None
        self._error, count = None, 0
        try:
            for count, record in enumerate(records, 1):  # noqa: B007
                self._produce(producer, record)
            producer.flush()
        except (KafkaException, SystemError) as error:  # the second wraps a fatal error that met a delivery report
            self._note((error.__cause__ or error).args[0], None)
        except BaseException:
            producer.purge()
            raise
        if self._error:
            producer.purge()
            raise Outage(f"Kafka did not take a message: {self._error.str()}. Mend the topic or the brokers.")
        self._producer = producer  # after a failure, a new one starts afresh
        return count

    def _produce(self, producer: Producer, record: Record) -> None:
        headers: Any = record.headers() or []
        while True:
            try:
                producer.produce(record.topic(), record.value(), record.key(), record.partition(), headers=headers)
            except BufferError:
                producer.poll(0.01)
                if self._error:
                    raise KafkaException(self._error) from None
            else:
                return
