"""The source's record of each fence, and the counters behind fences and versions."""

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import cast

from tieout.pg.arrays import arrays
from tieout.pg.db import Database, quote
from tieout.store.accounts import PRUNED_AT_ONCE

_LEAP = 4096 * 10**9  # A timeline that was given up cannot have got this much further.


def fence(source: Database) -> int:
    """Write a marker for every partition, and return its number. It is the one write that a read-only session makes."""
    cursor = source.run("set transaction read write; select @.fence()")
    cursor.nextset()
    return int(cursor.fetchall()[0][0])


def latest(db: Database) -> tuple[int, datetime, int]:
    """The last fence's number, its time, and the highest version before it."""
    return cast(
        tuple[int, datetime, int], db.rows("select fence, at, version from @.beats order by fence desc limit 1")[0]
    )


def server_starts(db: Database, markers: Collection[tuple[int, datetime]]) -> dict[int, datetime | None]:
    """By fence, when the server that wrote it had started, or None for an unknown one. Pruned ones are left out."""
    select = """select fence, started from unnest($1::bigint[], $2::timestamptz[]) as marker (fence, at)
                left join @.beats using (fence, at) where fence >= (select min(fence) from @.beats)"""
    return dict(db.rows(select, *arrays(list(markers), 2)))


def forget(db: Database) -> None:
    """Keep only a new one."""
    with db.transaction():
        db.run("delete from @.beats where fence < $1", db.value("select @.fence()"))


def leap(db: Database, version: int, fence: int) -> None:
    """After a restore, put the counters far past these, which the target has seen."""
    for sequence, highest in (("versions", version), ("fences", fence)):
        db.run(
            f"select setval($1, greatest(last_value, $2) + {_LEAP}) from @.{sequence}",
            quote(db.schema, sequence),
            highest,
        )


def prune(db: Database, age: timedelta, needed: int | None) -> int:
    """The newest stays, and so do those from `needed` on."""
    return db.run(
        f"""delete from @.beats where at < now() - $1 and fence in (
                select fence from @.beats where fence < least($2, (select max(fence) from @.beats))
                order by fence limit {PRUNED_AT_ONCE})""",
        age,
        needed,
    ).rowcount
