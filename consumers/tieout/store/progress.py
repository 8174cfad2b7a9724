"""How far the target has got in each partition."""

import logging
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import cast

import msgspec
import psycopg

from tieout.model.errors import Outage
from tieout.model.messages import Partition
from tieout.pg.arrays import arrays
from tieout.pg.db import Database
from tieout.store import markers

log = logging.getLogger(__name__)


class Progress(msgspec.Struct):
    topic: str
    partition: int
    topic_id: str
    next_offset: int
    fence: int
    fence_at: datetime | None
    version: int
    reached_at: datetime | None
    position: int


class Step(msgspec.Struct):
    """What one batch covers of one partition."""

    topic: str
    partition: int
    start: int
    end: int
    fence: int = 0
    fence_at: datetime | None = None
    version: int = 0
    reached_at: datetime | None = None
    position: int = 0


class Moved(Outage):
    """The target is not where the batch starts: another consumer got there, or the target was restored."""


def read(db: Database) -> list[Progress]:
    return db.structs(Progress, "select * from @.progress order by topic, partition")


def begin(db: Database, topic: str, topic_id: str, offsets: dict[int, int]) -> None:
    """Start following a topic at these offsets, unless it is followed already."""
    db.run(
        """insert into @.progress (topic, topic_id, partition, next_offset)
           select $1, $2, unnest($3::int[]), unnest($4::bigint[]) on conflict do nothing""",
        topic,
        topic_id,
        list(offsets),
        list(offsets.values()),
    )


def forget(db: Database, topic: str) -> None:
    db.run("delete from @.progress where topic = $1", topic)
    markers.clear(db, topic)


def move(db: Database, at: Partition, offset: int) -> None:
    db.run("update @.progress set next_offset = $3 where (topic, partition) = ($1, $2)", *at, offset)


def advance(db: Database, steps: Sequence[Step]) -> None:
    """Lock these partitions for the transaction, and move them on only if each stands where its step starts."""
    moved = db.run(
        """update @.progress p
           set next_offset = s.finish, fence = greatest(p.fence, s.fence), fence_at = greatest(p.fence_at, s.fence_at),
               version = greatest(p.version, s.version), position = greatest(p.position, s.position),
               reached_at = greatest(coalesce(s.reached_at, p.reached_at),
                                     case when p.topic like '%.changes' then p.reached_at end)
           from unnest($1::text[], $2::int[], $3::bigint[], $4::bigint[], $5::bigint[], $6::timestamptz[],
                       $7::bigint[], $8::timestamptz[], $9::bigint[])
                as s (topic, partition, start, finish, fence, fence_at, version, reached_at, position)
           where (p.topic, p.partition, p.next_offset) = (s.topic, s.partition, s.start)""",
        *arrays([msgspec.structs.astuple(step) for step in steps], 9),
    )
    if moved.rowcount != len(steps):
        raise Moved("The target's progress is not where this batch starts, so reading resumes from the target's")


def take_over(db: Database, partitions: Iterable[Partition]) -> list[Progress]:
    """Read the progress of partitions that are now ours, once no former owner is still writing to them.

    A frozen consumer would keep its lock for ever. Ending its session is always safe: its batch rolls back.
    """
    ours = "(topic, partition) in (select unnest($1::text[]), unnest($2::int[]))"
    wanted = arrays(list(partitions), 2)
    try:
        with db.transaction():
            db.run("set local lock_timeout = '5s'")
            db.run(f"select from @.progress where {ours} for update", *wanted)
    except psycopg.errors.LockNotAvailable:
        log.warning("Ending the session of a consumer that has lost its partitions and still locks them")
        db.run(
            f"""select pg_terminate_backend(pid) from pg_stat_activity
                where application_name = current_setting('application_name')
                  and backend_xid in (select xmax from @.progress where {ours})""",
            *wanted,
        )
        raise
    return read(db)


def is_being_written(db: Database) -> bool:
    """Whether a batch is still at work, as one with a very large transaction is for minutes."""
    select = """select exists (select from pg_stat_activity where backend_xid in (select xmax from @.progress)
                                                              and query_start > now() - interval '30 s')"""
    return bool(db.value(select))


def forget_positions(db: Database) -> None:
    """For a source whose log has begun anew."""
    db.run("update @.progress set position = 0")


def source_time(db: Database) -> datetime | None:
    """Where the replicas stand, by the source's clock."""
    return cast(datetime | None, db.value("select @.source_time()"))


def reached(db: Database) -> datetime | None:
    """How far the target has got in all its topics, by the source's clock."""
    return cast(datetime | None, db.value("select coalesce(min(fence_at), max(reached_at)) from @.progress"))
