"""What tieout keeps on the source's disk, and how fast that grows. One look is enough, so no consumer need be running.

Every pipeline of the database counts: they share its disk, and the outbox is pruned only as far as the slowest.
"""

from msgspec import Struct

from tieout.pg.db import Database, quote

_SHORTEST_SPAN = 60  # a rate over less time would say more about one write than about the source


class Log(Struct):
    """The outbox or a changelog, with indexes."""

    bytes: int
    bytes_per_second: float | None  # on average since its oldest row; unknown if we may not read it


class PipelineUsage(Struct):
    slot: str  # which names the pipeline, even one that has no slot
    wal_bytes: int | None
    unread_slot: bool
    changelog: Log | None
    waiting_seconds: float  # the age of the oldest message that it has not accounted for


class DiskUsage(Struct):
    wal_bytes_per_second: float  # what the server has written since its last checkpoint. An unread slot keeps it all
    wal_limit: int | None  # max_slot_wal_keep_size
    usual_wal_bytes: int  # max_wal_size, which the server may keep with no slot at all
    outbox: Log
    own: PipelineUsage | None
    others: list[PipelineUsage]


def read(db: Database, slot: str) -> DiskUsage:
    rate, limit, usual = db.rows(
        """select ((pg_current_wal_lsn() - redo_lsn)
                   / greatest(extract(epoch from now() - checkpoint_time), $1))::float8,
                  nullif(pg_size_bytes(current_setting('max_slot_wal_keep_size')), -1),
                  pg_size_bytes(current_setting('max_wal_size'))
           from pg_control_checkpoint()""",
        _SHORTEST_SPAN,
    )[0]
    holders = db.rows(
        """with slots as (
               select regexp_replace(slot_name, '__wal$', '') as name, bool_or(not active) as unread,
                      coalesce(pg_current_wal_lsn() - min(restart_lsn), 0)::bigint as bytes
               from pg_replication_slots where database = current_database() and slot_name ~ '^tieout_' group by 1)
           select name, bytes, coalesce(unread, false), accounted,
                  greatest(accounted, pg_snapshot_xmin(born)::text::bigint)
           from tieout.pipelines full join slots using (name) where name ~ '^tieout_' order by name"""
    )
    outbox = _log(db, "tieout", ["outbox", "binary_outbox"]) or Log(0, None)
    found = {row[0]: _holder(db, *row) for row in holders}
    return DiskUsage(rate, limit, usual, outbox, found.pop(slot, None), list(found.values()))


def _holder(
    db: Database, slot: str, wal: int | None, unread: bool, accounted: int | None, owed: int | None
) -> PipelineUsage:
    schema = slot.replace("_", "_capture_", 1)
    changelog = _log(db, schema, ["changelog", "oversize"])
    ages = [_oldest(db, "tieout.events", owed)] if owed is not None else []
    if changelog and changelog.bytes_per_second is not None:
        ages.append(_oldest(db, quote(schema, "changelog"), accounted or 0))
    return PipelineUsage(slot, wal, unread, changelog, max((age for age in ages if age), default=0))


def _log(db: Database, schema: str, tables: list[str]) -> Log | None:
    size, readable = db.rows(
        """select sum(pg_total_relation_size(c.oid))::bigint,
                  bool_and(has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'))
           from pg_class c join pg_namespace n on n.oid = relnamespace where nspname = $1 and relname = any ($2)""",
        schema,
        tables,
    )[0]
    if size is None:
        return None
    if not readable:
        return Log(size, None)
    age = _oldest(db, "tieout.events" if schema == "tieout" else quote(schema, tables[0]), 0)
    return Log(size, 0 if age is None else size / max(age, _SHORTEST_SPAN))


def _oldest(db: Database, table: str, since: int) -> float | None:
    """The age of the first row from transaction `since` on, which an index finds."""
    select = f"select extract(epoch from now() - created_at)::float8 from {table} where xid >= $1 order by xid limit 1"
    age: float | None = db.value(select, since)
    return age
