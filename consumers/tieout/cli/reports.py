"""Reports as people read them."""

from collections.abc import Iterator

import msgspec

from tieout.cli.common import print_table, say
from tieout.config import Config
from tieout.model.errors import counted
from tieout.model.messages import key_text, split_log_version
from tieout.model.times import ago, span
from tieout.ops.recovery.reconciliation import Report
from tieout.ops.status import disk
from tieout.ops.status.explain import Explanation, Image, Logged
from tieout.ops.status.report import Evidence, Status, standing
from tieout.store.disk_usage import DiskUsage
from tieout.store.verdicts import Verdict

_SHOWN = 10
_WIDEST_VALUE = 60


def status(now: Status) -> None:
    if now.problems:
        say(f"{now.name}: {counted(len(now.problems), 'problem')}", "red")
    else:
        idle = ", but no consumer is running. Start one with: tieout run" * (now.consumers == 0)
        answer = "no problem found, though not everything can be checked" if now.unknowns else "all is well"
        say(f"{now.name}: {answer}{idle}", "yellow" if now.unknowns else "green")
    for problem in now.problems:
        say(f"  ✗ {problem.text}")
    for text in now.unknowns[:_SHOWN]:
        say(f"  ? {text}")
    _more(len(now.unknowns), "of these")
    _details(now)
    if now.back:
        say(f"\n{now.back.name}, the way back:")
        _details(now.back)


def status_json(now: Status) -> dict[str, object]:
    problems = [{"key": one.key, "text": one.text, **msgspec.structs.asdict(one)} for one in now.problems]
    return msgspec.structs.asdict(now) | {"problems": problems, "back": now.back and status_json(now.back)}


def _details(now: Status) -> None:
    lines: list[tuple[str, object]] = []
    if now.connector:
        lines.append(("connector", now.connector))
    if now.slot:
        lines.append(("slot", f"{now.slot}, {'streaming' if now.streaming else 'not streaming'}"))
    if now.holdings:
        lines += _holdings(now.holdings)
    if now.partitions:
        lag = sum(partition.lag or 0 for partition in now.partitions)
        seconds = max(partition.lag_seconds or 0 for partition in now.partitions)
        if now.heartbeat_age is not None:
            lines.append(("heartbeat", f"{span(now.heartbeat_age)} old"))
        if stands := standing(now):
            lines.append(("source time", stands))
        lines.append(("lag", f"{lag:,} records, {span(seconds)}" if now.reachable["kafka"] else "unknown"))
        lines.append(("consumers", now.consumers))
        dead = sum(group.count for group in now.held if group.state == "dead")
        behind = sum(group.count for group in now.held) - dead
        lines.append(
            (
                "dead letters",
                f"{dead:,}"
                + (f", and {behind:,} more held" if behind else "")
                + (f" (owner: {now.owner})" if now.owner else ""),
            )
        )
    for topic in dict.fromkeys(partition.topic for partition in now.partitions):
        offsets = [partition.offset for partition in now.partitions if partition.topic == topic]
        lines.append(
            (
                topic,
                f"{sum(offsets):,} records; "
                f"by partition {' '.join(f'{offset / (sum(offsets) or 1):.0%}' for offset in offsets)}",
            )
        )
    if now.hottest_keys:
        lines.append(
            ("hottest keys", ", ".join(f"{key[:_WIDEST_VALUE]} {share:.1%}" for key, share in now.hottest_keys))
        )
    lines += [(f"poll of {p.table}", f"{span(p.age)} ago; last news {span(p.silence)} ago") for p in now.activity.polls]
    lines += [
        (f"sink {s.sink}", f"{s.calls:,} waiting, for up to {span(s.age)}. {s.error or ''}") for s in now.activity.sinks
    ]
    if now.evidence:
        lines.append(("evidence", _evidence(now.evidence)))
    if now.activity.processes:
        lines.append(("processes", ", ".join(f"{count:,} {state}" for state, count in now.activity.processes.items())))
    if now.unhandled:
        lines.append(("unhandled", ", ".join(f"{kind} ({count:,})" for kind, count in now.unhandled.items())))
    if lines:
        say()
        print_table(["", ""], lines)
    if now.tables:
        say()
        rows = [
            (
                t.name,
                t.target,
                (t.verdict or "not reconciled yet") if t.loaded else "loading",
                *((ago(t.last.at), t.last.covered) if t.last else ("", "")),
            )
            for t in now.tables
        ]
        print_table(["table", "replica", "verdict", "when", "covered"], rows)


def _evidence(evidence: list[Evidence]) -> str:
    missing = [f"{one.part} {one.subject}".strip() for one in evidence if not one.is_fresh]
    lacks = f"; none for {', '.join(missing[:_SHOWN])}" + "…" * (len(missing) > _SHOWN) if missing else ""
    return f"fresh for {len(evidence) - len(missing):,} of {len(evidence):,} parts{lacks}"


def _holdings(found: DiskUsage) -> Iterator[tuple[str, str]]:
    if found.own and found.own.wal_bytes is not None:
        yield "slot holds", disk.wal_text(found, found.own)
    if found.own and found.own.changelog:
        yield "changelog", disk.log_text(found.own.changelog)
    yield "outbox", disk.log_text(found.outbox)
    for other in found.others:
        yield f"pipeline {disk.name_of(other)}", disk.holder_text(found, other)


def _value(text: str | None) -> str:
    return "NULL" if text is None else repr(text if len(text) <= _WIDEST_VALUE else text[:_WIDEST_VALUE] + "…")


def verdict(found: Verdict) -> None:
    say(
        f"{found.table}: {found.verdict}. {found.summary}",
        {"agreed": "green", "diverged": "red"}.get(found.verdict, "yellow"),
    )
    if found.buckets and found.by:
        sums = list(found.buckets[0].sums)
        header = [*found.by, "rows", "in replica", *(title for name in sums for title in (name, "in replica"))]
        print_table(
            header,
            [[*b.by, *b.rows, *(total for name in sums for total in b.sums[name])] for b in found.buckets[:_SHOWN]],
        )
        _more(found.differing_buckets, "buckets")
    if found.differences:
        rows = [
            (
                key_text(one.key),
                one.kind,
                "; ".join(
                    f"{name} is {_value(copy)}, not {_value(origin)}" for name, (origin, copy) in one.columns.items()
                ),
            )
            for one in found.differences[:_SHOWN]
        ]
        print_table(["key", "in the replica", ""], rows)
        _more(found.diverged, "keys")


def _more(count: int, what: str) -> None:
    if count > _SHOWN:
        say(f"  …and {count - _SHOWN:,} more {what}; --json lists them.")


def conclusion(report: Report, repair: bool, command: str) -> None:
    if audit := report.outbox:
        if audit.missing:
            ids = ", ".join(map(str, audit.event_ids[:3])) + ("…" if audit.missing > 3 else "")
            say(
                f"outbox: {audit.missing:,} events were neither handled nor parked ({ids}); "
                f"{audit.delivered:,} delivered.",
                "yellow",
            )
        else:
            say("outbox: every event behind the fence is handled or parked.", "green")
    if any(table.repaired for table in report.tables):
        undo = {t.table.endswith(" (back)"): t.run for t in report.tables if t.repaired}
        for back, run in undo.items():
            say(f"To put those rows back: {command}{' --back' * back} reconcile --undo {run}")
    elif not repair and (any(table.diverged for table in report.tables) or (audit and audit.missing)):
        say("To mend it: tieout reconcile --repair")


def _version(version: int) -> str:
    return f"version {version}" if version < 1 << 63 else f"log position {split_log_version(version)[0]}"


def explanation(found: Explanation, config: Config) -> None:
    logged = found.changelog[0] if found.changelog else None

    def cell(image: Image | None, name: str) -> str:
        return _value(image[name]) if image and name in image else ""

    def entry(one: Logged | None) -> str:
        return "(none)" if one is None else _version(one.version) + ("" if one.image else ", deleted")

    images = [found.source, *(one.image if one else None for one in (logged, found.ledger))]
    names = list(dict.fromkeys(name for image in images for name in image or ()))
    rows = [
        [
            "",
            "" if found.source else "(no row)",
            entry(logged),
            entry(found.ledger),
            "" if found.replica else "(no row)",
            "",
        ]
    ]
    for name in found.replica or found.mapping:
        origin = found.mapping.get(name, "")
        title = name if origin in ("", name) else f"{name} = {origin}"
        rows.append(
            [
                title,
                *(cell(image, origin) for image in images),
                cell(found.replica, name),
                "diverged" if name in found.differing else "",
            ]
        )
    rows += [
        [name, *(cell(image, name) for image in images), "", ""] for name in names if name not in found.mapping.values()
    ]
    say(f"{found.table} {key_text(found.key)}")
    print_table(["column", config.sides.source, "changelog", "ledger", "replica", ""], rows)
    for one in found.changelog:
        say(f"  changelog: {entry(one)}, {one.at:%Y-%m-%d %H:%M:%S %Z}, event_id {one.event_id}")
    for line in found.held:
        say(f"  held: message {line.id} is {line.state}. See: {config.command} dlq show {line.id}")
