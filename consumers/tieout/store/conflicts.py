"""The log of what a side wrote and does not own, and the values on their way to a polled side."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple
from uuid import UUID

import msgspec
from msgspec import Struct

from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database

ROW = ""  # A conflict about a row's existence has this in place of a field.


class NewConflict(NamedTuple):
    key: str  # a JSON array
    field: str
    action: str
    value: str | None
    owner_value: str | None
    actor: str | None
    at: datetime | None
    event_id: UUID | None


class ConflictCount(msgspec.Struct):
    table: str
    field: str
    count: int


def add(db: Database, table: str, found: Sequence[NewConflict]) -> None:
    db.run(
        """insert into @.conflicts (table_name, key, field, action, value, owner_value, actor, at, event_id)
           select $1, array(select json_array_elements_text(key)), field, action, value, owner_value, actor, at,
             event_id
           from unnest($2::json[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[], $8::timestamptz[],
             $9::uuid[])
                as s (key, field, action, value, owner_value, actor, at, event_id)
           on conflict do nothing""",
        table,
        *arrays(found, 8),
    )


def counts(db: Database) -> list[ConflictCount]:
    """Of those that are open."""
    select = "select table_name as table, field, count(*) from @.conflicts where resolution is null group by 1, 2"
    return db.structs(ConflictCount, f"{select} order by 1, 2")


def expect(db: Database, table: str, values: Sequence[tuple[str, str, str | None]]) -> None:
    """Each is a key, a field and the value that it is being given."""
    insert = (
        "insert into @.pushed (table_name, key, field, value) select $1, * from unnest($2::text[], $3::text[], "
        "$4::text[])"
    )
    db.run(insert, table, *arrays(values, 3))


def expected(db: Database, table: str, keys: Sequence[str]) -> dict[tuple[str, str], list[tuple[int, str | None]]]:
    """By key and field, ids and values in the order they were sent."""
    found = defaultdict(list)
    select = "select key, field, id, value from @.pushed where table_name = $1 and key = any ($2::text[]) order by id"
    for key, field, id, value in db.rows(select, table, array(keys)):
        found[key, field].append((id, value))
    return found


def settle(db: Database, ids: Sequence[int]) -> None:
    db.run("delete from @.pushed where id = any ($1::bigint[])", array(ids))


class Conflict(Struct):
    id: int
    side: Literal["source", "target"]  # the one that wrote; the names below are its own
    table: str
    key: list[str]
    field: str  # empty for the row itself
    action: str
    value: str | None  # for an insert, the row as JSON
    owner_value: str | None
    actor: str | None
    at: datetime
    resolution: str | None
    resolved_by: str | None
    resolved_at: datetime | None


def _select(db: Database, is_back: bool, condition: str, *parameters: Any) -> list[Conflict]:
    """People see both directions' logs as one list, in which the source's ids are odd and the target's even."""
    id, side = ("id * 2", "target") if is_back else ("id * 2 - 1", "source")
    facts = (
        "table_name as table, key, field, action, value, owner_value, actor, at, resolution, resolved_by, resolved_at"
    )
    return db.structs(
        Conflict, f"select {id} as id, '{side}' as side, {facts} from @.conflicts c where {condition}", *parameters
    )


def _stored_ids(is_back: bool, ids: Sequence[int]) -> str:
    return array([(id + 1) // 2 for id in ids if id % 2 != is_back])


def latest(db: Database, is_back: bool, tables: Sequence[str], resolved: bool, limit: int) -> list[Conflict]:
    """Of these tables, or of all."""
    wanted = f"resolution is {'not ' * resolved}null and (table_name = any ($1::text[]) or $1 = '{{}}')"
    return _select(db, is_back, f"{wanted} order by c.id desc limit $2", array(tables), limit)


def by_ids(db: Database, is_back: bool, ids: Sequence[int]) -> list[Conflict]:
    return _select(db, is_back, "c.id = any ($1::bigint[]) order by c.id", _stored_ids(is_back, ids))


def close(db: Database, is_back: bool, ids: Sequence[int], resolution: str, who: str) -> int:
    """Returns how many were still open."""
    update = """update @.conflicts set resolution = $2, resolved_by = $3, resolved_at = now()
                where id = any ($1::bigint[]) and resolution is null"""
    return db.run(update, _stored_ids(is_back, ids), resolution, f"{who} as {db.conn.info.user}").rowcount


def any_from(db: Database, event_ids: Sequence[UUID]) -> bool:
    return bool(db.value("select true from @.conflicts where event_id = any ($1::uuid[])", array(event_ids)))


def long_sent(db: Database) -> list[int]:
    """The expected values whose calls the sink took more than a minute ago."""
    return db.column(
        """select id from @.pushed p, lateral (select table_name || ' ' || p.key) as line (name)
           where at < now() - interval '1 min' and line.name not in (select key from @.queue)
             and not exists (select from @.held where key = line.name)"""
    )
