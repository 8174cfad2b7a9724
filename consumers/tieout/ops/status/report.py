"""The state of a whole pipeline. Status, metrics and notifications all read this, and its problems."""

from datetime import UTC, datetime

from msgspec import Struct, field

from tieout.model.errors import counted
from tieout.ops.status.activity import Activity
from tieout.store import progress, state
from tieout.store.disk_usage import DiskUsage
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

    def add(self, key: str, text: str) -> None:
        if all(problem.text != text for problem in self.problems):
            self.problems.append(Problem(key, text))


def age(now: Status, source_time: datetime | None) -> float | None:
    if source_time is None:
        return None
    return max(0.0, (datetime.now(UTC) - source_time).total_seconds() + now.clock_skew.get("source", 0))


def judge_target(now: Status) -> None:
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
                f"{name} is not loaded yet ({counted(table.loaded_rows, 'row')} so far). `tieout run` loads it.",
            )
        elif table.unverified_because and table.verdict != "diverged":
            now.add(
                f"quiet doubt {name}",
                f"{name} is unverified: {table.unverified_because}. `tieout run` checks it, and so does: tieout reconcile --repair",
            )
        elif table.last and table.last.verdict in ("diverged", "unverified"):
            now.add(
                f"{table.last.verdict} {name}",
                f"{name} is {table.last.verdict} (`tieout reconcile {name}` has the details). {table.last.summary}",
            )


def judge_heartbeat(now: Status, rows: list[progress.Progress]) -> None:
    beats = [row.fence_at for row in rows if row.fence_at]
    if not beats:
        now.add("quiet heartbeat", "No heartbeat has reached the target yet. Start a consumer with: tieout run")
        return
    now.heartbeat_age = age(now, min(beats))
    if (old := now.heartbeat_age or 0) > SILENT_SECONDS and not any(
        halt.stream == state.PIPELINE for halt in now.halts
    ):
        if not now.consumers:
            now.add(
                "behind", f"The target is {old:,.0f} s behind, and no consumer is running. Start one with: tieout run"
            )
        elif any(partition.lag for partition in now.partitions):
            now.add("behind", f"The target is {old:,.0f} s behind. See the consumers' logs, or start more of them.")
        else:
            now.add(
                "silent",
                f"The source has been silent for {old:,.0f} s, though it should beat every 5. Run: tieout doctor",
            )
