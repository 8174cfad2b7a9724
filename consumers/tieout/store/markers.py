"""The fences that the target has been told of, kept until the source has shown that it remembers them."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from tieout.model.messages import Change
from tieout.pg.arrays import arrays
from tieout.pg.db import Database

_PAGE = 20_000


class Marker(Struct):
    topic: str
    partition: int
    offset: int
    fence: int
    at: datetime


def add(db: Database, markers: Sequence[Change]) -> None:
    rows = [(m.record.topic(), m.record.partition(), m.record.offset(), m.fence, m.at) for m in markers]
    given = "unnest($1::text[], $2::int[], $3::bigint[], $4::bigint[], $5::timestamptz[])"
    db.run(f"insert into @.markers select * from {given} on conflict do nothing", *arrays(rows, 5))


def oldest(db: Database) -> list[Marker]:
    """In each partition's order."""
    return db.structs(Marker, f'select * from @.markers order by topic, partition, "offset" limit {_PAGE}')


def forget(db: Database, checked: Sequence[Marker]) -> None:
    """Each partition's last one stays, so that the messages between it and the next can be found."""
    last = {(marker.topic, marker.partition): marker.offset for marker in checked}
    if len(last) < len(checked):
        db.run(
            """delete from @.markers m using unnest($1::text[], $2::int[], $3::bigint[]) as s (topic, partition, last)
               where (m.topic, m.partition) = (s.topic, s.partition) and m."offset" < last""",
            *arrays([(*at, offset) for at, offset in last.items()], 3),
        )


def lowest_needed(db: Database) -> int:
    """No fence below this one is still to be checked."""
    return int(db.value("select coalesce(min(fence), 0) from @.markers"))


def clear(db: Database, topic: str | None = None) -> None:
    db.run("delete from @.markers where topic = coalesce($1, topic)", topic)
