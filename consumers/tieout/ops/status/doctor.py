"""`tieout doctor`: checks everything that can be checked, and changes nothing."""

from collections.abc import Callable
from functools import partial

import psycopg
from msgspec import Struct

from tieout.capture import describe, patterns
from tieout.config import Config
from tieout.guards import requirements
from tieout.handlers.loading import load_app
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ON_THE_WAY_BACK, TieoutError
from tieout.model.problems import Findings, Level, as_problems
from tieout.model.retry import summary
from tieout.model.tables import Table
from tieout.ops.status import inspector, notify
from tieout.pg import catalog
from tieout.pg.db import Database, source_of, target_of
from tieout.pipeline.direction import Direction
from tieout.reconcile import replica_watch
from tieout.store import registry, state

_SKEW_SECONDS = 2
_SHORT_RETENTION_MS = 3 * 86400 * 1000


class Finding(Struct):
    check: str
    level: Level
    text: str


def examine(direction: Direction) -> list[Finding]:
    load_app(direction.config)
    checks = _checks(direction)
    if direction.config.target:
        checks["owner"] = partial(_owner, direction.config)
    if direction.back:
        checks["way back"] = partial(_way_back, direction.back)
    checks["pipeline"] = partial(_pipeline, direction)
    findings: list[Finding] = []
    for name, check in checks.items():
        found, said = list(_guarded(check)), {finding.text for finding in findings}
        findings += [Finding(name, *one) for one in found if one[1] not in said] if found else [Finding(name, "ok", "")]
    return findings


def _checks(direction: Direction) -> dict[str, Callable[[], Findings]]:
    config = direction.config
    common = (("source", config.source, _source), ("target", config.target, _target), ("topics", config.kafka, _topics))
    checks: dict[str, Callable[[], Findings]] = {
        name: partial(check, direction) for name, applies, check in common if applies
    }
    for capture in direction.captures:
        checks |= capture.checks()
    return checks


def _way_back(back: Direction) -> Findings:
    found = (one for check in _checks(back).values() for one in _guarded(check))
    return as_problems(ON_THE_WAY_BACK + text for level, text in found if level == "problem")


def _guarded(check: Callable[[], Findings]) -> Findings:
    try:
        yield from check()
    except TieoutError as error:
        yield "problem", str(error)
    except psycopg.Error as error:
        yield "problem", f"It cannot be checked: {summary(error)}. Check our role's rights."


def _source(direction: Direction) -> Findings:
    with source_of(direction.config) as source:
        survey = describe.from_source(direction, source)
        tables = survey.tables
        yield from as_problems(table.cause for table in survey.left)
        yield from as_problems(requirements.source_for_reading(source, [table.shape for table in tables]))
        yield from as_problems(describe.cannot_capture(direction, tables))
        for capture in direction.captures:
            yield from capture.examine_source(source, tables)


def _target(direction: Direction) -> Findings:
    config = direction.config
    with target_of(config) as target:
        yield from as_problems(requirements.target_itself(target))
        if target.value("show fsync") == "off":
            yield "warning", f"The {target.side} has fsync off, so a crash can corrupt it. Turn it on."
        if target.exists() and state.read(target):
            known = registry.read(target)
            yield from replica_watch.examine(target)
            for name, settings in patterns.expand(config, known).items():
                if name not in known or known[name].spec.settings != settings:
                    yield "problem", f"[tables.{name}] is not what was set up. Run: tieout setup"
                else:
                    yield from _guarded(partial(_replica, target, known[name].spec))


def _replica(target: Database, table: Table) -> Findings:
    return as_problems(requirements.replica(target, catalog.require(target, str(table.target)).shape, table.settings))


def _topics(direction: Direction) -> Findings:
    config, cluster = direction.config, Cluster(direction.config)
    made = [topic for capture in direction.captures for topic in capture.existing_topics(cluster)]
    names = list(dict.fromkeys([*direction.topics(None), *made]))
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
        if "compact" in found["cleanup.policy"] and name not in set(config.foreign_topics) - set(config.outbox_topics):
            yield "problem", f"{name} is compacted, which drops all but a key's last event. Set cleanup.policy=delete."
        if int(found["max.message.bytes"]) <= 1_000_000:
            yield "problem", f"{name} would reject messages that the connector sends. Set max.message.bytes=2000000."
        if 0 <= int(found["retention.ms"]) < _SHORT_RETENTION_MS or int(found["retention.bytes"]) >= 0:
            yield (
                "warning",
                f"{name} may drop messages within a long weekend. Raise retention.ms, and unset retention.bytes.",
            )


def _owner(config: Config) -> Findings:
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
            "There is no `owner`, so one bad message halts its table, or the whole pipeline. "
            "Name one to park it instead.",
        )


def _pipeline(direction: Direction) -> Findings:
    now = inspector.gather(direction)
    yield from as_problems(problem.text for problem in now.problems)
    for side, skew in now.clock_skew.items():
        if abs(skew) > _SKEW_SECONDS:
            yield (
                "warning",
                f"The {side}'s clock is {skew:+.0f} s from this machine's, which skews lag figures. Run NTP on both.",
            )
