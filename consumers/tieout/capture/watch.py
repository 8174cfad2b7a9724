"""Notices what happens to the source and sends no message: a restore, a lost slot, a changed table."""

import logging
from collections.abc import Iterator

from tieout.apply.applier import report_new_columns
from tieout.capture import declared
from tieout.capture.log import publication
from tieout.config import Config
from tieout.guards import history, identity
from tieout.model.errors import ConfigError, Drift, Gap
from tieout.model.messages import table_stream
from tieout.model.tables import Settings, Table
from tieout.pg import catalog, mapping
from tieout.pg.catalog import Relation
from tieout.pg.db import Database
from tieout.pipeline import fence
from tieout.pipeline.inputs import HEAL
from tieout.store import installation, progress, registry, state
from tieout.store.installation import Captured
from tieout.store.registry import Replica

log = logging.getLogger(__name__)


def rewound(config: Config, source: Database, target: Database) -> str | None:
    """Why the source cannot have the history that the target has followed, if it cannot."""
    known = state.read(target).source
    rows = [row for row in progress.read(target) if row.topic in config.own_topics]  # first: the source moves on
    health = installation.health(source)
    if health is None:
        return "The source has lost this pipeline's changelog and triggers."
    if (known and known != health.identity) or identity.is_replaced(config, source, target):
        return "The source has been restored, promoted or replaced."
    if any(row.version > health.version or row.fence > health.fence for row in rows) or history.is_lost(
        config, source, target
    ):
        return "The source has gone back in time, as after a restore, so new changes would lose to old ones."
    return None


def check_source(config: Config, source: Database, target: Database) -> None:
    """Raise Gap unless the stream can carry on from where it is."""
    if reason := rewound(config, source, target):
        raise Gap(f"{reason} First check that source.dsn is right. {HEAL}")
    logged = registry.marked_topics(target, config) != config.own_topics
    for slot in () if config.relays else (config.slot, config.wal_slot)[: 1 + logged]:
        if (status := installation.slot_status(source, slot)) in (None, "lost"):
            fate = "has been dropped" if status is None else "was invalidated, having held too much WAL"
            raise Gap(f"The replication slot {fate}, so changes are not being streamed. {HEAL}")


def unseen_changes(source: Database, target: Database) -> Iterator[str]:
    """What is wrong with the source's tables, or has changed in them since `check_tables` last ran. Writes nothing."""
    known, halted = installation.captured(source), {halt.stream for halt in state.halts(target)}
    for replica in registry.read(target).values():
        name, triggers = replica.name, installation.capture_of(source, replica.spec, known)
        if table_stream(name) in halted or replica.cut_at or not replica.spec.settings.is_captured:
            continue
        if not (triggers and triggers.firing):
            yield (
                f"The capture of {name} is disabled or gone, so its changes are missed. Restore it with: tieout setup"
            )
        elif triggers.storage != replica.storage and not replica.unverified_because and not fence.consumers(target):
            yield f"{name} has changed in the source in a way that fires no trigger. Run: tieout reconcile --repair"


def check_tables(source: Database, target: Database, sound: dict[str, object] | None = None) -> None:
    """Follow each change of columns that is safe to follow, and halt a table whose replica would go wrong.

    A caller that asks again and again keeps `sound`: how each table stood when it was last found so.
    """
    known, sound = installation.captured(source), {} if sound is None else sound
    # One that is not captured yet, set-up is still at work on.
    replicas = [r for r in registry.read(target).values() if r.is_applied and r.spec.source.origin == "catalog"]
    digests = (
        catalog.digests(source, [r.spec.source for r in replicas]),
        catalog.digests(target, [r.spec.target for r in replicas]),
    )
    for replica, *now in zip(replicas, *digests, strict=True):
        stream = table_stream(replica.name)
        try:
            unchanged = sound.get(replica.name) == (replica.revision, now)
            table = replica.spec if unchanged else _replan(source, target, replica, known)
            sound[replica.name] = (replica.revision, now)
        except (Drift, ConfigError) as drift:
            if not any(halt.stream == stream for halt in state.halts(target)):
                log.error("Halted %s: %s", stream, drift)
            state.halt(target, stream, str(drift))
            continue
        if table != replica.spec:
            if added := [name for name in table.unmapped if name not in replica.spec.unmapped]:
                report_new_columns(table.name, added)
            with target.transaction():
                registry.lock(target, [table.name], [table.name])
                if (
                    registry.read(target).get(table.name, replica).revision == replica.revision
                ):  # or set-up got in first
                    registry.save(target, table, replica)
                    state.lift(target, stream)
        if table.settings.is_captured:
            triggers = installation.capture_of(source, table, known)
            registry.note_storage(target, replica, triggers.storage if triggers else None)


def _replan(source: Database, target: Database, replica: Replica, known: list[Captured]) -> Table:
    old = replica.spec
    relation = declared.locate(source, old, known)
    if old.settings.kind == "wal":
        for problem in unloggable(old.name, old.settings, relation):
            raise Drift(problem)
    if declared.replan(target, old, relation, old.shaped_at) == old:
        return old
    return declared.replan(target, old, relation, installation.shaped_now(source, old.settings))


def unloggable(name: str, settings: Settings, relation: Relation) -> Iterator[str]:
    """Why a table cannot be read from the log exactly."""
    from tieout.capture.debezium.postgres import unsupported

    shape, key = mapping.source_side(name, settings, relation)
    primary = next((unique.columns for unique in relation.unique_keys if unique.primary), ())
    if set(key) != set(primary) or not relation.logs_key:
        yield (
            f'capture = "wal" needs {name} keyed by its primary key, with REPLICA IDENTITY DEFAULT or FULL. '
            "Use triggers."
        )
    for column in shape.columns:
        if reason := unsupported(column):
            yield f'capture = "wal" cannot copy {name}.{column.name} exactly: {reason}. Exclude it, or use triggers.'


def stand_aside(config: Config, source: Database, target: Database) -> None:
    """Let go of each table whose writes fail because we publish it, and then halt it: the target may be away."""
    for table, what in list(publication.stand_aside(source, config.wal_slot)):
        log.error("%s", what)
        for replica in registry.read(target).values():
            if (replica.spec.source.schema, replica.spec.source.name) == table:
                state.halt(target, table_stream(replica.name), what)
