"""The state of a whole pipeline. Status, metrics and notifications all read this, and its problems."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal, Self

from msgspec import Struct, field

from tieout.config import Config
from tieout.model.errors import counted
from tieout.model.messages import table_stream
from tieout.model.problems import Problem
from tieout.ops.status.activity import Activity
from tieout.store import state
from tieout.store.disk_usage import DiskUsage
from tieout.store.held import Group
from tieout.store.jobs import JobRecord
from tieout.store.registry import Replica
from tieout.store.touches import Touched
from tieout.store.verdicts import Verdict

SILENT_SECONDS = 60
_SHOWN = 5


class PartitionStatus(Struct):
    topic: str
    partition: int
    offset: int
    lag: int | None = None
    lag_seconds: float | None = None


class Evidence(Struct):
    """That one part of the pipeline is right. An age of 0 means that this status has seen it for itself."""

    part: Literal["service", "consumer", "heartbeat", "job", "source table", "replica", "verdict", "poll"]
    subject: str
    age: float | None  # in seconds. None if there is no evidence
    limit: float | None  # None if it does not expire

    @property
    def is_fresh(self) -> bool:
        return self.age is not None and (self.limit is None or self.age <= self.limit)


class TableStatus(Struct, rename={"unverified_because": "doubt"}):
    name: str
    target: str
    loaded: bool
    loaded_rows: int
    unmapped: list[str]
    unverified_because: str | None
    last: Verdict | None
    cut_at: datetime | None
    schedule: str
    touched: Touched | None = None  # writes to the replica by others, whose rows have not been seen to be right

    @classmethod
    def of(cls, r: Replica, last: Verdict | None, touched: Touched | None, schedule: str = "never") -> Self:
        known = (r.name, str(r.spec.target), r.loaded, r.loaded_rows, r.lacking, r.unverified_because)
        return cls(*known, None if r.cut_at else last, r.cut_at, schedule if r.is_comparable else "never", touched)

    @property
    def verdict(self) -> str | None:
        if self.cut_at:
            return "cut over"
        if self.touched and self.touched.rows:
            return "diverged"
        last = self.last.verdict if self.last else None
        return "unverified" if (self.unverified_because or self.touched) and last != "diverged" else last


class Status(Struct):
    name: str
    owner: str | None
    problems: list[Problem] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)  # each that is not fresh is among the problems
    unknowns: list[str] = field(default_factory=list)  # what this pipeline cannot check, however well it runs
    reachable: dict[str, bool] = field(default_factory=dict)
    connector: str | None = None
    slot: str | None = None
    streaming: bool | None = None
    wal_bytes: int | None = None
    holdings: DiskUsage | None = None
    heartbeat_age: float | None = None
    source_time: datetime | None = None  # the replicas have all that the source had committed by then...
    exceptions: dict[str, str] = field(default_factory=dict)  # ...except for these tables, each with the reason
    whole_transactions: list[str] = field(default_factory=list)  # the tables that are applied in commit order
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

    jobs: list[JobRecord] = field(default_factory=list)

    def add(self, code: str, subject: str, cause: str, remedy: str = "", *, pending: bool = False) -> None:
        self.extend([Problem(code, subject, cause, remedy, "pending" if pending else "error")])

    def shows(self, evidence: Evidence) -> bool:
        """Returns whether it is fresh."""
        self.evidence.append(evidence)
        return evidence.is_fresh

    def extend(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            if all(known.text != problem.text for known in self.problems):
                self.problems.append(problem)


def age(now: Status, source_time: datetime | None) -> float | None:
    if source_time is None:
        return None
    return max(0.0, (datetime.now(UTC) - source_time).total_seconds() + now.clock_skew.get("source", 0))


def exceptions(now: Status, replicas: Iterable[Replica]) -> dict[str, str]:
    """The tables that do not stand at the source time, and in which a reader can see part of a transaction."""
    halted, found = {halt.stream for halt in now.halts}, {}
    verdicts = {table.name: table.verdict for table in now.tables}
    for replica in replicas:
        stream = table_stream(replica.name)
        if stream in halted:
            found[replica.name] = "halted"
        elif not replica.loaded:
            found[replica.name] = "loading"
        elif count := sum(group.count for group in now.held if group.stream == stream):
            found[replica.name] = f"{counted(count, 'change')} held"
        elif (verdict := verdicts.get(replica.name)) in ("unverified", "diverged"):
            found[replica.name] = str(verdict)
    return found


def standing(now: Status) -> str | None:
    """Where the replicas stand, in words."""
    if now.source_time is None:
        return None
    listed = [f"{name} ({why})" for name, why in list(now.exceptions.items())[:_SHOWN]]
    more = len(now.exceptions) - len(listed)
    apart = f", except for {', '.join(listed)}" * bool(listed) + f" and {more:,} more" * bool(more)
    how = ""
    if whole := len(now.whole_transactions):
        how = ", in whole transactions" + f" for {whole:,} of {len(now.tables):,} tables" * (whole < len(now.tables))
    return f"{now.source_time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC{how}{apart}"


def judge_target(now: Status, config: Config) -> None:
    see_letters = f"See: {config.command} dlq list"
    for halt in now.halts:
        now.add("halt", halt.stream, f"The {halt.stream} is halted. {halt.cause}")
    for group in now.held:
        if group.state == "dead":
            cause = f"{counted(group.count, 'dead letter')} in {group.stream}: {group.cause}."
            now.add("dead", f"{group.stream} {group.cause}", cause, see_letters)
    if not (now.halts or any(g.state == "dead" for g in now.held)) and (count := sum(g.count for g in now.held)):
        now.add("held", "", f"{count:,} messages are held, and follow as soon as they can.", see_letters, pending=True)
    if now.missing:
        cause = f"{now.missing:,} messages that the {config.sides.source} sent have not arrived."
        now.add("missing", "", cause, "Deliver them with: tieout heal")
