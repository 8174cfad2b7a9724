"""Writes by a side that does not own the field: listing them, and a person's decision on each."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Literal
from uuid import uuid4

import msgspec

from tieout.apply.images import Prepared
from tieout.apply.projection import Projection
from tieout.config.kinds import TriggerSettings
from tieout.model.errors import ConfigError, TieoutError, nearest
from tieout.model.messages import NO_IMAGE, Change
from tieout.pg.db import Database, target_of
from tieout.pipeline.direction import Direction
from tieout.reconcile.table import Reconciler
from tieout.store import changelog, conflicts, queue, registry, state
from tieout.store.conflicts import Conflict
from tieout.store.registry import Replica
from tieout.twoway import pushes
from tieout.twoway.projection import TwoWayProjection

Resolution = Literal["restore", "accept", "dismiss"]

_KEYS_AT_ONCE = 500


def _logs(forward: Direction) -> Iterator[tuple[Direction, Database]]:
    """Each direction logs its own source's conflicts in its own target."""
    if forward.config.is_back:
        raise ConfigError("The conflicts of both directions are in one list. Leave out --back.")
    if forward.back is None:
        raise ConfigError("No table has `owners`, so there can be no conflict.")
    for direction in forward.both:
        with target_of(direction.config) as db:
            state.read(db)
            yield direction, db


def lines(forward: Direction, table: str | None = None, *, resolved: bool = False, limit: int = 50) -> list[Conflict]:
    """The open ones, or the resolved, latest first. `table` may be either side's name for it."""
    names = [
        n for name, t in forward.config.tables.items() if table in (name, t.target) for n in (name, t.target or name)
    ]
    if table is not None and not names:
        known = [n for name, t in forward.config.tables.items() if t.owners for n in (name, t.target or name)]
        raise ConfigError(f"No two-way table is called {table!r}.{nearest(table, known)}")
    found = [
        one for way, db in _logs(forward) for one in conflicts.latest(db, way.config.is_back, names, resolved, limit)
    ]
    return sorted(found, key=lambda one: one.at, reverse=True)[:limit]


def conflict(forward: Direction, id: int) -> Conflict:
    return by_ids(forward, [id])[0]


def by_ids(forward: Direction, ids: Sequence[int]) -> list[Conflict]:
    found = []
    for direction, db in _logs(forward):
        found += conflicts.by_ids(db, direction.config.is_back, ids)
    for id in set(ids) - {one.id for one in found}:
        raise ConfigError(f"There is no conflict {id}. See those that there are: tieout conflicts list")
    return found


def resolve(forward: Direction, ids: Sequence[int], how: Resolution, who: str) -> int:
    """Restore the owner's present value on the other side, accept the logged one on the owner's, or only close it."""
    found = by_ids(forward, ids)
    for one in found:
        if one.resolution:
            raise ConfigError(f"Conflict {one.id} is resolved already: {one.resolution}, by {one.resolved_by}.")
    for direction, db in _logs(forward):
        ours = [one for one in found if (one.side == "target") == direction.config.is_back]
        if how == "restore":
            _restore(forward, direction, db, ours)
        with db.transaction():
            if conflicts.close(db, direction.config.is_back, ids, how, who) != len(ours):
                raise TieoutError("Someone else has just resolved one of these. See: tieout conflicts list")
            replicas = registry.read(db)
            for one in ours if how == "accept" else ():
                _accept(direction, db, replicas.get(one.table) or registry.require(db, one.table), one)
    for _, db in _logs(forward) if how != "dismiss" else ():
        for name, replica in registry.read(db).items():
            if any(one.table in (name, replica.spec.name_across) for one in found):
                registry.compare_again(db, name, "a conflict was resolved")
    return len(found)


def _restore(forward: Direction, direction: Direction, db: Database, chosen: list[Conflict]) -> None:
    """It is a repair of those rows, from the owner's side. With a sink, one direction repairs both ways."""
    by_table = defaultdict(list)
    for one in chosen:
        by_table[one.table].append(one)
    for name, group in by_table.items():
        table = registry.require(db, name).spec
        if (polled := table.settings.sink and not table.settings.pushes) and not all(one.field for one in group):
            raise ConfigError(
                "We cannot create or delete that row for you. Do it in the source, and then use --dismiss."
            )
        across = not polled
        mender = next(other for other in forward.both if (other.config.is_back != direction.config.is_back) == across)
        with contextlib.closing(Reconciler(mender, threading.Event())) as reconciler:
            theirs = registry.require(reconciler.target, table.name_across if across else name).spec
            places = [(table.target_key if across else table.key).index(column) for column in theirs.key]
            keys = sorted({tuple(one.key[place] for place in places) for one in group if one.key})
            lots = [keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE)]
            for lot in lots if all(one.key for one in group) else [[]]:  # a TRUNCATE has no key
                if not (verdict := reconciler.mend(theirs.name, lot)).is_good:
                    raise TieoutError(f"The owner's value could not be restored. {verdict.summary}")


def _accept(direction: Direction, db: Database, replica: Replica, one: Conflict) -> None:
    """An ordinary write on the owner's side, which its capture then sends on."""
    table, key = replica.spec, tuple(one.key)
    if one.action == "truncate":
        raise ConfigError("A TRUNCATE is not accepted from here. Run it on the owner's side, and then use --dismiss.")
    values = msgspec.json.decode(one.value or "{}") if one.action != "update" else {one.field: one.value}
    if table.settings.pushes:
        action = "create" if one.action == "insert" else one.action
        queue.add(
            db.beside(direction.config.partner.state_schema),
            table.settings.sink or "",
            [(uuid4(), *pushes.call(table, action, key, values))],
        )
        return
    if one.action != "delete" and Projection(replica).lacks(db, [key])[0] != (one.action == "insert"):
        fate = "has that row already" if one.action == "insert" else "no longer has that row"
        raise ConfigError(f"Conflict {one.id} cannot be accepted: the owner {fate}. Use --restore or --dismiss.")
    image = values | dict(zip(table.key, key, strict=True))
    mapping = {copy: origin for copy, origin in table.mapping.items() if set(table.inputs([copy])) <= image.keys()}
    plain = msgspec.structs.replace(
        replica, spec=msgspec.structs.replace(table, settings=TriggerSettings(), mapping=mapping)
    )
    raw = NO_IMAGE if one.action == "delete" else msgspec.Raw(msgspec.json.encode(image))
    prepared = Prepared(plain, [Change(1, "change", table.name, key, raw=raw)])
    TwoWayProjection(plain, as_a_person=True).write(db, prepared.rows(prepared.changes))


def contended(source: Database, target: Database, back: Database, window: float, skew: float) -> int:
    """How many keys both sides have lately changed within `window` seconds of each other.

    It is only a gauge, so it may go by the clocks. `back` is the target's capture, whose clock is `skew` ahead.
    """
    tables = {name: replica.spec for name, replica in registry.read(target).items() if replica.spec.settings.owners}
    theirs, found = defaultdict(list), set()
    for name, key, at in changelog.recent_edits(back):
        theirs[name, frozenset(key)].append(at - timedelta(seconds=skew))
    for name, key, at in changelog.recent_edits(source) if theirs else ():
        others = theirs.get((tables[name].name_across, frozenset(key)), ()) if name in tables else ()
        if any(abs((at - other).total_seconds()) <= window for other in others):
            found.add((name, key))
    return len(found)
