"""Each way in which the stream's history can break is noticed, and recovered from."""

import threading

import pytest
from confluent_kafka import TopicPartition

from tests.support import dumps
from tests.support.pipeline import STREAM, eventually
from tieout.pg import slots
from tieout.pg.db import source_of, target_of
from tieout.runtime import prune

HANDLER = (
    'app.on("a")(lambda event, tx: tx.execute("insert into done (key, n) values (%s, %s)", [event.key, event.payload]))'
)


@pytest.fixture
def p(p):
    """A pipeline that has applied row and event 0."""
    p.source("create table t (id int primary key, n int, note text)")
    p.target("create table done (at serial, key text, n int)")
    p.configure("[tables.t]", top='owner = "us"', handlers=HANDLER).setup()
    write(p, 0, 1)
    p.drain()
    return p


def write(p, first, last):
    p.source("insert into t select g, g from generate_series(%s::int, %s) g", first, last - 1)
    p.emit(*(("a", n % 3, "T", n) for n in range(first, last)))


def reach_kafka(p):
    topics = p.cluster.topics(p.topics).values()
    before = p.cluster.ends(topics)
    p.source(f"select {p.capture}.fence()")
    eventually(lambda: all(end > before[at] for at, end in p.cluster.ends(topics).items()))
    return p.cluster.ends(topics)


def drop_slot(p):
    p.connect.stop()
    with source_of(p.config) as source:
        slots.drop_slot(source, f"tieout_{p.name}")


def assert_whole(p, count):
    p.assert_agrees("t")
    assert sorted(n for (n,) in p.target("select n from done")) == list(range(count))
    assert p.target("select n from done order by key, at") == p.target("select n from done order by key, n")
    assert p.problems() == ""


def test_a_dropped_slot_is_not_made_again_in_silence(p):
    drop_slot(p)
    write(p, 1, 10)
    p.connect.forget_offsets()
    p.connect._call("PUT", f"/connectors/{p.connect.name}/resume")
    eventually(
        lambda: (
            "The replication slot is gone"
            in (p.connect.status().error or "") + p.stack.connect.log.read_text()[-20000:]
        )
    )
    assert p.source("select from pg_replication_slots where database = current_database()") == []
    assert "slot has been dropped" in p.drain(status=1)
    assert "tieout heal" in p.cli("setup", status=1)
    write(p, 10, 20)
    assert "deliver 19 events and 19 changes" in p.cli("heal")
    assert_whole(p, 20)


def test_a_slot_made_again_by_hand_is_caught_by_the_audit(p):
    drop_slot(p)
    write(p, 1, 10)
    p.source("update t set note = repeat('oversize', 200000) where id = 1")
    p.source("select pg_create_logical_replication_slot(%s, 'pgoutput')", f"tieout_{p.name}")
    p.connect.forget_offsets()
    p.connect.start()
    assert "9 messages that the source sent have not arrived" in p.drain(status=1)
    p.assert_agrees("t")  # changes need no person: their versions keep them in order
    p.cli("heal")
    assert_whole(p, 10)


@pytest.mark.disruptive
def test_an_invalidated_slot_halts_a_running_consumer_until_it_is_healed(p):
    consumer = p.start()
    p.connect.stop()
    write(p, 1, 10)
    try:
        p.source("alter system set max_slot_wal_keep_size = 0")
        p.source("select pg_reload_conf()")
        status = "select wal_status from pg_replication_slots where database = current_database()"
        eventually(
            lambda: [p.source(step) for step in ("select txid_current(), pg_switch_wal()", "checkpoint", status)][-1],
            [("lost",)],
        )
    finally:
        p.source("alter system reset max_slot_wal_keep_size")
        p.source("select pg_reload_conf()")
    eventually(lambda: "Halted: The replication slot was invalidated" in consumer.log.read_text())
    p.cli("heal")
    write(p, 10, 20)
    p.sync()
    assert consumer.poll() is None
    assert_whole(p, 20)


@pytest.mark.parametrize("loss", ["messages expired", "made again", "to 6 partitions"])
def test_a_topic_that_lost_or_moved_messages(p, loss):
    write(p, 1, 11)
    ends, cluster = reach_kafka(p), p.cluster
    if loss == "messages expired":
        for answer in cluster._admin.delete_records([TopicPartition(*at, end) for at, end in ends.items()]).values():
            answer.result()
    for topic in p.topics:
        if loss == "made again":
            cluster.delete(topic)
            cluster.create(topic, 4)
        elif "partitions" in loss:
            cluster.widen(topic, 6)
    write(p, 11, 21)
    assert loss in p.drain(status=1)
    assert p.target.one("select count(*) from done") == 1
    p.cli("heal")
    assert_whole(p, 21)


def dump_and_later_restore(db):
    script = dumps.dump(db)

    def restore():
        db.drop()
        db.__init__(db.server, db.name)
        dumps.restore(db, script)

    return restore


def test_a_restored_target_catches_up_by_itself(p):
    restore = dump_and_later_restore(p.target)
    write(p, 1, 10)
    p.drain()
    restore()
    p.drain()
    assert_whole(p, 10)


def test_a_restored_sources_new_changes_do_not_lose_to_its_forgotten_ones(p):
    restore = dump_and_later_restore(p.source)
    p.source("insert into t values (50, 50); update t set n = 1; update t set n = 2")
    p.drain()
    drop_slot(p)
    restore()
    p.source("update t set n = 7")
    write(p, 1, 2)
    assert "restored, promoted or replaced" in p.drain(status=1)
    p.cli("heal")
    p.source("insert into t values (50, 51)")
    p.drain()
    assert_whole(p, 2)


def test_repartition_keeps_each_keys_order(p):
    write(p, 1, 200)
    assert "higher number" in p.cli("repartition", 4, status=2)
    p.cli("repartition", 7)
    write(p, 200, 400)
    p.drain()
    assert [topic.partitions for topic in p.cluster.topics(p.topics).values()] == [1, 7]
    assert_whole(p, 400)


def test_pruning_takes_only_what_is_old_and_accounted_for(p):
    def pruned():
        config = p.config
        with source_of(config) as source, target_of(config) as target:
            prune.prune(config, source, target, threading.Event())
        left = f"select (select count(*) from {p.capture}.changes), (select count(*) from tieout.outbox)"
        return (*p.source(left)[0], p.target.one(f"select count(*) from {p.state}.inbox"))

    p.configure("[keep]\narchive_outbox = true\n[tables.t]")
    assert pruned() == (1, 1, 1)
    write(p, 1, 5)
    p.source(
        f"update tieout.outbox set created_at = now() - interval '40 days'; update {p.capture}.changelog "
        "set created_at = '2001-01-01'"
    )
    p.target(f"update {p.state}.inbox set at = now() - interval '41 days'")
    p.source("insert into tieout.pipelines values ('another', null, 0)")
    assert pruned()[:2] == (4, 5)
    p.source("delete from tieout.pipelines where name = 'another'")
    assert pruned() == (4, 4, 0)
    assert p.source.one("select count(*) from tieout.outbox_archive") == 1
    p.drain()
    assert p.target.one("select count(*) from done") == 5


def test_a_change_handler_gets_each_lost_change_and_a_subscriber_each_lost_event(p, pipelines):
    handlers = (
        HANDLER
        + '\napp.on_change("t")(lambda change, tx: tx.execute("insert into seen values (%s)", [change.image["n"]]))'
    )
    p.target("create table seen (n int)")
    p.configure("[tables.t]", handlers=handlers).drain()
    team = pipelines(source=p.source)
    team.configure(top=f'subscribe = ["{p.name}"]', stream=STREAM.partition("[connect]")[0], source=False).cli("setup")
    drop_slot(p)
    p.source("update t set n = 1; update t set n = 2")
    p.emit(("a", 1, "T", 1))
    p.cli("heal")
    assert p.target("select * from seen") == [(1,), (2,)]
    team.drain()
    assert team.status().unhandled == {"a T": 2}

    ends, cluster = reach_kafka(p), p.cluster
    for answer in cluster._admin.delete_records([TopicPartition(*at, end) for at, end in ends.items()]).values():
        answer.result()
    assert "cannot be recovered from here" in team.cli("heal", status=1)
    assert "messages expired" in team.problems()
