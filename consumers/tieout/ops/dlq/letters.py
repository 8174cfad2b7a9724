"""Dead letters: listing, reading, replaying and discarding them."""

import getpass
import socket
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct

from tieout.apply import release
from tieout.apply.applier import Applier
from tieout.capture.debezium import ordering
from tieout.config import Config
from tieout.handlers.app import App
from tieout.kafka.records import Decoders, decode, decoders
from tieout.model.errors import ConfigError
from tieout.model.messages import Change, position
from tieout.pg.arrays import array
from tieout.pg.db import Database
from tieout.store import held, registry, state
from tieout.store.ledger import REPAIRED
from tieout.telemetry import traces

_PAGE = 2000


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


class Action(Struct):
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
    trail: list[Action]


class Preview(Struct):
    letters: int
    superseded: list[int]  # changes that a newer one has overtaken: replaying them writes nothing
    waiting: int
    last: int | None  # the highest id


class Step(Action):
    id: int
    held_id: int
    stream: str
    key: str
    event_id: UUID | None
    cause: str


class Released(Struct):
    letters: int
    still_held: int  # of the letters, and of those that waited behind them


LINE_COLUMNS = "id, state, stream, key, type, error, held_at"
STEP_COLUMNS = "id, at, action, actor, held_id, stream, key, event_id, cause, reason"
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


def actor() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user often has no name
        return socket.gethostname()


def groups(db: Database, selection: Selection) -> list[held.Group]:
    state.read(db)
    return held.groups(db, _SELECTED, *_parameters(selection))


def lines(db: Database, selection: Selection, limit: int) -> list[Line]:
    statement = f"select {LINE_COLUMNS} from @.held where {_SELECTED} order by id limit $9"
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
            Action, "select at, action, actor, reason from @.held_trail where held_id = $1 order by id", held_id
        ),
    }
    return msgspec.convert(row, Letter)


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def trail(db: Database, limit: int, before: int | None = None, held_id: int | None = None) -> list[Step]:
    state.read(db)
    wanted = "($2::bigint is null or id < $2) and ($3::bigint is null or held_id = $3)"
    statement = f"select {STEP_COLUMNS} from @.held_trail where {wanted} order by id desc limit $1"
    return db.structs(Step, statement, limit, before, held_id)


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


def preview(config: Config, db: Database, selection: Selection, most_checked: int | None = None) -> Preview:
    """All are counted. Only the first `most_checked` are looked up in the ledger."""
    ids = selected(db, selection, most_checked)
    replicas, superseded, others = registry.read(db), [], decoders_of(config, db)
    for start in range(0, len(ids), _PAGE):
        page = f"select id, {held.RAW_COLUMNS} from @.held where id = any ($1::bigint[]) and version is not null"
        by_table = defaultdict(list)
        for message in decode(
            [held.stored_record(row[1:], row[0]) for row in db.rows(page, array(ids[start : start + _PAGE]))], others
        ):
            if (
                isinstance(message, Change)
                and message.table in replicas
                and len(message.key) == len(replicas[message.table].key_types)
            ):
                by_table[message.table].append(message)
        for name, changes in by_table.items():
            ordering.restore_versions(db, changes)
            entries = replicas[name].ledger.entries(db, [change.key for change in changes], images=False)
            for change, (version, event_id, _) in zip(changes, entries, strict=True):
                newest = max(replicas[name].floor, version or 0)
                if newest > change.version or (version == change.version and event_id == REPAIRED):
                    superseded.append(change.record.held_id)
    chosen, parameters = _actionable(selection), _parameters(selection)
    letters, last = db.rows(f"select count(*), max(id) from {chosen}", *parameters)[0]
    behind = (
        f"select count(*) from @.held where state = 'waiting' and (key, stream) in (select key, stream from {chosen})"
    )
    return Preview(letters, sorted(superseded), db.value(behind, *parameters), last)


def decoders_of(config: Config, db: Database) -> Decoders:
    return decoders(config, [replica.spec for replica in registry.read(db).values()])


def _behind(db: Database, ids: list[int]) -> list[int]:
    lines = "select key, stream from @.held where id = any ($1::bigint[])"
    return db.column(f"select id from @.held where state = 'waiting' and (key, stream) in ({lines})", array(ids))


def discard(config: Config, app: App, selection: Selection, who: str, reason: str) -> Released:
    """Their trail keeps them whole."""
    if not reason.strip():
        raise ConfigError("A discard needs a reason, for whoever reads the trail. Give one with --reason.")

    return _release(config, app, selection, lambda db, _: discard_in(db, selection, who, reason))


def discard_in(db: Database, selection: Selection, who: str, reason: str) -> None:
    """In the caller's transaction, and with no release."""
    ids = selected(db, selection)
    leave_trail(db, "discard", ids, who, reason)
    for stream in set(db.column("delete from @.held where id = any ($1::bigint[]) returning stream", array(ids))):
        if stream.startswith("table "):
            registry.doubt(db, stream.removeprefix("table "), "a change to it was discarded")


def replay(config: Config, app: App, selection: Selection, who: str) -> Released:
    def requeue(db: Database, ids: list[int]) -> None:
        leave_trail(db, "replay", ids, who)
        db.run("update @.held set state = 'waiting' where id = any ($1::bigint[])", array(ids))

    return _release(config, app, selection, requeue)


def _release(config: Config, app: App, selection: Selection, act: Callable[[Database, list[int]], None]) -> Released:
    """Act on the letters, then apply what that frees, with the handlers of this process."""
    # Under the lock no consumer, which may have older code, gets to the messages first.
    with (
        Applier(config, app) as applier,
        applier.db.locked(release.LOCK),
        closing(traces.tracer(config.name)) as tracer,
    ):
        db = applier.db
        with db.transaction():
            ids = selected(db, selection)
            affected = array(ids + _behind(db, ids))
            if config.handlers is None and db.value("select exists (select from @.held where claimed)"):
                raise ConfigError("Held events need their handlers, and tieout.toml names none. Set `handlers`.")
            act(db, ids)
        release.Releaser(applier, tracer, replaying=True).sweep()
        return Released(len(ids), db.value("select count(*) from @.held where id = any ($1::bigint[])", affected))
