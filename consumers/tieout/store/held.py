"""Messages kept whole until they can be applied: dead letters, those behind one, and those of a halted stream."""

import hashlib
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

import msgspec

from tieout.model.errors import redact
from tieout.model.messages import NOT_HELD, Change, HeldAs, Message, RawEvent, Record, StoredRecord, held_as, key_text
from tieout.model.packs import own_record
from tieout.pg.arrays import array
from tieout.pg.db import Database
from tieout.store import inbox
from tieout.store.state import storable

# blocked: a change that needs a unique value which another row has yet to give up, or the rest of its own row.
HeldState = Literal["dead", "waiting", "halted", "blocked"]
RAW_COLUMNS = 'topic, partition, "offset", raw_key, raw_value, raw_headers'


class Hold(msgspec.Struct):
    """A message that a batch is about to hold."""

    message: Message
    state: HeldState
    cause: str  # the same for all messages that failed in the same way
    error: str | None = None
    traceback: str | None = None
    trace_id: str | None = None
    claimed: bool = False
    ordered: bool = False  # later messages of its key wait for it


class Group(msgspec.Struct):
    state: str
    stream: str
    cause: str
    count: int
    oldest: datetime


def record_of(message: Message) -> Record:
    """The record that a message came in. A row of a pack, or one that was read from the table, gets its own."""
    if isinstance(message, Change) and (message.packed or message.record is None):
        return own_record(message)
    record: Record | None = message.record
    return StoredRecord("", None, None) if record is None else record


def line_key(key: str) -> str:
    """A key, short enough for an index."""
    key = storable(key)
    return key if len(key) <= 300 else f"{key[:250]}…{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def raw_columns(record: Record) -> tuple[Any, ...]:
    headers = msgspec.msgpack.encode(record.headers())
    return record.topic(), record.partition(), record.offset(), record.key(), record.value(), headers


def stored_record(row: Sequence[Any], held: HeldAs = NOT_HELD) -> StoredRecord:
    topic, partition, offset, key, value, headers = row
    return StoredRecord(
        topic, key, value, [tuple(pair) for pair in msgspec.msgpack.decode(headers) or ()], partition, offset, held
    )


def add(db: Database, holds: Sequence[Hold]) -> None:
    """Hold messages, in this order. One that was held before keeps its place, its age and its original."""
    fields = "state, cause, error, traceback, trace_id, claimed, ordered, stream, key, type, event_id, version"
    new, again = [], []
    for hold in holds:
        message, record = hold.message, record_of(hold.message)
        texts = [text and storable(redact(text)) for text in (hold.cause, hold.error, hold.traceback, hold.trace_id)]
        row = (
            *(hold.state, *texts, hold.claimed, hold.ordered),
            *(storable(message.stream)[:300], line_key(message.ordering_key)),
            storable(message.type) if isinstance(message, RawEvent) else None,
            message.event_id,
            message.version if isinstance(message, Change) else None,
        )
        if held_id := held_as(record).id:
            again.append((*row, held_id))
        else:
            new.append(row + raw_columns(record))
    with db.conn.cursor() as cursor:
        if again:
            cursor.executemany(
                db.text(f"update @.held set ({fields}) = ({', '.join(['%s'] * 12)}) where id = %s"), again
            )
        if new:
            with cursor.copy(db.text(f"copy @.held ({fields}, {RAW_COLUMNS}) from stdin")) as copy:
                for row in new:
                    copy.write_row(row)


def first_held(db: Database, lines: Iterable[tuple[str, str]], *, ordered: bool = True) -> dict[tuple[str, str], int]:
    """For each stream and key that has messages in line, the id of the first."""
    lines = list(lines)
    found = db.rows(
        """select place, id from unnest($1::text[], $2::text[]) with ordinality as line (stream, key, place),
           lateral (select id from @.held h where (h.key, h.stream) = (line.key, line.stream)
                    and state <> 'releasing' and (ordered or not $3) order by id limit 1) as first""",
        array([stream for stream, _ in lines]),
        array([key if len(key) <= 300 else line_key(key) for _, key in lines]),
        ordered,
    )
    return {lines[place - 1]: first for place, first in found}


def take_releasable(db: Database, after: int, rows: int, size: int) -> list[StoredRecord]:
    """Take the next messages that nothing stands in front of. `finish_release` removes those not held again."""
    taken = db.rows(
        f"""with next as (
                select id, state, octet_length(raw_value) as size from @.held h
                where state <> 'dead' and id > $1
                  and not exists (select from @.halts where stream = h.stream)
                  and not (ordered and exists (select from @.held ahead
                                               where ahead.key = h.key and ahead.stream = h.stream and ahead.id < h.id
                                                 and ahead.state = 'dead' and ahead.ordered offset 0))
                order by id limit $2),
            fitting as (select id from (select id, sum(size) over (order by id) - size as earlier from next) as sized
                        where coalesce(earlier, 0) < $3)
            update @.held set state = 'releasing' where id = any (array(select id from fitting)) and state <> 'dead'
            returning id, case when claimed then event_id end,
                      claimed and id not in (select id from next where state = 'halted'), ordered, {RAW_COLUMNS}""",
        after,
        rows,
        size,
    )
    if claims := [row[1] for row in taken if row[1]]:
        inbox.forget(db, claims)
    return [stored_record(row[4:], HeldAs(row[0], *row[2:4])) for row in sorted(taken, key=lambda row: row[0])]


def finish_release(db: Database, records: Sequence[StoredRecord]) -> set[str]:
    """Returns the streams in which a message that a person had edited was applied."""
    delete = "delete from @.held where id = any ($1::bigint[]) and state = 'releasing'"
    edited = f"""with gone as ({delete} returning stream, original_value is not null as edited)
                 select stream from gone where edited"""
    return set(db.column(edited, array([record.held.id for record in records])))


def any_in_line(db: Database) -> bool:
    return bool(db.value("select exists (select from @.held where state <> 'dead')"))


def give_up_on_blocked(db: Database, seconds: float, state: HeldState) -> list[tuple[str, str]]:
    """For the changes that are still blocked when the stream has got this far past them. Returns stream and cause."""
    return db.rows(
        """update @.held set state = $2
           where state = 'blocked' and not exists (select from @.tables where not loaded and not removed)
             and held_at < (select coalesce(min(fence_at), now()) from @.progress) - make_interval(secs => $1)
           returning stream, concat('key ', key, ': ', cause)""",
        seconds,
        state,
    )


def known_ids(db: Database, ids: Sequence[UUID]) -> set[UUID]:
    """Those of these that are held, or that a person has discarded."""
    known = "select event_id from @.held union all select event_id from @.held_trail where action = 'discard'"
    return set(db.column(f"select event_id from ({known}) as known where event_id = any ($1::uuid[])", array(ids)))


def groups(db: Database, condition: str = "true", *parameters: Any) -> list[Group]:
    return db.structs(
        Group,
        f"""select state, stream, cause, count(*), min(held_at) as oldest from @.held where {condition}
            group by 1, 2, 3 order by state <> 'dead', 4 desc, 2, 3""",
        *parameters,
    )


def newest(db: Database, stream: str, keys: Sequence[Sequence[str]]) -> dict[str, tuple[str, int]]:
    """By `line_key`, the state and version of each key's last change that is held or that a person has discarded."""
    found = db.rows(
        """select distinct on (key) key, state, to_json(version) from (
               select stream, key, state, version from @.held where key = any ($2::text[])
               union all
               select stream, key, 'discarded', version from @.held_trail where key = any ($2::text[])
                 and action = 'discard'
           ) as known where stream = $1 and version is not null order by key, version desc""",
        stream,
        array([line_key(key_text(key)) for key in keys]),
    )
    return {key: (state, version) for key, state, version in found}


def covered(db: Database, stream: str, keys: Sequence[Sequence[str]]) -> list[int]:
    """For each key, the highest version that is held or that a person has discarded, or -1."""
    found = newest(db, stream, keys)
    return [found.get(line_key(key_text(key)), ("", -1))[1] for key in keys]


def any_of(db: Database, streams: Sequence[str]) -> str | None:
    """One of these streams that has a held message, if any has."""
    stream: str | None = db.value("select stream from @.held where stream = any ($1::text[]) limit 1", array(streams))
    return stream


def any_claimed(db: Database) -> bool:
    """Whether any held message is owed to a handler."""
    return bool(db.value("select exists (select from @.held where claimed)"))


def set_state(db: Database, stream: str, state: HeldState) -> None:
    db.run("update @.held set state = $2 where stream = $1", stream, state)


def restore_versions(db: Database, changes: list[Change]) -> list[Change]:
    """A held change keeps the version that it was held with. Returns those that had none, being unreadable then."""
    ids = [held_as(change.record).id for change in changes]
    versions = dict(
        db.rows("select id, version from @.held where id = any ($1::bigint[]) and version is not null", array(ids))
    )
    for change, held_id in zip(changes, ids, strict=True):
        change.version = int(versions.get(held_id, change.version))
    return [change for change, held_id in zip(changes, ids, strict=True) if held_id not in versions]
