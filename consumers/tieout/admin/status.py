"""The state of a whole pipeline. Status, metrics and notifications all read it from here."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime

import psycopg
from msgspec import Struct, field

from tieout import fence, pair
from tieout.admin import activity, conflicts
from tieout.admin.activity import Activity
from tieout.config import Config
from tieout.errors import Gap, Outage, TieoutError, counted
from tieout.jobs import inputs, relay, watch
from tieout.kafka import connector
from tieout.kafka.cluster import Cluster
from tieout.messages import Partition
from tieout.pg.db import Database, source_of, target_of
from tieout.reconcile import schedule
from tieout.retry import summary, wait_until
from tieout.sources import capture, logs
from tieout.store import held, inbox, progress, registry, state, verdicts
from tieout.store.held import Group
from tieout.store.verdicts import Verdict

SILENT_SECONDS = 60


class Problem(Struct):
    key: str  # stays the same for as long as it is the same problem
    text: str


class PartitionStatus(Struct):
    topic: str
    partition: int
    offset: int
    lag: int | None = None
    lag_seconds: float | None = None


class TableStatus(Struct):
    name: str
    target: str
    loaded: bool
    loaded_rows: int
    unmapped: list[str]
    doubt: str | None
    last: Verdict | None
    cut_at: datetime | None
    schedule: str

    @property
    def verdict(self) -> str | None:
        if self.cut_at:
            return "cut over"
        last = self.last.verdict if self.last else None
        return "unverified" if self.doubt and last != "diverged" else last


class Status(Struct):
    name: str
    owner: str | None
    problems: list[Problem] = field(default_factory=list)
    reachable: dict[str, bool] = field(default_factory=dict)
    connector: str | None = None
    slot: str | None = None
    streaming: bool | None = None
    wal_bytes: int | None = None
    heartbeat_age: float | None = None
    consumers: int | None = None
    clock_skew: dict[str, float] = field(default_factory=dict)  # seconds that each database is ahead of this machine
    partitions: list[PartitionStatus] = field(default_factory=list)
    hottest_keys: list[tuple[str, float]] = field(default_factory=list)
    tables: list[TableStatus] = field(default_factory=list)
    halts: list[state.Halted] = field(default_factory=list)
    held: list[Group] = field(default_factory=list)
    unhandled: dict[str, int] = field(default_factory=dict)
    missing: int = 0
    scheduled_at: datetime | None = None
    activity: Activity = field(default_factory=Activity)
    back: "Status | None" = None  # of the other direction, whose problems are among ours
    contended: int | None = None  # keys that both sides have lately changed before either had heard from the other

    def add(self, key: str, text: str) -> None:
        if all(problem.text != text for problem in self.problems):
            self.problems.append(Problem(key, text))


def gather(config: Config) -> Status:
    with contextlib.closing(Inspector(config)) as inspector:
        return inspector.status()


class Inspector:
    """Keeps its connections between looks. A service that is away becomes a problem, and the rest is still shown."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._source = source_of(config) if config.source else None
        self._target = target_of(config) if config.target else None
        self._cluster = Cluster(config) if config.kafka else None
        self._back = Inspector(back) if (back := pair.back(config)) else None

    def close(self) -> None:
        if self._back:
            self._back.close()
        for db in filter(None, (self._source, self._target)):
            db.close()

    def status(self) -> Status:
        config = self.config
        now = Status(config.name, config.owner)
        target, rows = None, []
        if self._target:
            with _reaching(now, "target"):
                now.clock_skew["target"] = _skew(self._target)
                rows = self._read_target(now, self._target)
                target = self._target
        if self._source:
            with _reaching(now, "source"):
                now.clock_skew["source"] = _skew(self._source)
                if config.captures:
                    self._read_source(now, self._source, target)
        if self._cluster:
            with _reaching(now, "kafka"):
                self._read_kafka(now, self._cluster, target, rows)
        if config.has_connector:
            with _reaching(now, "connect"):
                for connect in connector.connects_of(config, patient=False):
                    if now.connector in (None, "RUNNING"):
                        now.connector = (found := connect.status()).state
                        if found.state != "RUNNING":
                            now.add("connector", connector.trouble(connect, found))
        rows = [row for row in rows if row.topic not in config.unmarked_topics]
        if rows:
            _judge_heartbeat(now, rows)
        if self._back:
            self._add_back(now, self._back)
        return now

    def _add_back(self, now: Status, inspector: "Inspector") -> None:
        now.back = back = inspector.status()
        for problem in back.problems:
            if problem.key.startswith("conflict "):
                now.add(f"{problem.key} back", problem.text)
            elif not (problem.key in ("source", "target", "kafka", "connect") and not all(now.reachable.values())):
                now.add(f"{problem.key} back", pair.reworded(problem.text))
        if self.config.captures and self._source and self._target and inspector._source and not now.halts:
            lag = max([1, *(partition.lag_seconds or 0 for partition in (*now.partitions, *back.partitions))])
            skew = now.clock_skew.get("target", 0) - now.clock_skew.get("source", 0)
            with contextlib.suppress(psycopg.Error, TieoutError):  # what is wrong has been said
                now.contended = conflicts.contended(self._source, self._target, inspector._source, lag, skew)

    def _read_target(self, now: Status, target: Database) -> list[progress.Progress]:
        if not (self.config.kafka or target.exists()):
            raise TieoutError("Nothing has been reconciled yet. Run: tieout reconcile")
        found = state.read(target)
        for name, reason in found.unfit.items():
            now.add(f"unverified {name}", f"{name} is unverified. {reason}")
        now.missing, now.scheduled_at = found.missing, found.scheduled_at
        now.halts, now.held, now.unhandled = state.halts(target), held.groups(target), inbox.unhandled(target)
        now.consumers = fence.consumers(target) if self.config.kafka else None
        latest, replicas = verdicts.latest(target), registry.read(target)
        now.tables = [
            TableStatus(
                r.name,
                str(r.spec.target),
                r.loaded or not self.config.kafka,
                r.loaded_rows,
                [*r.spec.unmapped, *r.unknown],
                r.doubt,
                None if r.cut_at else latest.get(r.name),
                r.cut_at,
                schedule.of_table(self.config.reconcile, r.spec).schedule
                if r.spec.has_source and not r.cut_at
                else "never",
            )
            for r in replicas.values()
            if not r.spec.settings.pushes
        ]
        now.activity = activity.read(target, replicas)
        _judge_target(now)
        for key, text in now.activity.problems(consuming=bool(now.consumers)):
            now.add(key, text)
        topics = registry.input_topics(target, self.config)
        rows = [row for row in progress.read(target) if row.topic in topics]
        now.partitions = [PartitionStatus(row.topic, row.partition, row.next_offset) for row in rows]
        return rows

    def _read_source(self, now: Status, source: Database, target: Database | None) -> None:
        if health := capture.health(source):
            if self.config.has_connector:
                now.slot, now.streaming, now.wal_bytes = health.slot or "missing", health.streaming, health.wal_bytes
            now.hottest_keys = logs.hottest_keys(source)
        if target:
            watch.check_source(self.config, source, target)
            for problem in watch.unseen_changes(source, target):
                now.add(f"source {problem}", problem)
        elif health is None:
            now.add("source", "This pipeline is not set up in the source. Run: tieout setup")
        elif self.config.relays:
            if (waiting := relay.oldest_waiting(source, self.config)) > SILENT_SECONDS:
                now.add("behind", f"An event has waited {waiting:,.0f} s for the relay. Start it with: tieout run")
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
                partition.lag_seconds = _age(now, row.reached_at) if partition.lag else 0
        if target:
            inputs.verify(self.config, cluster, target)
            self._judge_foreign(now, target, ends)

    def _judge_foreign(self, now: Status, target: Database, ends: dict[Partition, int]) -> None:
        """With no heartbeat, an old last message may only mean a quiet topic. Then a consumer catches up at once."""
        old = {
            (p.topic, p.partition)
            for p in now.partitions
            if p.topic in self.config.unmarked_topics
            and p.lag
            and (p.lag_seconds is None or p.lag_seconds > SILENT_SECONDS)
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
            now.add("behind", f"The target is behind on {topics[0]}. {remedy}")


@contextlib.contextmanager
def _reaching(now: Status, service: str) -> Iterator[None]:
    now.reachable[service] = True
    try:
        yield
    except Gap as gap:
        if all(halt.cause != str(gap) for halt in now.halts):
            now.add("halt pipeline", str(gap))
    except TieoutError as error:
        now.reachable[service] = not isinstance(error, Outage)
        now.add(service, str(error))
    except psycopg.Error as error:
        now.reachable[service] = not isinstance(error, psycopg.OperationalError)
        now.add(service, f"The {service} cannot be read: {summary(error)}. Check it with: tieout doctor")


def _skew(db: Database) -> float:
    db.run("select")  # connect first, so that only a round trip is timed
    before, theirs, after = datetime.now(UTC), db.value("select clock_timestamp()"), datetime.now(UTC)
    return float((theirs - (before + (after - before) / 2)).total_seconds())


def _age(now: Status, source_time: datetime | None) -> float | None:
    if source_time is None:
        return None
    return max(0.0, (datetime.now(UTC) - source_time).total_seconds() + now.clock_skew.get("source", 0))


def _judge_target(now: Status) -> None:
    for halt in now.halts:
        now.add(f"halt {halt.stream}", f"The {halt.stream} is halted. {halt.cause}")
    for group in now.held:
        if group.state == "dead":
            letters = counted(group.count, "dead letter")
            now.add(
                f"dead {group.stream} {group.cause}",
                f"{letters} in {group.stream}: {group.cause}. See: tieout dlq list",
            )
    if not now.problems and (count := sum(group.count for group in now.held)):
        now.add("quiet held", f"{count:,} messages are held, and follow as soon as they can. See: tieout dlq list")
    if now.missing:
        now.add(
            "missing", f"{now.missing:,} messages that the source sent have not arrived. Deliver them with: tieout heal"
        )
    for table in now.tables:
        name = table.name
        if not table.loaded:
            now.add(
                f"quiet load {name}",
                f"{name} is not loaded yet ({table.loaded_rows:,} rows so far). `tieout run` loads it.",
            )
        elif table.doubt and table.verdict != "diverged":
            now.add(
                f"quiet doubt {name}",
                f"{name} is unverified: {table.doubt}. `tieout run` checks it, and so does: tieout reconcile --repair",
            )
        elif table.last and table.last.verdict in ("diverged", "unverified"):
            now.add(
                f"{table.last.verdict} {name}",
                f"{name} is {table.last.verdict} (`tieout reconcile {name}` has the details). {table.last.summary}",
            )


def _judge_heartbeat(now: Status, rows: list[progress.Progress]) -> None:
    beats = [row.fence_at for row in rows if row.fence_at]
    if not beats:
        now.add("quiet heartbeat", "No heartbeat has reached the target yet. Start a consumer with: tieout run")
        return
    now.heartbeat_age = _age(now, min(beats))
    if (age := now.heartbeat_age or 0) > SILENT_SECONDS and not any(
        halt.stream == state.PIPELINE for halt in now.halts
    ):
        if not now.consumers:
            now.add(
                "behind", f"The target is {age:,.0f} s behind, and no consumer is running. Start one with: tieout run"
            )
        elif any(partition.lag for partition in now.partitions):
            now.add("behind", f"The target is {age:,.0f} s behind. See the consumers' logs, or start more of them.")
        else:
            now.add(
                "silent",
                f"The source has been silent for {age:,.0f} s, though it should beat every 5. Run: tieout doctor",
            )
