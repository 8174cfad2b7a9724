"""Writes into a table that has writers, triggers and foreign keys of its own."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tieout.apply.projection import Projection, Statements, rows_differ, silenced
from tieout.model.errors import Referenced
from tieout.pg import reactions
from tieout.pg.db import Database, quote
from tieout.store.registry import Replica


class TwoWayProjection(Projection):
    skips_unchanged_rows = True

    def __init__(self, replica: Replica, *, as_a_person: bool = False) -> None:
        """What is written `as_a_person` is captured and sent back, like any edit."""
        super().__init__(replica)
        self.heeds_triggers = as_a_person or replica.loaded or not self.table.target.has_foreign_keys
        self._as_a_person = as_a_person
        self._deferred_triggers: list[str] | None = None

    @contextlib.contextmanager
    def _as_replica(self, db: Database) -> Iterator[None]:
        with super()._as_replica(db):
            if not self._as_a_person:  # by which the other direction's capture knows these writes for ours
                db.run("select set_config('tieout.origin', $1, true)", db.schema)
            yield
            if not self._as_a_person:
                self._fire_deferred(db)
                db.run("set local tieout.origin = ''")

    def _swap(self, db: Database, statements: Statements) -> str | None:
        """Only the unique values move this way. The rest is an UPDATE."""
        unique = set(reactions.swappable_columns(db, self._target)) - set(self.table.target_key)
        names = [name for name in statements.written if name in unique]
        return self._rewrite(statements.rows, names, rows_differ(names)) if names else None

    def _reinsert(self, db: Database, statement: str, parameters: list[str]) -> None:
        """Nothing may take it for a real DELETE."""
        with silenced(db, self.has_triggers and self.heeds_triggers):
            # An UPDATE that waits for a row skips it if it is deleted, so the table's writers must wait outside.
            # A trial comes first, which spares them the lock when the statement would fail or do nothing.
            db.run("savepoint trial")
            needed = db.run(statement, *parameters).rowcount
            db.run("rollback to trial; release trial")
            if needed:
                db.run(f"set local lock_timeout = '500ms'; lock table {self._target} in exclusive mode")
                db.run(statement, *parameters)

    def _refuse_cascade(self, db: Database, keys: str, *parameters: Any) -> None:
        if not (self.has_triggers and self.heeds_triggers and self.table.settings.makes_rows):
            return
        rows = f"select from {self._target} t join ({keys}) s on {self._same_key}"
        for child, refers in reactions.cascades(db, self._target):
            db.run(f"select count(*) from ({rows} for update of t) as locked", *parameters)  # so none gains a child
            if db.value(f"select exists ({rows} where exists (select from {child} child where {refers}))", *parameters):
                raise Referenced(
                    f"Rows of {child} refer to a row that must leave {self.table.target}, and its foreign key would "
                    "change them too. Move or delete them first"
                )

    def refuse_losing_own(self, db: Database, keys: Sequence[Sequence[str]]) -> None:
        """Raise if one of these rows has a value that only this side knows, since its new key would not get it."""
        own = [c.name for c in self.table.target.columns if c.name not in self.table.mapping and not c.generated]
        if not (keys and own and self.table.settings.makes_rows):
            return
        unset = reactions.fixed_defaults(db, self._target)
        for name in own:
            value = f"t.{quote(name)}::text"
            if any(self.look(db, keys, f"{value} <> {unset[name]}::text" if name in unset else f"{value} is not null")):
                raise Referenced(
                    f"A row whose key has changed must leave {self.table.target}, and its value of {name} would be "
                    "lost. Copy that to the row with the new key, and clear it or delete this row"
                )

    def _fire_deferred(self, db: Database) -> None:
        """At the commit, what these triggers write could no longer be told from a person's edit."""
        if self._deferred_triggers is None:
            self._deferred_triggers = reactions.deferred_triggers(db, self._target)
        if names := ", ".join(self._deferred_triggers):
            db.run(f"set constraints {names} immediate; set constraints {names} deferred")
