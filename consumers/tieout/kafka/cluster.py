"""Questions and orders for the Kafka cluster: topics, offsets and the consumer group."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Any

import msgspec
from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec
from confluent_kafka.cimpl import NewPartitions, NewTopic

from tieout.config import Config
from tieout.kafka import settings
from tieout.model.errors import ConfigError, Outage
from tieout.model.messages import Partition
from tieout.model.retry import wait_until
from tieout.model.times import duration

_TIMEOUT = 5
_REFUSALS = (
    "AUTHORIZATION_FAILED",
    "POLICY_VIOLATION",
    "INVALID_REPLICATION_FACTOR",
    "INVALID_CONFIG",
    "DELETION_DISABLED",
)


class Topic(msgspec.Struct):
    name: str
    id: str
    partitions: int
    replicas: int


class Cluster:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._connect()

    def _connect(self) -> None:
        self._last_error = ""
        self._admin = settings.client(AdminClient, settings.common(self._config) | {"error_cb": self._note})

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str()

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            problem = error.args[0]
            if problem.name().endswith(_REFUSALS):
                raise ConfigError(f"Kafka refuses: {problem.str()}. Ask its administrator for that right.") from None
            self._admin.poll(0)
            servers = (self._config.kafka or {})["bootstrap.servers"]
            reason = self._last_error if problem.code() < 0 and self._last_error else problem.str()
            self._connect()  # a client that caught a restarting cluster with no controller never asks for one again
            raise Outage(f"Kafka does not answer at {servers}: {reason}. Check [kafka] and the brokers.") from None

    def brokers(self) -> int:
        with self._asking():
            return len(self._admin.describe_cluster(request_timeout=_TIMEOUT).result().nodes)

    def topics(self, names: Iterable[str]) -> dict[str, Topic]:
        """Those of these topics that exist."""
        found: dict[str, Topic] = {}
        if not (names := list(names)):
            return found
        with self._asking():
            for name, answer in self._admin.describe_topics(
                TopicCollection(list(names)), request_timeout=_TIMEOUT
            ).items():
                with _unless(KafkaError.UNKNOWN_TOPIC_OR_PART):
                    topic = answer.result()
                    found[name] = Topic(
                        name, str(topic.topic_id), len(topic.partitions), len(topic.partitions[0].replicas)
                    )
        return found

    def names(self, prefix: str) -> list[str]:
        with self._asking():
            return [name for name in self._admin.list_topics(timeout=_TIMEOUT).topics if name.startswith(prefix)]

    def topic_settings(self, name: str) -> dict[str, str]:
        with self._asking():
            (answer,) = self._admin.describe_configs([ConfigResource("topic", name)], request_timeout=_TIMEOUT).values()
            return {key: entry.value for key, entry in answer.result().items()}

    def create(self, name: str, partitions: int, largest_message: int = 2_000_000) -> None:
        """`largest_message` must be above the connector's limit: a record that the broker rejects is overtaken."""
        replicas = min(3, self.brokers())
        options = {
            "min.insync.replicas": "2" if replicas == 3 else "1",
            "unclean.leader.election.enable": "false",
            "cleanup.policy": "delete",
            "max.message.bytes": str(largest_message),
            "retention.ms": str(int(duration(self._config.topics.retention).total_seconds() * 1000)),
            "retention.bytes": "-1",
        }
        with self._asking(), _unless(KafkaError.TOPIC_ALREADY_EXISTS):
            self._admin.create_topics([NewTopic(name, partitions, replicas, config=options)], request_timeout=30)[
                name
            ].result()
        self._await_partitions(name, partitions)

    def widen(self, name: str, partitions: int) -> None:
        with self._asking():
            self._admin.create_partitions([NewPartitions(name, partitions)], request_timeout=30)[name].result()
        self._await_partitions(name, partitions)

    def _await_partitions(self, name: str, partitions: int) -> None:
        """Brokers learn of new partitions a moment after the controller has answered."""

        def led() -> bool:
            with contextlib.suppress(Outage):
                return len(self.ends(self.topics([name]).values())) >= partitions
            return False

        wait_until(led, 15)

    def delete(self, name: str) -> None:
        with self._asking(), _unless(KafkaError.UNKNOWN_TOPIC_OR_PART):
            self._admin.delete_topics([name], request_timeout=30)[name].result()
        wait_until(lambda: not self.topics([name]), 15)

    def starts(self, topics: Iterable[Topic]) -> dict[Partition, int]:
        return self._offsets(topics, OffsetSpec.earliest())

    def ends(self, topics: Iterable[Topic]) -> dict[Partition, int]:
        return self._offsets(topics, OffsetSpec.latest())

    def first_since(self, topics: Collection[Topic], moment: datetime) -> dict[Partition, int]:
        """The first offset that was written at or after a time, or else the end."""
        ends = self.ends(topics)  # first, since a record that comes between the two looks must not be passed over
        found = self._list_offsets(topics, OffsetSpec.for_timestamp(max(0, int(moment.timestamp() * 1000))))
        return {at: ends[at] if offset < 0 else offset for at, offset in found.items()}

    def _list_offsets(self, topics: Iterable[Topic], which: Any) -> dict[Partition, int]:
        wanted = {TopicPartition(topic.name, number): which for topic in topics for number in range(topic.partitions)}
        with self._asking():
            answers = self._admin.list_offsets(wanted, request_timeout=_TIMEOUT) if wanted else {}
            return {(at.topic, at.partition): answer.result().offset for at, answer in answers.items()}

    def _offsets(self, topics: Iterable[Topic], which: Any) -> dict[Partition, int]:
        offsets = self._list_offsets(topics, which)
        for (topic, number), offset in offsets.items():
            if offset < 0:  # which is how the client reports a leader that went away, with no error
                raise Outage(f"Kafka has no leader for {topic}[{number}]. Check the brokers.")
        return offsets

    def members(self) -> list[str]:
        """The client ids of the consumers in the pipeline's group."""
        group = self._config.name
        with self._asking(), _unless(KafkaError.GROUP_ID_NOT_FOUND):
            described = self._admin.describe_consumer_groups([group], request_timeout=_TIMEOUT)[group].result()
            return [member.client_id for member in described.members]
        return []

    def unread(self, ends: dict[Partition, int]) -> dict[str, dict[Partition, range]]:
        """By each other live or recent consumer group of these partitions, the offsets below these that it lacks."""
        behind = {}
        with self._asking():
            for group in self._admin.list_consumer_groups(request_timeout=_TIMEOUT).result().valid:
                (answer,) = self._admin.list_consumer_group_offsets(
                    [ConsumerGroupTopicPartitions(group.group_id)]
                ).values()
                offsets = {(at.topic, at.partition): at.offset for at in answer.result().topic_partitions}
                spans = {at: range(offset, ends[at]) for at, offset in offsets.items() if offset < ends.get(at, offset)}
                if spans and group.group_id != self._config.name:
                    behind[group.group_id] = spans
        return behind


@contextlib.contextmanager
def _unless(code: int) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        if error.args[0].code() != code:
            raise
