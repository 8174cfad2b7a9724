"""What a database says about its tables."""

import zlib

import msgspec
import psycopg

from tieout.model.errors import ConfigError, nearest
from tieout.model.tables import Column, Shape
from tieout.pg import reactions
from tieout.pg.db import Database, quote

_COLUMNS = """
with recursive resolved (number, type, size) as (
    select attnum, atttypid, atttypmod from pg_attribute where attrelid = $1 and attnum > 0 and not attisdropped
    union all
    select number, typbasetype, greatest(size, typtypmod) from resolved join pg_type on oid = type where typtype = 'd'
)
select a.attname::text as name, a.attnum as number, format_type(a.atttypid, a.atttypmod) as type,
       format_type(r.type, r.size) as sized, format_type(r.type, -1) as base, t.typcategory::text as category,
       t.typnamespace = 'pg_catalog'::regnamespace as builtin,
       case when a.attcollation not in (0, 100) then a.attcollation::regcollation::text end as collation,
       not a.attnotnull as nullable, a.atthasdef or a.attidentity <> '' as has_default,
       a.attgenerated <> '' as generated, a.attidentity = 'a' as always_identity
from resolved r
join pg_type t on t.oid = r.type and t.typtype <> 'd'
join pg_attribute a on a.attrelid = $1 and a.attnum = r.number
where a.attgenerated <> 'v'
order by a.attnum
"""
_UNIQUE_KEYS = """
select array(select attname::text from unnest(indkey[:indnkeyatts - 1]) with ordinality as k (attnum, place)
             join pg_attribute a on a.attrelid = indrelid and a.attnum = k.attnum order by place) as columns,
       indisprimary as primary, indimmediate as immediate
from pg_index
where indrelid = $1 and indisunique and indisvalid and indpred is null and indexprs is null
order by indisprimary desc, indnkeyatts, indexrelid
"""
_TABLES = """
select case when n.nspname = 'public' then '' else n.nspname || '.' end || c.relname
from pg_class c join pg_namespace n on n.oid = c.relnamespace
where c.relkind in ('r', 'p') and not c.relispartition and c.relpersistence <> 't'
  and n.nspname !~ '^(pg_|information_schema$|tieout$|tieout_(capture|state|cutover)_)'
order by 1
"""


class UniqueKey(msgspec.Struct):
    columns: tuple[str, ...]
    primary: bool
    immediate: bool


class Relation(msgspec.Struct):
    oid: int
    shape: Shape
    unique_keys: list[UniqueKey]
    inherited: bool
    hidden_by_policy: bool
    logs_key: bool = True  # its replica identity holds the primary key


def split(name: str) -> tuple[str, str]:
    """Schema and table of a name in tieout.toml. Names are exact, and the default schema is public."""
    schema, dot, table = name.partition(".")
    return (schema, table) if dot else ("public", name)


def qualified(shape: Shape) -> str:
    return quote(shape.schema, shape.name)


def table_names(db: Database) -> list[str]:
    return db.column(_TABLES)


def find(db: Database, name: str, *, views: bool = False) -> Relation | None:
    schema, table = split(name)
    with db.transaction():
        db.run("set local search_path = pg_catalog")  # so that every other type is printed with its schema
        found = db.rows(
            f"""select c.oid, c.relkind = 'r' and exists (select from pg_inherits where inhparent = c.oid),
                      row_security_active(c.oid),
                      not exists (select from pg_class part where relkind = 'r' and relreplident not in ('d', 'f')
                                  and part.oid in (select c.oid union select relid from pg_partition_tree(c.oid))),
                      exists (select from pg_constraint where contype = 'f'
                              and array[conrelid, confrelid] && {reactions.with_partitions("c.oid")}),
                      {reactions.has_triggers("c.oid")}, c.relkind not in ('r', 'p')
               from pg_class c join pg_namespace n on n.oid = c.relnamespace
               where n.nspname = $1 and c.relname = $2 and strpos($3, c.relkind::text) > 0""",
            schema,
            table,
            "rpvmf" if views else "rp",
        )
        relation = None
        if found:
            oid, inherited, hidden, logs_key, linked, triggered, is_view = found[0]
            columns = tuple(db.structs(Column, _COLUMNS, oid))
            shape = Shape(schema, table, columns, linked, is_view=is_view, has_triggers=triggered)
            relation = Relation(oid, shape, db.structs(UniqueKey, _UNIQUE_KEYS, oid), inherited, hidden, logs_key)
        raise psycopg.Rollback  # inside a caller's transaction, this is what puts the search path back
    return relation


def columns_like(db: Database, types: dict[str, str], key: tuple[str, ...]) -> tuple[Column, ...]:
    """Columns of these names and types, as `db` would describe them. A type that it lacks becomes text."""
    with db.transaction():
        definitions = [
            f"{quote(name)} {type if db.value('select to_regtype($1)', type) else 'text'}{' not null' * (name in key)}"
            for name, type in types.items()
        ]
        db.run(f"create temp table imagined ({', '.join(definitions)})")
        columns = db.structs(Column, _COLUMNS, db.value("select 'pg_temp.imagined'::regclass::oid"))
        raise psycopg.Rollback
    # A message does not say which column became which, so a column is its name.
    return tuple(msgspec.structs.replace(column, number=zlib.crc32(column.name.encode())) for column in columns)


def imagined(shape: Shape, key: tuple[str, ...]) -> Relation:
    """A source table that is in no catalog."""
    return Relation(0, shape, [UniqueKey(key, True, True)] if key else [], False, False)


def require(db: Database, name: str, *, views: bool = False) -> Relation:
    if relation := find(db, name, views=views):
        return relation
    remedy = nearest(name, table_names(db)) or " Check its name and schema in tieout.toml."
    raise ConfigError(f"The {db.side} has no table {name!r}.{remedy}")


def may(db: Database, shape: Shape, privilege: str) -> bool:
    """Whether we hold a privilege on the table, or on each of the columns in `shape`."""
    if not db.value("select has_schema_privilege($1, 'usage')", shape.schema):
        return False
    if privilege in ("delete", "trigger"):
        return bool(db.value("select has_table_privilege($1, $2)", qualified(shape), privilege))
    each = "select bool_and(has_column_privilege($1, name, $2)) from unnest($3::text[]) as name"
    return bool(
        db.value(
            each, qualified(shape), privilege, shape.names + ["xmin"] * (privilege == "select" and not shape.is_view)
        )
    )


def digests(db: Database, shapes: list[Shape]) -> list[str | None]:
    """For each table, a text that changes with its columns, indexes and constraints."""
    return db.column(
        """select md5(concat(c.oid, c.xmin, (select string_agg(xmin::text, ',') from pg_attribute
           where attrelid = c.oid),
                             (select string_agg(xmin::text, ',') from pg_index where indrelid = c.oid),
                             (select string_agg(xmin::text, ',') from pg_trigger where tgrelid = c.oid)))
           from unnest($1::text[], $2::text[]) with ordinality as wanted (schema, name, place)
           left join pg_namespace n on nspname = schema::name
           left join pg_class c on (relname, relnamespace) = (wanted.name::name, n.oid) order by place""",
        [shape.schema for shape in shapes],
        [shape.name for shape in shapes],
    )


def leads_index(db: Database, name: str, column: str) -> bool:
    """Whether an index starts with this column. A view gets the benefit of the doubt."""
    relation = require(db, name, views=True)
    indexed = "select true from pg_index where indrelid = $1 and indkey[0] = $2 and indisvalid"
    return relation.shape.is_view or bool(db.value(indexed, relation.oid, relation.shape.column(column).number))


def estimate(db: Database, shape: Shape) -> tuple[int, int]:
    """Rows and bytes, from the planner's statistics, partitions included."""
    rows, size = db.rows(
        """select coalesce(sum(case when reltuples > 0 then reltuples else pg_relation_size(oid) / 150 end), 0)::bigint,
                  coalesce(sum(pg_total_relation_size(oid)), 0)::bigint
           from pg_class
           where relkind = 'r' and (oid = $1::regclass or oid in (select relid
             from pg_partition_tree($1::regclass)))""",
        qualified(shape),
    )[0]
    return rows, size


def is_one_database(one: Database, other: Database) -> bool:
    """A physical copy has the same identifier, but not the same start."""
    where = "select (pg_control_system()).system_identifier, pg_postmaster_start_time(), current_database()"
    return one.rows(where) == other.rows(where)
