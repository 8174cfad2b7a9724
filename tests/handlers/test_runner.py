"""Handlers: once per event_id, in each key's order, and what happens when one fails."""

import contextlib
import enum
import gc
import random
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import psycopg
import pydantic
import pytest

import tieout
from tieout.apply.batch import Batch
from tieout.model.errors import Halt
from tieout.model.messages import Change, RawEvent, StoredRecord
from tieout.store import dead_letters, state

pytestmark = pytest.mark.postgres


@pytest.fixture
def app(p, direct):
    p.target("create table done (at serial, key text, n int)")
    return direct.setup().app


def record(event, tx):
    tx.execute("insert into done (key, n) values (%s, %s)", (event.key, event.payload))


def done(p):
    return [n for (n,) in p.target("select n from done order by at")]


def numbered(p, keys):
    p.emit(*(("a", key, "T", n) for n, key in enumerate(keys)))


def test_a_parked_keys_later_events_wait_and_then_follow_in_order(p, direct, app):
    broken, calls = {100}, Counter()

    @app.on("a", "T")
    def handle(event, tx):
        calls[event.payload] += 1
        record(event, tx)
        if event.payload in broken:
            raise ValueError(f"cannot do {event.payload}")

    numbered(p, [n % 50 for n in range(300)])
    records = direct.take()
    direct.apply(records[:200])
    direct.apply(records)
    direct.release()
    assert p.held() == [("dead", "0"), *[("waiting", "0")] * 3]
    assert done(p) == [n for n in range(300) if n not in (100, 150, 200, 250)]
    assert calls.pop(100) == 3
    assert max(calls.values()) <= 2
    letter = dead_letters.letter(direct.target, 1)
    assert (letter.error, letter.value, letter.waiting) == ("ValueError: cannot do 100", "100", [2, 3, 4])
    assert "raise ValueError" in letter.traceback

    direct.config = p.configure(top='owner = "x"', handlers="").config
    broken = {200}
    assert direct.replay(app).still_held == 2
    assert p.target(f"select id, state from {p.state}.held order by id") == [(3, "dead"), (4, "waiting")]
    direct.discard(3, "a test payment")
    direct.apply(records)
    assert (done(p)[-3:], len(done(p)), p.held()) == ([100, 150, 250], 299, [])


def swallow(tx):
    try:
        tx.execute("select 1 / 0")
    except psycopg.Error:
        return


def roll_back(tx):
    raise psycopg.Rollback


@pytest.mark.parametrize("batch", [False, True])
def test_a_handler_that_abuses_the_transaction_fails_alone(p, direct, app, batch):
    abuses = {
        1: swallow,
        3: roll_back,
        5: lambda tx: tx.execute("commit"),
        7: lambda tx: tx.commit(),
        9: lambda tx: tx.execute("rollback"),
        11: lambda tx: tx.execute("rollback; insert into done (n) values (-1)"),
        13: lambda tx: exit(1),
    }

    def handle(event, tx):
        record(event, tx)
        abuses.get(event.payload, id)(tx)

    if batch:
        app.on_batch("a")(lambda events, tx: [handle(event, tx) for event in events])
    else:
        app.on("a")(handle)
    numbered(p, range(15))
    direct.apply()
    assert done(p) == list(range(0, 15, 2))
    assert p.held() == [("dead", str(n)) for n in abuses]


def test_a_deferred_constraint_parks_only_the_culprit(p, direct, app):
    p.target("alter table done add unique (n) deferrable initially deferred")
    app.on("a")(record)
    p.emit(*(("a", key, "T", 3 if key == 70 else key) for key in range(100)))
    direct.apply()
    assert (p.held(), len(done(p))) == ([("dead", "70")], 99)


@pytest.mark.parametrize(
    "outage",
    [
        "select pg_terminate_backend(pg_backend_pid())",
        *(
            f"do $$ begin raise {name}; end $$"
            for name in ("deadlock_detected", "disk_full", "read_only_sql_transaction")
        ),
        None,
    ],
)
def test_an_outage_parks_nothing(p, direct, app, outage):
    down = True

    @app.on("a")
    def handle(event, tx):
        record(event, tx)
        if down and outage:
            tx.execute(outage)
        elif down:
            raise tieout.Retry("the bank is away")

    numbered(p, "x")
    records = direct.take()
    with pytest.raises((tieout.TieoutError, psycopg.Error)):
        direct.apply(records)
    down = False
    direct.apply(records)
    assert (done(p), p.held()) == ([0], [])


def test_batch_and_single_handlers_keep_each_keys_order(p, direct, app):
    sizes = []
    app.on("a", "Single")(record)

    @app.on_batch("a", "Batched")
    def many(events: list[tieout.Event[int]], tx):
        sizes.append(len(events))
        for event in events:
            record(event, tx)

    rng = random.Random(1)
    p.emit(*(("a", rng.randrange(100), rng.choice(["Single", "Batched"]), n) for n in range(400)))
    direct.apply()
    assert len(done(p)) == 400
    assert p.target("select key, n from done order by key, at") == p.target("select key, n from done order by key, n")
    assert len(sizes) < 10


class Colour(enum.Enum):
    red = "red"


@dataclass
class Plain:
    amount: Decimal
    colour: Colour


class Model(pydantic.BaseModel):
    amount: Decimal
    colour: Literal["red"]


@pytest.mark.parametrize("model", [Plain, Model])
def test_typed_payloads_and_an_unknown_enum_value(p, direct, app, model):
    amounts = []

    @app.on("a")
    def handle(event: tieout.Event[model], tx):
        amounts.append(event.payload.amount)

    app.on("other")(record)
    p.source(
        """select tieout.emit('a', '1', 'T', '{"amount": 0.12345678901234567890123, "colour": "red", "new": 1}')"""
    )
    p.emit(("a", 2, "T", {"colour": "red"}), ("a", 3, "T", {"amount": 3, "colour": "blue"}))
    p.emit(("a", 4, "T", {"amount": 4, "colour": "red"}), ("other", 1, "T", 1))
    direct.apply()
    assert (amounts, done(p)) == ([Decimal("0.12345678901234567890123")], [1])
    assert p.held() == [("dead", "2"), ("halted", "3"), ("halted", "4")]
    assert "'blue'" in direct.halts()["aggregate a"]

    app.event_handlers.clear()
    app.on("a")(lambda event, tx: amounts.append(event.payload["amount"]))
    state.lift(direct.target, "aggregate a")
    direct.release()
    assert amounts[1:] == [3, 4]


@pytest.mark.slow
def test_declared_types_halt_on_a_new_one_even_without_an_owner(p, direct, app):
    direct.setup(top="")
    app.declare("a", "Ignored")
    app.on("a", "T")(record)
    p.emit(("a", 1, "T", 1), ("a", 1, "Ignored", 2), ("a", 1, "New", 3), ("a", 2, "T", 4))
    direct.apply()
    assert (done(p), p.held()) == ([1], [("halted", "1"), ("halted", "2")])
    assert p.status().unhandled == {"a Ignored": 1}


def test_a_flood_halts_and_a_trickle_does_not(p, direct, app):
    direct.setup("[dead_letters]\nflood = 5\nattempts = 1")
    app.on("a")(lambda event, tx: 1 / event.payload)
    for start in range(0, 600, 100):
        p.emit(*(("a", n, "T", n % 50) for n in range(start, start + 100)))
        direct.apply()
    assert len(p.held()) == 12
    with pytest.raises(Halt, match="flood"):
        for n in range(1000, 1010):
            p.emit(("a", n, "T", 0))
            direct.apply()
    assert len(p.held()) == 17


def test_change_handlers_see_every_change_once_and_in_order(p, direct, app):
    p.source("create table t (id int primary key, n int); insert into t values (9, 9)")
    p.target("create table t (id int primary key, n int constraint small check (n < 100))")
    app.on_change("t")(
        lambda change, tx: tx.execute("insert into done (n) values (%s)", [(change.image or {}).get("n")])
    )
    direct.setup("[tables.t]")
    p.source("insert into t values (1, 1); update t set n = 2 where id = 1; update t set n = 100 where id = 1")
    first = direct.take()
    direct.apply(first)
    p.source("delete from t where id = 1")
    direct.apply(direct.take() + first[:2])
    assert (done(p), p.held()) == ([1, 2], [("dead", "1"), ("waiting", "1")])
    direct.replay()
    assert done(p) == [1, 2, 100, None]
    p.assert_agrees("t")


def test_any_bytes_are_parked_whole(p, direct, app):
    rng = random.Random(2)
    direct.setup("[dead_letters]\nflood = 1000")
    junk = [None, b"", b"[" * 100000, b'{"v":2,"kind":"change"}', b'{"v":1,"kind":"change","table":"no\\u0000ne"}']
    junk += [rng.randbytes(20) for _ in range(20)]
    direct.apply([StoredRecord(topic, b"\xff", value, [("kind", value)]) for topic in p.topics for value in junk])
    kept = [value for (value,) in p.target(f"select raw_value from {p.state}.held order by id")]
    assert kept == junk * 2


def test_an_event_older_than_the_inbox_remembers_is_parked(p, direct, app):
    app.on("a")(record)
    numbered(p, "x")
    p.target(f"update {p.state}.pipeline set inbox_horizon = now()")
    direct.apply()
    assert (done(p), p.held()) == ([], [("dead", "x")])


def test_what_no_handler_can_be_given_is_parked_in_its_keys_order(p, direct, app):
    app.on("a")(record)
    secret = p.source.server._password  # a key is stored as it is, even if it looks like one
    p.source("select tieout.emit('a', %s, 'T', '1e9999999999999999999999')", secret)
    p.source("insert into tieout.outbox (aggregatetype, aggregateid, type, format) values ('a', 'k', 'T', 2)")
    direct.apply()
    numbered(p, [secret, "k", "other"])
    direct.apply()
    assert (done(p), p.held()) == ([2], [("dead", secret), ("dead", "k"), ("waiting", secret), ("waiting", "k")])


def test_deferred_statements_keep_their_order_and_a_failing_one_parks_only_its_own_event(p, direct, app):
    p.target("alter table done add check (n <> 13)")
    insert = "insert into done (key, n) values (%s, %s)"

    @app.on("a")
    def handle(event, tx):
        tieout.defer(tx, insert, [event.key] if event.payload == 20 else [event.key, event.payload])
        if event.payload in (14, 21):
            with contextlib.suppress(psycopg.Error), tx.transaction():
                tieout.defer(tx, insert, ["undone", -1])
                raise psycopg.Rollback
        if event.payload == 70:
            assert tx.execute("select max(n) from done").fetchone() == (70,)

    numbered(p, range(120))
    direct.apply()
    assert p.held() == [("dead", "13"), ("dead", "20")]
    assert done(p) == [n for n in range(120) if n not in (13, 20)]


@pytest.mark.slow
def test_no_failure_keeps_its_batch_in_memory_until_the_collector_runs(p, direct):
    p.source("create table t (id int primary key, n int)")
    p.target("create table t (id int primary key, n int check (n > 0))")
    direct.setup("[tables.t]")

    @direct.app.on("a")
    def fail(event, tx):
        try:
            tx.execute("select 1 / %s", [event.payload])
        except psycopg.Error as error:
            raise ValueError("It cannot be done") from error

    gc.collect()
    gc.disable()
    try:
        p.source("insert into t select g, g % 7 from generate_series(1, 20) g")
        numbered(p, range(5))
        direct.apply([*direct.take(), StoredRecord(direct.config.changes_topic, None, b"not json")])
        assert direct.replay().still_held == 4
        assert [one for one in gc.get_objects() if isinstance(one, Batch | Change | RawEvent)] == []
    finally:
        gc.enable()
