"""Notices what anyone but tieout does to a replica, and records it as touches. It needs only the target.

Triggers note each written key. The catalog shows what fires no trigger. Where we may not add one, the server's count of
writes is held against our own.
"""

import contextlib
from collections.abc import Iterator
from typing import Literal

import psycopg
from msgspec import Struct

from tieout.model.messages import table_stream
from tieout.model.problems import Findings
from tieout.model.retry import is_outage
from tieout.pg import fingerprints as catalog_prints
from tieout.pg.db import Database
from tieout.pg.fingerprints import Fingerprint
from tieout.store import ddl, fingerprints, registry, state, touches, watch_triggers, write_counts
from tieout.store.registry import Replica
from tieout.store.touches import Action

_NO_WAITING = "set local lock_timeout = '200ms';"  # the table's other users queue behind us for this long at most


class Sight(Struct):
    """One replica, as it is now."""

    replica: Replica
    fingerprint: Fingerprint | None  # None if it is gone
    means: Literal["triggers", "statistics", "capture"] | None  # by which writes to it are noticed
    recorded: Fingerprint | None
    change: Action | None = None  # that no touch tells of yet


def _replicas(target: Database) -> list[Replica]:
    return [one for one in registry.read(target).values() if one.is_applied and not one.spec.settings.pushes]


def sights(target: Database) -> list[Sight]:
    """It writes nothing."""
    if not (replicas := _replicas(target)):
        return []
    recorded = fingerprints.read(target, "replica")
    wanted = [(r.spec.target, watch_triggers.watched_columns(r.spec), r.spec.target_key) for r in replicas]
    taken = catalog_prints.take(target, wanted, as_source=False)
    found, epoch = [], write_counts.epoch(target)
    for replica, now, triggers in zip(replicas, taken, watch_triggers.inspect(target, replicas), strict=True):
        found.append(sight := Sight(replica, now, None, recorded.get(replica.id)))
        if now is None:
            continue
        now.definitions.append(triggers.interceptors)
        if replica.spec.settings.owners:  # the way back captures the writes to a two-way table
            sight.means = "capture"
        elif triggers.firing and triggers.body == watch_triggers.body(target, replica):
            sight.means, now.definitions = "triggers", now.definitions + triggers.states
        else:
            sight.means, now.definitions = "statistics" if epoch else None, [*now.definitions, epoch or "unwatched"]
        sight.change = now.change_since(sight.recorded) if sight.recorded else None
    unexplained = write_counts.unexplained(target, [sight.replica for sight in found if sight.means == "statistics"])
    for sight in found:
        sight.change = sight.change or ("statistics" if sight.replica.id in unexplained else None)
    return found


def look(target: Database) -> None:
    """Record what has changed since the last look."""
    for sight in sights(target):
        replica, counting = sight.replica, sight.means == "statistics"
        if sight.fingerprint and (sight.change or sight.fingerprint != sight.recorded):
            with target.transaction():
                if sight.change or sight.recorded is None:
                    write_counts.restart(target, replica, counting=counting)
                if sight.change:
                    touches.add(target, replica.id, sight.change)
                    state.retry(target, table_stream(replica.name))
                elif sight.recorded is None and replica.loaded:
                    registry.mark_unverified(target, replica.name, "its replica was not being watched")
                fingerprints.save(target, replica.id, "replica", sight.fingerprint)
        elif counting:
            write_counts.fold(target, replica.id)


def tend(target: Database, *, patient: bool = False) -> list[str]:
    """Have the triggers on just the one-way replicas that we write. Returns what it did."""
    replicas, done = [replica for replica in _replicas(target) if not replica.spec.settings.owners], []
    for table_id in set(watch_triggers.installed_ids(target)) - {replica.id for replica in replicas}:
        with contextlib.suppress(ddl.Locked):
            remove(target, table_id, patient=patient)
    for replica, found in zip(replicas, watch_triggers.inspect(target, replicas), strict=True):
        with _or_go_without():
            if found.astray:
                _run(target, watch_triggers.drop_script(target, replica.id), patient=patient)
            if watch_triggers.body(target, replica) != found.body or found.astray:
                watch_triggers.define(target, replica.id, replica)
            if found.may_install and (found.astray or not found.firing):
                _run(target, watch_triggers.create_script(target, replica), patient=patient)
                done.append(f"watch {replica.spec.target} for writes by others")
    return done


@contextlib.contextmanager
def _or_go_without() -> Iterator[None]:
    """A table that is locked, or where the triggers are refused, is watched by the statistics. Status says so."""
    try:
        yield
    except (ddl.Locked, psycopg.Error) as error:
        if is_outage(error):
            raise


def remove(target: Database, table_id: int, *, patient: bool = True) -> None:
    watch_triggers.define(target, table_id, None)  # so they stop even if the table's lock cannot be had
    touches.forget_all(target, table_id)
    _run(target, watch_triggers.drop_script(target, table_id), patient=patient)


def _run(target: Database, script: str, *, patient: bool) -> None:
    ddl.run_ddl(target, _NO_WAITING + script, patience=10 * patient)


def examine(target: Database) -> Findings:
    """For `tieout doctor`."""
    for sight in sights(target):
        if sight.fingerprint and sight.means in ("statistics", None):
            script = watch_triggers.create_script(target, sight.replica)
            yield (
                "warning",
                f"{sight.replica.spec.target} has no triggers of ours to name who writes it. Have its owner run: "
                f"{script}",
            )
