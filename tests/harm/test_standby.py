"""A connector never becomes the source's synchronous standby, and never keeps the source from shutting down."""

import signal

import psycopg
import pytest

from tests.support.pipeline import eventually
from tests.support.servers import ours, set_for_server, walsenders
from tieout.model.errors import ConfigError
from tieout.model.retry import wait_until
from tieout.pg import slots
from tieout.pg.db import source_of

TABLES = "create table t (id int primary key); create table w (id int primary key)"
BOTH_CONNECTORS = '[tables.t]\n[tables.w]\ncapture = "wal"\n'
TAKES_US = {
    "*": True,
    "FIRST 1 (london, *)": True,
    'ANY 2 (london,"*")': True,
    'london, "debezium STREAMING"': True,
    "ANY 1 (london, paris)": False,
    '"a,*", "Debezium", "say ""*"""': False,
}


def test_a_source_that_would_take_the_connector_for_a_standby_is_refused(own_database, pipelines):
    p = pipelines(source=own_database())
    p.source("set synchronous_commit = local")
    set_for_server(p.source, "synchronous_standby_names", "*")
    assert "Name the real standbys" in p.configure().cli("setup", status=2)
    assert ours(p.source) == ours(p.target) == []

    set_for_server(p.source, "synchronous_standby_names", "")
    p.setup(skip=["connector"])
    for names, takes_us in TAKES_US.items():
        set_for_server(p.source, "synchronous_standby_names", names)
        with source_of(p.config) as source:
            assert bool(slots.standby_names_that_take_us(source)) == takes_us
        try:
            p.source(f"select {p.capture}.stand_aside('none')")
        except psycopg.errors.RaiseException as error:
            assert takes_us, error
        else:
            assert not takes_us, names


def test_the_way_back_is_refused_before_either_side_is_changed(own_database, pipelines):
    p = pipelines(target=own_database())
    p.source(TABLES)
    set_for_server(p.target, "synchronous_standby_names", "*")
    with pytest.raises(ConfigError, match="The target has synchronous_standby_names"):
        p.configure('[tables.t]\nowners = { rows = "source" }').setup()
    assert ours(p.source) == ours(p.target) == []


def test_with_no_consumer_both_connectors_leave_when_the_setting_changes_and_lose_nothing(own_database, pipelines):
    p = pipelines(source=own_database())
    p.source(TABLES + "; set synchronous_commit = local; create role debezium login replication password 'its-secret'")
    login = '[connect.config]\n"database.user" = "debezium"\n"database.password" = "its-secret"'
    p.configure(BOTH_CONNECTORS + login).setup().drain()
    assert walsenders(p.source) == 2

    set_for_server(p.source, "synchronous_standby_names", "ANY 1 (london, *)")
    eventually(lambda: walsenders(p.source), 0, seconds=20)
    p.source("insert into t values (1); insert into w values (1)")
    assert "would take the connector for a synchronous standby" in p.problems()
    for command, status in ((["doctor"], 1), (["heal"], 2), (["connector", "resume"], 2)):
        assert "synchronous_standby_names" in p.cli(*command, status=status)
    p.connect.restart()  # as someone might, past tieout
    assert not wait_until(lambda: walsenders(p.source), 4)

    set_for_server(p.source, "synchronous_standby_names", "")
    p.setup().drain()
    p.assert_agrees("t", "w")


def shuts_down(p, seconds):
    server = p.source.server
    server.process().send_signal(signal.SIGINT)
    return wait_until(lambda: not server.process(), seconds)


def confirming(p):
    """Until a connector has confirmed something, a shutdown does not wait for it."""
    eventually(lambda: p.source.one("select bool_and(flush_lsn is not null) from pg_stat_replication"))


def test_the_source_shuts_down_past_a_paused_connector_and_a_running_one(own_database, pipelines):
    p = pipelines(source=own_database())
    p.source(TABLES)
    p.configure(BOTH_CONNECTORS).setup()
    confirming(p)
    p.cli("connector", "pause")
    p.source("insert into t select generate_series(1, 12000); insert into w values (1)")
    assert shuts_down(p, 25)

    p.source.disconnect()
    p.source.server.start()
    assert "RUNNING" in p.cli("connector", "resume")
    p.drain()
    p.assert_agrees("t", "w")


def test_a_connector_that_cannot_write_to_kafka_is_timed_out_and_an_idle_one_is_not(own_database, pipelines):
    p = pipelines(source=own_database())
    p.source(TABLES)
    # Debezium's own keep-alive comes every 10 s, and would outlast this.
    p.configure('[tables.t]\n[connect.config]\n"driver.options" = "-c wal_sender_timeout=12s"').setup()
    confirming(p)
    readers = p.source("select pid from pg_stat_replication")
    assert not wait_until(lambda: p.source("select pid from pg_stat_replication") != readers, 14)

    for topic in p.topics:
        p.cluster.delete(topic)
    eventually(lambda: p.cluster.topics(p.topics), {})
    # This is more than the connector's queue and buffer take.
    p.source("alter table t add note text; insert into t select generate_series(1, 1200), repeat('x', 100000)")
    eventually(lambda: walsenders(p.source), 0, seconds=45)
    assert shuts_down(p, 10)
    for topic in p.topics:  # or the task would not end
        p.cluster.create(topic, 4)
