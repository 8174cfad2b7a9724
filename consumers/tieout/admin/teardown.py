"""`tieout teardown`: removes all that set-up made, except the replica tables."""

import contextlib
from collections.abc import Collection

import msgspec

from tieout import fence, pair
from tieout.admin import inspector
from tieout.admin.streams import Report, Stream
from tieout.config import Config
from tieout.errors import ConfigError, TieoutError
from tieout.kafka import connector
from tieout.kafka.cluster import Cluster
from tieout.pg.db import Database, quote, source_of, target_of
from tieout.retry import wait_until
from tieout.sources import capture, ddl
from tieout.store import registry


def losses(config: Config) -> list[str]:
    """What would be lost for good, for the person who must confirm."""
    now = inspector.gather(config)
    held, lag = sum(group.count for group in now.held), sum(partition.lag or 0 for partition in now.partitions)
    return [
        f"{count:,} {what}"
        for count, what in ((held, "held messages"), (lag, "unread records, some or all of them heartbeats"))
        if count
    ]


def directions(config: Config) -> list[Config]:
    """The pipelines that set-up has made, even if tieout.toml has since lost its last two-way table."""
    if config.target is None or pair.back(config):
        return pair.both(config)
    with target_of(config) as target:
        tables = (
            {name: replica.spec.settings for name, replica in registry.read(target).items()} if target.exists() else {}
        )
    return [config, *pair.both(msgspec.structs.replace(config, tables=tables))[1:]]


def remove(
    config: Config,
    report: Report,
    *,
    skip: Collection[str] = (),
    keep_topics: Collection[str] = (),
    keep_state: bool = False,
) -> None:
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(target_of(config)) if config.target else None
        if target and not keep_state and fence.consumers(target):
            raise TieoutError("A consumer of this pipeline is running. Stop it first.")
        if config.captures:
            _remove_capture(config, stack.enter_context(source_of(config)), report, skip, keep_topics)
        if config.kafka and "topics" not in skip and config.polled_topic not in keep_topics:
            cluster = Cluster(config)
            for name in cluster.topics([config.polled_topic]):
                cluster.delete(name)
                report(f"delete the topic {name}")
        if target and not keep_state and target.exists():
            target.run(f"drop schema {quote(target.schema)} cascade")
            report(f"drop the schema {target.schema} in the target; the replica tables keep their rows")


def remove_stream(stream: Stream, report: Report, *, slot: bool) -> None:
    stream.remove_connector(report)
    if slot and stream.source.exists():
        ddl.set_topics(stream.source, {}, wal=stream.wal)
        ddl.drop_slot(stream.source, stream.slot)


def _remove_capture(
    config: Config, source: Database, report: Report, skip: Collection[str], keep_topics: Collection[str]
) -> None:
    health, cluster, first = capture.health(source), Cluster(config), Stream(config, source)
    ours = [*cluster.topics(config.own_topics), *cluster.names(f"{config.name}.wal.")]
    if "connector" not in skip and config.has_connector:
        streamed = (first.connect.settings() or {}).get(connector.SOURCE_ID)
        if streamed not in (None, health and health.installation) and _is_streaming(config, cluster):
            raise ConfigError(
                f"The connector {config.connector} is streaming another source. Check `name` and source.dsn."
            )
        for stream in (first, Stream(config, source, [])):
            stream.remove_connector(report)
    if health and "source" not in skip:
        for table in capture.captured(source):  # one at a time, so that no writer waits for all the locks
            ddl.run_ddl(source, ddl.release_call(config, table.source))
        for slot in (config.slot, config.wal_slot):
            ddl.drop_slot(source, slot)
        ddl.run_ddl(source, ddl.script(config, "uninstall.sql"))
        report("remove the triggers, the slot, the publication and the changelog from the source")
    for name in ours:
        if "topics" not in skip and name not in keep_topics:
            cluster.delete(name)
            report(f"delete the topic {name}")


def _is_streaming(config: Config, cluster: Cluster) -> bool:
    """Whether heartbeats still reach the topics."""
    topics = cluster.topics(config.own_topics).values()
    before = cluster.ends(topics)
    return wait_until(lambda: cluster.ends(topics) != before, 7, 0.5)
