"""Every raw message, kept beyond Kafka's retention where `[keep] messages` asks for it."""

from collections.abc import Sequence
from datetime import datetime

from tieout.model.messages import Change, RawEvent, StoredRecord
from tieout.pg.db import Database
from tieout.store.held import RAW_COLUMNS, raw_columns, stored_record


def add(db: Database, messages: Sequence[RawEvent | Change]) -> None:
    rows = [
        (message.event_id, message.stream, message.at, *raw_columns(message.record))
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
