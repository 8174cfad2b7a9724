"""The source's own transactions: we keep their order, and stay out of their way."""

import threading

import pytest

from tests.support.pipeline import KAFKA, eventually
from tieout.capture import load
from tieout.capture.sql import rows as postgres

TABLE = "create table t (id int primary key, pad text);"
WIDE = f"{TABLE} insert into t select g, repeat('x', 900) from generate_series(1, 60000) g"


def test_the_relay_sends_a_keys_events_in_the_order_of_their_commits(p):
    p.target("create table done (at serial, n int)")
    handler = 'app.on("a")(lambda event, tx: tx.execute("insert into done (n) values (%s)", [event.payload]))'
    p.configure(handlers=handler, relay=True).setup()
    with p.source.connect() as first, p.source.connect() as second:
        first.execute("savepoint s; select tieout.emit('a', 'k', 'T', '0'); rollback to s")
        first.execute("select tieout.emit('a', 'k', 'T', '3')")
        second.execute("select tieout.emit('a', 'k', 'T', '1')")
        first.execute("select tieout.emit('a', 'k', 'T', '4')")
        second.execute("select tieout.emit('a', 'k', 'T', '2')")
        second.commit()
    assert p.source.one(f"select count(*) from {p.capture}.commits") == 2
    p.drain()
    assert p.target("select n from done order by at") == [(1,), (2,), (3,), (4,)]


def test_the_applications_own_logical_messages_stall_neither_connector_and_stay_in_the_source(p):
    p.source(TABLE)
    p.configure('[tables.t]\ncapture = "wal"').setup()
    p.source("select pg_logical_emit_message(t, 'theirs', 'private') from unnest('{t,f}'::bool[]) t")
    p.source("insert into t values (1)")
    p.drain()
    p.assert_agrees("t")
    assert [topic for topic in p.cluster.names("") if p.name in topic and topic.endswith(".message")] == []


def is_waiting(db, table):
    return db("select from pg_locks where relation = %s::regclass and not granted", table)


def can_alter(p):
    p.source("set lock_timeout = '5s'; alter table t alter pad set default 'y'")


def test_a_load_that_waits_for_the_replica_holds_no_lock_in_the_source(p, direct):
    p.source(WIDE)
    direct.setup("[tables.t]", load=False)
    with p.target.connect() as locker:
        locker.execute("lock table t in exclusive mode")
        loader = threading.Thread(target=direct.load)
        loader.start()
        try:
            eventually(lambda: is_waiting(p.target, "t"))
            can_alter(p)
        finally:
            locker.rollback()
            loader.join()
    assert load.pending(direct.direction, direct.target) == []
    assert p.target.one("select count(*) from t") == 60000


def test_a_poll_that_waits_for_the_target_holds_none_either(p):
    p.source(WIDE)
    p.configure('[tables.t]\ncapture = "poll"', stream=KAFKA).setup()
    with p.target.connect() as locker:
        locker.execute(f"lock table {p.state}.sent")
        p.start()
        eventually(lambda: is_waiting(p.target, f"{p.state}.sent"))
        can_alter(p)


@pytest.mark.parametrize("chunk_bytes", [300, 10**6])
def test_rows_that_grow_along_the_key_are_all_read(p, direct, monkeypatch, chunk_bytes):
    monkeypatch.setattr(postgres, "_CHUNK_BYTES", chunk_bytes)
    p.source(f"{TABLE} insert into t select g, repeat('x', g) from generate_series(1, 60) g")
    direct.setup("[tables.t]")
    p.assert_agrees("t")
