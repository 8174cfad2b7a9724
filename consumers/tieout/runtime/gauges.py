"""The pipeline's status as metrics. Every consumer reports the same values, so rules take their `max`."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

from msgspec.structs import replace
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tieout.config import Config
from tieout.ops.status import disk
from tieout.ops.status.report import Status, TableStatus
from tieout.reconcile import schedule
from tieout.store.disk_usage import DiskUsage

Sample = tuple[dict[str, object], float | None]
_VERDICTS = ("agreed", "repaired", "diverged", "unverified")
_OF_BOTH = ("problems", "unknowns", "reachable", "clock_skew_seconds", "processes", "unanswered_commands")
_TASK_STATES = ("RUNNING", "FAILED", "PAUSED", "STOPPED", "MISSING")


class StatusCollector(Collector):
    """Serves the status that was last gathered, so that a scrape waits for no service."""

    def __init__(self, config: Config, latest: Callable[[], Status | None]) -> None:
        self._config, self._latest = config, latest
        self._seen: tuple[Status | None, float] = (None, time.monotonic())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = self._latest()
        if now is not self._seen[0]:
            self._seen = (now, time.monotonic())
        yield GaugeMetricFamily(
            "tieout_status_age_seconds",
            "How long scrapes have been served the same status, from which the other gauges come",
            time.monotonic() - self._seen[1],
        )
        if now:
            yield from _families(self._config, now, {})


class _Once(Collector):
    def __init__(self, families: Iterable[GaugeMetricFamily]) -> None:
        self._families = families

    def collect(self) -> Iterable[GaugeMetricFamily]:
        return self._families


def exposition(config: Config, now: Status) -> str:
    """The gauges as text, for when no consumer serves them. No scrape adds the `pipeline` label, so they carry it."""
    return generate_latest(_Once(_families(config, now, {"pipeline": config.name}))).decode()


def _families(config: Config, now: Status, common: dict[str, object]) -> Iterator[GaugeMetricFamily]:
    back = _gauges(config, now.back) if now.back else {}
    for name, (description, samples) in _gauges(config, now).items():
        family = GaugeMetricFamily(f"tieout_{name}", description)
        mirrored = back[name][1] if name in back and name not in _OF_BOTH else []
        for labels, value in samples + [(labels | {"direction": "back"}, value) for labels, value in mirrored]:
            if value is not None:
                texts = {key: str(label) for key, label in (common | labels).items()}
                family.add_sample(family.name, texts, float(value))
        yield family


def _disk_gauges(found: DiskUsage) -> dict[str, tuple[str, list[Sample]]]:
    logs = {"outbox": found.outbox} | ({"changelog": found.own.changelog} if found.own and found.own.changelog else {})
    has_slot = found.own is not None and found.own.wal_bytes is not None
    return {
        "slot_wal_limit_bytes": (
            "How much WAL the slot may hold before it is invalidated",
            [({}, math.inf if found.wal_limit is None else found.wal_limit)] * has_slot,
        ),
        "source_wal_bytes_per_second": (
            "How fast the source writes WAL, and so how fast a slot grows that nobody reads",
            [({}, found.wal_bytes_per_second)],
        ),
        "log_bytes": (
            "Size of the changelog and the outbox",
            [({"log": name}, log.bytes) for name, log in logs.items()],
        ),
        "log_bytes_per_second": (
            "What each has gained, on average since its oldest row",
            [({"log": name}, log.bytes_per_second) for name, log in logs.items()],
        ),
        "abandoned": (
            "Whether a pipeline of this source, this one included, holds its disk and looks abandoned",
            [
                ({"name": disk.name_of(holder)}, bool(disk.neglect(found, holder)))
                for holder in filter(None, [found.own, *found.others])
            ],
        ),
    }


def _gauges(config: Config, now: Status) -> dict[str, tuple[str, list[Sample]]]:
    clock = datetime.now(UTC)
    known = now.reachable.get("target", False)  # without the target, a zero would be a lie

    def one(value: float | None) -> list[Sample]:
        return [({}, value)]

    def held(*states: str) -> float | None:
        return sum(group.count for group in now.held if group.state in states) if known else None

    def per_partition(field: str) -> list[Sample]:
        return [({"topic": p.topic, "partition": p.partition}, getattr(p, field)) for p in now.partitions]

    def per_verdict(field: str) -> list[Sample]:
        return [({"table": t.name}, getattr(t.last, field)) for t in now.tables if t.last]

    def per_poll(field: str) -> list[Sample]:
        return [({"table": poll.table}, getattr(poll, field)) for poll in now.activity.polls]

    def overdue(table: TableStatus) -> float:
        last = table.last.at if table.last else now.scheduled_at or clock
        due = schedule.next_after(replace(config.reconcile, schedule=table.schedule), last)
        return max(0, (clock - due).total_seconds()) if due else 0

    oldest = min((group.oldest for group in now.held if group.state == "dead"), default=clock)
    halted = {"pipeline": 0} | {halt.stream: 1 for halt in now.halts} if known else {}
    return {
        "problems": ("Problems that `tieout status` lists", one(len(now.problems))),
        "evidence_fresh": (
            "Whether a part of the pipeline has fresh evidence that it is right",
            [({"part": e.part, "subject": e.subject}, e.is_fresh) for e in now.evidence],
        ),
        "unknowns": ("Things that this pipeline cannot check", one(len(now.unknowns))),
        "touched_rows": (
            "Rows of a replica that someone else has written, and that have not been seen to be right since",
            [({"table": t.name}, t.touched.rows if t.touched else 0) for t in now.tables],
        ),
        "reachable": ("Whether a service answers", [({"service": name}, up) for name, up in now.reachable.items()]),
        "halted": (
            "Whether the pipeline, a table or an aggregate is halted",
            [({"stream": s}, v) for s, v in halted.items()],
        ),
        "lag_messages": ("Records that the target has yet to apply", per_partition("lag")),
        "lag_seconds": ("Age of the last record applied, where more wait", per_partition("lag_seconds")),
        "heartbeat_age_seconds": ("Age of the last heartbeat that every partition has applied", one(now.heartbeat_age)),
        "slot_wal_bytes": ("WAL that the slot holds in the source", one(now.wal_bytes)),
        **(_disk_gauges(now.holdings) if now.holdings else {}),
        "connector_task": (
            "The task's state",
            [({"state": s}, s == now.connector) for s in _TASK_STATES if now.connector],
        ),
        "clock_skew_seconds": (
            "How far a database's clock is ahead of ours",
            [({"database": d}, s) for d, s in now.clock_skew.items()],
        ),
        "missing_messages": ("Messages that the last audit did not find", one(now.missing if known else None)),
        "dead_letters": ("Parked messages", one(held("dead"))),
        "dead_letter_age_seconds": (
            "Age of the oldest parked message",
            one((clock - oldest).total_seconds() if known else None),
        ),
        "held_messages": (
            "Messages that wait for a dead letter, a halt or another row",
            one(held("waiting", "halted", "blocked")),
        ),
        "verdict": (
            "A table's verdict",
            [({"table": t.name, "verdict": v}, v == t.verdict) for t in now.tables for v in _VERDICTS],
        ),
        "verdict_age_seconds": (
            "Age of the last verdict",
            [({"table": t.name}, (clock - t.last.at).total_seconds()) for t in now.tables if t.last],
        ),
        "verdict_overdue_seconds": (
            "How long ago the next verdict was due",
            [({"table": t.name}, overdue(t)) for t in now.tables],
        ),
        "differing_buckets": ("Buckets that differed in the last reconciliation", per_verdict("differing_buckets")),
        "repaired_rows": ("Rows that the last reconciliation repaired", per_verdict("repaired")),
        "diverged_rows": (
            "Rows that the last reconciliation found different, and left so",
            [({"table": t.name}, t.last.diverged - t.last.repaired) for t in now.tables if t.last],
        ),
        "conflicts": (
            "Open conflicts: writes by a side that does not own the field",
            one(sum(tally.count for tally in now.activity.conflicts) if known else None),
        ),
        "contended_keys": (
            "Keys that both sides have lately changed within the replication window",
            one(now.contended),
        ),
        "sink_calls": ("Calls that a sink has yet to take", [({"sink": s.sink}, s.calls) for s in now.activity.sinks]),
        "sink_age_seconds": ("Age of the oldest of them", [({"sink": s.sink}, s.age) for s in now.activity.sinks]),
        "poll_age_seconds": ("Age of the last poll that came to its end", per_poll("age")),
        "poll_overdue_seconds": ("By how much a polled table has been silent for too long", per_poll("overdue")),
        "poll_spared_rows": ("Rows that stay, though the last snapshot lacks them", per_poll("withheld_deletes")),
        "processes": (
            "Processes that have not ended",
            [({"state": s}, now.activity.processes.get(s, 0)) for s in ("running", "compensating", "stuck") if known],
        ),
        "unanswered_commands": (
            "Commands whose reply is overdue",
            one(sum(now.activity.unanswered.values()) if known else None),
        ),
    }
