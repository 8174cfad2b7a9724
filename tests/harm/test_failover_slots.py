"""From PostgreSQL 17 on, our slots are failover slots."""

import pytest

from tests.support.pipeline import eventually
from tests.support.servers import psql, set_for_server
from tieout.model.errors import ConfigError

pytestmark = pytest.mark.pg18

TABLES = "create table t (id int primary key); create table w (id int primary key)"
BOTH_CONNECTORS = '[tables.t]\n[tables.w]\ncapture = "wal"\n'


def failover(p):
    return [on for (on,) in p.source("select failover from pg_replication_slots where database = current_database()")]


def test_a_dbas_script_makes_them_and_setup_converts_older_ones_without_a_gap(p):
    p.source(TABLES)
    assert psql(p.source.dsn, p.configure(BOTH_CONNECTORS).cli("sql", "install")).returncode == 0
    assert failover(p) == [True, True]
    p.setup().drain()

    for flag in ([], ["--wal"]):
        p.cli("connector", "pause", *flag)
    older = "".join(f"ALTER_REPLICATION_SLOT tieout_{p.name}{end} (FAILOVER false);\n" for end in ("", "__wal"))
    assert psql(f"{p.source.dsn}?replication=database", older).returncode == 0
    p.connect.start()
    p.source("insert into t values (1); insert into w values (1)")
    assert p.cli("doctor", status=1).count("is no failover slot") == 2
    assert p.cli("setup").count("a failover slot") == 2
    assert failover(p) == [True, True]
    p.drain()
    p.assert_agrees("t", "w")


def test_a_standby_that_the_slot_must_wait_for_is_named(own_database, pipelines):
    p = pipelines(source=own_database())
    p.source(TABLES)
    p.configure("[tables.t]").setup().start()
    p.sync()
    assert failover(p) == [True]
    p.source("select pg_create_physical_replication_slot('london', true)")
    set_for_server(p.source, "synchronized_standby_slots", "london")
    p.source("insert into t values (1)")
    eventually(lambda: p.source("select from pg_stat_activity where wait_event = 'WaitForStandbyConfirmation'"))
    assert "synchronized_standby_slots names london" in p.problems()
    with pytest.raises(ConfigError, match="Start that standby"):
        p.setup()

    set_for_server(p.source, "synchronized_standby_slots", "")
    p.sync()
    p.assert_agrees("t")
