"""The topics that a pipeline reads, and whether they still are what its progress refers to."""

from collections.abc import Collection

from tieout.config import Config
from tieout.kafka.cluster import Cluster, Topic
from tieout.model.errors import ConfigError, Gap, nearest
from tieout.model.messages import Partition
from tieout.model.retry import wait_until
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.store import progress

LOCK = "topics"  # held by whoever changes topics and progress together
HEAL = "Recover with: tieout heal"
_REJOIN_SECONDS = 30


def require_topics(config: Config, cluster: Cluster, names: list[str]) -> dict[str, Topic]:
    topics = cluster.topics(names)
    for name in names:
        if name in config.foreign_topics and name not in topics:
            raise ConfigError(
                f"Kafka has no topic {name}.{nearest(name, cluster.names('')) or ' Start its connector first.'}"
            )
        if name not in topics:
            where = " Check `subscribe`, or in the publisher's folder:" if name in config.subscribed_topics else ""
            raise ConfigError(f"Kafka has no topic {name}.{where} Run: tieout setup")
    return topics


def follow(cluster: Cluster, target: Database, topic: Topic, *, from_end: bool = False) -> None:
    """Give each partition of the topic that has no progress yet a start."""
    offsets = cluster.ends([topic]) if from_end else cluster.starts([topic])
    progress.begin(target, topic.name, topic.id, {number: offset for (_, number), offset in offsets.items()})


def follow_new(direction: Direction, cluster: Cluster, target: Database, absent: Collection[str] = ()) -> None:
    """Follow new topics from their oldest message, or from their end where the first load will bring what they hold."""
    followed = {row.topic for row in progress.read(target)}
    from_end = {topic for one in direction.captures if one.follows_from_end for topic in one.topics(target)}
    new = [name for name in direction.topics(target) if name not in (*followed, *absent)]
    for topic in require_topics(direction.config, cluster, new).values():
        follow(cluster, target, topic, from_end=topic.name in from_end)


def verify(direction: Direction, cluster: Cluster, target: Database) -> None:
    """Raise Gap if reading on from the target's progress would skip or reorder messages."""
    with target.locked(LOCK):
        names = direction.topics(target)
        topics = cluster.topics(names)
        starts = cluster.starts(topics.values())  # before the progress, and the ends after it: all three only rise
        rows = [row for row in progress.read(target) if row.topic in names]
    for row in rows:
        if row.topic not in topics:
            raise Gap(f"The topic {row.topic} has been deleted. {HEAL}")
        topic, known = topics[row.topic], sum(other.topic == row.topic for other in rows)
        if topic.id != row.topic_id:
            raise Gap(f"The topic {row.topic} has been deleted and made again, and what it held is gone. {HEAL}")
        if topic.partitions != known:
            raise Gap(
                f"The topic {row.topic} went from {known} to {topic.partitions} partitions, which moves keys and can "
                f"reorder them. (`{direction.config.command} repartition` is the safe way.) {HEAL}"
            )
    ends: dict[Partition, int] = {}

    def reached() -> bool:  # a broker that has just come back shows an older end until its replicas have rejoined
        ends.update(cluster.ends(topics.values()))
        return all(row.next_offset <= ends[row.topic, row.partition] for row in rows)

    wait_until(reached, _REJOIN_SECONDS, 0.5)
    for row in rows:
        start, end = starts[row.topic, row.partition], ends[row.topic, row.partition]
        if not start <= row.next_offset <= end:
            raise Gap(
                f"The {target.side} needs offset {row.next_offset} of {row.topic}[{row.partition}], "
                f"and Kafka has {start} to {end}: messages expired or were lost. {HEAL}"
            )
