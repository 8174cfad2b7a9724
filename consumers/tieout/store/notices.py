"""The problems that the owner has been told of."""

from collections.abc import Collection

from tieout.pg.arrays import array
from tieout.pg.db import Database


def read(db: Database) -> set[str]:
    return set(db.column("select problem from @.notices"))


def replace(db: Database, keys: Collection[str]) -> None:
    db.run("delete from @.notices where problem <> all ($1::text[])", array(list(keys)))
    db.run("insert into @.notices select unnest($1::text[]) on conflict do nothing", array(list(keys)))
