"""A table whose key has changed. Its ledger is kept by the key, so it gets a new one and is loaded again."""

import contextlib

from tieout.model.errors import ConfigError
from tieout.model.messages import table_stream
from tieout.model.tables import Table
from tieout.pg import mapping
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.store import dead_letters, held, registry, rekeying
from tieout.store.dead_letters import Selection
from tieout.store.registry import Replica


def require_nothing_lost(direction: Direction, target: Database, old: Replica, new: Table) -> None:
    if direction.config.kafka is None:
        return
    if old.spec.settings.owners or new.settings.owners:
        loss = "loading it again would overwrite the edits that are on their way between its two sides"
    elif not direction.capture_of(new.settings).can_load_again:
        loss = "tieout cannot load it again by itself"
    elif old.handled and held.any_of(target, [table_stream(new.name)]):
        loss = "its handler has yet to see the changes that are held"
    else:
        return
    raise ConfigError(
        f"{mapping.key_change(old.spec, new)}, and {loss}. Put the old key back until all has been delivered. "
        "Then, or to give that up: take the table out of tieout.toml, run `tieout setup`, and put it back."
    )


def begin_again(direction: Direction, target: Database, old: Replica, new: Table, version: int) -> None:
    """In the caller's transaction. The load brings all that the held changes, and those below `version`, had."""
    name, stream = new.name, table_stream(new.name)
    held.set_state(target, stream, "dead")
    letters = dead_letters.selected(target, Selection(stream=stream, exact=True))
    dead_letters.discard(target, letters, "tieout setup", "The table is loaded again under a new key")
    load_version = version if direction.capture_of(new.settings).loads_by_scan else 0
    handled = [replica.name for replica in registry.read(target).values() if replica.handled]
    # With version 0 nothing will be loaded: this is a trial, or the pipeline only compares.
    with rekeying.keeping_rows_ours(target, old, new) if version else contextlib.nullcontext():
        registry.remove(target, old)
        registry.save(target, new, registry.by_id(target, old.id), load_version)
    registry.note_truncate(target, name, version)
    registry.note_handled(target, handled)
    source_in_doubt = old.unverified_because and old.cause_known is False
    registry.mark_unverified(target, name, "its key changed", cause_known=not source_in_doubt)
