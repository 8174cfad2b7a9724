"""Writes images into the user's own table."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from tieout.apply.conversions import convert, fitted
from tieout.pg.arrays import arrays, unnest
from tieout.pg.catalog import qualified
from tieout.pg.db import Database, quote, quote_all
from tieout.pg.row_sql import image_of, live
from tieout.store import layouts, touches
from tieout.store.registry import Replica

Columns = tuple[str, ...]


class Rows(msgspec.Struct):
    """Statement parameters for a set of changes."""

    gone: list[str] | None  # the keys of deleted rows
    live: dict[Columns, list[str]]  # by the target columns that their images can fill: the values of their `inputs`
    packed: bool = False  # in place of those values, `live` has the rows' literals in one text


class Statements(msgspec.Struct):
    unwanted: str | None  # finds the keys that `where` leaves out
    rows: str
    written: list[str]
    renumber: str | None
    merge: str
    insert: str
    altered: str  # finds the keys whose rows are not as they were written


class Projection:
    # The source's triggers have run already, and children arrive before their parents. So both triggers and foreign
    # keys are off, as for PostgreSQL's own subscribers.
    heeds_triggers = False
    skips_unchanged_rows = False

    def __init__(self, replica: Replica) -> None:
        self.table = table = replica.spec
        self.has_triggers = table.target.has_triggers  # the applier looks again in each transaction
        self._is_intercepted = False
        self._table_id = replica.id
        self._input_types = replica.input_types  # these make a source column sort and compare as it does in the source
        self._ledger = replica.ledger
        self._target = qualified(table.target)
        self._same_key = " and ".join(f"t.{name} = s.{name}" for name in map(quote, table.target_key))
        self._row = f"select from {self._target} t where {self._same_key}"
        self._statements: dict[tuple[Columns, bool], Statements] = {}
        self._mark, self._unmark = "", ""
        if mark := table.settings.mark_deleted:
            boolean = table.target.column(mark).category == "B"
            self._mark, self._unmark = ("true", "false") if boolean else ("now()", "null")

    def note_triggers(self, has_triggers: bool, interceptors: str) -> None:
        """If one that fires for us can change or drop a row, each write is read back."""
        self.has_triggers = has_triggers
        self._is_intercepted = bool(set(interceptors) & set("AO" if self.heeds_triggers else "AR"))

    def write(self, db: Database, rows: Rows, *, rewrite: bool = False) -> None:
        """With `rewrite`, rows leave the table before any returns, which lets them swap unique values."""
        with self._as_replica(db):
            if rows.gone and self.table.settings.makes_rows:
                self._remove(db, self._keys(), rows.gone)
            for columns, parameters in rows.live.items():
                statements = self._for(columns, packed=rows.packed)
                if statements.unwanted:
                    self._remove(db, statements.unwanted, parameters)
                swap = self._swap(db, statements) if rewrite else None
                for statement in filter(None, (swap, statements.renumber)):
                    self._reinsert(db, statement, parameters)
                db.run(statements.merge, *parameters)
                self._read_back(db, statements.altered, parameters)

    def _remove(self, db: Database, keys: str, parameters: Sequence[Any]) -> None:
        db.run(self._delete(keys), *parameters)
        if self._is_intercepted:
            self._read_back(db, self._keys_where(keys, f"exists ({self._row} and {live(self.table)})"), parameters)

    def _read_back(self, db: Database, altered: str, parameters: Sequence[Any]) -> None:
        if self._is_intercepted:
            touches.add_intercepted(db, self._table_id, altered, parameters)

    def _keys_where(self, rows: str, condition: str) -> str:
        key = ", ".join(f"concat(s.{quote(name)})" for name in self.table.target_key)
        return f"select array[{key}] from ({rows}) s where {condition}"

    def refuse_cascade(self, db: Database, keys: Sequence[Sequence[str]]) -> None:
        """Raise if deleting these rows would change others."""
        if keys:
            self._refuse_cascade(db, self._keys(), *self._ledger.key_arrays(keys))

    def insert(self, db: Database, rows: Rows) -> None:
        """Faster than `write`, for a load, and fails unless every row is new."""
        with self._as_replica(db):
            for columns, parameters in rows.live.items():
                if unwanted := self._for(columns).unwanted:
                    self._remove(db, unwanted, parameters)
                db.run(self._for(columns).insert, *parameters)

    def truncate(self, db: Database, version: int) -> None:
        """Remove every row, and every ledger entry, older than `version`."""
        if not self.table.settings.makes_rows:
            return
        keys = self._key_select([f"concat({key})" for key in self._ledger.keys])
        older = self._ledger.select_older(keys)
        self._refuse_cascade(db, older, version)
        with self._as_replica(db):
            self._remove(db, older, [version])
        self._ledger.remove_older(db, version)

    def lacks(self, db: Database, keys: Sequence[Sequence[str]]) -> list[bool]:
        """For each key, whether the replica has no such row."""
        return [found is None for found in self.look(db, keys, "true")]

    def look(self, db: Database, keys: Sequence[Sequence[str]], expression: str, lock: str = "") -> list[Any]:
        """For each key, an expression over its row `t` in the replica, or None."""
        row = f"select {expression} from (select * from {self._target} t where {self._same_key} limit 1 {lock}) t"
        return db.column(f"select ({row}) from ({self._keys()}) as s", *self._ledger.key_arrays(keys))

    def images(self, db: Database, keys: Sequence[Sequence[str]], names: Sequence[str]) -> list[Any]:
        return self.look(db, keys, image_of(names))

    def _keys(self) -> str:
        width = len(self.table.key)
        return f"select {self._key_select([f'_{n}' for n in range(width)])} from ({_literals(width)}) as literals"

    def check(self, db: Database) -> None:
        """Have PostgreSQL check every statement, on no rows."""
        columns = tuple(self.table.mapping)
        self.write(db, Rows(self._ledger.key_arrays([]), {columns: arrays([], len(self.table.inputs(columns)))}))

    def _as_replica(self, db: Database) -> contextlib.AbstractContextManager[None]:
        return silenced(db, self.has_triggers and not self.heeds_triggers)

    def _swap(self, db: Database, statements: Statements) -> str | None:
        """The statement that lets rows swap unique values."""
        return self._rewrite(statements.rows, statements.written, "true")

    def _reinsert(self, db: Database, statement: str, parameters: list[str]) -> None:
        """Run a statement that deletes rows and inserts them again."""
        db.run(statement, *parameters)

    def _refuse_cascade(self, db: Database, keys: str, *parameters: Any) -> None:
        """With foreign keys off, nothing cascades."""

    def _key_select(self, literals: Sequence[str]) -> str:
        table = self.table
        return ", ".join(
            f"{convert(text, origin, table.target.column(name))} as {quote(name)}"
            for text, origin, name in zip(literals, table.key_columns, table.target_key, strict=True)
        )

    def _delete(self, keys: str) -> str:
        if not self._mark:
            return f"delete from {self._target} t using ({keys}) s where {self._same_key} and {live(self.table)}"
        mark = quote(self.table.settings.mark_deleted or "")
        return (
            f"update {self._target} t set {mark} = {self._mark} from ({keys}) s where {self._same_key} "
            f"and {live(self.table)}"
        )

    def _for(self, columns: Columns, *, packed: bool = False) -> Statements:
        if (columns, packed) not in self._statements:
            inputs = self.table.inputs(columns)
            literals = _unpacked(self.table.source.names, inputs) if packed else _literals(len(inputs))
            self._statements[columns, packed] = self._compose(columns, literals)
        return self._statements[columns, packed]

    def _compose(self, columns: Columns, literals: str) -> Statements:
        table = self.table
        inputs = table.inputs(columns)
        text = {name: f"_{number}" for number, name in enumerate(inputs)}
        typed = ", ".join(f"{text[name]}::{self._input_types.get(name, 'text')} as {quote(name)}" for name in inputs)
        images = f"({literals}) as literals, lateral (select {typed}) as {quote(table.source.name)}"
        wanted = f"({table.settings.where or 'true'}\n)"

        theirs = table.theirs
        if not table.settings.makes_rows:
            columns = tuple(name for name in columns if name not in theirs)
        converted, checked = [], []
        for number, name in enumerate(columns):
            origin, column, value = table.mapping[name], table.target.column(name), f"v{number}"
            if table.is_plain(name):
                source = table.source.column(origin)
                converted.append(f"{convert(text[origin], source, column)} as {value}, {text[origin]} as t{number}")
                checked.append(f"{fitted(value, f't{number}', source, column)} as {quote(name)}")
            else:
                converted.append(f"({origin}\n)::{column.base} as {value}")
                checked.append(f"{value} as {quote(name)}")
        written = list(columns)
        if table.settings.mark_deleted:
            written.append(table.settings.mark_deleted)
            checked.append(f"{self._unmark}::{table.target.column(written[-1]).base} as {quote(written[-1])}")
        # OFFSET 0 keeps each literal from being parsed once for every mention.
        rows = (
            f"select {', '.join(checked)} from (select {', '.join(converted)} from {images} where {wanted} offset 0) v"
        )

        fixed = [name for name in written if table.target.column(name).always_identity]
        keys = () if self._ledger.loose else table.target_key
        updated = [name for name in written if name not in (*fixed, *keys, *theirs)]
        assignments = ", ".join(f"{quote(name)} = s.{quote(name)}" for name in updated)
        differs = f"and {rows_differ(updated)}"
        insert = f"insert ({quote_all(written)}) overriding system value values ({quote_all(written, 's.')})"
        merge = f"""merge into {self._target} t using ({rows}) s on {self._same_key}
                    when matched {differs if self.skips_unchanged_rows else ""}
                        then {f"update set {assignments}" if assignments else "do nothing"}
                    when not matched then {insert if table.settings.makes_rows else "do nothing"}"""
        written, inserted = [name for name in written if name not in theirs], written
        # An identity that is GENERATED ALWAYS can be inserted, but not updated.
        renumbered = " or ".join(
            f"t.{quote(name)} <> s.{quote(name)}" for name in fixed if name not in (*table.target_key, *theirs)
        )
        unwanted = (
            f"select {self._key_select([text[name] for name in table.key])} from {images} where {wanted} is not true"
        )
        sized = ", ".join(f"s.{quote(name)}::{table.target.column(name).sized}" for name in updated)
        altered = f"exists ({self._row} and row({quote_all(updated, 't.')})::text <> row({sized})::text)"
        if table.settings.makes_rows:
            altered += f" or not exists ({self._row})"
        return Statements(
            unwanted if table.settings.where else None,
            rows,
            written,
            self._rewrite(rows, written, renumbered) if renumbered else None,
            merge,
            f"insert into {self._target} ({quote_all(inserted)}) overriding system value {rows}",
            self._keys_where(rows, altered),
        )

    def _rewrite(self, rows: str, written: list[str], condition: str) -> str:
        """Delete the rows and insert them again, keeping the columns that we do not map."""
        kept = [
            column.name for column in self.table.target.columns if column.name not in written and not column.generated
        ]
        returned = ", ".join([quote_all(written, "s."), *(f"t.{quote(name)}" for name in kept)])
        return f"""with removed as (delete from {self._target} t using ({rows}) s
                                    where {self._same_key} and ({condition}) returning {returned})
                   insert into {self._target} ({quote_all([*written, *kept])}) overriding system value
                   select * from removed where (select count(*) from removed) > 0"""


@contextlib.contextmanager
def silenced(db: Database, wanted: bool) -> Iterator[None]:
    """Turns triggers and foreign keys off. That drops the session's plans, so it is done only where there are any."""
    if wanted:
        db.run("set local session_replication_role = replica")
    yield  # after an error, the caller's rollback puts the setting back
    if wanted:
        db.run("set local session_replication_role = default")


def rows_differ(names: Sequence[str]) -> str:
    return f"row({quote_all(names, 't.')})::text <> row({quote_all(names, 's.')})::text"


def _literals(width: int) -> str:
    return "select " + unnest(["text"] * width, [f"_{number}" for number in range(width)])


def _unpacked(layout: Sequence[str], inputs: Sequence[str]) -> str:
    """The same from row literals. OFFSET 0 keeps each from being parsed once for every field."""
    fields = ", ".join(f"(r).{quote(name)} as _{number}" for number, name in enumerate(inputs))
    rows = f"select unnest(string_to_array($1::text, chr(30)))::{layouts.row_type(layout)} as r offset 0"
    return f"select {fields} from ({rows}) as packed"
