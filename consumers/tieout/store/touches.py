"""Writes to a replica that were not tieout's, kept until their rows are seen to be right."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec
import psycopg
from msgspec import Struct

from tieout.model.messages import Key
from tieout.pg.arrays import array
from tieout.pg.db import Database
from tieout.pg.fingerprints import Change
from tieout.pg.row_sql import as_source_prints
from tieout.store.registry import Replica

MOST_KEYS = 100_000  # With more, in one transaction or in all, the whole table is compared.

# The triggers write the first four. "intercepted" is a write of ours that the replica's own trigger altered.
# "doubted" is what remains of any change to a whole table that has no source to be compared with.
Action = Literal["INSERT", "UPDATE", "DELETE", "TRUNCATE", "intercepted", "statistics", "doubted"] | Change


class Touch(Struct):
    id: int
    key: list[str] | None
    action: Action
    role: str | None
    application: str | None
    at: datetime


class Touched(Struct):
    """One table's."""

    rows: int
    actions: list[Action]
    last: Touch  # one that names a role, if any does
    whole: list[Action]  # those that may have changed any row


class Seen(Struct):
    """One table's at one moment. A comparison that starts afterwards covers them."""

    ids: list[int]
    by_key: dict[Key, list[int]]  # as the source prints them
    is_whole: bool


def summarise(db: Database) -> dict[str, Touched]:
    select = f"""
        select name, rows, actions, to_json(last) as last, whole from @.tables t,
        lateral (select * from (select * from @.touches where table_id = t.id order by id desc limit 100) as latest
                 order by role is null, id desc limit 1) as last,
        lateral (select count(distinct key) as rows, array_agg(distinct action) as actions,
                        coalesce(array_agg(distinct action) filter (where key is null or place > {MOST_KEYS}), '{{}}')
                 from (select *, row_number() over (order by id desc) as place from @.touches
                       where table_id = t.id order by id desc limit {MOST_KEYS + 1}) as latest
        ) as totals (rows, actions, whole)
        where not removed and cut_at is null"""
    found = db.column(f"select to_json(one) from ({select}) as one")
    return {one["name"]: msgspec.convert(one, Touched) for one in found}


def see(db: Database, replica: Replica, *, keys: bool = True) -> Seen:
    found = db.rows("select array_agg(id), bool_or(key is null) from @.touches where table_id = $1", replica.id)[0]
    seen = Seen(found[0] or [], {}, bool(found[1]) or len(found[0] or ()) > MOST_KEYS)
    if keys and seen.ids and not seen.is_whole:
        table = replica.spec
        parts = as_source_prints(table, [f"key[{place + 1}]" for place in range(len(table.key))])
        select = f"""select array[{", ".join(parts)}], array_agg(id) from @.touches
                     where table_id = $1 and id = any ($2::bigint[]) group by 1"""
        try:
            seen.by_key = {tuple(key): ids for key, ids in db.rows(select, replica.id, array(seen.ids))}
        except psycopg.DataError:  # a key that the source could not hold
            seen.is_whole = True
    return seen


def add(db: Database, table_id: int, action: Action) -> None:
    """Any row may have changed, and nobody knows who did it."""
    db.run("insert into @.touches (table_id, action, role, application) values ($1, $2, null, null)", table_id, action)


def add_intercepted(db: Database, table_id: int, keys: str, parameters: Sequence[Any]) -> None:
    """`keys` is a query for arrays of text."""
    db.run(
        f"""insert into @.touches (table_id, key, action, role, application)
            select {table_id}, key, 'intercepted', null, null from ({keys}) as altered (key)""",
        *parameters,
    )


def forget(db: Database, table_id: int, ids: Collection[int]) -> None:
    if ids:
        db.run("delete from @.touches where table_id = $1 and id = any ($2::bigint[])", table_id, array(list(ids)))


def forget_all(db: Database, table_id: int) -> None:
    db.run("delete from @.touches where table_id = $1", table_id)
