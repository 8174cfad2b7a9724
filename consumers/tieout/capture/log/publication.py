"""Keeps our publication out of the application's way.

PostgreSQL refuses every UPDATE and DELETE on a published table whose old rows it could not identify to a subscriber.
"""

from collections.abc import Iterable, Iterator

import psycopg
from msgspec import Struct

from tieout.model.retry import summary
from tieout.pg.db import Database, quote

# It is each partition's own replica identity that counts. From version 18 on, that must not take in a generated
# column, since we publish none.
_OBSTACLES = """
select root.oid, n.nspname::text as schema, root.relname::text as name, part.oid::regclass::text as part,
       case when identified then generated end as generated
from pg_class root join pg_namespace n on n.oid = root.relnamespace
join pg_class part on part.relkind = 'r'
     and part.oid = any (array(select root.oid union select relid from pg_partition_tree(root.oid)))
left join pg_index i on i.indrelid = part.oid and indisvalid and indimmediate
     and case part.relreplident when 'd' then indisprimary when 'i' then indisreplident end,
lateral (select part.relreplident = 'f' or i.indrelid is not null as identified, min(attname::text) as generated
         from pg_attribute
         where attrelid = part.oid and attgenerated <> '' and not attisdropped
           and (part.relreplident = 'f' or attnum = any (indkey[:indnkeyatts - 1]))
           and current_setting('server_version_num')::int >= 180000) as found
where root.oid = any ($1::oid[]) and (not identified or generated is not null)
order by 2, 3, 4
"""
_PUBLISHED = """select prrelid from pg_publication_rel join pg_publication p on p.oid = prpubid where pubname = $1"""


class Obstacle(Struct):
    oid: int
    schema: str
    name: str
    part: str  # the table itself, or one of its partitions
    generated: str | None

    @property
    def cause(self) -> str:
        if self.generated:
            return f"the replica identity of {self.part} takes in the generated column {self.generated}"
        return f"{self.part} has no replica identity"

    @property
    def remedy(self) -> str:
        return (
            f"Give {self.part} REPLICA IDENTITY DEFAULT and a primary key with no generated column, "
            'or remove capture = "wal" to use triggers.'
        )


def _obstacles(db: Database, oids: Iterable[int]) -> list[Obstacle]:
    """The first of each table."""
    return list({found.oid: found for found in reversed(db.structs(Obstacle, _OBSTACLES, list(oids)))}.values())


def tables(db: Database, publication: str) -> set[tuple[str, str]]:
    """The schema and name of each that it has, apart from our markers."""
    names = "select nspname::text, relname::text from pg_class c join pg_namespace n on n.oid = relnamespace"
    return set(db.rows(f"{names} where c.oid in ({_PUBLISHED})", publication)) - {(db.schema, "wal_markers")}


def refusals(db: Database, oids: Iterable[int]) -> Iterator[str]:
    """Why these tables must not be published."""
    for found in _obstacles(db, oids):
        yield (
            f'capture = "wal" would make PostgreSQL refuse every UPDATE and DELETE on {found.part}, '
            f"because {found.cause}. {found.remedy}"
        )


def stand_aside(db: Database, publication: str) -> Iterator[tuple[tuple[str, str], str]]:
    """Stop publishing the tables whose writes now fail. Yields each one's schema and name, and what happened."""
    for found in _obstacles(db, db.column(_PUBLISHED, publication)):
        statement = f"alter publication {quote(publication)} drop table {quote(found.schema, found.name)}"
        refused = f"PostgreSQL began to refuse every UPDATE and DELETE on {found.part}, because {found.cause}"
        try:
            with db.transaction():
                db.run("set local lock_timeout = '500ms'")
                db.run(statement)
            outcome = "It is no longer published, so they work again."
        except psycopg.Error as error:
            if db.conn.closed:
                raise
            outcome = (
                f"We cannot stop publishing it ({summary(error)}), so they still fail. Have a DBA run: {statement};"
            )
        yield (found.schema, found.name), f"{refused}. {outcome} {found.remedy} Then run: tieout setup"
