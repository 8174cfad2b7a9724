"""Capture that a dump of the source has carried into the target. It would fill a changelog that nobody reads."""

import psycopg

from tieout.config import Config
from tieout.model.errors import ConfigError
from tieout.pg import catalog, slots
from tieout.pg.db import Database, quote
from tieout.store import ddl, installation

_INSTALLED = """
select nspname::text from pg_namespace n join pg_class on (relnamespace, relname, relkind) = (n.oid, 'pipeline', 'r')
where nspname ~ '^tieout_capture_'
  and exists (select from pg_trigger join pg_proc p on p.oid = tgfoid where pronamespace = n.oid)
"""


def find(config: Config, source: Database, target: Database) -> list[str]:
    """The schemas of such copies. The target may be a source itself, so one that could be the original stays."""
    return [schema for schema in target.column(_INSTALLED) if _is_copy(config, source, target, schema)]


def _is_copy(config: Config, source: Database, target: Database, schema: str) -> bool:
    original, slot = source.beside(schema), _pipeline(schema).slot
    if slots.slot_status(target, slot):
        return False
    if (
        ids := installation.ids(target.beside(schema))
    ) == []:  # a dump of the schema alone leaves out the row with its id
        return True
    lives_in_source = schema == config.capture_schema or slots.slot_status(source, slot)
    if not (lives_in_source and original.exists()) or catalog.is_one_database(source, target):
        return False
    return ids is None or ids == installation.ids(original)


def _pipeline(schema: str) -> Config:
    """As much of it as it takes to name its parts."""
    return Config(schema.removeprefix("tieout_capture_"))


def remove(config: Config, source: Database, target: Database) -> list[str]:
    """Returns what it did. The copied outbox stays, for the application may move to the target."""
    done = []
    for schema in find(config, source, target):
        try:
            ddl.run_ddl(target, ddl.script(_pipeline(schema), "uninstall.sql"))
        except psycopg.errors.InsufficientPrivilege:
            raise ConfigError(trouble(schema)) from None
        done.append(f"remove the source's triggers and {schema} from the target, where a dump has put them")
    return done


def trouble(schema: str) -> str:
    schemas = f"{quote(schema)}, {quote(_pipeline(schema).trigger_schema)}"
    return (
        "A dump has put the source's capture triggers in the target, where they fill a changelog that nobody reads. "
        f"`tieout setup` removes them if it may. Or their owner can run there: DROP SCHEMA IF EXISTS {schemas} CASCADE"
    )
