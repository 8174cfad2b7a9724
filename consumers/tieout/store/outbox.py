"""The outbox, which keeps each event, command and reply until every pipeline has accounted for it."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple, cast
from uuid import UUID

import msgspec

from tieout.config import Config
from tieout.model import flaws
from tieout.model.messages import Route, StoredRecord, event_record
from tieout.pg.arrays import array, arrays
from tieout.pg.charsets import charset_of
from tieout.pg.db import Database
from tieout.pg.snapshots import Snapshot
from tieout.store import accounts
from tieout.store.accounts import BETWEEN, PAGE_ROWS, delete_oldest, read_detached

_LARGEST_PAYLOAD = 990_000  # The table's own limit counts bytes before they have become UTF-8.


class Outgoing(NamedTuple):
    id: UUID
    kind: str
    receiver: str
    key: str
    type: str
    payload: str
    traceparent: str | None
    route: Route


def add(db: Database, messages: Sequence[Outgoing]) -> None:
    """For commands and replies, whose outbox must be in the database that the handlers write to."""
    if messages:
        db.run(
            """insert into tieout.outbox (id, kind, aggregatetype, aggregateid, type, payload, traceparent, route)
               select * from unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[],
                                    $8::text[])""",
            *arrays([(*message[:-1], msgspec.json.encode(message.route).decode()) for message in messages], 8),
        )


def owed(db: Database, config: Config, since: int, seen: Snapshot) -> Iterator[list[tuple[int, int, UUID]]]:
    """xid, seq and id of the events that are owed to this pipeline."""
    owed_after = accounts.read(db, config).owed_after
    select = """select xid, seq, id from tieout.events
                where (xid, seq) > ($1, $2) and pg_visible_in_snapshot(xid::text::xid8, $3::text::pg_snapshot)
                  and pg_visible_in_snapshot(xid::text::xid8, $4::text::pg_snapshot) is not true"""
    after = (since, -1)
    while rows := db.rows(f"{select} order by 1, 2 limit {PAGE_ROWS}", *after, seen.text, owed_after):
        after = rows[-1][:2]
        yield rows


def records(db: Database, config: Config, ids: Sequence[UUID]) -> list[StoredRecord]:
    return list(read_events(db, config, "id = any ($1::uuid[])", array(ids)))


def read_events(db: Database, config: Config, condition: str, *parameters: Any) -> Iterator[StoredRecord]:
    charset = charset_of(db)
    exact, decode = charset.exact, charset.decode
    columns = f"""xid, seq, id, format, created_at, {exact("aggregateid")} as key, {exact("kind")} as kind,
                  {exact("aggregatetype")} as aggregate, {exact("type")} as type,
                  {exact("traceparent")} as traceparent, {exact("route")} as route"""
    select = f"""select key, payload, is_text, id::text, format::text, kind, aggregate, type, seq::text,
                        to_char(created_at, 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'), traceparent, route
                 from (select {columns}, true as is_text,
                              {exact("payload") if charset.has_gaps else "convert_to(payload, 'UTF8')"} as payload
                       from tieout.outbox
                       union all select {columns}, false, payload from tieout.binary_outbox) as events
                 where {condition}
                 order by (select max(place) from @.commits c where c.xid = events.xid) nulls first, events.seq"""
    for key, payload, is_text, *headers in read_detached(db, select, parameters):
        flaw = None
        if charset.has_gaps:
            key, headers, text = decode(key), list(map(decode, headers)), decode(payload) if is_text else None
            parts = {"key": key, "aggregate": headers[3], "type": headers[4], "route": headers[8], "payload": text}
            flaw = next((f"{name} {flaws.cause(part)}" for name, part in parts.items() if "\0" in (part or "")), None)
            payload = text.encode() if text else payload
        if payload and len(payload) > _LARGEST_PAYLOAD:
            payload, flaw = b"\0", flaw or "payload is too large for Kafka as UTF8"
        yield event_record(config.events_topic, key, payload, headers, flaw)


def prune(db: Database, age: timedelta, *, archive: bool) -> int:
    pruned = 0
    for table in ("tieout.outbox", "tieout.binary_outbox"):
        delete = delete_oldest(table, "seq", "select min(accounted) from tieout.pipelines")
        if archive:
            delete = f"with gone as ({delete} returning *) insert into tieout.outbox_archive select * from gone"
        pruned += db.run(delete, age).rowcount
    return pruned


def exists(db: Database) -> bool:
    return bool(db.value("select to_regclass('tieout.outbox')"))


def is_used(db: Database) -> bool:
    """Whether it has an event, or any pipeline has been installed beside it."""
    used = "select exists (select from tieout.events) or exists (select from tieout.versions where part <> 'outbox')"
    return bool(db.value(used))


def has(db: Database, event_id: UUID | None) -> bool:
    return bool(db.value("select true from tieout.events where id = $1", event_id))


def written_by(db: Database, xid: int) -> list[UUID]:
    return db.column("select id from tieout.events where xid = $1", xid)


def uncommitted(db: Database) -> list[Any]:
    """What the current transaction has written: id, receiver or aggregate, key, type, payload, time, kind and route."""
    return db.rows(
        """select id, aggregatetype, aggregateid, type, coalesce(payload, 'null'), created_at, kind,
                  nullif(route, '')::json
           from tieout.outbox where xid = pg_current_xact_id()::text::bigint order by seq"""
    )


def count_since(db: Database, xid: int) -> int:
    return int(db.value("select count(*) from tieout.events where xid >= $1", xid))


def first_xid(db: Database, ids: Sequence[UUID], at_most: int) -> int:
    return int(
        db.value("select least(min(xid), $2) from tieout.events where id = any ($1::uuid[])", array(ids), at_most)
    )


def oldest(db: Database, since: int = 0, among: int | None = None) -> datetime | None:
    """The earliest time of the events from transaction `since` on, or of the first `among` of them."""
    first = "select created_at from tieout.events where xid >= $1 order by xid limit $2"
    return cast(datetime | None, db.value(f"select min(created_at) from ({first}) as first", since, among))


def seconds_waiting(db: Database, cursor: str, seen: Snapshot) -> float:
    """The age of the first event that `seen` sees and `cursor` does not."""
    select = f"select date_part('epoch', now() - created_at) from tieout.events where {BETWEEN} order by xid limit 1"
    return float(db.value(select, cursor, seen.text) or 0)
