"""How our replication slots stand to the source's own standbys."""

import re

import psycopg

from tieout.model.errors import TieoutError
from tieout.model.retry import summary, wait_until
from tieout.pg.db import Database, quote

_FIRST_WITH_FAILOVER = 170000
# Debezium's name cannot be changed. stand_aside() in changelog.sql has the same test, for the connector itself.
_NAMES_THAT_TAKE_US = {"*", '"*"', '"debezium streaming"'}


def standby_names_that_take_us(db: Database) -> str | None:
    """synchronous_standby_names, if a connector would count as one of them."""
    names: str = db.value("show synchronous_standby_names")
    return names if _NAMES_THAT_TAKE_US & set(re.findall(r'"(?:[^"]|"")*"|\*', names.lower())) else None


def absent_standbys(db: Database) -> list[str]:
    """The physical slots that a failover slot must wait for, and that nobody is reading."""
    return db.column(
        """select name from regexp_split_to_table(lower(current_setting('synchronized_standby_slots', true)),
                                                  '[\\s,"]+') as name
           where name <> '' and not exists (
               select from pg_replication_slots where slot_name = name and slot_type = 'physical' and active)"""
    )


def lacks_failover(db: Database, slot: str) -> bool:
    """Whether the server could have its standbys keep a copy of this slot, and the slot does not ask for it."""
    return db.conn.info.server_version >= _FIRST_WITH_FAILOVER and bool(
        db.value(
            "select not failover from pg_replication_slots where slot_name = $1 and database = current_database()", slot
        )
    )


def may_replicate(db: Database) -> bool:
    return bool(
        db.value(
            """select bool_or(rolsuper or rolreplication) filter (where rolname = current_user)
                      or bool_or(rolname = 'rds_replication' and pg_has_role(oid, 'member')) from pg_roles"""
        )
    )


def failover_command(slot: str) -> str:
    """Only a replication connection takes it, and it waits for as long as the slot is being read."""
    return f"ALTER_REPLICATION_SLOT {quote(slot)} (FAILOVER)"


def make_failover(db: Database, dsn: str, slot: str) -> None:
    """The slot keeps its position."""
    if not wait_until(lambda: not db.value("select active from pg_replication_slots where slot_name = $1", slot), 30):
        raise TieoutError(f"Something still reads the slot {slot}. Find it in pg_stat_replication, and stop it.")
    try:
        with psycopg.connect(dsn, replication="database", autocommit=True, connect_timeout=10) as conn:
            conn.execute(failover_command(slot).encode())
    except psycopg.Error as error:
        raise TieoutError(
            f"The slot {slot} cannot be made a failover slot: {summary(error)}. "
            "Check max_wal_senders, and run this again."
        ) from None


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
