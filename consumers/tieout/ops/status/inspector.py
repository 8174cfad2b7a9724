"""Asks every service, and puts together a pipeline's status."""

import contextlib
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
import psycopg

from tieout.capture import describe, watch
from tieout.capture.connector import settings as connector
from tieout.guards import copies, hazards, identity
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ON_THE_WAY_BACK, Gap, Outage, TieoutError, counted
from tieout.model.messages import Partition, table_stream
from tieout.model.problems import SERVICES
from tieout.model.retry import summary, wait_until
from tieout.ops.status import activity, disk, evidence, waiting
from tieout.ops.status.report import (
    SILENT_SECONDS,
    Evidence,
    PartitionStatus,
    Status,
    TableStatus,
    age,
    exceptions,
    judge_target,
)
from tieout.pg.db import Database, source_of, target_of
from tieout.pg.fingerprints import Fingerprint
from tieout.pg.snapshots import take_snapshot
from tieout.pipeline import fence, inputs
from tieout.pipeline.direction import Direction
from tieout.reconcile import replica_watch, schedule
from tieout.store import (
    accounts,
    changelog,
    disk_usage,
    fingerprints,
    held,
    inbox,
    installation,
    jobs,
    outbox,
    progress,
    registry,
    state,
    touches,
    verdicts,
)
from tieout.store.registry import Replica
from tieout.twoway import resolution

_PATIENCE_SECONDS = 10


class _Known(NamedTuple):
    """What the target has on record, for the other services to be held against."""

    progress: list[progress.Progress]
    replicas: dict[str, Replica]
    fingerprints: dict[int, Fingerprint]


def gather(direction: Direction) -> Status:
    with contextlib.closing(Inspector(direction)) as other:
        return other.status()


class Inspector:
    """Keeps its connections between looks. A service that is away becomes a problem, and the rest is still shown."""

    def __init__(self, direction: Direction) -> None:
        self.direction = direction
        self.config = config = direction.config
        self._source = source_of(config).impatient(_PATIENCE_SECONDS) if config.source else None
        self._target = target_of(config).impatient(_PATIENCE_SECONDS) if config.target else None
        self._cluster = Cluster(config) if config.kafka else None
        self._back = Inspector(direction.back) if direction.back else None

    def close(self) -> None:
        if self._back:
            self._back.close()
        for db in filter(None, (self._source, self._target)):
            db.close()

    def status(self) -> Status:
        config = self.config
        now = Status(config.name, config.owner)
        target, known, is_waiting = None, _Known([], {}, {}), False
        if self._target:
            with _reaching(now, "target", self._target.side):
                now.clock_skew["target"] = _skew(self._target)
                known = self._read_target(now, self._target)
                target = self._target
        if self._source:
            with _reaching(now, "source", self._source.side):
                now.clock_skew["source"] = _skew(self._source)
                if config.installs:
                    self._read_source(now, self._source, target)
                if target:
                    identity.require(config, self._source, target)
                    if config.kafka:
                        self._judge_source_tables(now, self._source, known)
                        is_waiting = not now.consumers and waiting.in_source(config, self._source, target)
                    for schema in copies.find(config, self._source, target):
                        now.add("copy", schema, copies.trouble(schema))
        if self._cluster:
            with _reaching(now, "kafka"):
                self._read_kafka(now, self._cluster, target, known.progress)
                if target and not now.consumers:
                    is_waiting = is_waiting or waiting.in_kafka(self.direction, target, now.partitions)
        if config.has_connector:
            with _reaching(now, "connect"):
                for connect in connector.connects_of(config, patient=False):
                    if now.connector in (None, "RUNNING"):
                        now.connector = (found := connect.status()).state
                        if found.state != "RUNNING":
                            now.add("connect", "connector", connector.trouble(connect, found))
        rows = [row for row in known.progress if row.topic not in self.direction.unmarked_topics]
        if rows:
            evidence.of_heartbeat(now, config.sides, rows)
        if target and config.kafka:
            evidence.of_consumer(now, waiting=is_waiting)
        evidence.of_jobs(now)
        for service in now.reachable:
            now.shows(Evidence("service", service, None if any(p.code == service for p in now.problems) else 0, 0))
        if self._back:
            self._add_back(now, self._back)
        if not now.problems:  # whatever forgets to say why its evidence is missing must not leave status green
            for one in (one for one in now.evidence if not one.is_fresh):
                now.add(
                    "evidence",
                    one.part,
                    f"There is no fresh evidence of the {one.part} {one.subject}.",
                    "Run: tieout doctor",
                )
        return now

    def _add_back(self, now: Status, other: "Inspector") -> None:
        if not all(now.reachable.get(side, True) for side in ("source", "target")):  # it would wait for them again
            return
        now.back = back = other.status()
        said = () if all(now.reachable.values()) else SERVICES  # both directions have the same services
        now.unknowns += [ON_THE_WAY_BACK + text for text in back.unknowns]
        for problem in back.problems:
            if problem.code == "conflict":  # there is one list of them
                now.extend([problem])
            elif problem.code not in said or problem.subject:
                now.extend([msgspec.structs.replace(problem, direction="back")])
        if self.config.installs and self._source and self._target and other._source and not now.halts:
            lag = max([1, *(partition.lag_seconds or 0 for partition in (*now.partitions, *back.partitions))])
            skew = now.clock_skew.get("target", 0) - now.clock_skew.get("source", 0)
            with contextlib.suppress(psycopg.Error, TieoutError):  # what is wrong has been said
                now.contended = resolution.contended(self._source, self._target, other._source, lag, skew)

    def _read_target(self, now: Status, target: Database) -> _Known:
        _add_hazards(now, hazards.of_target(self.config, target))
        if not (self.config.kafka or target.exists()):
            raise TieoutError("Nothing has been reconciled yet. Run: tieout reconcile")
        found = state.read(target)
        for name, reason in found.unfit.items():
            now.add("unverified", name, f"{name} is unverified. {reason}")
        now.missing, now.scheduled_at = found.missing, found.scheduled_at
        now.halts, now.held, now.unhandled = state.halts(target), held.groups(target), inbox.unhandled(target)
        now.consumers = fence.consumers(target) if self.config.kafka else None
        # Jobs turn a changed fingerprint into a touch, that into an unverified table, and that into a verdict.
        # Read in this order, none can slip between two reads.
        recorded = fingerprints.read(target, "source")
        sights = replica_watch.sights(target) if self.config.kafka else []
        touched, replicas, latest = touches.summarise(target), registry.read(target), verdicts.latest(target)
        now.tables = [
            TableStatus.of(
                r, latest.get(r.name), touched.get(r.name), schedule.of_table(self.direction, r.spec).schedule
            )
            for r in replicas.values()
            if not r.spec.settings.pushes
        ]
        for table in () if self.config.kafka else now.tables:  # with no stream, there is no load to wait for
            table.loaded = True
        groups = self.direction.by_capture(replicas.values())
        now.activity = activity.read(
            target, [poll for capture, its in groups for poll in capture.pollings(target, its)]
        )
        now.jobs = jobs.read(target)
        judge_target(now, self.config)
        if fenced := [
            r for r in replicas.values() if r.spec.settings.installs and self.config.installs and not r.cut_at
        ]:
            now.source_time, now.exceptions = progress.source_time(target), exceptions(now, fenced)
        if self.config.kafka:
            evidence.of_sections(now, self.config, replicas, [])
            evidence.of_replicas(now, self.config, sights, touched)
        for replica in (r for r in replicas.values() if not (r.cut_at or r.spec.settings.pushes)):
            evidence.of_verdict(now, self.direction, replica, latest.get(replica.name))
        for poll in now.activity.polls:
            now.shows(Evidence("poll", poll.table, None if poll.error else min(poll.age, poll.silence), poll.allowed))
        for capture, its in groups:
            now.extend(capture.problems(target, its))
        now.extend(now.activity.problems())
        topics = self.direction.topics(target)
        rows = [row for row in progress.read(target) if row.topic in topics]
        now.partitions = [PartitionStatus(row.topic, row.partition, row.next_offset) for row in rows]
        return _Known(rows, replicas, recorded)

    def _judge_source_tables(self, now: Status, source: Database, known: _Known) -> None:
        halted = {halt.stream for halt in now.halts}
        running = [r for r in known.replicas.values() if table_stream(r.name) not in halted and not r.cut_at]
        evidence.of_source_tables(now, watch.unseen_changes(self.direction, source, running, known.fingerprints))
        evidence.of_sections(now, self.config, known.replicas, describe.candidates(self.config, source))

    def _read_source(self, now: Status, source: Database, target: Database | None) -> None:
        _add_hazards(now, hazards.of_source(self.config, source))
        if health := installation.health(source):
            if self.config.has_connector:
                now.slot, now.streaming, now.wal_bytes = health.slot or "missing", health.streaming, health.wal_bytes
            evidence.of_consistency(now, self.config, installation.captured(source))
            now.hottest_keys = changelog.hottest_keys(source)
            now.holdings = disk_usage.read(source, self.config.slot)
            now.extend(disk.problems(now.holdings, source.side))
        if target:
            watch.check_source(self.direction, source, target)
        elif health is None:
            now.add("source", "", "This pipeline is not set up in the source.", "Run: tieout setup")
        elif missing := accounts.read(source, self.config).missing:
            now.missing = missing
            now.add(
                "missing", "", f"{counted(missing, 'event')} never reached Kafka.", "Publish them with: tieout heal"
            )
        elif self.config.relays:
            if (
                waiting := outbox.seconds_waiting(
                    source, accounts.read(source, self.config).relay_cursor, take_snapshot(source)
                )
            ) > SILENT_SECONDS:
                now.add(
                    "behind", "", f"An event has waited {waiting:,.0f} s for the relay.", "Start it with: tieout run"
                )
        elif health.slot in (None, "lost"):
            raise Gap(f"The replication slot is {now.slot}, so events are not being streamed. {inputs.HEAL}")

    def _read_kafka(
        self, now: Status, cluster: Cluster, target: Database | None, rows: list[progress.Progress]
    ) -> None:
        cluster.brokers()
        ends = cluster.ends(cluster.topics({row.topic for row in rows}).values())
        for partition, row in zip(now.partitions, rows, strict=True):
            if (end := ends.get((row.topic, row.partition))) is not None:
                partition.lag = max(0, end - row.next_offset)
                partition.lag_seconds = age(now, row.reached_at) if partition.lag else 0
        if target:
            inputs.verify(self.direction, cluster, target)
            self._judge_foreign(now, target, ends)

    def _judge_foreign(self, now: Status, target: Database, ends: dict[Partition, int]) -> None:
        """With no heartbeat, an old last message may only mean a quiet topic. Then a consumer catches up at once."""
        old = {
            (p.topic, p.partition)
            for p in now.partitions
            if p.topic in self.direction.unmarked_topics
            and p.lag
            and (p.lag_seconds is None or p.lag_seconds > evidence.FRESH_SECONDS)
        }

        def behind() -> list[str]:
            return [
                r.topic
                for r in progress.read(target)
                if (at := (r.topic, r.partition)) in old and r.next_offset < ends[at]
            ]

        if old and not wait_until(lambda: not behind(), 2 if now.consumers else 0) and (topics := behind()):
            remedy = (
                "See the consumers' logs, or start more of them."
                if now.consumers
                else "Start a consumer with: tieout run"
            )
            pending = all((p.lag_seconds or math.inf) <= SILENT_SECONDS for p in now.partitions if p.lag)
            now.add("behind", "", f"The target is behind on {topics[0]}.", remedy, pending=pending)


@contextlib.contextmanager
def _reaching(now: Status, service: str, name: str = "") -> Iterator[None]:
    now.reachable[service] = True
    try:
        yield
    except Gap as gap:
        if all(halt.cause != str(gap) for halt in now.halts):
            now.add("halt", state.PIPELINE, str(gap))
    except TieoutError as error:
        now.reachable[service] = not isinstance(error, Outage)
        now.add(service, "", str(error))
    except psycopg.Error as error:
        now.reachable[service] = not isinstance(error, psycopg.OperationalError)
        now.add(service, "", f"The {name or service} cannot be read: {summary(error)}.", "Check it with: tieout doctor")


def _add_hazards(now: Status, texts: Iterator[str]) -> None:
    for text in texts:
        now.add("hazard", text, text)


def _skew(db: Database) -> float:
    db.run("select")  # connect first, so that only a round trip is timed
    before, theirs, after = datetime.now(UTC), db.value("select clock_timestamp()"), datetime.now(UTC)
    return float((theirs - (before + (after - before) / 2)).total_seconds())
