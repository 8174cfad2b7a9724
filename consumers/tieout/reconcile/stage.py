"""A source that cannot run our SQL is copied to a temporary table in the target, and compared from there."""

from collections.abc import Iterable, Sequence

import msgspec

from tieout.errors import TieoutError
from tieout.pg.arrays import arrays, unnest
from tieout.pg.catalog import qualified
from tieout.pg.db import Database, quote, quote_all
from tieout.source import Key, Row, Source
from tieout.sources import literals, opening
from tieout.store.polls import Poll
from tieout.tables import Table

_CHUNK = 10_000


class Stage:
    def __init__(self, db: Database, table: Table, source: Source) -> None:
        self.db, self._source, self.fetches = db, source, source.has("fetch")
        self.table = msgspec.structs.replace(table, source=msgspec.structs.replace(table.source, schema="pg_temp"))
        self._name, self._key = qualified(self.table.source), quote_all(table.source.key_order)
        self._types = {
            column.name: column.sized if db.value("select to_regtype($1)", column.base) else "text"
            for column in table.source.columns
        }

    def fill(self, poll: Poll | None, keys: Sequence[Key] = ()) -> None:
        """With every row, or with at least these. Files are read as far as `poll` has taken them."""
        self._source.cursor = msgspec.json.decode((poll and poll.cursor) or "null")
        columns = ", ".join(f"{quote(name)} {type}" for name, type in self._types.items())
        self.db.run(f"discard temp; create temp table {self._name} ({columns})")
        with opening.blaming(self.table.name):
            self._add(self._source.fetch(keys) if keys and self.fetches else self._source.scan())
        twins = f"select row({self._key})::text from {self._name} group by {self._key} having count(*) > 1 limit 1"
        self.db.run(f"create index on {self._name} ({self._key}); analyze {self._name}")
        if key := self.db.value(twins):
            raise TieoutError(f"The source has the key {key} twice. Mend that, or check `key`")

    def refresh(self, keys: Sequence[Sequence[str]]) -> None:
        if self.fetches:
            names = self.table.key
            wanted = unnest([self._types[name] for name in names], [quote(name) for name in names])
            self.db.run(
                f"delete from {self._name} where ({quote_all(names)}) in (select {wanted})", *arrays(keys, len(names))
            )
            with opening.blaming(self.table.name):
                self._add(self._source.fetch([tuple(key) for key in keys]))

    def _add(self, rows: Iterable[Row]) -> None:
        """A value is read as its type without a size, so that one which is too long fails and is not cut."""
        columns = self.table.source.columns
        types = [column.base if self._types[column.name] != "text" else "text" for column in columns]
        insert = f"insert into {self._name} select {unnest(types, [quote(column.name) for column in columns])}"
        for chunk in literals.chunked(rows, _CHUNK):
            self.db.run(insert, *arrays(literals.tuples(chunk, list(self._types)), len(columns)))
