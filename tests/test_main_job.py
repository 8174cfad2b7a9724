"""The guarantees, end to end through Kafka, and over both Debezium and the relay."""

import signal
import threading

import psutil
import pytest
from confluent_kafka import Consumer, TopicPartition

from tests.support import every_type
from tests.support.pipeline import STREAM, eventually
from tieout.capture.trigger.relay import Relay
from tieout.pg.db import source_of

COUNTER = """
@app.on("account", "Paid")
def pay(event, tx):
    tx.execute("insert into paid (key, n) values (%s, %s)", (event.key, event.payload["n"]))
"""
PAID = "create table paid (at serial, key text, n int)"
# `make test` runs these over the relay, and `make test-long` the rest, in which the publisher has little part.
OF_THE_PUBLISHER = ("test_every_type", "test_rows_and_events", "test_consumers_come_and_go", "test_a_killed_consumer")


def pytest_generate_tests(metafunc):
    name = metafunc.function.__name__
    relay = pytest.param("relay", marks=() if name.startswith(OF_THE_PUBLISHER) else pytest.mark.long)
    metafunc.parametrize("publisher", ["debezium"] if "killed_connect" in name else ["debezium", relay])


@pytest.fixture
def p(p, publisher):
    p.relay = publisher == "relay"
    return p


def payments(p, first, last):
    p.emit(*(("account", n % 7, "Paid", {"n": n}) for n in range(first, last)))


def assert_once_and_in_order(p, count):
    handled = p.target("select key, n from paid order by at")
    assert sorted(n for _, n in handled) == list(range(count))
    for key in {key for key, _ in handled}:
        own = [n for other, n in handled if other == key]
        assert own == sorted(own)


def committed_offsets(p):
    consumer = Consumer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], "group.id": p.name})
    found = consumer.committed([TopicPartition(f"{p.name}.events", n) for n in range(4)], timeout=10)
    consumer.close()
    return sum(max(0, partition.offset) for partition in found)


def progress(p):
    return p.target.one(f"select sum(next_offset) from {p.state}.progress where topic like '%%.events'")


def test_every_type_arrives_exactly_by_first_load_stream_and_repair(p):
    p.source(every_type.TYPES + f"create table everything (id bigint primary key, {every_type.COLUMNS})")
    every_type.fill(p.source, 9100000000000000)
    hostile = {
        "DateStyle": "'SQL,DMY'",
        "IntervalStyle": "sql_standard",
        "extra_float_digits": -3,
        "bytea_output": "escape",
    }
    for name, value in (hostile | {"TimeZone": "'Asia/Kathmandu'"}).items():
        p.source(f"alter database {p.name} set {name} = {value}; set {name} = {value}")
    p.target(
        f"alter database {p.name} set DateStyle = 'German,MDY'; alter database {p.name} set TimeZone = 'America/Lima'"
    )
    p.configure("[tables.everything]").setup()
    every_type.fill(p.source, 1)
    p.source("update everything set c0 = 1 where id in (1, 9100000000000000)")  # json and polygon have no equality
    p.drain()
    p.assert_agrees("everything")
    assert p.target.one("select count(*) from everything") == 10
    assert p.json("reconcile")["tables"][0]["verdict"] == "agreed"

    p.target("delete from everything")
    assert p.json("reconcile", "--repair")["tables"][0]["repaired"] == 10
    p.assert_agrees("everything")


def test_rows_and_events_follow_what_the_source_commits(p):
    p.source(
        """create table pref (id int primary key, a jsonb not null, b jsonb);
           create table parcel (id int primary key, lane text default 'slow');
           create table rate (id int primary key);
           create table sale (id int, zone int, primary key (id, zone)) partition by list (zone);
           create table essay (id int primary key, body text)"""
    )
    p.target("create table parcel (id int primary key, lane text default 'slow'); create table seen (payload text)")
    handlers = """
        @app.on("crate")
        def keep(event, tx):
            tx.execute("insert into seen values (%s)", [repr(event.payload)])
    """
    p.configure('[tables."public.*"]', handlers=handlers).setup().start()

    with p.source.connect() as slow, p.source.connect() as doomed:
        slow.execute("insert into parcel values (100, 'first to start'); select tieout.emit('crate', '1', 'Late', '1')")
        doomed.execute("insert into parcel values (200, 'never'); select tieout.emit('crate', '1', 'Never', '2')")
        p.source("insert into parcel values (1, null), (2, 'fast'); update parcel set lane = null where id = 2")
        p.sync()
        assert p.target("select * from parcel order by id") == [(1, None), (2, None)]
        doomed.rollback()
    p.source(
        """insert into pref values (1, 'null', null), (2, '"null"', 'null'); update pref set b = 'null' where id = 1"""
    )
    p.source("update pref set id = 3 where id = 2")
    p.source("insert into rate select generate_series(1, 20)")
    p.source("truncate rate; insert into rate values (3), (30)")
    p.source(
        "create table sale1 partition of sale for values in (1); create table sale2 partition of sale for values in (2)"
    )
    p.source("insert into sale values (1, 1), (2, 1); update sale set zone = 2 where id = 1")
    p.source("insert into essay select 1, string_agg(md5(g::text), '') from generate_series(1, 70000) g")
    p.source("insert into essay values (2, 'short')")
    p.source("""select tieout.emit('crate', '7', 'Packed', '{"labels":[],"note":null,"mix":[1,2.50,"a"]}')""")
    p.source(
        "insert into tieout.outbox (id, aggregatetype, aggregateid, type, payload) values (gen_random_uuid(), "
        "'odd name/é', '', 'T', '{}'::jsonb)"
    )
    p.sync()

    p.assert_agrees("pref", "parcel", "rate", "sale", "essay")
    assert p.target("select id from rate order by id") == [(3,), (30,)]
    assert sorted(p.target("select payload from seen")) == [
        ("1",),
        ("{'labels': [], 'note': None, 'mix': [1, Decimal('2.50'), 'a']}",),
    ]
    assert p.status().unhandled == {"odd name/é T": 1}


@pytest.mark.parametrize("moment", ["before the database commit", "before the offset commit"])
def test_a_killed_consumer_has_each_effect_once(p, moment):
    crash = """
import os
from tieout.kafka.reader import Reader
def die(*_):
    os.kill(os.getpid(), 9)
if os.environ.get("CRASH") == "before the offset commit":
    Reader.commit = lambda self, offsets, answered: die() if handled else None
handled = []
@app.on("account", "Paid")
def pay(event, tx):
    tx.execute("insert into paid (key, n) values (%s, %s)", (event.key, event.payload["n"]))
    handled.append(event)
    if os.environ.get("CRASH") == "before the database commit" and len(handled) == 3:
        die()
"""
    p.target(PAID)
    static = 'bootstrap.servers = "${TIEOUT_KAFKA}"\ngroup.instance.id = "one"'  # its successor need not wait
    p.configure(handlers=crash, stream=f'[kafka]\n{static}\n[connect]\nurl = "${{TIEOUT_CONNECT_URL}}"').setup()
    payments(p, 0, 200)
    assert p.start(env={"CRASH": moment}).wait(60) == -signal.SIGKILL

    effects = p.target.one("select count(*) from paid")
    if moment == "before the offset commit":
        assert effects > 0
        assert committed_offsets(p) < progress(p)
    else:
        assert effects < 3
        assert committed_offsets(p) <= progress(p)
    p.drain()
    assert_once_and_in_order(p, 200)
    assert committed_offsets(p) == progress(p)


@pytest.mark.disruptive
def test_events_that_a_killed_connect_sends_again_are_handled_once(p, stack):
    p.source("create table t (id int primary key, n int)")
    p.target(PAID)
    p.configure("[tables.t]", handlers=COUNTER).setup().start()
    p.sync()
    sent = 0

    def records():
        consumer = Consumer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], "group.id": "reader"})
        consumer.assign([TopicPartition(f"{p.name}.events", n, 0) for n in range(4)])
        found = consumer.consume(100_000, 1)
        consumer.close()
        return sum(dict(record.headers())["kind"] == b"event" for record in found)

    for _ in range(5):  # it may have flushed its offsets at that very moment
        payments(p, sent, sent := sent + 300)
        p.source("insert into t values (1, 1) on conflict (id) do update set n = t.n + 1")
        p.sync()
        stack.connect.kill()
        stack.connect.start()
        p.sync()
        if records() > sent:
            break
    assert records() > sent
    assert_once_and_in_order(p, sent)
    p.assert_agrees("t")


@pytest.mark.disruptive
def test_outages_are_waited_out_and_nothing_is_parked(p, stack):
    p.target(PAID)
    consumer = p.configure(top='owner = "us"', handlers=COUNTER).setup().start()
    payments(p, 0, 50)
    p.sync()

    stack.target.kill()
    payments(p, 50, 100)
    eventually(lambda: "waiting out an outage" in consumer.log.read_text())
    assert len(p.cluster.members()) == 1
    stack.target.start()
    p.target.disconnect()
    p.sync()

    stack.brokers[0].kill()
    payments(p, 100, 150)
    stack.brokers[0].start()
    p.sync()

    assert_once_and_in_order(p, 150)
    assert p.held() == []
    assert consumer.poll() is None


def test_a_target_that_turns_read_only_is_waited_for(p):
    p.source("create table t (id int primary key)")
    consumer = p.configure("[tables.t]", top='owner = "us"').setup().start()
    p.sync()
    p.target(f"alter database {p.name} set default_transaction_read_only = on")
    p.target("select pg_terminate_backend(pid) from pg_stat_activity where application_name = %s", p.state)
    p.source("insert into t values (1)")
    eventually(lambda: "The target is read-only" in consumer.log.read_text())
    assert p.target("select * from t") == []
    p.target(f"alter database {p.name} reset default_transaction_read_only")
    p.sync()
    p.assert_agrees("t")
    assert p.held() == []


def test_consumers_come_and_go_and_counters_never_go_back(p):
    p.source("create table counter (id int primary key, n int); insert into counter select generate_series(1, 30), 0")
    p.target(
        f"""{PAID}; create table counter (id int primary key, n int); create table went_back (id int);
            create function watch() returns trigger language plpgsql as
                $$ begin insert into went_back select new.id where new.n < old.n; return new; end $$;
            create trigger watch before update on counter for each row execute function watch();
           alter table counter enable always trigger watch"""
    )
    # The cooperative protocol moves partitions while the rest are being read. The relay's run has our default.
    stream = STREAM.replace(
        "[connect]", "[connect]" if p.relay else '"partition.assignment.strategy" = "cooperative-sticky"\n[connect]'
    )
    first = p.configure("[topics]\npartitions = 6\n[tables.counter]", handlers=COUNTER, stream=stream).setup().start()
    stop, sent = threading.Event(), [0]

    def traffic():
        with p.source.connect(autocommit=True) as conn:
            while not stop.wait(0.005):
                conn.execute("update counter set n = n + 1 where id = %s", [sent[0] % 30 + 1])
                conn.execute(
                    "select tieout.emit('account', %s, 'Paid', %s::text)", [str(sent[0] % 7), f'{{"n": {sent[0]}}}']
                )
                sent[0] += 1

    writer = threading.Thread(target=traffic)
    writer.start()
    try:
        for _ in range(2):
            second = p.start()
            eventually(lambda: len(p.cluster.members()) == 2)
            eventually(lambda until=sent[0] + 400: sent[0] > until)
            second.terminate()
            assert second.wait(30) == 0
    finally:
        stop.set()
        writer.join()
    p.sync()
    assert first.poll() is None
    p.assert_agrees("counter")
    assert p.target("select * from went_back") == []
    assert_once_and_in_order(p, sent[0])


SLOW = """
import os
@app.on("account", "Paid")
def pay(event, tx):
    tx.execute("insert into paid (key, n) values (%s, %s)", (event.key, event.payload["n"]))
    if os.environ.get("SLOW"):
        tx.execute("select pg_advisory_xact_lock(7)")
"""


def start_and_catch_in_a_batch(p):
    p.target(f"{PAID}; select pg_advisory_lock(7)")
    consumer = p.configure(handlers=SLOW).setup().start(env={"SLOW": "1"})
    payments(p, 0, 1)
    here = "database = (select oid from pg_database where datname = current_database())"
    eventually(lambda: p.target(f"select from pg_locks where objid = 7 and not granted and {here}"))
    return consumer


def test_sigterm_finishes_the_batch(p):
    consumer = start_and_catch_in_a_batch(p)
    consumer.terminate()
    p.target("select pg_advisory_unlock(7)")
    assert consumer.wait(30) == 0
    assert_once_and_in_order(p, 1)
    assert committed_offsets(p) == progress(p)


def test_a_frozen_former_owner_is_shut_out(p):
    frozen = start_and_catch_in_a_batch(p)
    frozen.send_signal(signal.SIGSTOP)
    p.target("select pg_advisory_unlock(7)")
    p.start()
    p.sync()
    frozen.send_signal(signal.SIGCONT)
    payments(p, 1, 50)
    eventually(lambda: (frozen.poll(), len(p.cluster.members())), (None, 2))
    p.sync()
    assert_once_and_in_order(p, 50)
    assert frozen.poll() is None


def test_a_first_load_that_is_ahead_of_the_stream_takes_no_row_back(p):
    p.source("create table counter (id int primary key, n int); insert into counter values (1, 0)")
    p.target(
        """create table counter (id int primary key, n int);
           create function watch() returns trigger language plpgsql as $$ begin assert new.n >= old.n; return new;
           end $$;
           create trigger watch before update on counter for each row execute function watch();
           alter table counter enable always trigger watch"""
    )
    p.configure("[tables.counter]").setup()
    p.source("do $$ begin for step in 1..12000 loop update counter set n = step; end loop; end $$")  # over one batch
    p.drain()
    p.assert_agrees("counter")


@pytest.mark.long
def test_a_big_transaction_takes_bounded_memory(p):
    p.source("create table grain (id int primary key, pad text)")
    consumer, peak = p.configure("[tables.grain]").setup().start(), 0
    p.sync()
    p.source("insert into grain select g, repeat('w', 4000) from generate_series(1, 60000) g")

    def arrived():
        nonlocal peak
        peak = max(peak, psutil.Process(consumer.pid).memory_info().rss)
        return p.target.one("select count(*) from grain")

    eventually(arrived, 60000, 120)
    assert peak < 240_000_000  # less than the transaction


def test_without_an_owner_a_failing_message_halts_and_nothing_is_skipped(p):
    p.target(PAID)
    p.configure("[topics]\npartitions = 1", handlers=COUNTER).setup()
    payments(p, 0, 3)
    (culprit,) = p.emit(("account", 1, "Paid", {"m": 3}))
    payments(p, 4, 6)
    said = p.drain(status=1)
    assert "KeyError: 'n'" in said
    assert f"event_id {culprit}, {p.name}.events[0]@" in said
    assert_once_and_in_order(p, 3)
    assert "halted" in p.cli("status", status=1)

    p.configure("[topics]\npartitions = 1", handlers=COUNTER.replace('payload["n"]', 'payload.get("n", 3)')).drain()
    assert_once_and_in_order(p, 6)
    assert "all is well" in p.cli("status")


@pytest.mark.parametrize(("by", "said"), [(3, "being read again"), (10**9, "Offset out of range")])
def test_a_seek_that_the_client_overshoots_skips_nothing(p, by, said):
    overshoot = """
from confluent_kafka import TopicPartition
from tieout.kafka.reader import Reader
place, faults = Reader.place, [3]
def overshooting(self, offsets):
    place(self, offsets)
    for topic, partition in self.assigned if self.placed and faults and faults.pop() else ():
        self._consumer.seek(TopicPartition(topic, partition, offsets[topic, partition] + BY * topic.endswith("events")))
Reader.place = overshooting
"""
    p.target(PAID)
    p.configure("[topics]\npartitions = 1", handlers=COUNTER + overshoot.replace("BY", str(by))).setup()
    payments(p, 0, 50)
    if p.relay:
        with source_of(p.config) as source:
            Relay(p.config, threading.Event()).run(source)
    eventually(lambda: p.cluster.ends(p.cluster.topics([f"{p.name}.events"]).values())[f"{p.name}.events", 0] > 50)
    assert said in p.drain()
    assert_once_and_in_order(p, 50)
