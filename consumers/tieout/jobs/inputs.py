"""The topics that a pipeline reads, and whether they still are what its progress refers to."""

from tieout.config import Config
from tieout.errors import ConfigError, Gap
from tieout.kafka.cluster import Cluster, Topic
from tieout.pg.db import Database
from tieout.store import progress

LOCK = "topics"  # held by whoever changes topics and progress together
HEAL = "Recover with: tieout heal"


def require_topics(config: Config, cluster: Cluster, names: list[str]) -> dict[str, Topic]:
    topics = cluster.topics(names) if names else {}
    for name in names:
        if name not in topics:
            where = "" if name in config.own_topics else " Check `subscribe`, or in the publisher's folder:"
            raise ConfigError(f"Kafka has no topic {name}.{where} Run: tieout setup")
    return topics


def follow(cluster: Cluster, target: Database, topic: Topic) -> None:
    """Give each partition of the topic that has no progress yet a start, at its oldest message."""
    starts = {number: offset for (_, number), offset in cluster.starts([topic]).items()}
    progress.begin(target, topic.name, topic.id, starts)


def follow_new(config: Config, cluster: Cluster, target: Database) -> None:
    """Follow the topics that are new in the configuration."""
    followed = {row.topic for row in progress.read(target)}
    for topic in require_topics(
        config, cluster, [name for name in config.input_topics if name not in followed]
    ).values():
        follow(cluster, target, topic)


def verify(config: Config, cluster: Cluster, target: Database) -> None:
    """Raise Gap if reading on from the target's progress would skip or reorder messages."""
    with target.locked(LOCK):
        topics = cluster.topics(config.input_topics)
        starts = cluster.starts(topics.values())  # before the progress, and the ends after it: all three only rise
        rows = [row for row in progress.read(target) if row.topic in config.input_topics]
    for row in rows:
        if row.topic not in topics:
            raise Gap(f"The topic {row.topic} has been deleted. {HEAL}")
        topic, known = topics[row.topic], sum(other.topic == row.topic for other in rows)
        if topic.id != row.topic_id:
            raise Gap(f"The topic {row.topic} has been deleted and made again, and what it held is gone. {HEAL}")
        if topic.partitions != known:
            raise Gap(
                f"The topic {row.topic} went from {known} to {topic.partitions} partitions, which moves keys and can "
                f"reorder them. (`tieout repartition` is the safe way.) {HEAL}"
            )
    ends = cluster.ends(topics.values())
    for row in rows:
        start, end = starts[row.topic, row.partition], ends[row.topic, row.partition]
        if not start <= row.next_offset <= end:
            raise Gap(
                f"The target needs offset {row.next_offset} of {row.topic}[{row.partition}], and Kafka has {start} to "
                f"{end}: messages expired or were lost. {HEAL}"
            )
