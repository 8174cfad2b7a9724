"""`tieout teardown`: removes all that set-up made, except the replica tables, the outbox and the record of cutovers."""

import contextlib
import copy
from collections.abc import Collection

import msgspec

from tieout import plan
from tieout.capture.connector import settings as connector
from tieout.capture.steps import Report
from tieout.config import Config
from tieout.guards import identity
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ConfigError, TieoutError, counted
from tieout.model.retry import wait_until
from tieout.ops.setup import losses
from tieout.pg.db import Database, source_of, target_of
from tieout.pipeline import fence
from tieout.pipeline.direction import Direction
from tieout.reconcile import replica_watch
from tieout.store import accounts, cutovers, ddl, installation, outbox, registry, state, watch_triggers


def refuse_harm(forward: Direction, skip: Collection[str], *, outbox: bool, accept_loss: bool) -> str:
    """Raise before anything is removed. Returns what the person has agreed to lose."""
    lost = []
    for direction in forward.both:
        with direction.naming_errors():
            _require_its_own(config := direction.config, skip, accept_loss=accept_loss)
            _require_no_consumer(config)
            lost.append(losses.of(config, skip))
            if outbox and config.installs and "source" not in skip:
                lost.append(_lost_with_outbox(config))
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
                    "Nothing was removed: "
                    f"the {config.sides.target} is not the database that {config.name!r} has been filling. "
                    f"Check {config.sides.target}.dsn. If that database is gone, add --accept-loss."
                )
        if not config.installs:
            return
        if target and identity.is_replaced(config, source, target) and not (accept_loss and "source" in skip):
            raise ConfigError(
                "Nothing was removed: "
                f"the {config.sides.source} is not the database that {config.name!r} has been reading. "
                f"Check {config.sides.source}.dsn. If it has moved, run `tieout heal` first. If it is gone, add: "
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
            f"Check `name` and {config.sides.source}.dsn."
        )
    if not accept_loss:
        raise ConfigError(
            f"Nothing was removed: the topics of {config.name!r} were made for other databases than these. "
            f"Check {config.sides.source}.dsn and {config.sides.target}.dsn. If that pipeline is gone for good, "
            "add --accept-loss."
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


def as_installed(direction: Direction) -> Direction:
    """With the way back that set-up has made, even if tieout.toml has since lost its last two-way table."""
    if direction.config.target is None or direction.back:
        return direction
    with losses.state_of(direction.config) as target:
        tables = {name: r.spec.settings for name, r in registry.read(target).items()} if target else {}
    whole = copy.copy(direction)
    whole.back = plan.decide(msgspec.structs.replace(direction.config, tables=tables)).back
    return whole


def remove(
    direction: Direction,
    report: Report,
    *,
    skip: Collection[str] = (),
    keep_topics: Collection[str] = (),
    keep_state: bool = False,
    outbox: bool = False,
) -> None:
    config = direction.config
    with direction.connected() as (source, target):
        if not keep_state:
            _require_no_consumer(config)
        if config.installs:
            _require_own_connector(config, source, skip)
            _hand_over(config, source)
        for capture in reversed(direction.captures):
            capture.remove(source, skip, report)
        if outbox and config.installs and "source" not in skip:
            ddl.run_ddl(source, ddl.script(config, "uninstall_outbox.sql"))
            report(f"remove the outbox and tieout.emit from the {source.side}")
        if direction.captures and "topics" not in skip:
            cluster = Cluster(config)
            for name in (topic for capture in direction.captures for topic in capture.existing_topics(cluster)):
                if name not in keep_topics:
                    cluster.delete(name)
                    report(f"delete the topic {name}")
        if config.target and not keep_state and target.exists():
            for table_id in watch_triggers.installed_ids(target):  # one at a time, so that no reader waits for long
                replica_watch.remove(target, table_id)
            with target.transaction():
                state.migrate(target)
                cutovers.keep(target)
                state.drop(target)
            report(f"drop the schema {target.schema} in the {target.side}; the replica tables keep their rows")


def _require_own_connector(config: Config, source: Database, skip: Collection[str]) -> None:
    if "connector" not in skip and config.has_connector:
        health, streamed = (
            installation.health(source),
            (connector.connect_of(config).settings() or {}).get(connector.SOURCE_ID),
        )
        if streamed not in (None, health and health.installation) and _is_streaming(config, Cluster(config)):
            remedy = f"Check `name` and {source.side}.dsn."
            raise ConfigError(f"The connector {config.connector} is streaming another source. {remedy}")


def _hand_over(config: Config, source: Database) -> None:
    """Leave word in the source of which events were delivered, so that a later pipeline is not owed them again."""
    if source.exists():
        accounts.update(source, config, accounted=losses.delivered_below(config, source))
        if ddl.installed_format(source, "outbox") == ddl.FORMAT:  # a DBA may never remove the rest
            accounts.update(source, config, target=None)


def remove_unused_outbox(config: Config, source: Database) -> None:
    """For the set-up that made it and then failed. The application may have found it meanwhile."""
    if outbox.exists(source) and not outbox.is_used(source):
        ddl.run_ddl(source, ddl.script(config, "uninstall_outbox.sql"))


def _is_streaming(config: Config, cluster: Cluster) -> bool:
    """Whether heartbeats still reach the topics."""
    topics = cluster.topics(config.own_topics).values()
    before = cluster.ends(topics)
    return wait_until(lambda: cluster.ends(topics) != before, 7, 0.5)
