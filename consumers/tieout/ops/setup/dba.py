"""The SQL that set-up and teardown run in the source, and the same as scripts for a DBA to apply with psql."""

from tieout.capture import describe
from tieout.capture.describe import SourceTable
from tieout.capture.log import publication
from tieout.config import Config
from tieout.guards import hazards, requirements
from tieout.model.errors import ConfigError
from tieout.pg import catalog, dumps, mapping
from tieout.pg.db import Database, literal, quote
from tieout.store import ddl, installation


def table_calls(config: Config, source: Database, tables: list[SourceTable]) -> dict[str, str]:
    """What it takes to make the source capture just these tables, by what each part does. Each is one transaction."""
    known, calls = installation.captured(source), {}
    triggered = [table for table in tables if table.settings.kind == "trigger"]
    kept = [installation.triggers_of(table.name, table.relation.shape, known) for table in triggered]
    for stale in known:
        if stale not in kept:
            calls[f"take the triggers off {stale.source}"] = ddl.release_call(config, stale.source)
    for table, found in zip(triggered, kept, strict=True):
        shape, key = mapping.source_side(table.name, table.settings, table.relation)
        if not (found and found.sends(table.settings, shape, key)):
            calls[f"capture {table.name} with triggers"] = ddl.capture_call(
                config, table.name, table.settings, shape, key
            )
    logged = [table for table in tables if table.settings.kind == "wal"]
    requirements.refuse(publication.refusals(source, [table.relation.oid for table in logged]))
    published = """select prrelid from pg_publication_rel join pg_publication p on p.oid = prpubid
                   where pubname = $1 and prrelid::regclass::text !~ 'wal_markers$'"""
    if set(source.column(published, config.wal_slot)) != {table.relation.oid for table in logged}:
        names = ", ".join(table.name for table in logged) or "no table"
        calls[f"read {names} from the log"] = ddl.publish_call(config, [table.shape for table in logged])
    outbox = catalog.require(source, config.source.outbox) if config.source and config.source.outbox else None
    adopted = "select tgrelid from pg_trigger where tgname = $1 and tgparentid = 0 and tgenabled <> 'D'"
    if source.column(adopted, f"{config.slot}_forward") != ([outbox.oid] if outbox else []):
        requirements.refuse(requirements.outbox(outbox.shape) if outbox else ())
        script = ddl.script(config, "adopt_outbox.sql", outbox=catalog.qualified(outbox.shape) if outbox else "")
        calls[f"publish what is inserted into {outbox.shape if outbox else 'no outbox but ours'}"] = script
    ordering = "select count(*) from pg_trigger where tgname = $1 and tgenabled = 'A'"
    if source.value(ordering, f"{config.slot}_commit") != 2 * config.relays:
        step = f"{'note' if config.relays else 'stop noting'} the order in which events commit, for the relay"
        calls[step] = f"call {quote(config.capture_schema)}.order_commits({config.relays});\n"
    return calls


def grants(config: Config) -> str:
    emitters = config.source.emitters if config.source else ()
    script = dumps.script() + "".join(ddl.script(config, "grant_emitter.sql", role=role) for role in emitters)
    role = str(config.connect.config.get("database.user", "")) if config.connect else ""
    if role and not role.startswith("${"):
        script += ddl.script(config, "grant_connector.sql", role=role)
    return script


def install(config: Config, source: Database) -> str:
    """Every statement creates only what is missing or replaces a function, so this is the upgrade too."""
    head, role = _head(config, "Installs or upgrades"), source.conn.info.user
    requirements.refuse(hazards.of_source(config, source))
    ours = "".join(ddl.script(config, file, role=role) for file in ("grant_connector.sql", "grant_consumer.sql"))
    slots = ddl.slot_script(config, wal=False) + (ddl.slot_script(config, wal=True) if config.has_wal else "")
    calls = table_calls(config, source, describe.from_source(config, source)).values()
    return f"{head}{_transaction(ddl.install_script(config) + grants(config) + ours)}{slots}\n" + "".join(
        map(_transaction, calls)
    )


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
