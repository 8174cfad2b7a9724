"""The calls that sinks have yet to take. One that fails for good moves to the held messages, and keeps its place."""

from collections.abc import Sequence
from datetime import datetime
from uuid import UUID

from msgspec import Struct

from tieout.model.errors import redact
from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database
from tieout.store.state import storable

_PAGE = 500
_PAGE_BYTES = 8_000_000


class Queued(Struct):
    id: int
    sink: str
    key: str
    call_id: UUID
    payload: str
    traceparent: str | None
    queued_at: datetime
    attempts: int
    failures: int


class Backlog(Struct):
    sink: str
    calls: int
    age: float  # seconds since the oldest was queued
    error: str | None


def add(db: Database, sink: str, calls: Sequence[tuple[UUID, str, str]]) -> None:
    """Each is an id, a key and a JSON payload."""
    insert = (
        "insert into @.queue (sink, call_id, key, payload) select $1, * from unnest($2::uuid[], $3::text[], $4::text[])"
    )
    db.run(insert, sink, *arrays(calls, 3))


def add_one(
    db: Database, sink: str, key: str, call_id: UUID, payload: str, traceparent: str | None, place: int | None = None
) -> None:
    """At the end of the queue, or back in the `place` that it had before it was parked."""
    insert = "insert into @.queue (sink, key, call_id, payload, traceparent, id) values ($1, $2, $3, $4, $5, {})"
    if place is None:
        db.run(insert.format("default"), sink, key, call_id, payload, traceparent)
    else:
        db.run(f"{insert.format('$6')} on conflict do nothing", sink, key, call_id, payload, traceparent, place)


def payloads(db: Database, sink: str) -> list[tuple[str, str]]:
    """Each call's key and payload, in order."""
    return db.rows("select key, payload from @.queue where sink = $1 order by id", sink)


def due(db: Database, sink: str, busy: Sequence[str]) -> list[Queued]:
    """The oldest calls, of keys that are not busy, not resting after a failure and not behind a dead letter."""
    return db.structs(
        Queued,
        f"""select * from (
                select *, sum(octet_length(payload)) over (order by id) - octet_length(payload) as earlier from (
                    select * from @.queue where sink = $1 and key <> all ($2::text[])
                      and key not in (select key from @.queue where sink = $1 and due_at > now())
                      and not exists (select from @.held where key = queue.key and stream = 'sink ' || $1)
                    order by id limit {_PAGE}) as page) as sized
            where earlier < {_PAGE_BYTES} order by id""",
        sink,
        array(busy),
    )


def remove(db: Database, ids: Sequence[int]) -> None:
    db.run("delete from @.queue where id = any ($1::bigint[])", array(ids))


def put_off(db: Database, call: Queued, seconds: float, error: str) -> None:
    db.run(
        """update @.queue set attempts = $2, failures = $3, due_at = now() + make_interval(secs => $4), error = $5
           where id = $1""",
        *(call.id, call.attempts, call.failures, seconds, storable(redact(error))),
    )


def backlogs(db: Database) -> list[Backlog]:
    return db.structs(
        Backlog,
        """select sink, count(*) as calls, date_part('epoch', now() - min(queued_at)) as age, max(error) as error
           from @.queue group by sink order by sink""",
    )


def is_flowing(db: Database, sinks: Sequence[str]) -> bool:
    """Whether any call has yet to be tried, and has nothing in its way."""
    return bool(
        db.value(
            """select true from @.queue q where sink = any ($1::text[])
                 and not exists (select from @.queue where (sink, key) = (q.sink, q.key) and due_at is not null)
                 and not exists (select from @.held where key = q.key and stream = 'sink ' || q.sink) limit 1""",
            array(sinks),
        )
    )
