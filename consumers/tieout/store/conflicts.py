"""The log of what a side wrote and does not own, and the values on their way to a polled side."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

import msgspec

from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database

ROW = ""  # in place of a field: the row's existence


class Trespass(NamedTuple):
    key: str  # a JSON array
    field: str
    action: str
    value: str | None
    owner_value: str | None
    actor: str | None
    at: datetime | None
    event_id: UUID | None


class Tally(msgspec.Struct):
    table: str
    field: str
    count: int


def add(db: Database, table: str, trespasses: Sequence[Trespass]) -> None:
    db.run(
        """insert into @.conflicts (table_name, key, field, action, value, owner_value, actor, at, event_id)
           select $1, array(select json_array_elements_text(key)), field, action, value, owner_value, actor, at,
             event_id
           from unnest($2::json[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[], $8::timestamptz[],
             $9::uuid[])
                as s (key, field, action, value, owner_value, actor, at, event_id)
           on conflict do nothing""",
        table,
        *arrays(trespasses, 8),
    )


def tallies(db: Database) -> list[Tally]:
    """Of those that are open."""
    select = "select table_name as table, field, count(*) from @.conflicts where resolution is null group by 1, 2"
    return db.structs(Tally, f"{select} order by 1, 2")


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
