"""What a source must offer for our schema, triggers and slot. Each function yields what is wrong, with its remedy."""

from collections.abc import Iterator

from tieout.capture.steps import SourceTable
from tieout.config import Config
from tieout.guards import hazards
from tieout.guards.requirements import may_create, role_of
from tieout.model.tables import Shape
from tieout.pg import catalog, mapping, slots
from tieout.pg.db import Database, quote
from tieout.store import installation


def for_streaming(source: Database, config: Config) -> Iterator[str]:
    level, encoding = source.rows("select current_setting('wal_level'), current_setting('server_encoding')")[0]
    if level != "logical" and not config.relays:
        yield (
            f"The {source.side} has wal_level = {level}. Run ALTER SYSTEM SET wal_level = logical and restart it, "
            "or use the relay."
        )
    if config.relays and slots.slot_status(source, config.slot):
        yield (
            f"The slot {config.slot} would fill the {source.side}'s disk, as the relay does not read it. "
            f"Delete the connector {config.connector}, and run: select pg_drop_replication_slot('{config.slot}')"
        )
    if encoding != "UTF8" and not config.relays:
        yield f"The {source.side}'s encoding is {encoding}, and Debezium reads only UTF8. Use a UTF8 database."
    if source.value("select pg_is_in_recovery()"):
        yield f"The {source.side} is a standby, which takes no triggers. Point {source.side}.dsn at the primary."
    yield from hazards.of_source(config, source)


def for_installing(source: Database, config: Config, shapes: list[Shape]) -> Iterator[str]:
    dba = f"or have a DBA apply `{config.command} sql install` and pass --skip source."
    yield from may_create(source)
    elsewhere, here, free = source.rows(
        """select bool_or(slot_name = $1 and database <> current_database()), bool_or(slot_name = $1),
                  current_setting('max_replication_slots')::int - count(*) from pg_replication_slots""",
        config.slot,
    )[0]
    here = here or config.relays
    if elsewhere and not config.relays:
        yield f"Another database on the {source.side}'s server has the slot {config.slot}. Choose another `name`."
    if not here and free < 1:
        yield (
            f"The {source.side} has no free replication slot. Raise max_replication_slots, or drop one that is unused."
        )
    if not here and not slots.may_replicate(source):
        yield f"We may not create a replication slot. Run ALTER ROLE {role_of(source)} REPLICATION, {dba}"
    for role in config.source.emitters if config.source else ():
        if not source.value("select to_regrole($1)", quote(role)):
            yield (
                f"`emitters` names the role {role!r}, which the {source.side} does not have. Create it, "
                "or remove it there."
            )
    for shape in shapes:
        owner = "select pg_has_role(relowner, 'usage'), relowner::regrole::text from pg_class where oid = $1::regclass"
        if catalog.may(source, shape, "select") and not (found := source.rows(owner, catalog.qualified(shape))[0])[0]:
            yield (
                f"Only the owner of {shape} can enable triggers on it. Run GRANT {found[1]} TO {role_of(source)}, {dba}"
            )


def of_triggers(source: Database, config: Config, tables: list[SourceTable]) -> Iterator[str]:
    known = installation.captured(source)
    for table in tables:
        shape, key = mapping.source_side(table.name, table.settings, table.relation)
        found = installation.triggers_of(table.name, shape, known)
        if not (found and found.sends(table.settings, shape, key) and found.by_key == config.by_key):
            yield (
                f"The triggers on {table.name} are missing, or do not have the key, "
                "columns and consistency that tieout.toml asks for. "
                f"Run `tieout setup`, or have a DBA apply: {config.command} sql install"
            )


def of_outbox(shape: Shape) -> Iterator[str]:
    for name in ("id", "aggregatetype", "aggregateid", "type", "payload"):
        if name not in shape.names:
            yield f"{shape} is not an outbox in Debezium's shape: it has no column {name}. Check `outbox` in [source]."
    if "payload" in shape.names and shape.column("payload").base not in ("text", "character varying", "json", "jsonb"):
        yield f"The payload of {shape} must be JSON, in a text, json or jsonb column. Check `outbox` in [source]."
