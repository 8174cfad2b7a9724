"""What set-up and teardown run in the source, as scripts for a DBA to apply with psql."""

from tieout.capture import describe
from tieout.config import Config
from tieout.guards import hazards
from tieout.model.errors import ConfigError
from tieout.model.problems import refuse
from tieout.pg.db import literal, source_of
from tieout.pipeline.direction import Direction
from tieout.store import ddl


def install(direction: Direction) -> str:
    """Every statement creates only what is missing or replaces a function, so this is the upgrade too."""
    with source_of(config := direction.config) as source:
        head, role = _head(config, "Installs or upgrades"), source.conn.info.user
        refuse(hazards.of_source(config, source))
        survey = describe.from_source(direction, source)
        slots = "".join(stream.slot_script for stream in describe.streams(direction, source, survey))
        calls = "".join(map(_transaction, describe.source_calls(direction, source, survey).values()))
    head += "".join(f"-- {line}\n" for table in survey.left for line in str(table).splitlines())
    ours = "".join(ddl.script(config, file, role=role) for file in ("grant_connector.sql", "grant_consumer.sql"))
    return f"{head}{_transaction(ddl.install_script(config) + ddl.grants(config) + ours)}{slots}\n{calls}"


def uninstall(config: Config, *, outbox: bool) -> str:
    slots = f"from pg_replication_slots where slot_name in ({literal(config.slot)}, {literal(config.wal_slot)})"
    first = (
        "-- Delete the connector first: tieout teardown --skip source\nselect "
        f"pg_drop_replication_slot(slot_name)\n{slots};\n\n"
    )
    files = ("uninstall.sql", "uninstall_outbox.sql")[: 1 + outbox]
    return _head(config, "Removes") + first + _transaction("".join(ddl.script(config, file) for file in files))


def _transaction(script: str) -> str:
    return f"begin;\n{script.rstrip()}\ncommit;\n\n"


def _head(config: Config, what: str) -> str:
    if not config.installs:
        raise ConfigError("Without [source] and [connect], tieout installs nothing in a source.")
    return (
        f"-- {what} the tieout pipeline {config.name}. Apply with: psql -v ON_ERROR_STOP=1 -f FILE\n"
        "-- It waits half a second at most for any lock. If one is refused, apply it again: it is safe to repeat.\n\n"
    )
