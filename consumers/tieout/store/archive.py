"""Every raw message, where `[keep] messages` asks for it, and the rewriting of raw messages wherever they are kept."""

from collections.abc import Callable, Sequence
from datetime import datetime

import msgspec

from tieout.model.messages import Change, RawEvent, Record, StoredRecord
from tieout.pg.db import Database
from tieout.store.held import RAW_COLUMNS, raw_columns, record_of, stored_record

_REWRITTEN_AT_ONCE = 200


def add(db: Database, messages: Sequence[RawEvent | Change]) -> None:
    rows = [
        (message.event_id, message.stream, message.at, *raw_columns(record_of(message)))
        for message in messages
        if message.record
    ]
    if not rows:
        return
    types = ("uuid", "text", "timestamptz", "text", "int", "bigint", "bytea", "bytea", "bytea")
    columns = ", ".join(f"%b::{type}[]" for type in types)
    statement = f"insert into @.messages (event_id, stream, at, {RAW_COLUMNS}) select * from unnest({columns})"
    db.conn.execute(
        db.text(f"{statement} on conflict do nothing"), [list(column) for column in zip(*rows, strict=True)]
    )


def page(db: Database, stream: str, since: datetime, until: datetime, after: int) -> tuple[int, list[StoredRecord]]:
    """The next messages of a stream from a range of source times, except those held, and where they end."""
    rows = db.rows(
        f"""select id, {RAW_COLUMNS} from @.messages
            where stream = $1 and at >= $2 and at < $3 and id > $4
              and event_id not in (select event_id from @.held where stream = $1 and event_id is not null)
            order by id limit 100""",
        stream,
        since,
        until,
        after,
    )
    return (rows[-1][0] if rows else after), [stored_record(row[1:]) for row in rows]


def has_any(db: Database) -> bool:
    return bool(db.value("select exists (select from @.messages)"))


def rewrite_records(
    db: Database, stream: str, rewrite: Callable[[Record], Record], is_done: Callable[[Record], bool]
) -> int:
    """Rewrite a stream's held and kept records. `rewrite` ends each with the same header, by which SQL can skip it."""
    last_header, count = msgspec.msgpack.encode(rewrite(StoredRecord("", None, None)).headers())[1:], 0
    for table in ("held", "messages"):
        select = f"""select id, {RAW_COLUMNS} from @.{table} where stream = $1 and id > $2 and topic <> ''
                       and position($3 in raw_headers) = 0 order by id limit {_REWRITTEN_AT_ONCE} for update"""
        update, after = f"update @.{table} set (raw_key, raw_value, raw_headers) = ($2, $3, $4) where id = $1", 0
        while True:
            with db.transaction():
                for after, *row in (rows := db.rows(select, stream, after, last_header)):  # noqa: B020
                    if not is_done(record := stored_record(row)):
                        count += db.run(update, after, *raw_columns(rewrite(record))[3:]).rowcount
            if not rows:
                break
    return count


def rewrite_values(db: Database, stream: str, topic: str, rewrite: Callable[[Record], Record]) -> int:
    """Rewrite the values that were kept from before an edit or a discard, except those in our own format."""
    count = 0
    for table, column, headers in (("held", "original_value", "raw_headers"), ("held_trail", "raw_value", "null")):
        select = f"""select id, {column}, {headers} from @.{table} where stream = $1 and id > $2
                       and position('{{"v":1,' in {column}) <> 1 order by id limit {_REWRITTEN_AT_ONCE}"""
        after = 0
        while rows := db.rows(select, stream, after):
            for after, value, packed in rows:
                if (kept := rewrite(stored_record([topic, -1, -1, None, value, packed or b"\xc0"])).value()) != value:
                    count += db.run(f"update @.{table} set {column} = $2 where id = $1", after, kept).rowcount
    return count
