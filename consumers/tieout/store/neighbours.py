"""What the other pipelines in a database let anyone see: which tables they write, and from which source."""

import contextlib
from datetime import datetime
from typing import cast

import msgspec
import psycopg

from tieout.config.kinds import stored_table
from tieout.model.tables import Table
from tieout.pg.db import Database

# Only a plain table is read, since a view could run someone else's code as us.
_LISTS = """
select nspname::text, pg_has_role(pg_get_userbyid(nspowner), current_user, 'member')
from pg_namespace n join pg_class c on (relnamespace, relname, relkind) = (n.oid, 'tables', 'r')
where nspname ~ '^tieout_(state|cutover)_' and has_schema_privilege(n.oid, 'usage')
  and has_any_column_privilege(c.oid, 'select')
  and (nspname ~ '^tieout_cutover_'
       or exists (select from pg_class where (relnamespace, relname, relkind) = (n.oid, 'progress', 'r')))
"""
_CLAIMS = """
select to_json(claim) from (
    select $1::text as schema, $2::boolean as trusted, spec as table, cut_at, c.oid::bigint as oid
    from (select spec, {}) as listed
    join pg_namespace n on nspname = spec #>> '{{target,schema}}'
    join pg_class c on relnamespace = n.oid and relname = spec #>> '{{target,name}}') as claim
"""
# A pipeline that only reconciles follows no topic, and claims nothing.
_STREAMED = "cut_at from @.tables where cut_at is not null or not removed and exists (select topic from @.progress)"


class Claim(msgspec.Struct):
    schema: str
    trusted: bool  # its role has all the rights of ours, so its `where` is safe to run
    table: Table
    cut_at: datetime | None
    oid: int

    @property
    def pipeline(self) -> str:
        return self.schema.split("_", 2)[2]


def claims_in(target: Database) -> list[Claim]:
    """The tables that other pipelines write, and those that any has cut over."""
    claims: list[Claim] = []
    for schema, trusted in target.rows(_LISTS):
        listed = _STREAMED if schema.startswith("tieout_state_") else "cut_at from @.tables"
        found = target.beside(schema).column(_CLAIMS.format(listed), schema, trusted)
        others = [row for row in found if row["cut_at"] or schema != target.schema]
        claims += [msgspec.convert(row | {"table": stored_table(row["table"])}, Claim) for row in others]
    return claims


def source_database(state_schema: Database) -> str | None:
    """None if the pipeline has an older format, which does not say."""
    with (
        contextlib.suppress(psycopg.errors.UndefinedColumn, psycopg.errors.InsufficientPrivilege),
        state_schema.transaction(),
    ):
        return cast(str | None, state_schema.value("select source_database from @.pipeline"))
    return None
