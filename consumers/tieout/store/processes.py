"""Where each process stands."""

import contextlib
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, cast, get_args
from uuid import UUID

import msgspec
from msgspec import Struct, field

from tieout.model.errors import ConfigError, nearest
from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database
from tieout.store import state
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
    unanswered: Sent | None = field(
        default=None, name="doubt"
    )  # a step that we stopped waiting for. It may yet succeed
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
        sent = one.awaited or one.unanswered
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


STATES: tuple[str, ...] = get_args(State)


class Line(Struct):
    id: UUID
    name: str
    key: str
    state: str
    step: str | None
    why: str | None
    started_at: datetime
    moved_at: datetime


class Detail(Line):
    deadline: datetime | None
    steps: dict[str, str]  # done, not done, undone, given up, waiting, undoing, in doubt, or nothing
    input: str
    results: dict[str, str]
    history: list[tuple[datetime, str]]
    trace_id: str | None


_LINE = "select id, name, key, state, step, why, started_at, moved_at"


def counts(db: Database) -> dict[str, int]:
    """Of those that have not ended."""
    return dict(db.rows("select state, count(*) from @.processes where state = any ($1) group by 1", list(STATES[:3])))


def lines(
    db: Database, states: Sequence[str] = (), key: str | None = None, limit: int = 50, offset: int = 0
) -> list[Line]:
    """By default those that have not ended, or all that have this key. The stuck come first, then the latest."""
    state.read(db)
    for name in set(states) - set(STATES):
        raise ConfigError(f"No process can be {name!r}.{nearest(name, STATES) or ' Choose from: ' + ', '.join(STATES)}")
    wanted = sorted(states or (STATES if key else STATES[:3]), key=lambda name: name != "stuck")
    each = f"""{_LINE} from @.processes where state = wanted {"and key = $4" if key else ""}
               order by moved_at desc limit $2::int + $3::int"""
    select = f"""select p.* from unnest($1::text[]) as wanted, lateral ({each}) as p
                 order by state <> 'stuck', moved_at desc limit $2 offset $3"""
    return db.structs(Line, select, wanted, limit, offset, *([key] if key else []))


def find(db: Database, name: str) -> UUID:
    """By id, or by a key that has only one process, or only one that has not ended."""
    with contextlib.suppress(ValueError):
        if db.value("select true from @.processes where id = $1", UUID(name)):
            return UUID(name)
    found = lines(db, key=name) if name else []
    if len(found := [line for line in found if line.state not in ENDED] or found) == 1:
        return found[0].id
    problem = f"Several processes have the key {name!r}" if found else f"No process has the id or key {name!r}"
    raise ConfigError(f"{problem}. Choose an id from: tieout process list" + " --key KEY" * bool(found))


def detail(db: Database, name: str) -> Detail:
    state.read(db)
    (row,) = db.structs(dict[str, Any], f"{_LINE}, deadline, memory from @.processes where id = $1", find(db, name))
    one = decode(row["memory"])
    fates = dict.fromkeys(one.results, "done") | dict.fromkeys(one.undone, "undone")
    fates |= dict.fromkeys(one.given_up, "given up") | ({one.unanswered.step: "in doubt"} if one.unanswered else {})
    fates |= {one.awaited.step: "undoing" if one.awaited.undo else "waiting"} if one.awaited else {}
    if one.failure and (failed := next((step for step in one.plan if step not in one.results), None)):
        fates.setdefault(failed, "not done")
    row |= {
        "steps": {step: fates.get(step, "") for step in one.plan},
        "input": bytes(one.input).decode(),
        "results": {step: bytes(result).decode() for step, result in one.results.items()},
        "history": one.history,
        "trace_id": one.traceparent and one.traceparent[3:35],
    }
    return msgspec.convert(row, Detail)


def overdue_now(db: Database) -> datetime | None:
    """The time, if any process is past its deadline."""
    return cast(datetime | None, db.value("select now() from @.processes where deadline < now() limit 1"))
