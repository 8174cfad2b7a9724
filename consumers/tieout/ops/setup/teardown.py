"""`tieout teardown`: removes all that set-up made, except the replica tables, the outbox and the record of cutovers."""

import contextlib
from collections.abc import Collection

import msgspec

from tieout.capture.connector import settings as connector
from tieout.capture.connector.streams import Report, Stream
from tieout.config import Config
from tieout.guards import identity
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ConfigError, TieoutError, counted
from tieout.model.retry import wait_until
from tieout.ops.setup import losses
from tieout.pg.db import Database, source_of, target_of
from tieout.pipeline import fence
from tieout.store import accounts, cutovers, ddl, installation, outbox, registry, state
from tieout.twoway import pair


def refuse_harm(config: Config, skip: Collection[str], *, outbox: bool, accept_loss: bool) -> str:
    """Raise before anything is removed. Returns what the person has agreed to lose."""
    lost = []
    for direction in directions(config):
        with pair.from_behind(direction):
            _require_its_own(direction, skip, accept_loss=accept_loss)
            _require_no_consumer(direction)
            lost.append(losses.of(direction, skip))
            if outbox and direction.installs and "source" not in skip:
                lost.append(_lost_with_outbox(direction))
    if (text := ", ".join(filter(None, lost))) and not accept_loss:
        raise TieoutError(
            f"Nothing was removed: there {'is' if text.startswith('1 ') else 'are'} {text}. Let `tieout run` deliver "
            "them, and see `tieout status` for the rest. To give them up, add --accept-loss."
        )
    return text


def _require_its_own(config: Config, skip: Collection[str], *, accept_loss: bool) -> None:
    """In any other database, there would seem to be nothing to lose."""
    if not config.source:
        return
    with source_of(config) as source, losses.state_of(config) as target, contextlib.ExitStack() as stack:
        if config.target:
            any_target = target or stack.enter_context(target_of(config))
            identity.require_unswapped(config, source, any_target)
            if identity.is_other_target(config, source, any_target) and not accept_loss:
                raise ConfigError(
                    f"Nothing was removed: the target is not the database that {config.name!r} has been filling. "
                    "Check target.dsn. If that database is gone, add --accept-loss."
                )
        if not config.installs:
            return
        if target and identity.is_replaced(config, source, target) and not (accept_loss and "source" in skip):
            raise ConfigError(
                f"Nothing was removed: the source is not the database that {config.name!r} has been reading. "
                "Check source.dsn. If it has moved, run `tieout heal` first. If it is gone, add: "
                "--skip source --accept-loss"
            )
        if not (target or source.exists() or "topics" in skip):
            _require_abandoned(config, accept_loss=accept_loss)


def _require_abandoned(config: Config, *, accept_loss: bool) -> None:
    """Our databases know nothing of the topics, so they may be those of a namesake, as in production."""
    cluster = Cluster(config)
    if not cluster.topics(config.own_topics):
        return
    if cluster.members() or _is_streaming(config, cluster):
        raise ConfigError(
            f"Nothing was removed: a pipeline named {config.name!r} is streaming another source on this Kafka. "
            "Check `name` and source.dsn."
        )
    if not accept_loss:
        raise ConfigError(
            f"Nothing was removed: the topics of {config.name!r} were made for other databases than these. "
            "Check source.dsn and target.dsn. If that pipeline is gone for good, add --accept-loss."
        )


def _require_no_consumer(config: Config) -> None:
    if config.target:
        with target_of(config) as target:
            if fence.consumers(target):
                raise TieoutError("A consumer of this pipeline is running. Stop it first.")


def _lost_with_outbox(config: Config) -> str:
    """What the pipeline itself is owed has been counted. This is what was emitted since it was removed."""
    with source_of(config) as source:
        if not outbox.exists(source):
            return ""
        for other in accounts.others(source, config):
            raise ConfigError(f"The pipeline {other} streams the outbox too. Remove it first, or leave out --outbox.")
        count = 0 if source.exists() else outbox.count_since(source, accounts.read(source, None).accounted)
    return counted(count, "undelivered event") if count else ""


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
    outbox: bool = False,
) -> None:
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(target_of(config)) if config.target else None
        if not keep_state:
            _require_no_consumer(config)
        if config.installs:
            source = stack.enter_context(source_of(config))
            _hand_over(config, source)
            _remove_capture(config, source, report, skip, keep_topics)
            if outbox and "source" not in skip:
                ddl.run_ddl(source, ddl.script(config, "uninstall_outbox.sql"))
                report("remove the outbox and tieout.emit from the source")
        if config.kafka and "topics" not in skip and config.polled_topic not in keep_topics:
            cluster = Cluster(config)
            for name in cluster.topics([config.polled_topic]):
                cluster.delete(name)
                report(f"delete the topic {name}")
        if target and not keep_state and target.exists():
            with target.transaction():
                state.migrate(target)
                cutovers.keep(target)
                state.drop(target)
            report(f"drop the schema {target.schema} in the target; the replica tables keep their rows")


def _hand_over(config: Config, source: Database) -> None:
    """Leave word in the source of which events were delivered, so that a later pipeline is not owed them again."""
    if source.exists():
        accounts.update(source, config, accounted=losses.delivered_below(config, source))
        if ddl.installed_format(source, "outbox") == ddl.FORMAT:  # where a DBA removes the rest, or does not
            accounts.update(source, config, target=None)


def remove_unused_outbox(config: Config, source: Database) -> None:
    """For the set-up that made it and then failed. The application may have found it meanwhile."""
    if outbox.exists(source) and not outbox.is_used(source):
        ddl.run_ddl(source, ddl.script(config, "uninstall_outbox.sql"))


def remove_stream(stream: Stream, report: Report, *, slot: bool) -> None:
    stream.remove_connector(report)
    if slot and stream.source.exists():
        ddl.set_topics(stream.source, {}, wal=stream.wal)
        ddl.drop_slot(stream.source, stream.slot)


def _remove_capture(
    config: Config, source: Database, report: Report, skip: Collection[str], keep_topics: Collection[str]
) -> None:
    health, cluster, first = installation.health(source), Cluster(config), Stream(config, source)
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
        for table in installation.captured(source):  # one at a time, so that no writer waits for all the locks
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
