"""Held messages as a person lists, reads and changes them, and the trail of who did what."""

from datetime import datetime
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct

from tieout.model.errors import ConfigError
from tieout.model.messages import HeldAs, StoredRecord, position
from tieout.pg.arrays import array
from tieout.pg.db import Database
from tieout.store import held, registry, state


class Selection(Struct):
    """Which dead letters. Every part that is given must match."""

    ids: tuple[int, ...] = ()
    stream: str | None = None  # with or without its first word
    key: str | None = None
    cause: str | None = None  # any part of it
    exact: bool = False  # the stream and the cause are whole, as a group has them
    state: str | None = None
    after: int = 0
    upto: int | None = None  # the last id, so that what is parked after a preview is left alone

    def __bool__(self) -> bool:
        return self != Selection()


class Line(Struct):
    id: int
    state: str
    stream: str
    key: str
    type: str | None
    error: str | None
    held_at: datetime


class TrailEntry(Struct):
    at: datetime
    action: str
    actor: str
    reason: str | None


class Letter(Line):
    event_id: UUID | None
    cause: str
    traceback: str | None
    trace_id: str | None
    position: str
    value: str | None
    original: str | None
    waiting: list[int]
    trail: list[TrailEntry]


class TrailLine(TrailEntry):
    id: int
    held_id: int
    stream: str
    key: str
    event_id: UUID | None
    cause: str


_LINE_COLUMNS = "id, state, stream, key, type, error, held_at"
_STEP_COLUMNS = "id, at, action, actor, held_id, stream, key, event_id, cause, reason"
_SELECTED = """(cardinality($1::bigint[]) = 0 or id = any ($1::bigint[]))
               and ($2::text is null or stream = $2 or not $5 and substr(stream, strpos(stream, ' ') + 1) = $2)
               and ($3::text is null or key = $3)
               and ($4::text is null or case when $5 then cause = $4 else strpos(lower(cause), lower($4)) > 0 end)
               and ($6::text is null or state = $6) and ($7::bigint = 0 or id > $7)
               and ($8::bigint is null or id <= $8)"""


def _parameters(given: Selection) -> list[Any]:
    key = given.key and held.line_key(given.key)
    return [array(given.ids), given.stream, key, given.cause, given.exact, given.state, given.after, given.upto]


def _actionable(selection: Selection) -> str:
    """The dead letters that match, and any waiting messages that are named by id."""
    states = "'dead', 'waiting'" if selection.ids else "'dead'"
    return f"@.held where state in ({states}) and {_SELECTED}"


def groups(db: Database, selection: Selection) -> list[held.Group]:
    state.read(db)
    return held.groups(db, _SELECTED, *_parameters(selection))


def lines(db: Database, selection: Selection, limit: int) -> list[Line]:
    statement = f"select {_LINE_COLUMNS} from @.held where {_SELECTED} order by id limit $9"
    return db.structs(Line, statement, *_parameters(selection), limit)


def letter(db: Database, held_id: int) -> Letter:
    state.read(db)
    found = db.structs(dict[str, Any], "select * from @.held where id = $1", held_id)
    if not found:
        raise ConfigError(f"No message {held_id} is held. See those that are: tieout dlq list")
    row = found[0]
    behind = (
        "select id from @.held where (key, stream) = ($1, $2) and id > $3 and state = 'waiting' order by id limit 100"
    )
    row |= {
        "position": position(row["topic"], row["partition"], row["offset"]),
        "value": _text(row["raw_value"]),
        "original": _text(row["original_value"]),
        "waiting": db.column(behind, row["key"], row["stream"], held_id),
        "trail": db.structs(
            TrailEntry, "select at, action, actor, reason from @.held_trail where held_id = $1 order by id", held_id
        ),
    }
    return msgspec.convert(row, Letter)


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def trail(db: Database, limit: int, before: int | None = None, held_id: int | None = None) -> list[TrailLine]:
    state.read(db)
    wanted = "($2::bigint is null or id < $2) and ($3::bigint is null or held_id = $3)"
    statement = f"select {_STEP_COLUMNS} from @.held_trail where {wanted} order by id desc limit $1"
    return db.structs(TrailLine, statement, limit, before, held_id)


def selected(db: Database, selection: Selection, limit: int | None = None) -> list[int]:
    state.read(db)
    statement = f"select id from {_actionable(selection)} order by id limit $9"
    ids = db.column(statement, *_parameters(selection), None if selection.ids else limit)
    for absent in set(selection.ids) - set(ids):
        found = letter(db, absent)
        why = (
            "does not match the filter"
            if found.state in ("dead", "waiting")
            else f"is {found.state}, and follows by itself: {found.cause}"
        )
        raise ConfigError(f"Message {absent} {why}. See the dead letters with: tieout dlq list")
    return ids


def leave_trail(db: Database, action: str, ids: list[int], who: str, reason: str | None = None) -> None:
    """A replay keeps no copy of the message, which it is about to apply."""
    db.run(
        """insert into @.held_trail (action, actor, reason, held_id, stream, key, event_id, version, cause, raw_value)
           select $1, $2, $3, id, stream, key, event_id, version, cause,
                  case when $1 <> 'replay' then raw_value end
           from @.held where id = any ($4::bigint[]) order by id for update""",
        action,
        f"{who} as {db.conn.info.user}",
        reason,
        array(ids),
    )


def behind(db: Database, ids: list[int]) -> list[int]:
    """The messages that wait behind these."""
    keys = "select key, stream from @.held where id = any ($1::bigint[])"
    return db.column(f"select id from @.held where state = 'waiting' and (key, stream) in ({keys})", array(ids))


class Summary(Struct):
    letters: int
    waiting: int  # behind them
    last: int | None  # the highest id
    digest: str  # changes when one of them comes, goes or is edited


def summarize(db: Database, selection: Selection) -> Summary:
    chosen = _actionable(selection)
    waiting = (
        f"select count(*) from @.held where state = 'waiting' and (key, stream) in (select key, stream from {chosen})"
    )
    edited = "case when original_value is not null then md5(raw_value) end"
    digest = f"coalesce(sum(hashtextextended(concat(id, {edited}), 0)), 0)::text"
    return Summary(
        *db.rows(f"select count(*), ({waiting}), max(id), {digest} from {chosen}", *_parameters(selection))[0]
    )


def count_held(db: Database, ids: list[int]) -> int:
    return int(db.value("select count(*) from @.held where id = any ($1::bigint[])", array(ids)))


def records(db: Database, ids: list[int], *, only_changes: bool = False) -> list[StoredRecord]:
    wanted = "id = any ($1::bigint[]) and (version is not null or not $2)"
    rows = db.rows(f"select id, {held.RAW_COLUMNS} from @.held where {wanted}", array(ids), only_changes)
    return [held.stored_record(row[1:], HeldAs(row[0])) for row in rows]


def rewrite(db: Database, held_id: int, value: bytes) -> None:
    kept = "original_value = coalesce(original_value, raw_value)"
    db.run(f"update @.held set raw_value = $2, {kept} where id = $1", held_id, value)


def requeue(db: Database, ids: list[int], who: str) -> None:
    leave_trail(db, "replay", ids, who)
    db.run("update @.held set state = 'waiting' where id = any ($1::bigint[])", array(ids))


def discard(db: Database, ids: list[int], who: str, reason: str) -> None:
    """Their trail keeps them whole. A table that loses a change is unverified."""
    leave_trail(db, "discard", ids, who, reason)
    for stream in set(db.column("delete from @.held where id = any ($1::bigint[]) returning stream", array(ids))):
        if stream.startswith("table "):
            registry.mark_unverified(db, stream.removeprefix("table "), "a change to it was discarded")


def search(db: Database, key: str, event_id: UUID | None, limit: int) -> tuple[list[Line], list[TrailLine]]:
    either, wanted = "key = $1 or event_id = $2", (held.line_key(key), event_id, limit)
    return (
        db.structs(Line, f"select {_LINE_COLUMNS} from @.held where {either} order by id limit $3", *wanted),
        db.structs(
            TrailLine, f"select {_STEP_COLUMNS} from @.held_trail where {either} order by id desc limit $3", *wanted
        ),
    )
