"""Reads a PostgreSQL table's rows as changes."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from tieout.model.messages import Change, image_writer
from tieout.model.tables import Table
from tieout.pg.arrays import arrays, unnest
from tieout.pg.catalog import qualified
from tieout.pg.charsets import charset_of
from tieout.pg.db import Database, quote, quote_all
from tieout.pg.spool import detached

_FIRST_ROWS = 1000  # The first chunk is small, since the size of a row is not known yet.
_CHUNK_ROWS = 10_000
_CHUNK_BYTES = 6_000_000


def scan(db: Database, table: Table, after: Sequence[str] | None, version: int) -> Generator[list[Change], None, None]:
    """Every row past the key `after`, in key order, in chunks of bounded size."""
    key = quote_all(table.source.key_order)
    last = [f"${table.key.index(name) + 1}::{table.source.column(name).base}" for name in table.source.key_order]
    limit, charset = min(_FIRST_ROWS, _CHUNK_ROWS), charset_of(db)
    columns = charset.columns(table.source.names)
    while True:
        past = f"where ({key}) > ({', '.join(last)})" if after else ""
        select = f"select {columns} from {qualified(table.source)} {past} order by {key} limit {limit}"
        rows = size = 0
        for chunk in detached(_chunks(table, charset.literals(db, select, after), version)):
            after, rows, size = chunk[-1].key, rows + len(chunk), size + sum(len(change.raw) for change in chunk)
            yield chunk
        if not rows:
            return
        limit = max(1, min(int(0.9 * _CHUNK_BYTES * rows / size), _CHUNK_ROWS))  # one chunk needs no temporary file


def fetch(
    db: Database, table: Table, wanted: Sequence[tuple[Sequence[str], str]], xmin: str
) -> Generator[list[Change], None, None]:
    """The rows with these keys whose `xmin` is still the one given. Each one's `version` is its place in `wanted`."""
    if not wanted:
        return
    names = [f"_k{number}" for number in range(len(table.key))]
    keys = unnest([*(column.base for column in table.key_columns), "text", "int"], [*names, "_xmin", "_place"])
    match = " and ".join(f"{quote(column)} = {name}" for column, name in zip(table.key, names, strict=True))
    charset = charset_of(db)
    row = (
        f"select {charset.columns(table.source.names)} from {qualified(table.source)} where {match} "
        f"and {xmin} = _xmin limit 1"
    )
    select = f"select found.*, _place from (select {keys}) as wanted, lateral ({row}) as found"
    parameters = arrays([(*key, seen, place) for place, (key, seen) in enumerate(wanted)], 0)
    yield from detached(_chunks(table, charset.literals(db, select, parameters), None))


def _chunks(table: Table, rows: Iterable[Any], version: int | None) -> Iterator[list[Change]]:
    """With no `version`, each row brings its own after its last column."""
    names, name, raw = table.source.names, table.name, msgspec.Raw
    places = [names.index(column) for column in table.key]
    key = itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
    write = image_writer(names)
    chunk: list[Change] = []
    size = 0
    for row in rows:
        if version is None:
            chunk.append(Change(1, "change", name, key(row), int(row[-1]), None, raw(image := write(*row[:-1]))))
        else:
            chunk.append(Change(1, "change", name, key(row), version, None, raw(image := write(*row))))
        size += len(image)
        if size > _CHUNK_BYTES or len(chunk) == _CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
