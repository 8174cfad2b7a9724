"""All that a batch must know before it writes, read in one round trip."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from tieout.pg import reactions
from tieout.pg.arrays import arrays
from tieout.pg.db import Database

# Our statements look rows up by key. Left to its statistics, the planner may scan a table that has since grown.
_BY_KEY = {
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_memoize": "off",
    "plan_cache_mode": "force_generic_plan",
}
_AS_OURSELVES = _BY_KEY | {"tieout.writing": "on"}  # by which the triggers that watch a replica know our writes
_WRITE_TABLES = "".join(f"set_config('{name}', '{value}', true), " for name, value in _AS_OURSELVES.items())
_AS_THE_USER = "; ".join(f"set local {name} = default" for name in _AS_OURSELVES)
_TRIGGERS = f"""
select json_object_agg(name, (
    select json_build_array({reactions.has_triggers("c.oid")}, {reactions.interceptors("c.oid")}) from pg_class c
    where relname = relation and relnamespace = (select oid from pg_namespace where nspname = schema)))
from unnest($1::text[], $2::name[], $3::name[]) as replica (name, schema, relation)
"""
# The offsets are committed on the strength of our COMMIT, so it must reach the disk whatever the server's default.
_SITUATION = """
select (select json_object_agg(name, array[revision, floor]) from @.tables where name = any ($1::text[])),
       (select json_object_agg(stream, cause) from @.halts), inbox_horizon, exists (select from @.held), ({}),
       {}set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'local'), true)
from @.pipeline
"""


class Situation(NamedTuple):
    tables: dict[str, list[int]] | None  # each one's revision and floor
    halts: dict[str, str] | None
    inbox_horizon: datetime | None
    any_held: bool
    triggers: dict[str, tuple[bool, str] | None] | None  # whether each replica has any, and its `interceptors`


def read(db: Database, tables: Sequence[tuple[str, str, str]]) -> Situation:
    """Each table is its name, and its replica's schema and name. With any, the transaction then plans by key."""
    return Situation(*db.rows(_SITUATION.format(_TRIGGERS, _WRITE_TABLES * bool(tables)), *arrays(tables, 3))[0][:5])


def hand_over(db: Database) -> None:
    """The statements that follow are the user's own."""
    db.run(_AS_THE_USER)


def forbid_commit(db: Database) -> None:
    """From here on, a handler's COMMIT fails. `refuse_commit` in schema_1.sql says how."""
    db.run("declare tieout_guard cursor with hold for select @.refuse_commit()")


def allow_commit(db: Database) -> None:
    db.run("close tieout_guard")
