"""PostgreSQL servers of a test's own, beside the shared Kafka and Connect, for what affects a whole server."""

import contextlib
import subprocess

import pytest

from tests.support.pipeline import Sql, eventually
from tieout.pg.db import literal
from tieout.stack import system
from tieout.stack.local import free_port
from tieout.stack.postgres import Postgres


@pytest.fixture
def own_database(tmp_path):
    """Makes a database on a new server, to pass to `pipelines` as its source or target."""
    with contextlib.ExitStack() as made:

        def make(name="own"):
            server = Postgres(name, tmp_path, free_port(), "own-secret")
            made.callback(server.delete)
            made.callback(server.kill)
            server.start()
            return Sql(server, name)

        yield make


def set_for_server(db, name, value):
    db(f"alter system set {name} = {literal(value)}")
    db("select pg_reload_conf()")
    eventually(lambda: db.one("select current_setting(%s)", name), value)


def walsenders(db):
    return db.one("select count(*) from pg_replication_slots where active and database = current_database()")


def psql(dsn, script):
    """Apply a script as a DBA would. Returns the finished process."""
    command = [system.postgres_bin() / "psql", "-v", "ON_ERROR_STOP=1", dsn]
    return subprocess.run(command, input=script, capture_output=True, text=True)


def ours(db):
    """The names of all that tieout has put in a database."""
    return db(
        """select nspname::text from pg_namespace where nspname ~ '^tieout'
           union all select slot_name from pg_replication_slots where database = current_database()"""
    )
