"""`tieout doctor`: checks everything that can be checked, and changes nothing."""

from collections.abc import Callable, Iterator
from typing import Literal

import psycopg
from msgspec import Struct

from tieout.capture import describe, patterns
from tieout.capture.connector import settings as connector
from tieout.capture.connector.streams import streams_of
from tieout.capture.log import publication
from tieout.capture.topic import settings_check
from tieout.config import Config
from tieout.guards import requirements
from tieout.kafka.cluster import Cluster
from tieout.model.errors import TieoutError, counted
from tieout.model.retry import summary
from tieout.model.tables import duration
from tieout.ops.status import inspector, notify
from tieout.pg import catalog, slots
from tieout.pg.db import Database, source_of, target_of
from tieout.reconcile import schedule
from tieout.store import ddl, installation, polls, registry, verdicts
from tieout.twoway import pair

Level = Literal["ok", "warning", "problem"]
Found = Iterator[tuple[Level, str]]

_SKEW_SECONDS = 2
_SHORT_RETENTION_MS = 3 * 86400 * 1000


class Finding(Struct):
    check: str
    level: Level
    text: str


def examine(config: Config) -> list[Finding]:
    checks: list[tuple[str, object, Callable[[Config], Found]]] = [
        ("source", config.source, _source),
        ("target", config.target, _target),
        ("topics", config.kafka, _topics),
        ("connector", config.has_connector, _connector),
        ("foreign connectors", config.foreign_topics, lambda _: _problems(settings_check.problems(config))),
        ("polling", config.polled_topics, _polling),
        ("owner", config.target, _owner),
        ("pipeline", True, _pipeline),
    ]
    if back := pair.back(config):
        parts = [_source, _target, _topics, *[_connector] * back.has_connector]
        checks.insert(
            -1,
            (
                "way back",
                True,
                lambda _: (
                    (level, pair.reworded(text))
                    for part in parts
                    for level, text in _guarded(part, back)
                    if level == "problem"
                ),
            ),
        )
    findings: list[Finding] = []
    for name, applies, check in checks:
        if applies:
            found = list(_guarded(check, config))
            said = {finding.text for finding in findings}
            findings += (
                [Finding(name, *one) for one in found if one[1] not in said] if found else [Finding(name, "ok", "")]
            )
    return findings


def _guarded(check: Callable[[Config], Found], config: Config) -> Found:
    try:
        yield from check(config)
    except TieoutError as error:
        yield "problem", str(error)
    except psycopg.Error as error:
        yield "problem", f"It cannot be checked: {summary(error)}. Check our role's rights."


def _problems(texts: Iterator[str]) -> Found:
    return (("problem", text) for text in texts)


def _source(config: Config) -> Found:
    with source_of(config) as source:
        tables = describe.from_source(config, source)
        shapes = [table.shape for table in tables]
        yield from _problems(requirements.source_for_reading(source, shapes))
        if not config.installs:
            return
        yield from _problems(requirements.source_for_streaming(source, config))
        yield from _problems(publication.refusals(source, [t.relation.oid for t in tables if t.settings.kind == "wal"]))
        ddl.installed_format(source, "outbox")
        if ddl.installed_format(source, config.capture_schema) is None:
            yield from _problems(
                requirements.source_for_installing(source, config, [t.shape for t in tables if t.settings.is_captured])
            )
        else:
            yield from _problems(requirements.triggers(source, tables))
        if config.has_connector:
            yield from _slots(config, source)


def _slots(config: Config, source: Database) -> Found:
    if source.value("show max_slot_wal_keep_size") == "-1":
        yield (
            "problem",
            "Nothing bounds the slot, so a stopped connector would fill the source's disk with WAL. Choose a size that "
            "the disk can spare, and run: ALTER SYSTEM SET max_slot_wal_keep_size = '20GB'; SELECT pg_reload_conf(). "
            "`tieout heal` recovers a slot that passes it.",
        )
    for slot in (config.slot, config.wal_slot):
        if installation.slot_status(source, slot) == "unreserved":
            yield (
                "problem",
                f"The slot {slot} is about to be invalidated. Start its connector, or raise max_slot_wal_keep_size.",
            )
        if slots.lacks_failover(source, slot):
            yield (
                "warning",
                f"{slot} is no failover slot, so no standby keeps a copy of it. Run `tieout setup`. Or pause its "
                f"connector, and have a DBA connect with replication=database and run: {slots.failover_command(slot)}",
            )


def _target(config: Config) -> Found:
    with target_of(config) as target:
        yield from _problems(requirements.target_itself(target))
        if target.value("show fsync") == "off":
            yield "warning", "The target has fsync off, so a crash can corrupt it. Turn it on."
        if target.exists():
            known = registry.read(target)
            for name, settings in patterns.expand(config, known).items():
                if name not in known or known[name].spec.settings != settings:
                    yield "problem", f"[tables.{name}] is not what was set up. Run: tieout setup"
                else:
                    yield from _problems(
                        requirements.replica(
                            target, catalog.require(target, str(known[name].spec.target)).shape, settings
                        )
                    )


def _topics(config: Config) -> Found:
    cluster = Cluster(config)
    names = [
        *config.own_topics,
        *config.polled_topics,
        *cluster.names(f"{config.name}.wal."),
        *config.subscribed_topics,
        *config.foreign_topics,
    ]
    brokers, topics = cluster.brokers(), cluster.topics(names)
    if brokers < 3:
        yield (
            "warning",
            f"Kafka has {brokers} of the three brokers that it needs to outlive one. Add more for production.",
        )
    for name in names:
        if name not in topics:
            yield "problem", f"Kafka has no topic {name}. Run: tieout setup"
            continue
        found = cluster.topic_settings(name)
        if brokers >= 3 and (topics[name].replicas < 3 or int(found["min.insync.replicas"]) < 2):
            yield "problem", f"{name} can lose messages with one broker. Give it 3 replicas and min.insync.replicas=2."
        if found["unclean.leader.election.enable"] == "true":
            yield "problem", f"{name} allows unclean leader elections, which drop messages. Turn them off."
        if "compact" in found["cleanup.policy"] and name not in {table.topic for table in config.tables.values()}:
            yield "problem", f"{name} is compacted, which drops all but a key's last event. Set cleanup.policy=delete."
        if int(found["max.message.bytes"]) <= 1_000_000:
            yield "problem", f"{name} would reject messages that the connector sends. Set max.message.bytes=2000000."
        if 0 <= int(found["retention.ms"]) < _SHORT_RETENTION_MS or int(found["retention.bytes"]) >= 0:
            yield (
                "warning",
                f"{name} may drop messages within a long weekend. Raise retention.ms, and unset retention.bytes.",
            )


def _connector(config: Config) -> Found:
    with source_of(config) as source:
        tables = [(table.settings, table.shape) for table in describe.from_source(config, source)]
        for stream in streams_of(config, source, tables):
            running, ours = stream.connect.settings(), stream.settings()
            stream.connect.require_plugin(ours["connector.class"])
            names = sorted((running.keys() | ours.keys()) - {connector.SOURCE_ID}) if running else []
            if drifted := [name for name in names if running and running.get(name) != ours.get(name)]:
                yield (
                    "problem",
                    f"The connector's {', '.join(drifted)} is not what tieout.toml asks for. Run: tieout setup",
                )


def _polling(config: Config) -> Found:
    with target_of(config) as target, source_of(config) if config.source else target as source:
        known = polls.read(target) if target.exists() else {}
        for replica in registry.read(target).values() if known else ():
            name, settings = replica.name, replica.spec.settings
            if replica.id not in known or replica.cut_at:
                continue
            overlap, late = duration(settings.overlap).total_seconds(), known[replica.id].lateness
            if schedule.of_table(config.reconcile, replica.spec).schedule == "never":
                yield "warning", f"{name} is never reconciled, and no poll shows a deleted row. Give it a schedule."
            if not settings.cursor or settings.capture == "file":
                continue
            if late > overlap / 2:
                yield (
                    "warning",
                    (
                        f"A row of {name} has shown up {late:,.0f} s after its stamp, "
                        f"and `overlap` is {settings.overlap}. "
                        "One that is later than that is missed until reconciliation. Raise it."
                    ),
                )
            if (last := verdicts.last(target, name)) and last.missing + last.changed:
                yield (
                    "warning",
                    (
                        f"Polling missed {counted(last.missing + last.changed, 'row')} of {name} before its last "
                        "reconciliation. "
                        f"Raise `overlap`, and check `timezone` and that every writer sets {settings.cursor}."
                    ),
                )
            if replica.spec.source.origin == "catalog" and not catalog.leads_index(
                source, settings.changes or str(replica.spec.source), settings.cursor
            ):
                yield "warning", f"Each poll of {name} reads the whole table. Ask for an index on {settings.cursor}."


def _owner(config: Config) -> Found:
    notify.channels(config)
    if not config.notify:
        yield (
            "warning",
            'Nothing would tell anyone of a halt, a dead letter or a divergence. Set notify = ["..."], '
            "unless Alertmanager watches our metrics.",
        )
    if config.kafka and not config.owner:
        yield (
            "warning",
            "There is no `owner`, so one bad message halts the whole pipeline. Name one to park it instead.",
        )


def _pipeline(config: Config) -> Found:
    now = inspector.gather(config)
    yield from _problems(problem.text for problem in now.problems)
    for side, skew in now.clock_skew.items():
        if abs(skew) > _SKEW_SECONDS:
            yield (
                "warning",
                f"The {side}'s clock is {skew:+.0f} s from this machine's, which skews lag figures. Run NTP on both.",
            )
