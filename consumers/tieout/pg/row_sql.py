"""SQL expressions over a row `t` of a replica, which the writer, the comparison and the undo log must agree on."""

from collections.abc import Sequence

from tieout.model.tables import NUMBERS, Table
from tieout.pg.db import literal, quote

ROW_DIGEST = "md5(row(t.*)::text)"  # An undo compares this to see that a row has not changed since.


def printed(sql: str) -> str:
    """A value of any type as its text literal: t, where a cast would give true."""
    return f"case when num_nulls({sql}) = 0 then concat({sql}) end"


def image_of(names: Sequence[str]) -> str:
    """These columns of a row `t`, as a JSON object of text literals."""
    texts = ", ".join(printed(f"t.{quote(name)}") for name in names)
    return f"json_object(array[{', '.join(map(literal, names))}], array[{texts}])"


def live(table: Table) -> str:
    """The condition that a row `t` of the replica is this pipeline's, and is not marked as deleted."""
    tests = ["true"]
    if mark := table.settings.mark_deleted:
        tests.append(f"t.{quote(mark)} is {'not true' if table.target.column(mark).category == 'B' else 'null'}")
    if table.shares_replica:
        tests.append(f"exists (select from {keys_wanted(table, ['t.' + quote(name) for name in table.target_key])})")
    return " and ".join(tests)


def keys_wanted(table: Table, key: Sequence[str]) -> str:
    """The end of a query that finds one row if a `where` on the key alone takes this key of the replica."""
    pairs = zip(key, table.key_columns, strict=True)
    columns = ", ".join(f"{value}::{origin.base} as {quote(origin.name)}" for value, origin in pairs)
    return f"lateral (select {columns}) as {quote(table.source.name)} where ({table.settings.where}\n)"


def key_casts(table: Table) -> list[str]:
    """From the source's key literals to the replica's key. Numbers go by way of numeric, since 5.00 is the key 5."""
    pairs = zip(table.key_columns, map(table.target.column, table.target_key), strict=True)
    return [
        f"numeric::{copy.base}" if {origin.base, copy.base} <= NUMBERS and origin.sized != copy.sized else copy.base
        for origin, copy in pairs
    ]


def as_source_prints(table: Table, key: Sequence[str]) -> list[str]:
    """The parts of a key of the replica, as the text that the source has for them."""
    return [
        f"concat({part}::numeric::{origin.sized})" if cast.startswith("numeric::") else f"concat({part})"
        for part, origin, cast in zip(key, table.key_columns, key_casts(table), strict=True)
    ]
