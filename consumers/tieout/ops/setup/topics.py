"""Changes to what a pipeline reads that must be done in step with its progress."""

import contextlib

from tieout.capture import describe
from tieout.capture.connector.streams import Stream
from tieout.capture.steps import Report
from tieout.config import Config
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ConfigError, TieoutError
from tieout.model.messages import Partition
from tieout.model.retry import wait_until
from tieout.pg.db import Database, source_of, target_of
from tieout.pg.snapshots import Snapshot
from tieout.pipeline import fence, inputs
from tieout.pipeline.direction import Direction
from tieout.store import beats, changelog, inbox, installation, progress, registry, state

_DRAIN_SECONDS = 10
_DRAIN_ATTEMPTS = 6


def repartition(direction: Direction, partitions: int, report: Report) -> None:
    """More partitions move keys, so no message may be on its way while they are added."""
    config = direction.config
    if not config.installs:
        raise ConfigError("This pipeline owns no topics. Repartition its publisher.")
    cluster = Cluster(config)
    names = config.own_topics if config.by_key else [config.events_topic]  # changes in commit order use one partition
    topics = inputs.require_topics(config, cluster, names)
    if partitions <= (now := min(topic.partitions for topic in topics.values())):
        raise ConfigError(f"The topics have {now} partitions, and Kafka can only add more. Give a higher number.")
    with source_of(config) as source, source.locked("setup"):
        target = target_of(config) if config.target else None
        (stream,) = describe.streams(direction, source)
        try:
            _stop_and_drain(direction, stream, cluster, target)
            report("stop the connector, and drain the topics")
            with target.locked(inputs.LOCK) if target else contextlib.nullcontext():
                for name, topic in topics.items():
                    if topic.partitions < partitions:
                        cluster.widen(name, partitions)
                    if target:
                        inputs.follow(cluster, target, cluster.topics([name])[name])
            stream.aim_markers(cluster)
            report(f"give {' and '.join(topics)} {partitions} partitions")
        finally:
            stream.start(cluster)
            if target:
                target.close()
        report("start the connector")


def _stop_and_drain(direction: Direction, stream: Stream, cluster: Cluster, target: Database | None) -> None:
    """If the connector stops in the middle of a transaction, that cannot be applied. So it is tried several times."""
    config, ends = direction.config, dict[Partition, int]()

    def behind() -> list[str]:
        rows = progress.read(target) if target else []
        ours = any(row.next_offset < ends.get((row.topic, row.partition), 0) for row in rows)
        return [config.name] * ours + list(cluster.unread(ends))

    for attempt in range(_DRAIN_ATTEMPTS):
        if attempt:
            stream.start(cluster)
        if target:  # most of any backlog drains with the connector running
            fence.wait(direction, target, beats.fence(stream.source))
        stream.stop()
        ends |= cluster.ends(cluster.topics(config.own_topics).values())
        if wait_until(lambda: not behind(), _DRAIN_SECONDS, 0.2):
            return
    raise TieoutError(
        f"Nothing was changed: {', '.join(behind())} has not read to the end. Start its consumer, and try again."
    )


def require_handled_in_order(config: Config, cluster: Cluster, source: Database, target: Database) -> None:
    """`consistency = "key"` moves keys to other partitions, where new changes could overtake those on their way."""
    moving = {table.table_name for table in installation.captured(source) if config.by_key and not table.by_key}
    handled = moving & {name for name, replica in registry.read(target).items() if replica.handled}
    is_spread = handled and any(topic.partitions > 1 for topic in cluster.topics([config.changes_topic]).values())
    if is_spread and (fence.consumers(target) or changelog.written_since(source, _audited(target), list(handled))):
        raise ConfigError(
            f'With consistency = "key", the handler of {min(handled)} could get changes out of order. '
            "Pause the table's writers, stop the consumers, run `tieout run --until-idle` with the former "
            "consistency, and then try again."
        )


def _audited(target: Database) -> Snapshot:
    return Snapshot(state.read(target).fenced or "3:3:")


def rewind(config: Config) -> list[str]:
    """Forget which events were handled, and read them again from the oldest that Kafka has."""
    cluster = Cluster(config)
    names = [config.events_topic] * config.installs + config.subscribed_topics + list(config.outbox_topics)
    with target_of(config) as target, target.transaction():
        state.read(target)
        if fence.consumers(target):
            raise TieoutError("A consumer of this pipeline is running. Stop it first.")
        inbox.clear(target)
        starts = []
        for topic in inputs.require_topics(config, cluster, names).values():
            progress.forget(target, topic.name)
            inputs.follow(cluster, target, topic)
            expired = sum(cluster.starts([topic]).values())
            starts.append(
                f"read {topic.name} from its start"
                + (f"; its first {expired:,} records have expired" if expired else "")
            )
    return starts
