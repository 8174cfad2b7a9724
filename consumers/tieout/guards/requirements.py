"""What the source and the target must offer. Each function yields what is wrong, with its remedy."""

from collections.abc import Iterable, Iterator

from tieout.capture.describe import SourceTable
from tieout.config import Config
from tieout.guards import hazards
from tieout.model.errors import ConfigError
from tieout.model.tables import Settings, Shape
from tieout.pg import catalog, mapping, slots
from tieout.pg.db import Database, quote
from tieout.store import installation


def refuse(problems: Iterable[str]) -> None:
    if found := list(problems):
        raise ConfigError("\n".join(found))


def _role(db: Database) -> str:
    return quote(db.conn.info.user)


def _version(db: Database, oldest: int) -> Iterator[str]:
    if (major := db.conn.info.server_version // 10000) < oldest:
        yield f"The {db.side} is PostgreSQL {major}. Upgrade it to {oldest} or later."


def _may_create(db: Database) -> Iterator[str]:
    if not db.exists() and not db.value("select has_database_privilege(current_database(), 'create')"):
        grant = f"GRANT CREATE ON DATABASE {quote(db.conn.info.dbname)} TO {_role(db)}"
        yield f"We may not create our schema in the {db.side}. Have its owner run: {grant}"


def source_for_reading(source: Database, shapes: list[Shape]) -> Iterator[str]:
    yield from _version(source, 14)
    for shape in shapes:
        if shape.origin == "catalog" and not catalog.may(source, shape, "select"):
            grant = (
                f"GRANT USAGE ON SCHEMA {quote(shape.schema)} TO {_role(source)}; "
                f"GRANT SELECT ON {catalog.qualified(shape)} TO {_role(source)}"
            )
            yield f"We may not read {shape} in the source. Have its owner run: {grant}"


def source_for_streaming(source: Database, config: Config) -> Iterator[str]:
    level, encoding = source.rows("select current_setting('wal_level'), current_setting('server_encoding')")[0]
    if level != "logical" and not config.relays:
        yield (
            f"The source has wal_level = {level}. Run ALTER SYSTEM SET wal_level = logical and restart it, "
            "or use the relay."
        )
    if config.relays and installation.slot_status(source, config.slot):
        yield (
            f"The slot {config.slot} would fill the source's disk, as the relay does not read it. "
            f"Delete the connector {config.connector}, and run: select pg_drop_replication_slot('{config.slot}')"
        )
    if encoding != "UTF8" and not config.relays:
        yield f"The source's encoding is {encoding}, and Debezium reads only UTF8. Use a UTF8 database."
    if source.value("select pg_is_in_recovery()"):
        yield "The source is a standby, which takes no triggers. Point source.dsn at the primary."
    yield from hazards.of_source(config, source)


def source_for_installing(source: Database, config: Config, shapes: list[Shape]) -> Iterator[str]:
    dba = "or have a DBA apply `tieout sql install` and pass --skip source."
    yield from _may_create(source)
    elsewhere, here, free = source.rows(
        """select bool_or(slot_name = $1 and database <> current_database()), bool_or(slot_name = $1),
                  current_setting('max_replication_slots')::int - count(*) from pg_replication_slots""",
        config.slot,
    )[0]
    here = here or config.relays
    if elsewhere and not config.relays:
        yield f"Another database on the source's server has the slot {config.slot}. Choose another `name`."
    if not here and free < 1:
        yield "The source has no free replication slot. Raise max_replication_slots, or drop one that is unused."
    if not here and not slots.may_replicate(source):
        yield f"We may not create a replication slot. Run ALTER ROLE {_role(source)} REPLICATION, {dba}"
    if not source.value("select exists (select from pg_available_extensions where name = 'hstore')"):
        yield "The source lacks the hstore extension. Install PostgreSQL's contrib package on its server."
    for role in config.source.emitters if config.source else ():
        if not source.value("select to_regrole($1)", quote(role)):
            yield f"`emitters` names the role {role!r}, which the source does not have. Create it, or remove it there."
    for shape in shapes:
        owner = "select pg_has_role(relowner, 'usage'), relowner::regrole::text from pg_class where oid = $1::regclass"
        if catalog.may(source, shape, "select") and not (found := source.rows(owner, catalog.qualified(shape))[0])[0]:
            yield f"Only the owner of {shape} can enable triggers on it. Run GRANT {found[1]} TO {_role(source)}, {dba}"


def triggers(source: Database, tables: list[SourceTable]) -> Iterator[str]:
    known = installation.captured(source)
    for table in tables:
        shape, key = mapping.source_side(table.name, table.settings, table.relation)
        found = installation.triggers_of(table.name, shape, known)
        if table.settings.kind == "trigger" and not (found and found.sends(table.settings, shape, key)):
            yield (
                f"The triggers on {table.name} are missing, or do not send the key "
                "and columns that tieout.toml asks for. "
                "Run `tieout setup`, or have a DBA apply: tieout sql install"
            )


def outbox(shape: Shape) -> Iterator[str]:
    for name in ("id", "aggregatetype", "aggregateid", "type", "payload"):
        if name not in shape.names:
            yield f"{shape} is not an outbox in Debezium's shape: it has no column {name}. Check `outbox` in [source]."
    if "payload" in shape.names and shape.column("payload").base not in ("text", "character varying", "json", "jsonb"):
        yield f"The payload of {shape} must be JSON, in a text, json or jsonb column. Check `outbox` in [source]."


def target_itself(target: Database) -> Iterator[str]:
    yield from _version(target, 15)
    if target.value("show transaction_read_only") == "on":
        yield "The target is read-only. Point target.dsn at a primary that takes writes."
    yield from _may_create(target)


def replica(target: Database, shape: Shape, settings: Settings) -> Iterator[str]:
    if not all(catalog.may(target, shape, privilege) for privilege in ("select", "insert", "update", "delete")):
        grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON {catalog.qualified(shape)} TO {_role(target)}"
        yield f"We may not write {shape} in the target. Have its owner run: {grant}"
    if settings.silences(shape) and not target.value(
        "select has_parameter_privilege('session_replication_role', 'set')"
    ):
        yield (
            f"{shape} has foreign keys or triggers, which must not act on copied rows. Drop them, or let us turn them "
            f"off for our own writes: GRANT SET ON PARAMETER session_replication_role TO {_role(target)}"
        )
