"""For a replica with no trigger of ours: whether the server has counted more writes to it than we have made."""

from collections.abc import Mapping, Sequence

from tieout.pg import reactions
from tieout.pg.arrays import arrays
from tieout.pg.db import Database
from tieout.pg.fingerprints import LAST_CRASH
from tieout.store import registry
from tieout.store.registry import Replica


def _written(db: Database, replicas: Sequence[Replica], scope: str, also: str = "") -> dict[int, int]:
    total = " + ".join(f"pg_stat_get_{scope}tuples_{verb}(part)" for verb in ("inserted", "updated", "deleted"))
    select = f"""select id, (select coalesce(sum({total}), 0)::bigint from unnest({reactions.family("c.oid")}) as part)
                        {also}
                 from unnest($1::int[], $2::name[], $3::name[]) as wanted (id, schema, name)
                 left join pg_namespace n on nspname = schema
                 left join pg_class c on (relname, relnamespace) = (name, n.oid)"""
    wanted = [(replica.id, replica.spec.target.schema, replica.spec.target.name) for replica in replicas]
    return {row[0]: row[1] for row in db.rows(select, *arrays(wanted, 3))}


def in_this_session(db: Database, replicas: Sequence[Replica]) -> dict[int, int]:
    """By table id, the rows that the server has yet to count. It will count them as soon as this transaction ends."""
    return _written(db, replicas, "xact_", ", pg_stat_force_next_flush()")


def add_own(db: Database, rows: Mapping[int, int]) -> None:
    insert = "insert into @.own_writes (table_id, rows) select unnest($1::int[]), unnest($2::bigint[])"
    db.run(insert, *arrays(list(rows.items()), 2))


def epoch(db: Database) -> str | None:
    """It changes when the server's counts start again. None if it does not count."""
    reset = "extract(epoch from pg_stat_get_db_stat_reset_time(oid))"
    found: str | None = db.value(
        f"""select concat_ws(':', 'counted', {LAST_CRASH}, {reset}) from pg_database
            where datname = current_database() and current_setting('track_counts')::boolean"""
    )
    return found


def unexplained(db: Database, replicas: Sequence[Replica]) -> set[int]:
    """The server's count is read first, and it counts a write of ours only after we have."""
    if not replicas:
        return set()
    counted = _written(db, replicas, "")
    ours = """select id, counted_writes + (select coalesce(sum(rows), 0) from @.own_writes where table_id = t.id)
              from @.tables t where counted_writes is not null"""
    return {table_id for table_id, rows in db.rows(ours) if counted.get(table_id, 0) > rows}


def restart(db: Database, replica: Replica, *, counting: bool) -> None:
    """In the caller's transaction: take every write so far as explained."""
    registry.lock(db, [replica.name], [replica.name])
    db.run("delete from @.own_writes where table_id = $1", replica.id)
    db.run(
        """update @.tables set counted_writes = $2::bigint,
               revision = revision + ((counted_writes is null) <> ($2::bigint is null))::int where id = $1""",
        replica.id,
        _written(db, [replica], "")[replica.id] if counting else None,
    )


def fold(db: Database, table_id: int) -> None:
    db.run(
        """with gone as (delete from @.own_writes where table_id = $1 returning rows)
           update @.tables set counted_writes = counted_writes + (select sum(rows) from gone)
           where id = $1 and exists (table gone)""",
        table_id,
    )
