"""A source that cannot run our SQL is copied to a temporary table in the target, and compared from there."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import msgspec

from tieout.capture import row_text
from tieout.capture.base import Capture
from tieout.config.user_code import blaming
from tieout.model.errors import TieoutError
from tieout.model.messages import Key
from tieout.model.source import Row, Source
from tieout.pg.arrays import arrays, unnest
from tieout.pg.catalog import qualified
from tieout.pg.db import Database, quote, quote_all
from tieout.reconcile import misfits
from tieout.reconcile.sides import FLAW, STAGING, keyed
from tieout.store.registry import Replica

_CHUNK = 10_000


class Stage:
    def __init__(self, db: Database, replica: Replica, capture: Capture[Any], source: Source) -> None:
        self.db, self._source, table = db, source, replica.spec
        self._begin_scan = partial(capture.begin_scan, db, replica, source)
        self.fetches = capture.confirms_by_key(source)
        self.table = msgspec.structs.replace(table, source=msgspec.structs.replace(table.source, schema=STAGING))
        self._name, self._key = qualified(self.table.source), quote_all(table.source.key_order)
        self._types = {
            column.name: column.base if db.value("select to_regtype($1)", column.base) else "text"
            for column in table.source.columns
        }

    def fill(self, keys: Sequence[Key] = ()) -> int:
        """With every row, or with at least these. Returns the lowest version that may be newer than the copy."""
        horizon = self._begin_scan()
        columns = ", ".join(f"{quote(name)} {type}" for name, type in self._types.items())
        self.db.run(f"discard temp; create temp table {self._name} ({columns}, {FLAW} text)")
        with blaming(self.table.name):
            self._add(self._source.fetch(keys) if keys and self._source.has("fetch") else self._source.scan())
        twins = f"""select row({self._key})::text from {self._name} where {keyed(self.table)}
                    group by {self._key} having count(*) > 1 limit 1"""
        self.db.run(f"create index on {self._name} ({self._key}); analyze {self._name}")
        if key := self.db.value(twins):
            raise TieoutError(f"The source has the key {key} twice. Mend that, or check `key`")
        return horizon

    def refresh(self, keys: Sequence[Sequence[str]]) -> None:
        if self.fetches:
            names = self.table.key
            wanted = unnest([self._types[name] for name in names], [quote(name) for name in names])
            self.db.run(
                f"delete from {self._name} where ({quote_all(names)}) in (select {wanted})", *arrays(keys, len(names))
            )
            with blaming(self.table.name):
                self._add(self._source.fetch([tuple(key) for key in keys]))

    def _add(self, rows: Iterable[Row]) -> None:
        """A value takes its column's size, as it does in the replica, unless that would change it."""
        columns, names = self.table.source.columns, [quote(name) for name in self._types]
        sizes = [f"::{column.sized}" * (column.builtin and column.sized != column.base) for column in columns]
        fitted = [
            f"case when {name}{size} = {name} then {name}{size} else {name} end" if size else name
            for name, size in zip(names, sizes, strict=True)
        ]
        casts = {name: type + size for (name, type), size in zip(self._types.items(), sizes, strict=True)}
        typed = unnest([*self._types.values(), "text"], [*names, FLAW])
        insert = f"insert into {self._name} select {', '.join(fitted)}, {FLAW} from (select {typed}) as given"
        for chunk in row_text.chunked(rows, _CHUNK):
            values = row_text.tuples(chunk, list(self._types))
            if not misfits.goes_through(self.db, insert, *arrays(values, len(columns)), "{}"):
                self.db.run(insert, *arrays(misfits.blanked(self.db, values, casts, self.table.key), len(columns) + 1))
