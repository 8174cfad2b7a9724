"""The `event_id`s that the pipeline has handled or held."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from uuid import UUID

import psycopg

from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database
from tieout.store import state

# With this many ids, a plain INSERT is tried first. It costs half as much, and fails only if an id is not new.
_PLAIN_INSERT_FROM = 200


def claim(db: Database, ids: Sequence[UUID | None], times: Sequence[datetime | None]) -> set[UUID]:
    """Claim distinct ids for this transaction, and return those that had been claimed before."""
    insert, parameters = (
        "insert into @.inbox select unnest($1::uuid[]), unnest($2::timestamptz[])",
        (array(ids), array(times)),
    )
    if len(ids) > _PLAIN_INSERT_FROM:
        with contextlib.suppress(psycopg.errors.UniqueViolation), db.savepoint():
            db.run(insert, *parameters)
            return set()
    taken = f"""with claimed as ({insert} on conflict do nothing returning event_id)
                select id from (select unnest($1::uuid[]) except select event_id from claimed) as taken (id)
                where (select count(*) from claimed) < cardinality($1::uuid[])"""
    return set(db.column(taken, *parameters))


def lacks(db: Database, ids: Sequence[UUID]) -> set[UUID]:
    lookup = "left join lateral (select true as found from @.inbox where event_id = id limit 1) as i on true"
    return set(db.column(f"select id from unnest($1::uuid[]) as id {lookup} where found is null", array(ids)))


def forget(db: Database, ids: Sequence[UUID]) -> None:
    db.run("delete from @.inbox where event_id = any ($1::uuid[])", array(ids))


def prune(db: Database, before: datetime, limit: int) -> int:
    """Forget some events from before a source time. The horizon moves first, so that none of them can run again."""
    old = "select ctid from @.inbox where at < $1"
    if not db.value(f"select exists ({old})", before):
        return 0
    db.run("update @.pipeline set inbox_horizon = greatest(inbox_horizon, $1)", before)
    return db.run(f"delete from @.inbox where ctid = any (array({old} limit $2))", before, limit).rowcount


def count_unhandled(db: Database, counts: Counter[tuple[str, str]]) -> None:
    db.run(
        """insert into @.unhandled as u select unnest($1::text[]), unnest($2::text[]), unnest($3::bigint[])
           on conflict (aggregate, type) do update set events = u.events + excluded.events""",
        *arrays([(*kind, count) for kind, count in sorted(counts.items())], 3),
    )


def unhandled(db: Database) -> dict[str, int]:
    return dict(db.rows("select aggregate || ' ' || type, events from @.unhandled order by 1"))


def claimed_at(db: Database, event_id: UUID | None) -> datetime | None:
    """The event's own time, if the inbox has it."""
    at: datetime | None = db.value("select at from @.inbox where event_id = $1", event_id)
    return at


def clear(db: Database) -> None:
    """Forget every event, those that are held too."""
    db.run("truncate @.inbox, @.unhandled; delete from @.held where stream like 'aggregate %'")
    state.update(db, inbox_horizon=None)
