"""`tieout teardown`: removes all that set-up made, except the replica tables."""

import contextlib
from collections.abc import Callable, Collection

from tieout import fence
from tieout.admin import status
from tieout.config import Config
from tieout.errors import ConfigError, TieoutError
from tieout.kafka import connector
from tieout.kafka.cluster import Cluster
from tieout.pg.db import Database, quote, source_of, target_of
from tieout.retry import wait_until
from tieout.sources import capture


def losses(config: Config) -> list[str]:
    """What would be lost for good, for the person who must confirm."""
    now = status.gather(config)
    held, lag = sum(group.count for group in now.held), sum(partition.lag or 0 for partition in now.partitions)
    return [f"{count:,} {what}" for count, what in ((held, "held messages"), (lag, "records not yet applied")) if count]


def remove(
    config: Config, report: Callable[[str], None], *, skip: Collection[str] = (), keep_topics: Collection[str] = ()
) -> None:
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(target_of(config)) if config.target else None
        if target and fence.consumers(target):
            raise TieoutError("A consumer of this pipeline is running. Stop it first.")
        if config.captures:
            _remove_stream(config, stack.enter_context(source_of(config)), report, skip, keep_topics)
        if target and target.exists():
            target.run(f"drop schema {quote(target.schema)} cascade")
            report(f"drop the schema {target.schema} in the target; the replica tables keep their rows")


def _remove_stream(
    config: Config, source: Database, report: Callable[[str], None], skip: Collection[str], keep_topics: Collection[str]
) -> None:
    health, cluster = capture.health(source), Cluster(config)
    topics = [] if "topics" in skip else [name for name in cluster.topics(config.own_topics) if name not in keep_topics]
    connect = connector.connect_of(config)
    if "connector" not in skip and (running := connect.settings()):
        if running.get(connector.SOURCE_ID) not in (None, health and health.installation) and _is_streaming(
            config, cluster
        ):
            raise ConfigError(
                f"The connector {config.connector} is streaming another source. Check `name` and source.dsn."
            )
        connect.forget_offsets()
        connect.delete()
        report(f"delete the connector {config.connector} and its offsets")
    if health and "source" not in skip:
        for table in capture.captured(source):  # one at a time, so that no writer waits for all the locks
            capture.run_ddl(source, capture.release_call(config, table.source))
        capture.drop_slot(source, config.slot)
        capture.run_ddl(source, capture.script(config, "uninstall.sql"))
        report("remove the triggers, the slot, the publication and the changelog from the source")
    for name in topics:
        cluster.delete(name)
        report(f"delete the topic {name}")


def _is_streaming(config: Config, cluster: Cluster) -> bool:
    """Whether heartbeats still reach the topics."""
    topics = cluster.topics(config.own_topics).values()
    before = cluster.ends(topics)
    return wait_until(lambda: cluster.ends(topics) != before, 7, 0.5)
