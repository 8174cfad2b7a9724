"""Creates a missing replica table, with the types and collations that it needs."""

from tieout.model.settings import Settings
from tieout.model.tables import Column, Shape
from tieout.pg import catalog, mapping
from tieout.pg.catalog import Relation
from tieout.pg.db import Database, literal, quote, quote_all

# Every type that the given columns are built from, innermost first, with the statement that makes it.
_TYPES = """
with recursive used (oid, depth) as (
    select atttypid, 0 from pg_attribute where attrelid = $1::regclass and attname = any ($2::text[])
    union
    select part, depth + 1 from used join pg_type t using (oid), lateral (
        select t.typelem union select t.typbasetype
        union select rngsubtype from pg_range where rngtypid = t.oid
        union select rngtypid from pg_range where rngmultitypid = t.oid
        union select atttypid from pg_attribute where attrelid = t.typrelid and attnum > 0
    ) as parts (part)
    where part <> 0
)
select format_type(t.oid, null), n.nspname::text,
       array(select enumlabel::text from pg_enum where enumtypid = t.oid order by enumsortorder),
       coalesce(
           (select format('create extension if not exists %I schema %I', extname, n.nspname)
            from pg_depend join pg_extension e on e.oid = refobjid
            where classid = 'pg_type'::regclass and objid = t.oid and deptype = 'e'),
           case t.typtype
               when 'e' then format('create type %s as enum (%s)', t.oid::regtype,
                   (select string_agg(quote_literal(enumlabel), ', ' order by enumsortorder)
                    from pg_enum where enumtypid = t.oid))
               when 'd' then format('create domain %s as %s', t.oid::regtype, format_type(t.typbasetype, t.typtypmod))
               when 'r' then (select format('create type %s as range (subtype = %s, multirange_type_name = %s)',
                                            t.oid::regtype, rngsubtype::regtype, rngmultitypid::regtype)
                              from pg_range where rngtypid = t.oid)
               when 'c' then format('create type %s as (%s)', t.oid::regtype,
                   (select string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' order by attnum)
                    from pg_attribute where attrelid = t.typrelid and attnum > 0 and not attisdropped))
           end) as statement
from (select oid, max(depth) as depth from used group by oid) as used
join pg_type t using (oid) join pg_namespace n on n.oid = t.typnamespace
where n.nspname <> 'pg_catalog'
order by depth desc
"""
_COLLATION = """
select collnamespace::regnamespace::text, format('create collation %s (provider = %s, locale = %L, deterministic = %s)',
    $1::text, case collprovider when 'i' then 'icu' else 'libc' end,
    coalesce(to_jsonb(c) ->> 'colllocale', to_jsonb(c) ->> 'colliculocale', collcollate), collisdeterministic::text)
from pg_collation c where oid = $1::text::regcollation and not collisdeterministic
"""


def copy_types(source: Database, target: Database, shape: Shape, columns: list[str]) -> list[str]:
    """Give the target the types of these source columns. Returns the steps of adding labels to enums that it had."""
    added: list[str] = []
    if shape.origin != "catalog":
        return added
    with source.transaction():
        source.run("set local search_path = pg_catalog")
        types = source.rows(_TYPES, catalog.qualified(shape), columns)
    for name, schema, labels, statement in types:
        if not target.value("select to_regtype($1)", name):
            if statement:  # arrays and multiranges come with their element
                _ensure_schema(target, schema)
                target.run(statement)
        elif labels:
            known = target.column("select enumlabel::text from pg_enum where enumtypid = $1::regtype", name)
            for place, label in enumerate(labels):
                if known and label not in known:
                    following = next((f" before {literal(later)}" for later in labels[place:] if later in known), "")
                    target.run(f"alter type {name} add value {literal(label)}{following}")
                    added.append(f"add the label {label!r} to {name} in the target")
    for column in map(shape.column, columns):
        # Only a nondeterministic collation changes which values are equal; any other can be done without.
        if column.collation and not _has_collation(target, column):
            for schema, statement in source.rows(_COLLATION, column.collation):
                target.run(f"create schema if not exists {schema}")
                target.run(statement)
    return added


def collate(target: Database, column: Column) -> str:
    return f" collate {column.collation}" if _has_collation(target, column) else ""


def _has_collation(target: Database, column: Column) -> bool:
    return bool(column.collation and target.value("select to_regcollation($1)", column.collation))


def _ensure_schema(target: Database, schema: str) -> None:
    if not target.value("select to_regnamespace($1)", quote(schema)):  # IF NOT EXISTS would need CREATE regardless
        target.run(f"create schema {quote(schema)}")


def create_table(source: Database, target: Database, name: str, settings: Settings, relation: Relation) -> None:
    """The table has a primary key and no other constraint: its rows arrive in any order."""
    shape, key = mapping.source_side(name, settings, relation)
    wanted = mapping.wanted(settings, shape)
    copy_types(source, target, shape, [origin for origin in wanted.values() if origin in shape.names])
    columns = [f"{quote(column)} {_type_of(target, shape, origin)}" for column, origin in wanted.items()]
    if settings.mark_deleted:
        columns.append(f"{quote(settings.mark_deleted)} timestamptz")
    renamed = {origin: column for column, origin in wanted.items()}
    columns.append(f"primary key ({quote_all([renamed.get(column, column) for column in key])})")
    schema, table = catalog.split(settings.target or name)
    _ensure_schema(target, schema)
    target.run(f"create table {quote(schema, table)} ({', '.join(columns)}) with (fillfactor = 85)")


def add_columns(source: Database, target: Database, shape: Shape, replica: Shape, columns: list[str]) -> None:
    copy_types(source, target, shape, columns)
    for name in columns:
        definition = f"{quote(name)} {_type_of(target, shape, name)}"
        target.run(f"alter table {catalog.qualified(replica)} add column if not exists {definition}")


def _type_of(target: Database, shape: Shape, origin: str) -> str:
    if origin in shape.names:
        return shape.column(origin).type + collate(target, shape.column(origin))
    row = ", ".join(f"null::{column.portable} as {quote(column.name)}" for column in shape.columns)
    return str(target.value(f"select pg_typeof(({origin}\n))::text from (select {row}) as {quote(shape.name)}"))
