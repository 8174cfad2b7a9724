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
_PLAN_BY_KEY = "".join(f"set_config('{name}', '{value}', true), " for name, value in _BY_KEY.items())
_PLAN_FREELY = "; ".join(f"set local {name} = default" for name in _BY_KEY)
_TRIGGERED = f"""
select array_agg(name) from unnest($1::text[], $2::name[], $3::name[]) as replica (name, schema, relation)
where (select {reactions.has_triggers("c.oid")} from pg_class c
       where relname = relation and relnamespace = (select oid from pg_namespace where nspname = schema))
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
    triggered: list[str] | None  # the tables whose replicas have triggers


def read(db: Database, tables: Sequence[tuple[str, str, str]]) -> Situation:
    """Each table is its name, and its replica's schema and name. With any, the transaction then plans by key."""
    return Situation(*db.rows(_SITUATION.format(_TRIGGERED, _PLAN_BY_KEY * bool(tables)), *arrays(tables, 3))[0][:5])


def plan_freely(db: Database) -> None:
    """For the user's own statements."""
    db.run(_PLAN_FREELY)


def forbid_commit(db: Database) -> None:
    """From here on, a handler's COMMIT fails. `refuse_commit` in schema_1.sql says how."""
    db.run("declare tieout_guard cursor with hold for select @.refuse_commit()")


def allow_commit(db: Database) -> None:
    db.run("close tieout_guard")
