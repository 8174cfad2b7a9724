"""Keeps `pg_dump` working for those who could run it before tieout added anything to their database."""

import contextlib
from collections.abc import Iterator, Sequence

from tieout.pg import scripts
from tieout.pg.arrays import array
from tieout.pg.db import Database

_OWN_TABLES = """select oid from pg_class where relowner = to_regrole(quote_ident(current_user))
                 and relkind in ('r', 'p', 'S') and relpersistence <> 't'"""


def script(made: Sequence[int] = ()) -> str:
    """`made` are the tables and sequences that we have just created outside our own schemas."""
    return scripts.render("tieout_outbox_sql", "grant_dumpers.sql", made=array(made))


@contextlib.contextmanager
def kept_working(db: Database) -> Iterator[None]:
    """What the block creates, in the caller's transaction, can be dumped by whoever can dump the rest."""
    before = set(db.column(_OWN_TABLES))
    yield
    db.conn.execute(script([oid for oid in db.column(_OWN_TABLES) if oid not in before]).encode())
