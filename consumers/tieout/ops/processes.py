"""Processes and unanswered commands: where each stands, and an operator's orders."""

import contextlib
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

import msgspec
from msgspec import Struct

from tieout.config import Config
from tieout.handlers import mediator
from tieout.model.errors import ConfigError, nearest
from tieout.pg.arrays import array
from tieout.pg.db import Database, source_of, target_of
from tieout.pipeline import fence
from tieout.store import processes, state
from tieout.store.processes import ENDED, State

STATES: tuple[str, ...] = State.__args__  # type: ignore[attr-defined]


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


class Unanswered(Struct):
    id: UUID
    receiver: str
    key: str
    type: str
    at: datetime
    deadline: datetime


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


def process(db: Database, name: str) -> Detail:
    state.read(db)
    (row,) = db.structs(dict[str, Any], f"{_LINE}, deadline, memory from @.processes where id = $1", find(db, name))
    one = processes.decode(row["memory"])
    fates = dict.fromkeys(one.results, "done") | dict.fromkeys(one.undone, "undone")
    fates |= dict.fromkeys(one.given_up, "given up") | ({one.doubt.step: "in doubt"} if one.doubt else {})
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


def retry(config: Config, names: Sequence[str], who: str) -> list[Detail]:
    """Send the present step again, with all its retries."""
    return _order(config, names, "retry", who)


def cancel(config: Config, names: Sequence[str], who: str) -> list[Detail]:
    """Compensate a process that is running. One that is stuck gives up what it is stuck on."""
    return _order(config, names, "cancel", who)


def _order(config: Config, names: Sequence[str], order: Literal["retry", "cancel"], who: str) -> list[Detail]:
    """A consumer carries it out. If one is running, this returns the processes as they are once it has."""
    with target_of(config) as target, source_of(config) as source:
        state.read(target)
        ids = [find(target, name) for name in names]
        with target.transaction():
            found = processes.lock(target, ids).values()
            for one in found:
                if one.state in ENDED:
                    raise ConfigError(f"The process {one.id} is {one.state} already. See: tieout process show {one.id}")
            mediator.tell(target, config.name, found, order, who)
        try:
            fence.wait(config, target, fence.request(source))
        except fence.NotPassed as error:
            raise fence.NotPassed(f"The order is on its way, and is not carried out yet. {error}") from None
        return [process(target, str(id)) for id in ids]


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
