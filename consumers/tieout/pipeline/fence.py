"""A point in the source's history that the target is known to have passed."""

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from tieout.config import Config
from tieout.kafka.cluster import Cluster
from tieout.model.errors import Outage, TieoutError
from tieout.model.messages import Partition
from tieout.pg.db import Database
from tieout.store import beats, polls, progress, registry, state
from tieout.store.registry import Replica

CLOCK_ALLOWANCE = timedelta(seconds=2)  # how far a publisher's clock may be ahead of a subscriber's
_STALL_SECONDS = 120
_POLL_SECONDS = 900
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


def foreign_ends(config: Config, topics: list[str]) -> dict[Partition, int]:
    if not topics:
        return {}
    cluster = Cluster(config)
    return cluster.ends(cluster.topics(topics).values())


def wait(
    config: Config,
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
    marked, ends = registry.marked_topics(target, config), ends or {}
    pause, seen = 0.002, None
    while True:
        rows = progress.read(target)
        behind = [row for row in rows if row.topic in marked and number and row.fence < number]
        behind += [row for row in rows if row.next_offset < ends.get((row.topic, row.partition), 0)]
        if subscriptions:
            subscribed = [row for row in rows if row.topic in config.subscribed_topics]
            behind += [row for row in subscribed if not row.fence_at or row.fence_at < stamp]
        if rows and not behind:
            return
        if seen is None and not (expect_consumer or consumers(target)):
            _diagnose(config, target, 0, expect_consumer)
        now, position = time.monotonic(), [row.next_offset for row in behind]
        if position != seen:
            seen, moved_at = position, now
        elif now - max(moved_at, checked_at) > _CHECK_SECONDS:
            checked_at = now
            _diagnose(config, target, now - moved_at, expect_consumer)
        if stop.wait(pause):
            raise NotPassed("It was stopped before the stream had caught up.")
        pause = min(pause * 1.3, 0.1)


def catch_up(
    config: Config,
    source: Database,
    target: Database,
    replicas: Sequence[Replica],
    stop: threading.Event | None = None,
    *,
    poll: bool = True,
) -> None:
    """Return when all that the sources of these tables have now is applied or held, whatever brings each.

    Without `poll`, it is enough that what has been polled already is.
    """
    stop = stop or threading.Event()
    number = beats.fence(source) if any(replica.spec.settings.is_captured for replica in replicas) else None
    topics = [topic for replica in replicas if (topic := replica.spec.settings.topic)]
    if polled := [replica for replica in replicas if replica.spec.settings.kind == "poll"]:
        topics.append(config.polled_topic)
        await_polls(target, polled if poll else [], stop)
    wait(config, target, number, stop, ends=foreign_ends(config, topics))


def await_polls(target: Database, replicas: Sequence[Replica], stop: threading.Event) -> None:
    """Return when a poll of each that began after now has been published."""
    asked = polls.request(target, [replica.id for replica in replicas])
    for replica in replicas:
        seen, moved_at = None, time.monotonic()
        while (poll := polls.read(target).get(replica.id)) and not (poll.tried_at and poll.tried_at >= asked):
            if poll != seen:
                seen, moved_at = poll, time.monotonic()
            if stop.wait(0.01) or not consumers(target):
                raise NotPassed(f"No consumer is running, so {replica.name} is not polled. Start one with: tieout run")
            if time.monotonic() - moved_at > _POLL_SECONDS:
                raise NotPassed(f"A poll of {replica.name} has not moved for {_POLL_SECONDS} s. Check its source.")
        if poll and poll.error:
            raise NotPassed(f"{replica.name} cannot be polled. {poll.error}")


def _diagnose(config: Config, target: Database, stalled: float, expect_consumer: bool) -> None:
    state.require_running(target)
    if not (expect_consumer or consumers(target)):
        raise NotPassed("No consumer is running, so the stream cannot catch up. Start one with: tieout run")
    if config.has_connector:
        from tieout.capture.connector import settings as connector  # slow to load, and a fence seldom gets this far

        try:
            with contextlib.suppress(Outage):  # Connect may be restarting
                connector.require_alive(config)
        except TieoutError as error:
            raise NotPassed(str(error)) from None
    if stalled > _STALL_SECONDS:
        raise NotPassed(f"The stream has not moved for {_STALL_SECONDS} s. Find out why with: tieout doctor")
