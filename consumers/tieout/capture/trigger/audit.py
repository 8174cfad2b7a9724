"""Checks that what the source's outbox and changelog hold has reached the target, and delivers what has not.

The stream can lose messages without a sound: a slot that was made again, offsets ahead of the log. This is what
notices, and only rows that it has accounted for are ever pruned.
"""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from uuid import UUID

import psycopg
from msgspec import Struct, field

from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.whole import PART_BYTES, Whole
from tieout.config import Config
from tieout.config.kinds import TriggerSettings
from tieout.kafka.records import decode
from tieout.model.messages import StoredRecord, table_stream
from tieout.pg.db import Database
from tieout.pg.snapshots import Snapshot
from tieout.pg.spool import paged
from tieout.pipeline.direction import Direction
from tieout.store import accounts, changelog, held, inbox, outbox, receipts, registry, state
from tieout.store.registry import Replica

log = logging.getLogger(__name__)

_MESSAGES_PER_BATCH = 50  # Each may be as large as Kafka allows.
_MOST_MISSING = 500_000  # One audit lists no more than this. The next finds the rest.


class Missing(Struct):
    events: list[tuple[int, UUID]] = field(default_factory=list)  # seq and id
    changes: list[tuple[int, int, str]] = field(default_factory=list)  # version, xid and table
    unchecked: set[str] = field(default_factory=set)  # tables with a key that their ledger cannot be asked for

    def __len__(self) -> int:
        return len(self.events) + len(self.changes)


def find(
    config: Config,
    source: Database,
    target: Database,
    seen: Snapshot,
    *,
    whole_outbox: bool = False,
    most: int = _MOST_MISSING,
) -> Missing:
    """What had committed at `seen` and is neither handled nor held. The caller has passed a fence since."""
    since, missing = state.read(target).audited, Missing()
    for page in outbox.owed(source, config, 0 if whole_outbox else since, seen):
        lacking = inbox.lacks(target, [event_id for _, _, event_id in page])
        missing.events += [(seq, event_id) for _, seq, event_id in page if event_id in lacking]
        if len(missing.events) > most:
            break
    replicas = {
        name: replica
        for name, replica in registry.read(target).items()
        if isinstance(replica.spec.settings, TriggerSettings)
    }
    handled = [name for name, replica in replicas.items() if replica.handled]
    for changes in changelog.changes(source, since, seen, handled, partial(receipts.between, target)):
        if replica := replicas.get(changes.table):
            try:
                missing.changes += _missing_changes(target, replica, changes)
            except psycopg.DataError:
                if replica.handled:  # no comparison makes up for what a handler has missed
                    raise
                missing.unchecked.add(replica.name)
        if len(missing.changes) > most:
            break
    return missing


def _missing_changes(target: Database, replica: Replica, page: changelog.ChangePage) -> set[tuple[int, int, str]]:
    if not (suspects := replica.ledger.not_plainly_applied(target, page)):
        return set()
    # A key's last change stands for the rest, except where it matters who changed what.
    each = [(key, (version, xid)) for xid, version, _, key, _ in suspects]
    lost = set(_lost(target, replica, each if replica.spec.settings.owners else dict(each).items()))
    return lost.union(_unhandled(target, replica, suspects))


def _unhandled(
    target: Database, replica: Replica, changes: list[tuple[int, int, str, str, str]]
) -> list[tuple[int, int, str]]:
    """A later change makes up for a lost one in the replica, but not to a handler."""
    if not replica.handled:
        return []
    rows = {
        UUID(id): (version, xid, name)
        for xid, version, name, key, id in changes
        if changelog.row_key(name, key) and version > replica.load_version
    }
    lacking = inbox.lacks(target, list(rows))
    lacking -= held.known_ids(target, list(lacking)) if lacking else set()
    return [rows[event_id] for event_id in inbox.lacks(target, list(lacking))]  # again: one may just have been released


def _lost(
    target: Database, replica: Replica, latest: Iterable[tuple[str, tuple[int, int]]]
) -> Iterator[tuple[int, int, str]]:
    keyed = [(changelog.row_key(replica.name, key), place) for key, place in latest if place[0] > replica.floor]
    rows = [(key, place) for key, place in keyed if key and len(key) == len(replica.key_types)]
    versions = replica.ledger.versions(target, [key for key, _ in rows])
    behind = [row for row, version in zip(rows, versions, strict=True) if version is None or version < row[1][0]]
    behind += [(key, place) for key, place in keyed if key == ()]  # a TRUNCATE above the floor
    if behind:
        covered = held.covered(target, table_stream(replica.name), [key for key, _ in behind])
        # A release or a TRUNCATE may have come between those two looks.
        again = dict(
            zip(
                (key for key, _ in behind if key),
                replica.ledger.versions(target, [key for key, _ in behind if key]),
                strict=True,
            )
        )
        floor = registry.read(target, removed=True)[replica.name].floor
        for (key, (version, xid)), known in zip(behind, covered, strict=True):
            if version > max(known, floor, again.get(key) or -1):
                yield version, xid, replica.name


def deliver(config: Config, source: Database, applier: Applier, missing: Missing) -> None:
    """Apply missing messages from the source's own tables, in the order they were written."""

    places = [(xid, version) for version, xid, _ in missing.changes]

    def pages() -> Iterator[list[StoredRecord]]:
        records = changelog.change_records(source, config, places)
        return paged(records, _MESSAGES_PER_BATCH, lambda record: len(record.value() or b""), PART_BYTES)

    def apply(batch: Batch) -> None:
        applier.transact("heal", lambda tx: applier.write_parts(tx, batch, partial(changelog.oversize, source)))

    if places:  # in one transaction, so that no reader sees half of one of the source's
        apply(Batch([Whole([], earlier=pages, tables={table for _, _, table in missing.changes})]))
    events = [event_id for _, event_id in sorted(missing.events)]
    for start in range(0, len(events), _MESSAGES_PER_BATCH):
        apply(Batch(decode(outbox.records(source, config, events[start : start + _MESSAGES_PER_BATCH]))))


def record(config: Config, source: Database, target: Database, seen: Snapshot, missing: Missing) -> None:
    for name in missing.unchecked:
        registry.mark_unverified(target, name, "some of its changes have keys that could not be audited")
    state.record_audit(target, seen, len(missing))
    receipts.prune(target)
    accounts.update(source, config, accounted=state.read(target).audited)


def mend(config: Config, source: Database, applier: Applier, target: Database, seen: Snapshot) -> Iterator[Missing]:
    """Deliver until nothing is missing, or nothing more can be done. Yields each lot before it delivers it."""
    last = None
    while (missing := find(config, source, target, seen, whole_outbox=True)) and missing != last:
        yield missing
        deliver(config, source, applier, missing)
        last = missing
    record(config, source, target, seen, missing)


def audit(direction: Direction, source: Database, target: Database, seen: Snapshot) -> None:
    """A lost change is delivered at once: versions keep it in order. What has a handler waits for a person."""
    config, whole = direction.config, bool(state.read(target).missing)
    missing = find(config, source, target, seen, whole_outbox=whole)
    handled = {name for name, replica in registry.read(target).items() if replica.handled} if missing.changes else ()
    if changes := [change for change in missing.changes if change[2] not in handled]:
        log.warning("%s changes never came through Kafka, and are being read from the changelog", f"{len(changes):,}")
        record(config, source, target, seen, missing)
        with Applier(direction) as applier:
            deliver(config, source, applier, Missing([], changes))
        missing = find(config, source, target, seen, whole_outbox=whole)
    record(config, source, target, seen, missing)
