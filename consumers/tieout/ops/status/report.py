"""The state of a whole pipeline. Status, metrics and notifications all read this, and its problems."""

from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct, field

from tieout.config import Config, Sides
from tieout.model.errors import counted
from tieout.model.problems import Problem
from tieout.ops.status.activity import Activity
from tieout.store import progress, state
from tieout.store.disk_usage import DiskUsage
from tieout.store.held import Group
from tieout.store.jobs import JobRecord
from tieout.store.verdicts import Verdict

SILENT_SECONDS = 60


class PartitionStatus(Struct):
    topic: str
    partition: int
    offset: int
    lag: int | None = None
    lag_seconds: float | None = None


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

    @property
    def verdict(self) -> str | None:
        if self.cut_at:
            return "cut over"
        last = self.last.verdict if self.last else None
        return "unverified" if self.unverified_because and last != "diverged" else last


class Status(Struct):
    name: str
    owner: str | None
    problems: list[Problem] = field(default_factory=list)
    reachable: dict[str, bool] = field(default_factory=dict)
    connector: str | None = None
    slot: str | None = None
    streaming: bool | None = None
    wal_bytes: int | None = None
    holdings: DiskUsage | None = None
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

    jobs: list[JobRecord] = field(default_factory=list)

    def add(self, code: str, subject: str, cause: str, remedy: str = "", *, pending: bool = False) -> None:
        self.extend([Problem(code, subject, cause, remedy, "pending" if pending else "error")])

    def extend(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            if all(known.text != problem.text for known in self.problems):
                self.problems.append(problem)


def age(now: Status, source_time: datetime | None) -> float | None:
    if source_time is None:
        return None
    return max(0.0, (datetime.now(UTC) - source_time).total_seconds() + now.clock_skew.get("source", 0))


def judge_target(now: Status, config: Config) -> None:
    see_letters = f"See: {config.command} dlq list"
    for halt in now.halts:
        now.add("halt", halt.stream, f"The {halt.stream} is halted. {halt.cause}")
    for group in now.held:
        if group.state == "dead":
            cause = f"{counted(group.count, 'dead letter')} in {group.stream}: {group.cause}."
            now.add("dead", f"{group.stream} {group.cause}", cause, see_letters)
    if not now.problems and (count := sum(group.count for group in now.held)):
        now.add("held", "", f"{count:,} messages are held, and follow as soon as they can.", see_letters, pending=True)
    if now.missing:
        cause = f"{now.missing:,} messages that the {config.sides.source} sent have not arrived."
        now.add("missing", "", cause, "Deliver them with: tieout heal")
    for table in now.tables:
        name, last = table.name, table.last
        if not table.loaded:
            cause = f"{name} is not loaded yet ({counted(table.loaded_rows, 'row')} so far)."
            now.add("loading", name, cause, "`tieout run` loads it.", pending=True)
        elif table.unverified_because and table.verdict != "diverged":
            remedy = "`tieout run` checks it, and so does: tieout reconcile --repair"
            now.add("unverified", name, f"{name} is unverified: {table.unverified_because}.", remedy, pending=True)
        elif last and last.verdict in ("diverged", "unverified"):
            details = f"`{config.command} reconcile {name}` has the details"
            now.add(last.verdict, name, f"{name} is {last.verdict} ({details}). {last.summary}")


def judge_heartbeat(now: Status, sides: Sides, rows: list[progress.Progress]) -> None:
    if not (times := [row.fence_at for row in rows if row.fence_at]):
        cause = f"No heartbeat has reached the {sides.target} yet."
        now.add("heartbeat", "", cause, "Start a consumer with: tieout run", pending=True)
        return
    now.heartbeat_age = age(now, min(times))
    if (old := now.heartbeat_age or 0) > SILENT_SECONDS and all(halt.stream != state.PIPELINE for halt in now.halts):
        behind = f"The {sides.target} is {old:,.0f} s behind"
        if not now.consumers:
            now.add("behind", "", f"{behind}, and no consumer is running.", "Start one with: tieout run")
        elif any(partition.lag for partition in now.partitions):
            now.add("behind", "", f"{behind}.", "See the consumers' logs, or start more of them.")
        else:
            cause = f"The {sides.source} has been silent for {old:,.0f} s, though it should beat every 5."
            now.add("silent", "", cause, "Run: tieout doctor")
