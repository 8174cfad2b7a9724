"""Carries what tieout knows of a replica's rows over to a ledger with another key."""

import contextlib
from collections.abc import Iterator

from tieout.model.tables import Table
from tieout.pg.catalog import qualified
from tieout.pg.db import Database, quote
from tieout.pg.row_sql import live
from tieout.store import registry
from tieout.store.registry import Replica


@contextlib.contextmanager
def keeping_rows_ours(db: Database, old: Replica, new: Table) -> Iterator[None]:
    """The block replaces the ledger. Each row that tieout wrote gets an entry in the new one, below every version.

    The load overwrites those that the source still has. The rest are then known to be ours, so a repair deletes them.
    """
    ours = "true"  # with the old key's columns gone, nothing tells our rows from any others
    if _has_old_key(old.spec, new):
        pairs = zip(old.ledger.keys, old.spec.target_key, old.key_types, strict=True)
        same = " and ".join(f"l.{key} = concat(t.{quote(name)})::{type}" for key, name, type in pairs)
        ours = f"exists (select from {old.ledger.name} l where {same} and l.image is not null)"
    texts = ", ".join(f"concat(t.{quote(name)}) as _{place}" for place, name in enumerate(new.target_key))
    whole = f"num_nulls({', '.join(f't.{quote(name)}' for name in new.target_key)}) = 0"
    rows = f"select {texts} from {qualified(new.target)} t where {whole} and {live(new)} and {ours}"
    db.run(f"create temp table rekeyed as {rows} and {str(old.spec.target) == str(new.target)}")
    yield
    ledger = registry.require(db, new.name).ledger
    keys = ", ".join(f"_{place}::{type}" for place, type in enumerate(ledger.key_types))
    db.run(f"insert into {ledger.name} select {keys}, 0 from pg_temp.rekeyed on conflict do nothing")
    db.run("drop table pg_temp.rekeyed")


def _has_old_key(old: Table, new: Table) -> bool:
    now = {(column.name, column.number, column.base) for column in new.target.columns}
    return all((column.name, column.number, column.base) in now for column in map(old.target.column, old.target_key))
