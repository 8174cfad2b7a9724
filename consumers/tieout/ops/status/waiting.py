"""With no consumer running, the copy is right only for as long as nothing but heartbeats waits for one."""

from contextlib import closing

from tieout.capture.trigger import audit
from tieout.config import Config
from tieout.kafka import records, sample
from tieout.ops.status.report import PartitionStatus
from tieout.pg.db import Database
from tieout.pg.snapshots import take_snapshot
from tieout.pipeline.direction import Direction
from tieout.store import registry

_MOST_HEARTBEATS = 500  # Long before a partition has this many, the heartbeat's age says that the copy is behind.


def in_source(config: Config, source: Database, target: Database) -> bool:
    """In the changelog or the outbox, whether or not it has reached Kafka."""
    return config.installs and bool(audit.find(config, source, target, take_snapshot(source), most=0))


def in_kafka(direction: Direction, target: Database, partitions: list[PartitionStatus]) -> bool:
    config = direction.config
    spans = {
        (one.topic, one.partition): range(one.offset, one.offset + min(one.lag, _MOST_HEARTBEATS))
        for one in partitions
        if one.lag and one.topic not in config.own_topics
    }
    if not spans:
        return False
    decoders = direction.decoders(registry.read(target).values())
    marked = {topic: read for topic, read in decoders.items() if topic not in direction.unmarked_topics}
    with closing(sample.read(config, spans)) as lots:
        return any(
            getattr(message, "kind", None) != "marker" for lot in lots for message in records.decode(lot, marked)
        )
