"""The commands that are owed a reply, and the replies that have been given to a process's steps."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, cast
from uuid import UUID

from msgspec import Struct

from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database
from tieout.store import state


class Unanswered(Struct):
    id: UUID
    receiver: str
    key: str
    type: str
    at: datetime
    deadline: datetime


def unanswered(db: Database, limit: int) -> list[Unanswered]:
    state.read(db)
    select = "select * from @.commands where outcome is null and deadline < now() order by deadline limit $1"
    return db.structs(Unanswered, select, limit)


def overdue(db: Database) -> dict[str, int]:
    """How many commands each receiver has not answered in time."""
    return dict(
        db.rows("select receiver, count(*) from @.commands where outcome is null and deadline < now() group by 1")
    )


def dismiss(db: Database, ids: Sequence[UUID]) -> int:
    """Stop waiting for these replies, or for all that are overdue. The commands are not taken back."""
    state.read(db)
    chosen = "id = any ($1::uuid[])" if ids else "deadline < now() and cardinality($1::uuid[]) = 0"
    return db.run(
        f"update @.commands set outcome = 'dismissed' where outcome is null and {chosen}", array(ids)
    ).rowcount


def track(db: Database, rows: Sequence[Sequence[Any]]) -> None:
    """Each is an id, receiver, key, type, time, deadline and outcome. A reply may be read before its command is."""
    db.run(
        """insert into @.commands as c
           select * from unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::timestamptz[],
                                $6::timestamptz[], $7::text[]) order by 1
           on conflict (id) do update set deadline = coalesce(c.deadline, excluded.deadline),
                                          outcome = coalesce(excluded.outcome, c.outcome)""",
        *arrays(rows, 7),
    )


def answer_to(db: Database, step: str) -> str | None:
    return cast(str | None, db.value("select payload from @.answered where correlation = $1", step))


def remember_answer(db: Database, step: str, payload: str) -> None:
    db.run("insert into @.answered values ($1, $2)", step, payload)


def prune(db: Database, before: datetime, limit: int) -> int:
    """Delete some of the commands, answers and processes that were done with by then."""
    done = {
        "commands": "at < $1 and outcome is not null",
        "answered": "at < $1",
        "processes": "moved_at < $1 and state in ('completed', 'compensated')",
    }
    delete = "delete from @.{0} where ctid = any (array(select ctid from @.{0} where {1} limit $2))"
    return sum(db.run(delete.format(*old), before, limit).rowcount for old in done.items())
