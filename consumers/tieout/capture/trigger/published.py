"""The audit of a pipeline with no target. It has done its part for an event once its topic has that event."""

import threading
from datetime import UTC, datetime, timedelta
from uuid import UUID

from tieout.config import Config
from tieout.kafka import sample
from tieout.kafka.cluster import Cluster
from tieout.kafka.records import decode
from tieout.model.messages import RawEvent, Record
from tieout.model.retry import wait_until
from tieout.pg.db import Database
from tieout.pg.snapshots import Snapshot, take_snapshot
from tieout.store import accounts, beats, outbox

_CLOCK_ALLOWANCE = timedelta(seconds=10)
_CONFIRM_SECONDS = 150  # two of Connect's default offset flushes


def unaccounted(config: Config, source: Database, seen: Snapshot) -> dict[UUID, int]:
    """The `seq` of each event that had committed at `seen`, and that no audit has found yet."""
    since = accounts.read(source, config).accounted
    return {event_id: seq for page in outbox.owed(source, config, since, seen) for _, seq, event_id in page}


def lacking(config: Config, source: Database, seen: Snapshot) -> dict[UUID, int]:
    """Those of them that the topic does not have."""
    if not (events := unaccounted(config, source, seen)):
        return events
    cluster = Cluster(config)
    topics = cluster.topics([config.events_topic]).values()
    oldest = outbox.oldest(source, accounts.read(source, config).accounted) or datetime.now(UTC)
    recent, ends = cluster.first_since(topics, oldest - _CLOCK_ALLOWANCE), cluster.ends(topics)
    # The rest of the topic is read only if an event is not where its time says, which a wrong clock can cause.
    for spans in ({at: range(recent[at], ends[at]) for at in ends}, {at: range(recent[at]) for at in ends}):
        for records in sample.read(config, spans) if events else ():
            for event_id in event_ids(records):
                events.pop(event_id, None)
    return events


def event_ids(records: list[Record]) -> list[UUID]:
    return [message.event_id for message in decode(records) if isinstance(message, RawEvent)]


def audit(config: Config, source: Database, seen: Snapshot) -> None:
    """For a caller that knows the connector or the relay to have passed `seen`. Only what is found may be pruned."""
    count = len(lacking(config, source, seen))
    accounts.update(source, config, missing=count)
    if not count:
        accounts.update(source, config, accounted=max(seen.xmin, accounts.read(source, config).accounted))


def audit_what_is_sent(config: Config, source: Database, stop: threading.Event) -> None:
    if config.relays:
        audit(config, source, Snapshot(accounts.read(source, config).relay_cursor))
        return
    seen, _ = take_snapshot(source), beats.fence(source)
    passed = "select confirmed_flush_lsn >= $2::text::pg_lsn from pg_replication_slots where slot_name = $1"
    here = source.value("select pg_current_wal_lsn()::text")
    wait_until(lambda: stop.is_set() or source.value(passed, config.slot, here), _CONFIRM_SECONDS, 1)
    if source.value(passed, config.slot, here):
        audit(config, source, seen)
