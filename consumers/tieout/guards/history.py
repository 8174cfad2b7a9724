"""Notices a source that has been put back in time, however far its counters have run on since.

The source keeps a row in `beats` for each fence, and the target a row for each marker that Kafka brought it. A marker
that the source does not remember comes from a history that it has lost.
"""

import itertools
from datetime import datetime

from tieout.config import Config
from tieout.guards import identity
from tieout.kafka import sample
from tieout.kafka.records import decode
from tieout.model.messages import RawEvent, Unreadable
from tieout.model.retry import wait_until
from tieout.pg.db import Database
from tieout.store import beats, changelog, installation, markers, outbox, progress, state
from tieout.store.markers import Marker

_COMMIT_SECONDS = 3  # the log can be read a moment before other sessions see the commit


def is_lost(config: Config, source: Database, target: Database) -> bool:
    """Whether the target has applied messages that the source no longer has. Writes nothing."""
    return not _remembered(config, source, markers.oldest(target))


def settle(config: Config, source: Database, target: Database) -> None:
    """Drop the markers that the source remembers, so that they need not be checked again."""
    if _remembered(config, source, seen := markers.oldest(target)):
        markers.forget(target, seen)


def _remembered(config: Config, source: Database, seen: list[Marker]) -> bool:
    starts: dict[int, datetime | None] = {}  # by fence, when the server had started

    def all_known() -> bool:
        starts.update(beats.server_starts(source, {(marker.fence, marker.at) for marker in seen}))
        return None not in starts.values()

    if seen and not wait_until(all_known, _COMMIT_SECONDS, 0.2):
        return False
    # A source that went back by less than a heartbeat has lost no marker. But it has been restarted.
    for before, after in itertools.pairwise(seen):
        was, now = starts.get(before.fence), starts.get(after.fence)
        in_a_row = (before.topic, before.partition) == (after.topic, after.partition)
        if in_a_row and was and now and was < now and not _has_last_message(config, source, before, after.offset, now):
            return False
    return True


def _has_last_message(config: Config, source: Database, marker: Marker, end: int, restart: datetime) -> bool:
    """Whether the source has the last message that it wrote between a marker and its restart."""
    last = None
    for records in sample.read(config, {(marker.topic, marker.partition): range(marker.offset + 1, end)}):
        sent = [m for m in decode(records) if not isinstance(m, Unreadable) and m.event_id and m.kind != "marker"]
        if not (earlier := [message for message in sent if message.at and message.at < restart]) and sent:
            break
        last = earlier[-1] if earlier else last
    return last is None or (outbox.has if isinstance(last, RawEvent) else changelog.has)(source, last.event_id)


def forget(source: Database, target: Database) -> None:
    """Go on from the source as it is. Markers from before now may still be in Kafka, and prove nothing."""
    beats.forget(source)
    markers.clear(target)


def why_rewound(config: Config, source: Database, target: Database) -> str | None:
    """Why the source cannot have the history that the target has followed, if it cannot."""
    known = state.read(target).source
    rows = [row for row in progress.read(target) if row.topic in config.own_topics]  # read before the source is
    health = installation.health(source)
    if health is None:
        return f"The {source.side} has lost this pipeline's changelog and triggers."
    if (known and known != health.identity) or identity.is_replaced(config, source, target):
        return f"The {source.side} has been restored, promoted or replaced."
    if any(row.version > health.version or row.fence > health.fence for row in rows) or is_lost(config, source, target):
        return f"The {source.side} has gone back in time, as after a restore, so new changes would lose to old ones."
    return None
