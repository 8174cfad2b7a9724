"""What the catalog shows of the things that change a table's rows without writing them."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from tieout.model.tables import Shape
from tieout.pg.db import Database
from tieout.pg.reactions import family

# Recovery from a crash empties unlogged tables and leaves their files' names. It also resets the statistics.
LAST_CRASH = "(select extract(epoch from stats_reset) from pg_stat_bgwriter)"

# A definition that was changed and changed back has a new xmin or OID. A partition that came and went leaves only a
# count, which all the tables of its database share.
_TAKE = f"""
select c.oid is not null,
       array(select concat_ws(':', oid, relfilenode, case when relpersistence = 'u' then {LAST_CRASH} end)
             from pg_class where oid = any ({family("c.oid")}) order by oid),
       array(with recursive columns as (
                 select *, xmin as version from pg_attribute where attrelid = c.oid and not attisdropped
                   and attname in (select json_array_elements_text(wanted -> 2)::name)
             ), types (oid) as (
                 select atttypid from columns
                 union
                 select part from types join pg_type t using (oid), lateral (
                     select t.typelem union all select t.typbasetype
                     union all select rngsubtype from pg_range where t.oid in (rngtypid, rngmultitypid)
                     union all select atttypid from pg_attribute where attrelid = t.typrelid
                 ) as parts (part)
                 where t.typnamespace <> 'pg_catalog'::regnamespace and part <> 0
             )
             select concat_ws(':', 'column', attnum, version, attname) from columns
             union all
             select concat_ws(':', 'label', e.oid, e.xmin) from types join pg_enum e on enumtypid = types.oid
             union all
             select concat_ws(':', 'fields', t.oid, array(
                 select xmin::text from pg_attribute where attrelid = typrelid and attnum > 0 order by attnum))
             from types join pg_type t using (oid) where typrelid <> 0
             union all
             select concat_ws(':', 'key', indexrelid) from pg_index
             where indrelid = c.oid and indisunique and indisvalid and (indkey::int2[])[:indnkeyatts - 1] <@ array(
                 select attnum from columns where attname in (select json_array_elements_text(wanted -> 3)::name))
             union all
             select concat_ws(':', 'departures', pg_stat_get_tuples_deleted('pg_inherits'::regclass))
             where $2 and c.relkind = 'p'
             order by 1)
from json_array_elements($1::text::json) with ordinality as tables (wanted, place)
left join pg_namespace n on nspname = (wanted ->> 0)::name
left join pg_class c on (relname, relnamespace) = ((wanted ->> 1)::name, n.oid) and relkind in ('r', 'p')
order by place
"""

Change = Literal["files", "definition"]


class Fingerprint(msgspec.Struct):
    files: list[str]  # the table's own, and those of its partitions
    definitions: list[str]  # one for each column and enum label, so that a new one is no change

    def change_since(self, old: "Fingerprint") -> Change | None:
        """With "files", rows may be gone: the table was truncated, made again, rewritten or emptied by a crash."""
        if set(old.files) - set(self.files):
            return "files"
        return "definition" if self.files != old.files or set(old.definitions) - set(self.definitions) else None


def take(
    db: Database, tables: Sequence[tuple[Shape, Sequence[str], Sequence[str]]], *, as_source: bool
) -> list[Fingerprint | None]:
    """For each table, some of its columns and its key. None if there is no such table. It takes no lock on any."""
    wanted = msgspec.json.encode([(shape.schema, shape.name, *names) for shape, *names in tables]).decode()
    rows = db.rows(_TAKE, wanted, as_source) if tables else []
    return [Fingerprint(*parts) if found else None for found, *parts in rows]
