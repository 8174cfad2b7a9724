"""The triggers on a replica that note each write by someone else. Each table has a function of its own."""

import zlib
from collections.abc import Sequence

import msgspec

from tieout.model.tables import INTEGERS, Table
from tieout.pg import reactions
from tieout.pg.arrays import arrays
from tieout.pg.catalog import qualified
from tieout.pg.db import Database, literal, quote, quote_all
from tieout.store.registry import Replica
from tieout.store.touches import MOST_KEYS

# The triggers name no column, since that would block ALTER TABLE. The function names them where an error is caught,
# and the whole table is then in doubt. It casts nothing, because it runs with our rights and a cast is anyone's code.
_BODY = """
-- {types}
declare
    noted integer := 0;
    old_key text[];
    new_key text[];
begin
    if tg_level = 'ROW' then
        begin
            noted := coalesce(nullif(current_setting({counter}, true), ''), '0');
            if noted > {most} or tg_op = 'UPDATE' and record_image_eq(row({old}), row({new})) then
                return null;
            elsif noted < {most} then
                old_key := {old_key};
                new_key := {new_key};
            end if;
        exception when others then
            old_key := null;
        end;
    end if;
    if old_key <> new_key then
        insert into {touches} (table_id, key, action) values ({id}, old_key, tg_op);
    end if;
    new_key := coalesce(new_key, old_key);
    insert into {touches} (table_id, key, action) values ({id}, new_key, tg_op);
    perform set_config({counter}, (case when new_key is null then {most} else noted end + 1)::text, true);
    return null;
end
"""

# A key must be printed as tieout's own sessions print it. Setting these for each row is slow, and most keys need none.
_PINNED = """set datestyle = 'ISO, YMD' set intervalstyle = postgres set timezone = 'UTC' set extra_float_digits = 3
             set bytea_output = hex set lc_monetary = 'C'"""
_PRINTED_ONE_WAY = {*INTEGERS, "numeric", "uuid", "text", "character varying", "bpchar"}

_INSPECT = f"""
select prosrc as body,
       (select bool_and(pg_has_role(relowner, 'usage') and (part.oid = c.oid or relispartition))
        from pg_class part where part.oid = any (family)) is true as may_install,
       count(g.oid) filter (where tgenabled = 'A' and tgrelid = any (family)) = cardinality(family) + 1 as firing,
       count(g.oid) filter (where tgrelid <> all (family)) > 0 as astray,
       array_agg(concat_ws(':', 'trigger', g.oid, g.xmin) order by g.oid) as states,
       (select concat('interceptors:', string_agg(concat(oid, tgenabled), ',' order by oid)) from pg_trigger
        where tgrelid = any (family) and tgtype & 3 = 3 and tgenabled in ('A', 'R')) as interceptors
from unnest($1::int[], $2::name[], $3::name[]) with ordinality as wanted (id, schema, name, place)
left join pg_namespace n on nspname = schema
left join pg_class c on (relname, relnamespace) = (name, n.oid) and relkind in ('r', 'p')
cross join lateral (select {reactions.family("c.oid")} offset 0) as members (family)
left join pg_proc p on proname = ('watch_' || id)::name and pronamespace = to_regnamespace(quote_ident($4))
left join pg_trigger g on tgfoid = p.oid
group by place, prosrc, c.oid, family order by place
"""


class Installed(msgspec.Struct):
    body: str | None
    may_install: bool  # only a table's owner can make a trigger fire always
    firing: bool
    astray: bool  # they are on a table that is no longer the replica
    states: list[str]  # these change whenever a trigger is disabled, however briefly
    interceptors: str


def watched_columns(table: Table) -> list[str]:
    return [*table.mapping, *filter(None, [table.settings.mark_deleted])]


def inspect(db: Database, replicas: Sequence[Replica]) -> list[Installed]:
    wanted = [(replica.id, replica.spec.target.schema, replica.spec.target.name) for replica in replicas]
    return db.structs(Installed, _INSPECT, *arrays(wanted, 3), db.schema)


def installed_ids(db: Database) -> list[int]:
    select = """select substr(proname, 7)::int from pg_proc
                where pronamespace = to_regnamespace(quote_ident($1)) and proname ~ '^watch_[0-9]+$'"""
    return db.column(select, db.schema)


def body(db: Database, replica: Replica) -> str:
    table, columns = replica.spec, watched_columns(replica.spec)

    def key(row: str) -> str:
        parts = ", ".join(f"concat({row}{quote(name)})" for name in table.target_key)
        return f"case when num_nulls({quote_all(table.target_key, row)}) = 0 then array[{parts}] end"

    return _BODY.format(
        types=zlib.crc32(str([table.target.column(name).type for name in columns]).encode()),  # sessions cache them
        counter=literal(f"{db.schema}.touched_{replica.id}"),
        most=MOST_KEYS,
        old=quote_all(columns, "old."),
        new=quote_all(columns, "new."),
        old_key=key("old."),
        new_key=key("new."),
        touches=quote(db.schema, "touches"),
        id=replica.id,
    )


def _function(db: Database, table_id: int) -> str:
    return quote(db.schema, f"watch_{table_id}") + "()"


def define(db: Database, table_id: int, replica: Replica | None) -> None:
    """With no replica, it does nothing. This takes no lock on the table."""
    source, pinned = "begin return null; end", ""
    if replica:
        types = {replica.spec.target.column(name).base for name in replica.spec.target_key}
        source, pinned = body(db, replica), "" if types <= _PRINTED_ONE_WAY else _PINNED
    db.run(
        f"""create or replace function {_function(db, table_id)} returns trigger language plpgsql security definer
            set search_path = pg_catalog, pg_temp {pinned} as {literal(source)};
            grant execute on function {_function(db, table_id)} to public  -- whoever adds a partition needs that"""
    )


def create_script(db: Database, replica: Replica) -> str:
    table, prefix = qualified(replica.spec.target), db.schema.replace("_state_", "_", 1)
    rows, emptied = quote(f"{prefix}_watch"), quote(f"{prefix}_emptied")
    call = f"execute function {_function(db, replica.id)}"
    return (
        f"create or replace trigger {rows} after insert or update or delete on {table} for each row "
        f"when (not {quote(db.schema)}.is_our_write()) {call}; "
        f"create or replace trigger {emptied} after truncate on {table} {call}; "
        f"alter table {table} enable always trigger {rows}, enable always trigger {emptied};"
    )


def drop_script(db: Database, table_id: int) -> str:
    return f"drop function if exists {_function(db, table_id)} cascade;"
