"""Installs, inspects and removes what outbox_sql/ puts in the source."""

import time
from datetime import datetime

import msgspec
import psycopg

from tieout.config import Config
from tieout.errors import TieoutError
from tieout.pg import catalog, scripts
from tieout.pg.arrays import array, arrays
from tieout.pg.catalog import Relation
from tieout.pg.db import Database, literal, quote
from tieout.retry import on_lock_timeout, wait_until
from tieout.tables import Settings, Shape, Table

FORMAT = 2
_LOCK_PATIENCE = 60


class Captured(msgspec.Struct):
    table_name: str
    source: str  # the table's present name, as tieout.toml would give it
    firing: bool
    storage: str
    key: tuple[str, ...] | None = None
    kept: list[str] | None = None  # the only columns that are sent
    own: list[str] | None = None  # of a table that both sides write

    def sends(self, settings: Settings, shape: Shape, key: tuple[str, ...]) -> bool:
        """Whether the triggers send just what a table with these settings should."""
        return self.firing and (self.key, self.kept, self.own) == (key, *_kept_and_own(settings, shape))


def _kept_and_own(settings: Settings, shape: Shape) -> tuple[list[str] | None, list[str] | None]:
    return shape.names if settings.exclude or settings.owners else None, settings.owned(
        "source"
    ) if settings.owners else None


class Health(msgspec.Struct):
    identity: str  # changes when the source is restored, promoted or replaced
    installation: str
    version: int
    fence: int
    now: datetime
    slot: str | None  # its wal_status
    streaming: bool
    wal_bytes: int


def script(config: Config, file: str, **variables: str) -> str:
    return scripts.render(
        "tieout_outbox_sql", file, schema=config.capture_schema, slot=config.slot, wal_slot=config.wal_slot, **variables
    )


def run_ddl(db: Database, statements: str) -> None:
    """Run DDL in one transaction. Its own short lock_timeout protects the source's writers; we try again."""

    def attempt() -> None:
        with db.transaction():
            db.run("select pg_advisory_xact_lock(hashtextextended('tieout install', 0))")
            db.conn.execute(statements.encode())

    try:
        on_lock_timeout(_LOCK_PATIENCE)(attempt)
    except psycopg.errors.LockNotAvailable:
        raise TieoutError(
            f"For {_LOCK_PATIENCE} s another transaction has held a lock that this needs in the source. "
            "Find it in pg_stat_activity, and run this again when it has ended."
        ) from None


def installed_format(db: Database, part: str) -> int | None:
    if not db.value("select to_regclass('tieout.versions')"):
        return None
    found: int | None = db.value("select version from tieout.versions where part = $1", part)
    scripts.check_version("source", found, FORMAT)
    return found


def install_script(config: Config, *, outbox: bool = True) -> str:
    return (script(config, "outbox.sql") if outbox else "") + script(config, "changelog.sql")


def slot_script(config: Config, *, wal: bool) -> str:
    """The second connector's slot is no pipeline, and is not owed the outbox's events."""
    if not wal:
        return script(config, "slot.sql").split(";\n", config.relays)[-1]
    return scripts.render("tieout_outbox_sql", "slot.sql", slot=config.wal_slot).partition(";\n")[0] + ";\n"


def run_each(db: Database, statements: str) -> None:
    for statement in statements.split(";\n")[:-1]:  # a slot cannot share a transaction with a write
        db.conn.execute(statement.encode())


def slot_status(db: Database, slot: str) -> str | None:
    ours = "slot_name = $1 and database = current_database()"
    return next(
        iter(db.column(f"select coalesce(wal_status, 'lost') from pg_replication_slots where {ours}", slot)), None
    )


def drop_slot(db: Database, slot: str) -> None:
    ours = "from pg_replication_slots where slot_name = $1 and database = current_database()"
    wait_until(lambda: not db.value(f"select active {ours}", slot), 15)
    db.run(f"select pg_terminate_backend(active_pid, 5000) {ours} and active", slot)
    db.run(f"select pg_drop_replication_slot(slot_name) {ours}", slot)


def capture_call(config: Config, name: str, settings: Settings, shape: Shape, key: tuple[str, ...]) -> str:
    def names(columns: list[str] | tuple[str, ...]) -> str:
        return f"array[{', '.join(map(literal, columns))}]::text[]"

    kept, own = _kept_and_own(settings, shape)
    arguments = [
        literal(catalog.qualified(shape)),
        literal(name),
        names(key),
        "null" if kept is None else names(kept),
        *(() if own is None else (names(own), literal(config.partner.state_schema))),
    ]
    return f"call {quote(config.capture_schema)}.capture_table({', '.join(arguments)});\n"


def release_call(config: Config, source: str) -> str:
    return f"call {quote(config.capture_schema)}.release_table({literal(quote(*catalog.split(source)))});\n"


def publish_call(config: Config, shapes: list[Shape]) -> str:
    tables = ", ".join(literal(catalog.qualified(shape)) for shape in shapes)
    return f"call {quote(config.capture_schema)}.publish_tables(array[{tables}]::regclass[]);\n"


def set_topics(db: Database, partitions: dict[str, int], *, wal: bool) -> None:
    """Tell one connector's fences where to go."""
    db.run("delete from @.topics where wal = $1 and topic <> all ($2::text[])", wal, array(list(partitions)))
    db.run(
        """insert into @.topics select unnest($1::text[]), unnest($2::int[]), $3
           on conflict (topic) do update set partitions = excluded.partitions""",
        *arrays(list(partitions.items()), 2),
        wal,
    )


def published(db: Database, shape: Shape) -> Captured | None:
    """What `captured` is to a table with triggers, for one that is read from the log."""
    storage = db.value(
        """select md5(concat(r.oid, (select string_agg(concat(oid, ':', relfilenode), ',' order by oid) from pg_class
                                     where oid in (select prrelid union select relid from pg_partition_tree(prrelid)))))
           from @.pipeline join pg_publication p on pubname = slot || '__wal' join pg_publication_rel r
             on prpubid = p.oid
           where prrelid = to_regclass($1)""",
        catalog.qualified(shape),
    )
    return Captured("", str(shape), True, storage) if storage else None


def capture_of(db: Database, table: Table, known: list[Captured]) -> Captured | None:
    return published(db, table.source) if table.settings.kind == "wal" else triggers_of(table.name, table.source, known)


def shaped_now(db: Database | None, settings: Settings) -> int:
    """What `Table.shaped_at` is for columns as they are now."""
    return next_version(db) if db and settings.kind == "trigger" else time.time_ns() // 1_000_000


def captured(db: Database) -> list[Captured]:
    if not db.exists():
        return []
    return db.structs(
        Captured,
        """select coalesce(table_name, '') as table_name, firing, storage, key, kept, to_json(t) -> 'own' as own,
                  case when nspname = 'public' and relname !~ '[.]' then '' else nspname || '.' end || relname as source
           from @.captured t join pg_class c on c.oid = source join pg_namespace n on n.oid = relnamespace""",
    )


def locate(db: Database, name: str, settings: Settings, known: list[Captured]) -> Relation:
    """The table of this name or, if its owner has renamed it, the one that has its triggers."""
    renamed = next((table.source for table in known if table.table_name == name), name)
    return catalog.find(db, name, views=settings.kind == "poll") or catalog.require(db, renamed)


def triggers_of(name: str, shape: Shape, known: list[Captured]) -> Captured | None:
    wanted = (name, (shape.schema, shape.name))
    return next((table for table in known if (table.table_name, catalog.split(table.source)) == wanted), None)


def health(db: Database) -> Health | None:
    """None if the pipeline is not installed."""
    if not db.exists():
        return None
    return db.structs(
        Health,
        """select concat_ws('/', (pg_control_system()).system_identifier, left(pg_walfile_name(pg_current_wal_lsn()),
           8), id)
                      as identity,
                  id::text as installation, (select last_value from @.versions) as version,
                  (select last_value from @.fences) as fence, clock_timestamp() as now, wal_status as slot,
                  coalesce(active, false) as streaming,
                  (select coalesce(pg_current_wal_lsn() - min(restart_lsn), 0)::bigint from pg_replication_slots
                   where slot_name in (slot, slot || '__wal')) as wal_bytes
           from @.pipeline left join pg_replication_slots on slot_name = slot and database = current_database()""",
    )[0]


def next_version(db: Database) -> int:
    return int(db.value("select nextval($1)", quote(db.schema, "versions"))) if db.exists() else 0


def login(db: Database) -> dict[str, str]:
    """How we reached the source, with what libpq took from the environment and ~/.pgpass."""
    info = db.conn.info
    found = {
        "host": info.host,
        "port": str(info.port),
        "dbname": info.dbname,
        "user": info.user,
        "password": info.password,
    }
    return found | {key: value for key, value in info.get_parameters().items() if key in ("sslmode", "sslrootcert")}
