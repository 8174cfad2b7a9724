"""The source's part of set-up and teardown, as scripts for a DBA to read and apply with psql."""

from tieout.admin import replicas, setup
from tieout.config import Config
from tieout.errors import ConfigError
from tieout.pg.db import Database, literal
from tieout.sources import capture


def _transaction(script: str) -> str:
    return f"begin;\n{script.rstrip()}\ncommit;\n\n"


def _head(config: Config, what: str) -> str:
    if not config.captures:
        raise ConfigError("Without [kafka] and [connect], tieout installs nothing in the source.")
    return (
        f"-- {what} the tieout pipeline {config.name}. Apply with: psql -v ON_ERROR_STOP=1 -f FILE\n"
        "-- It waits half a second at most for any lock. If one is refused, apply it again: it is safe to repeat.\n\n"
    )


def install(config: Config, source: Database) -> str:
    """Every statement creates only what is missing or replaces a function, so this is the upgrade too."""
    head, tables, role = _head(config, "Installs or upgrades"), replicas.wanted(config, source), source.conn.info.user
    grants = setup.grants(config) + capture.script(config, "grant_connector.sql", role=role)
    grants += capture.script(config, "grant_consumer.sql", role=role)
    calls = setup.table_calls(config, source, tables).values()
    return (
        head
        + _transaction(capture.install_script(config) + grants)
        + capture.script(config, "slot.sql")
        + "\n"
        + "".join(map(_transaction, calls))
    )


def uninstall(config: Config) -> str:
    slot = (
        "select pg_drop_replication_slot(slot_name) from pg_replication_slots "
        f"where slot_name = {literal(config.slot)};\n"
    )
    return (
        _head(config, "Removes")
        + "-- Delete the connector first: tieout teardown --skip source\n"
        + slot
        + "\n"
        + _transaction(capture.script(config, "uninstall.sql"))
    )
