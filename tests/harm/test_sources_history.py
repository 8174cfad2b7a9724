"""A source whose disk is put back, on the same timeline, while no consumer is looking."""

import shutil
import subprocess

import pytest

from tests.support.pipeline import eventually
from tieout.capture.trigger.relay import Relay
from tieout.pg.db import source_of

HANDLER = 'app.on("a")(lambda event, tx: tx.execute("insert into done values (%s)", [event.payload]))'


@pytest.fixture
def server(p):
    return p.source.server


@pytest.fixture
def p(own_database, pipelines):
    made = pipelines(source=own_database())
    made.source("create table t (id int primary key, n int); insert into t select generate_series(1, 40), 0")
    made.target("create table done (n int)")
    return made


def restart(p, server, between):
    p.source.disconnect()
    server.kill()
    between(server.data.resolve())
    server.start()


def back_up(p, server, tmp_path):
    """Returns what puts the disk back."""

    def put_back(data):
        shutil.rmtree(data)
        subprocess.run(["cp", "-a", tmp_path / "disk", data], check=True)

    restart(p, server, lambda data: subprocess.run(["cp", "-a", data, tmp_path / "disk"], check=True))
    return lambda: restart(p, server, put_back)


def reach_kafka(p):
    """Whatever the connector skips, until a marker gets through."""
    topics = p.cluster.topics(p.topics).values()
    before = p.cluster.ends(topics)

    def arrived():
        p.source(f"select pg_logical_emit_message(false, 'pad', repeat('x', 50000)), {p.capture}.fence()")
        return all(end > before[at] for at, end in p.cluster.ends(topics).items())

    eventually(arrived)


def run_on(p):
    """The counters pass where they were."""
    p.source("do $$ begin for step in 1..20 loop update t set n = 2 where id <= 30; commit; end loop; end $$")
    p.emit(*(("a", n, "T", n) for n in range(5)))
    p.source(f"select {p.capture}.fence() from generate_series(1, 100)")


@pytest.mark.parametrize("consumed", [True, False])
def test_lost_history_halts_the_pipeline_though_the_counters_have_caught_up(p, server, tmp_path, consumed):
    p.configure("[tables.t]", handlers=HANDLER).setup().drain()
    put_back = back_up(p, server, tmp_path)
    p.source("update t set n = 1; insert into t values (99, 1)")
    p.drain() if consumed else reach_kafka(p)
    put_back()
    run_on(p)
    reach_kafka(p)
    assert "gone back in time" in p.drain(status=1)
    p.cli("heal")
    p.assert_agrees("t")
    assert p.target("select n from done order by n") == [(n,) for n in range(5)]
    assert p.problems() == ""


@pytest.mark.parametrize("lost", [True, False])
def test_less_than_a_heartbeat_of_it_is_told_from_a_plain_restart(p, server, tmp_path, lost):
    p.configure("[tables.t]", handlers=HANDLER, relay=True).setup().drain()
    put_back = back_up(p, server, tmp_path)
    p.source("insert into t values (99, 1)")
    with source_of(p.config) as source:
        relay = Relay(p.config, None)
        relay._beat_at = float("inf")  # the row reaches Kafka, and no marker after it
        relay.publish_since(source, source.value("select coalesce(relayed::text, '3:3:') from tieout.pipelines"))
    put_back() if lost else restart(p, server, lambda _: None)
    run_on(p)
    assert ("gone back in time" in p.drain(status=int(lost))) == lost


def test_a_publisher_with_no_target_notices_events_that_its_connector_skipped(p):
    p.configure(target=False).setup().connect.stop()
    p.emit(("a", 1, "T", 2), ("a", 1, "T", 3))
    p.advance_slot()
    p.connect.forget_offsets()
    p.connect.start()
    p.emit(("a", 1, "T", 4))
    p.start()
    eventually(lambda: "2 events never reached Kafka" in p.problems(), seconds=90)
    assert p.source.one("select accounted from tieout.pipelines") == 0
    assert "publish 3 events again" in p.cli("heal")
    assert p.problems() == ""
