"""Applies dead letters again, and what waited behind them."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing

import psycopg
from msgspec import Struct

from tieout.apply import release
from tieout.handlers.app import App
from tieout.handlers.runner import applier_for
from tieout.kafka.records import decode
from tieout.model.errors import ConfigError
from tieout.model.messages import Change, held_as
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.store import dead_letters, held, registry
from tieout.store.dead_letters import Selection
from tieout.store.ledger import REPAIRED, Entry, Ledger
from tieout.telemetry import traces

_PAGE = 2000


class Released(Struct):
    letters: int
    still_held: int  # of the letters, and of those that waited behind them


def superseded_among(direction: Direction, db: Database, ids: list[int]) -> list[int]:
    """The changes that a newer one has overtaken, so that replaying them writes nothing."""
    replicas, superseded, others = registry.read(db), [], direction.decoders(registry.read(db).values())
    for start in range(0, len(ids), _PAGE):
        by_table = defaultdict(list)
        for message in decode(dead_letters.records(db, ids[start : start + _PAGE], only_changes=True), others):
            if (
                isinstance(message, Change)
                and message.table in replicas
                and len(message.key) == len(replicas[message.table].key_types)
            ):
                by_table[message.table].append(message)
        for name, changes in by_table.items():
            held.restore_versions(db, changes)
            entries = _entries(db, replicas[name].ledger, changes)
            for change, (version, event_id, _) in zip(changes, entries, strict=True):
                newest = max(replicas[name].floor, version or 0)
                if newest > change.version or (version == change.version and event_id == REPAIRED):
                    superseded.append(held_as(change.record).id)
    return sorted(superseded)


def _entries(db: Database, ledger: Ledger, changes: list[Change]) -> list[Entry]:
    """A letter may be dead because its key does not fit the key's type."""
    try:
        return ledger.entries(db, [change.key for change in changes], images=False)
    except psycopg.DataError:
        return [_entries(db, ledger, [change])[0] for change in changes] if len(changes) > 1 else [(None, None, None)]


def release_letters(
    direction: Direction, app: App, selection: Selection, act: Callable[[Database, list[int]], None]
) -> Released:
    """Act on the letters, then apply what that frees, with the handlers of this process."""
    # Under the lock no consumer, which may have older code, gets to the messages first.
    with (
        applier_for(direction, app) as applier,
        applier.db.locked(release.LOCK),
        closing(traces.tracer(direction.config.name)) as tracer,
    ):
        db = applier.db
        with db.transaction():
            ids = dead_letters.selected(db, selection)
            affected = ids + dead_letters.behind(db, ids)
            if direction.config.handlers is None and held.any_claimed(db):
                raise ConfigError("Held events need their handlers, and tieout.toml names none. Set `handlers`.")
            act(db, ids)
        release.Releaser(applier, tracer, replaying=True).sweep()
        return Released(len(ids), dead_letters.count_held(db, affected))
