"""A member of the pipeline's consumer group.

The target, not Kafka, says where reading starts. So after a rebalance or a failure the reader is *unplaced*: it stays
in the group, but delivers nothing until `place` has told it where the target stands.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from tieout.config import Config
from tieout.kafka import settings
from tieout.kafka.continuity import Continuity
from tieout.model.errors import Outage, TieoutError
from tieout.model.messages import Partition, Record

log = logging.getLogger(__name__)

_SLICE = 2000
_SEEK_SECONDS = 3


def client_id(config: Config, target: UUID) -> str:
    """It ends with the target's identity, which lets two pipelines with one name notice each other."""
    return f"{(config.kafka or {}).get('client.id', 'tieout')}-{target}"


class Reader:
    def __init__(self, config: Config, target: UUID) -> None:
        options = settings.consumer(config) | {"client.id": client_id(config, target), "on_commit": self._on_commit}
        self._incremental = "cooperative" in str(options.get("partition.assignment.strategy", "cooperative"))
        self._consumer = settings.client(Consumer, options)
        self._answers: deque[Callable[[object], None]] = deque()
        self.assigned: set[Partition] = set()
        self.generation = 0  # rises with each rebalance
        self.joined = False
        self.placed = False
        self._topics: list[str] = []
        self._continuity = Continuity()
        self._before_placing: dict[Partition, int] = {}
        self._held_back: set[Partition] = set()

    def subscribe(self, topics: list[str]) -> None:
        if topics != self._topics:
            self._topics = topics
            self._consumer.subscribe(topics, self._on_assign, self._on_revoke)

    def positions(self) -> dict[Partition, int]:
        """Where reading has got to since it was placed. A transaction's marks take offsets, and are no records."""
        return {at: offset for at, offset in self._positions().items() if offset != self._before_placing.get(at)}

    def _positions(self) -> dict[Partition, int]:
        found = self._consumer.position([TopicPartition(*at) for at in self.assigned])
        return {(at.topic, at.partition): at.offset for at in found}

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        # This offset is looked up later, and the answer can undo `place`. From the beginning, that skips nothing.
        anywhere = [TopicPartition(at.topic, at.partition, OFFSET_BEGINNING) for at in partitions]
        (consumer.incremental_assign if self._incremental else consumer.assign)(anywhere)
        consumer.pause(anywhere)
        self.joined = True
        self._reassign(self.assigned | {(at.topic, at.partition) for at in partitions})

    def _on_revoke(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        self._reassign(self.assigned - {(at.topic, at.partition) for at in partitions})

    def _reassign(self, partitions: set[Partition]) -> None:
        if partitions != self.assigned:
            self.assigned, self.placed = partitions, False
            self.generation += 1

    def place(self, offsets: Mapping[Partition, int]) -> None:
        """Resume each assigned partition at its offset, unless a rebalance comes in between."""
        generation, deadline = self.generation, time.monotonic() + _SEEK_SECONDS
        while self.generation == generation:
            wanted = [TopicPartition(*at, offsets[at]) for at in self.assigned if at in offsets]
            try:
                self._consumer.resume(wanted)
                for partition in wanted:
                    self._consumer.seek(partition)
            except KafkaException as error:  # a new partition cannot be moved until its fetcher has started
                if time.monotonic() > deadline:  # one that has run out of range never starts, until it is assigned anew
                    self._consumer.unsubscribe()
                    self._consumer.subscribe(self._topics, self._on_assign, self._on_revoke)
                    raise Outage(f"Kafka does not let the consumer resume: {error.args[0].str()}") from None
                self._consumer.poll(0.02)
            else:
                self.placed, self._before_placing = True, self._positions()  # a seek does not reset them
                self._continuity.restart(offsets)
                self._held_back = set()
                return

    def hold_back(self, partitions: set[Partition]) -> None:
        """Read all but these, until the next call."""
        if self.placed and partitions != self._held_back:
            self._consumer.pause([TopicPartition(*at) for at in partitions - self._held_back])
            self._consumer.resume([TopicPartition(*at) for at in self._held_back - partitions])
            self._held_back = partitions

    def idle(self, seconds: float) -> None:
        """Keep our place in the group without reading."""
        self.placed = False
        self._consumer.pause([TopicPartition(*at) for at in self.assigned])
        message = self._consumer.poll(seconds)
        if message and (error := message.error()) and error.fatal():
            raise _failure(error)

    def read(self, count: int, size: int, wait: float) -> list[Record]:
        """What has arrived, up to about `count` records or `size` bytes. It waits only for the first."""
        first = self._consumer.poll(wait)
        records: list[Any] = [] if first is None else [first]
        taken = sum(map(len, records))
        while records and len(records) < count and taken < size:
            fitting = (size - taken) * len(records) // (taken + 1) + 1  # if the next are as large as these
            more = self._consumer.consume(min(_SLICE, fitting, 10 * len(records), count - len(records)), 0)
            if not more:
                break
            records += more
            taken += sum(map(len, more))
        if error := next(filter(None, map(Message.error, records)), None):
            self.placed = False
            raise _failure(error)
        if self.placed and not self._continuity.holds(records):
            log.info("Kafka's offsets have a gap, so they are being read again")
            self.placed = False
        return records if self.placed else []

    def commit(self, offsets: Mapping[Partition, int], answered: Callable[[object], None]) -> None:
        """Commit offsets, and later call `answered` with the error, if any.

        A failure costs nothing: Kafka's offsets are for tools that show lag, and the next commit moves them on.
        """
        self._answers.append(answered)
        try:
            self._consumer.commit(offsets=[TopicPartition(*at, offset) for at, offset in offsets.items()])
        except KafkaException as error:
            self._answers.pop()(error)

    def _on_commit(self, error: KafkaError | None, _: list[TopicPartition]) -> None:
        if error:
            log.debug("Offsets were not committed: %s", error.str())
        if self._answers:
            self._answers.popleft()(error)

    def close(self) -> None:
        self._consumer.close()


def _failure(error: KafkaError) -> Exception:
    if error.fatal():
        return TieoutError(f"Kafka has shut this consumer out: {error.str()}. Give each its own group.instance.id.")
    return Outage(f"Kafka: {error.str()}")  # if the cause is a lost topic or offset, the next `place` finds the gap
