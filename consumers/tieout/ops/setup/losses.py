"""What a teardown would destroy, or leave undelivered."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator

import psycopg

from tieout.capture.trigger import audit, published
from tieout.config import Config
from tieout.kafka import sample
from tieout.kafka.cluster import Cluster
from tieout.model.errors import counted
from tieout.pg.db import Database, source_of, target_of
from tieout.pg.snapshots import Snapshot, take_snapshot
from tieout.store import conflicts, held, outbox, processes, queue, registry, state


def of(config: Config, skip: Collection[str]) -> str:
    """In words, for the person who must decide. Empty if there is nothing."""
    counts: Counter[str] = Counter()
    with state_of(config) as target:
        if target:
            counts += _in_target(target)
        if config.installs:
            with source_of(config) as source:
                missing = _undelivered(config, source, target, take_snapshot(source))
            counts += Counter({"undelivered event": len(missing.events), "undelivered change": len(missing.changes)})
    found = [counted(count, what) for what, count in counts.items()]
    if config.installs and "topics" not in skip:
        found += [f"{counted(count, 'event')} that {group} has not read" for group, count in _unread(config).items()]
    return ", ".join(found)


def delivered_below(config: Config, source: Database) -> int:
    """Every event of a transaction below this one has been delivered."""
    with state_of(config) as target:
        missing = _undelivered(config, source, target, seen := take_snapshot(source))
    return outbox.first_xid(source, [event_id for _, event_id in missing.events], seen.xmin)


@contextlib.contextmanager
def state_of(config: Config) -> Iterator[Database | None]:
    """The target, if it has our tables. Those of an older format are seen as they would be after an upgrade."""
    if config.target is None:
        yield None
        return
    with target_of(config) as target, target.transaction():
        if target.exists():
            state.migrate(target)
        yield target if target.exists() else None
        raise psycopg.Rollback


def _in_target(target: Database) -> Counter[str]:
    counts: Counter[str] = Counter()
    for group in held.groups(target):
        counts["dead letter" if group.state == "dead" else "held message"] += group.count
    counts["queued sink call"] = sum(backlog.calls for backlog in queue.backlogs(target))
    counts["open conflict"] = sum(tally.count for tally in conflicts.counts(target))
    counts["unfinished process run"] = sum(processes.counts(target).values())
    return counts


def _undelivered(config: Config, source: Database, target: Database | None, seen: Snapshot) -> audit.Missing:
    """A plain change is no loss, since the source has the row. One that a handler or another writer is owed is."""
    if not source.exists():
        return audit.Missing()
    if target:
        missing = audit.find(config, source, target, seen, whole_outbox=True)
        owed = {name for name, table in registry.read(target).items() if table.handled or table.spec.settings.owners}
        return audit.Missing(missing.events, [change for change in missing.changes if change[2] in owed])
    events = (published.unaccounted if config.target else published.lacking)(config, source, seen)
    return audit.Missing([(seq, id) for id, seq in events.items()])


def _unread(config: Config) -> dict[str, int]:
    """By consumer group, the events that subscribers have yet to read from our topic."""
    cluster = Cluster(config)
    ends = cluster.ends(cluster.topics([config.events_topic]).values())
    counts = {
        group: sum(len(published.event_ids(records)) for records in sample.read(config, spans))
        for group, spans in cluster.unread(ends).items()
    }
    return {group: count for group, count in counts.items() if count}
