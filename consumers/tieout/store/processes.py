"""Where each process stands."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal
from uuid import UUID

import msgspec
from msgspec import Struct, field

from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database
from tieout.store.state import storable

# abandoned: a person gave up on a compensation, or on an answer.
State = Literal["running", "compensating", "stuck", "completed", "compensated", "abandoned"]
ENDED = ("completed", "compensated", "abandoned")


class Sent(Struct):
    """A command that has had no answer."""

    step: str
    undo: bool
    id: UUID
    receiver: str
    attempt: int = 1


class Instance(Struct, omit_defaults=True):
    id: UUID
    name: str
    key: str
    plan: dict[str, tuple[str, str, str | None]]  # each step's receiver, type and undo, as declared at its start
    input: msgspec.Raw
    traceparent: str | None = None
    state: State = "running"
    why: str | None = None
    awaited: Sent | None = None
    timeout: float | None = None  # of the command that this move has sent
    doubt: Sent | None = None  # a step that was left behind unanswered, and may yet succeed
    failure: str | None = None
    cancelled_by: str | None = None
    results: dict[str, msgspec.Raw] = field(default_factory=dict)
    undone: list[str] = field(default_factory=list)
    given_up: list[str] = field(default_factory=list)
    has_ended: bool = False
    history: list[tuple[datetime, str]] = field(default_factory=list)


decode = msgspec.json.Decoder(Instance).decode


def lock(db: Database, ids: Sequence[UUID]) -> dict[UUID, Instance]:
    select = "select memory from @.processes where id = any ($1::uuid[]) order by id for update"
    return {instance.id: instance for instance in map(decode, db.column(select, array(ids)))}


def save(db: Database, instances: Sequence[Instance]) -> None:
    """One that has sent nothing new keeps its deadline, for as long as it awaits anything."""
    rows = []
    for one in instances:
        timeout, one.timeout = one.timeout, None
        waiting = one.awaited is not None and one.state != "stuck"
        sent = one.awaited or one.doubt
        facts = (one.id, one.name, one.key, one.state, sent and sent.step, one.why and storable(one.why))
        rows.append((*facts, msgspec.json.encode(one).decode(), timeout, waiting))
    db.run(
        """merge into @.processes p
           using (select *, clock_timestamp() + make_interval(secs => timeout) as deadline
                  from unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[],
                              $8::float8[], $9::bool[]) as s (id, name, key, state, step, why, memory, timeout,
                                waiting)) s
           on p.id = s.id
           when matched then update set state = s.state, step = s.step, why = s.why, memory = s.memory,
             moved_at = now(),
                                        deadline = case when waiting then coalesce(s.deadline, p.deadline) end
           when not matched then insert values (s.id, s.name, s.key, s.state, s.step, s.why, s.deadline, s.memory)""",
        *arrays(rows, 9),
    )


def take_overdue(db: Database, moment: datetime, limit: int) -> list[Instance]:
    """Each is due again after a while, in case the news of its timeout is parked and then discarded."""
    due = "select id from @.processes where deadline < $1 order by deadline limit $2 for update skip locked"
    update = (
        f"update @.processes set deadline = now() + interval '10 min' where id = any (array({due})) returning memory"
    )
    return list(map(decode, db.column(update, moment, limit)))
