"""A point in the source's history that the target is known to have passed."""

import contextlib
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime, timedelta

from tieout.config import Config
from tieout.kafka.cluster import Cluster
from tieout.model.errors import Outage, TieoutError
from tieout.model.messages import Partition
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.store import beats, progress, state
from tieout.store.registry import Replica

CLOCK_ALLOWANCE = timedelta(seconds=2)  # how far a publisher's clock may be ahead of a subscriber's
_STALL_SECONDS = 120
_CHECK_SECONDS = 3
_CONSUMING = "consuming"


class NotPassed(TieoutError):
    """The fence was not passed, and more waiting is unlikely to help."""


def announce_consumer(target: Database) -> None:
    """For as long as this connection lasts, fences know that someone is there to pass them."""
    target.run("select pg_advisory_lock_shared(hashtextextended($1, 0))", f"{target.schema} {_CONSUMING}")


def consumers(target: Database) -> int:
    return int(
        target.value(
            """select count(distinct pid) from pg_locks, hashtextextended($1, 0) as key
               where locktype = 'advisory' and (classid::bigint << 32 | objid::bigint) = key and objsubid = 1
                 and database = (select oid from pg_database where datname = current_database())""",
            f"{target.schema} {_CONSUMING}",
        )
    )


def ends_of(config: Config, topics: Collection[str]) -> dict[Partition, int]:
    if not topics:
        return {}
    cluster = Cluster(config)
    return cluster.ends(cluster.topics(topics).values())


def wait(
    direction: Direction,
    target: Database,
    number: int | None,
    stop: threading.Event | None = None,
    *,
    subscriptions: bool = False,
    ends: Mapping[Partition, int] | None = None,
    expect_consumer: bool = False,
) -> None:
    """Return when the pipeline's own topics have passed fence `number`.

    A subscriber cannot write markers, so with `subscriptions` this also waits for a heartbeat stamped after now.
    Someone else's topic has no markers at all, only `ends` to reach.
    `expect_consumer` is for a caller that runs one, which may be reconnecting.
    """
    stop = stop or threading.Event()
    stamp = datetime.now(UTC) + CLOCK_ALLOWANCE
    moved_at = checked_at = time.monotonic()
    marked, ends = direction.marked_topics(target), ends or {}
    pause, seen = 0.002, None
    while True:
        rows = progress.read(target)
        behind = [row for row in rows if row.topic in marked and number and row.fence < number]
        behind += [row for row in rows if row.next_offset < ends.get((row.topic, row.partition), 0)]
        if subscriptions:
            subscribed = [row for row in rows if row.topic in direction.config.subscribed_topics]
            behind += [row for row in subscribed if not row.fence_at or row.fence_at < stamp]
        if rows and not behind:
            return
        if seen is None and not (expect_consumer or consumers(target)):
            _diagnose(direction, target, 0, expect_consumer)
        now, position = time.monotonic(), [row.next_offset for row in behind]
        if position != seen:
            seen, moved_at = position, now
        elif now - max(moved_at, checked_at) > _CHECK_SECONDS:
            checked_at = now
            _diagnose(direction, target, now - moved_at, expect_consumer)
        if stop.wait(pause):
            raise NotPassed("It was stopped before the stream had caught up.")
        pause = min(pause * 1.3, 0.1)


def catch_up(
    direction: Direction,
    source: Database,
    target: Database,
    replicas: Sequence[Replica],
    stop: threading.Event | None = None,
    *,
    flush: bool = True,
    expect_consumer: bool = False,
) -> None:
    """Return when all that the sources of these tables have now is applied or held, whatever brings each.

    Without `flush`, it is enough that what has been sent already is.
    """
    stop, number, unmarked = stop or threading.Event(), None, set[str]()
    for capture, its in direction.by_capture(replicas):
        if flush:
            capture.flush(target, its, stop)
        if capture.has_markers:
            number = number or beats.fence(source)
        else:
            unmarked.update(direction.topic_of(replica.spec) for replica in its)
    wait(direction, target, number, stop, ends=ends_of(direction.config, unmarked), expect_consumer=expect_consumer)


def _diagnose(direction: Direction, target: Database, stalled: float, expect_consumer: bool) -> None:
    state.require_running(target)
    if not (expect_consumer or consumers(target)):
        raise NotPassed("No consumer is running, so the stream cannot catch up. Start one with: tieout run")
    for capture in direction.captures:
        with contextlib.suppress(Outage):  # Connect may be restarting
            if trouble := capture.why_stalled():
                raise NotPassed(trouble)
    if stalled > _STALL_SECONDS and not progress.is_being_written(target):
        raise NotPassed(f"The stream has not moved for {_STALL_SECONDS} s. Find out why with: tieout doctor")
