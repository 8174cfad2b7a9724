"""Inspects what outbox_sql/ puts in the source."""

from datetime import datetime
from typing import cast

import msgspec
import psycopg

from tieout.model.settings import Settings
from tieout.model.tables import Shape
from tieout.pg import catalog
from tieout.pg.db import Database, quote


class Captured(msgspec.Struct):
    table_name: str
    source: str  # the table's present name, as tieout.toml would give it
    firing: bool
    storage: str
    key: tuple[str, ...] | None = None
    kept: list[str] | None = None  # the only columns that are sent
    own: list[str] | None = None  # the columns that this side owns, in a two-way table
    by_key: bool | None = None  # None for the triggers of format 2
    is_outdated: bool | None = None  # they would be faster if they were made again

    def sends(self, settings: Settings, shape: Shape, key: tuple[str, ...]) -> bool:
        """Whether the triggers send just what a table with these settings should."""
        return self.firing and (self.key, self.kept, self.own) == (key, *kept_and_own(settings, shape))


def kept_and_own(settings: Settings, shape: Shape) -> tuple[list[str] | None, list[str] | None]:
    kept = shape.names if settings.exclude or settings.owners else None
    return kept, settings.owned("source") if settings.owners else None


class Health(msgspec.Struct):
    identity: str  # changes when the source is restored, promoted or replaced
    installation: str
    version: int
    fence: int
    now: datetime
    slot: str | None  # its wal_status
    streaming: bool
    wal_bytes: int


def published(db: Database, shape: Shape) -> str | None:
    """The digest of a table's storage, if the second connector's publication has it."""
    select = """select md5(concat(r.oid, (
                    select string_agg(concat(oid, ':', relfilenode), ',' order by oid) from pg_class
                    where oid in (select prrelid union select relid from pg_partition_tree(prrelid)))))
                from @.pipeline join pg_publication p on pubname = slot || '__wal'
                join pg_publication_rel r on prpubid = p.oid where prrelid = to_regclass($1)"""
    return cast(str | None, db.value(select, catalog.qualified(shape)))


def captured(db: Database) -> list[Captured]:
    if not db.exists():
        return []
    return db.structs(
        Captured,
        """select coalesce(table_name, '') as table_name, firing, storage, key, kept, fields -> 'own' as own,
                  fields -> 'by_key' as by_key, fields -> 'is_outdated' as is_outdated,
                  case when nspname = 'public' and relname !~ '[.]' then '' else nspname || '.' end || relname as source
           from @.captured t join pg_class c on c.oid = source join pg_namespace n on n.oid = relnamespace,
                to_json(t) as fields""",  # the view of an older format lacks some of them
    )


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


def log_position(db: Database) -> tuple[int, int]:
    """Where the log ends, and the time in milliseconds. Taking an xid makes the next answer a higher one."""
    select = """select (pg_current_wal_insert_lsn() - '0/0')::bigint,
                       (extract(epoch from clock_timestamp()) * 1000)::bigint, pg_current_xact_id()"""
    position, millis, _ = db.rows(select)[0]
    return position, millis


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


def ids(db: Database) -> list[object] | None:
    """The installation's id, in a list that a dump of the schema alone leaves empty. None if we may not look."""
    try:
        with db.transaction():
            return db.column("select id from @.pipeline")
    except psycopg.errors.InsufficientPrivilege:
        return None


def marked_partitions(db: Database) -> list[tuple[str, int]]:
    """The first connector's topics, each with its number of partitions."""
    return db.rows("select topic, partitions from @.topics where not wal order by 1")
