"""Disk space in words: what a pipeline will need, what the source's pipelines hold, and which look abandoned."""

from collections.abc import Iterator

from tieout.capture.steps import SourceTable
from tieout.config import Config
from tieout.model.problems import Problem
from tieout.model.times import span
from tieout.pg import catalog
from tieout.pg.db import Database
from tieout.store.disk_usage import DiskUsage, Log, PipelineUsage

_ABANDONED_SECONDS = 86400


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1e3:.0f} kB"


def log_text(log: Log) -> str:
    rate = log.bytes_per_second
    return size(log.bytes) + (f", gaining about {size(rate * 3600)} an hour" if rate else "")


def wal_text(found: DiskUsage, holder: PipelineUsage) -> str:
    gain = f"{size(found.wal_bytes_per_second * 3600)} an hour"
    growth = f"gaining about {gain}" if holder.unread_slot else f"and would gain about {gain} if it were not read"
    limit = "with no limit" if found.wal_limit is None else f"up to {size(found.wal_limit)}"
    return f"{size(holder.wal_bytes or 0)} of WAL, {growth}, {limit}"


def holder_text(found: DiskUsage, holder: PipelineUsage) -> str:
    parts = [f"its slot holds {wal_text(found, holder)}"] if holder.wal_bytes is not None else []
    if holder.changelog:
        parts.append(f"its changelog has {log_text(holder.changelog)}")
    return "; ".join(parts) or "it has no slot and no changelog"


def name_of(holder: PipelineUsage) -> str:
    return holder.slot.removeprefix("tieout_")


def neglect(found: DiskUsage, holder: PipelineUsage) -> str | None:
    """Why this pipeline looks abandoned, if it does. A restart or a night's outage is not enough."""
    if holder.waiting_seconds > _ABANDONED_SECONDS:
        return f"has left messages waiting for {span(holder.waiting_seconds)}, and no later one can be pruned"
    if holder.unread_slot and (holder.wal_bytes or 0) > found.usual_wal_bytes:
        return "has a slot that nobody reads, and that holds more WAL than max_wal_size"
    return None


def problems(found: DiskUsage, side: str) -> Iterator[Problem]:
    for holder in filter(None, [found.own, *found.others]):
        if reason := neglect(found, holder):
            who, remedy = (
                ("This pipeline", "Start it with `tieout setup` and `tieout run`, or remove it with: tieout teardown")
                if holder is found.own
                else (
                    f"Another pipeline, {name_of(holder)},",
                    "Have its owner start it, or remove it with `tieout teardown` or `tieout sql uninstall`.",
                )
            )
            cause = f"{who} is filling the {side}'s disk. It {reason}: {holder_text(found, holder)}."
            yield Problem("abandoned", name_of(holder), cause, remedy)


def estimate(config: Config, source: Database, tables: list[SourceTable]) -> str:
    """The ledger keeps a row as text, by column name until its first change. The changelog adds a message's head."""
    rows = replica = ledger = 0
    for table in tables:
        count, size = catalog.estimate(source, table.relation.shape)
        rows, replica = rows + count, replica + size
        ledger += size + count * (60 + sum(len(name) + 8 for name in table.relation.shape.names))
    million = ((ledger // rows if rows else 300) + 220) * 10**6
    sizes = source.column("select pg_size_pretty(unnest($1::bigint[]))", [replica, ledger, million])
    return (
        f"need about {sizes[0]} for the replicas and {sizes[1]} for the ledger in the {config.sides.target}, "
        f"and in the {source.side} up to {sizes[2]} for each million changes, which stay {config.keep.changelog}"
    )
