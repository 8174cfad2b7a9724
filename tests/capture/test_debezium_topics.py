"""Tables and events in Debezium's own formats: from our second connector, and from other people's."""

from datetime import date
from decimal import Decimal

import pytest
from confluent_kafka import Producer

import tieout
from tests.capture.debezium import built
from tests.support import debezium
from tests.support import debezium_types as every
from tests.support.pipeline import STREAM, eventually
from tests.support.registry import as_avro
from tieout.capture.debezium.postgres import unsupported
from tieout.model.errors import ConfigError
from tieout.pg import catalog
from tieout.pg.db import Database

KAFKA = '[kafka]\n"bootstrap.servers" = "${TIEOUT_KAFKA}"\n[reconcile]\nsettle = "300ms"\n'
LARGE = "(select string_agg(md5(g::text), '') from generate_series(1, 500) g)"


def send(p, topic, records, **settings):
    producer = Producer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], **settings})
    if settings:
        producer.init_transactions()
        producer.begin_transaction()
    for record in records:
        producer.produce(topic, record.value(), record.key(), headers=record.headers() or [])
    producer.commit_transaction() if settings else producer.flush()


def own_topic(p, partitions=1):
    p.cluster.create(topic := f"{p.name}.theirs", partitions)
    return topic


def change(id, lsn, note, op="u", millis=1_700_000_000_000):
    return built.envelope(
        {"note": (built.typed("string"), note)}, op=op, id=id, source=built.POSTGRES | {"lsn": lsn, "ts_ms": millis}
    )


@pytest.mark.disruptive
def test_log_capture_of_every_type_with_connect_killed(p, stack):
    p.source(
        every.POSTGRES_TYPES
        + (
            "create table docs (id int primary key, body text, n int, secret text); "
            f"insert into docs values (1, {LARGE}, 0, 'SECRET')"
        )
    )
    every.create(p.source, every.POSTGRES)
    with Database(p.source.dsn, "source", "none") as db:
        refused = [column.name for column in catalog.require(db, "every_type").shape.columns if unsupported(column)]
    with pytest.raises(ConfigError, match=f"cannot copy every_type.{refused[0]} exactly"):
        p.configure('[tables.every_type]\ncapture = "wal"').setup()
    every.fill_postgres(p.source, 1)
    p.configure(
        f'[tables.every_type]\ncapture = "wal"\nexclude = {refused}\n[tables.docs]\ncapture = "wal"\nexclude = '
        '["secret"]'
    ).setup()
    assert p.source("select from pg_trigger where not tgisinternal") == []
    p.source("update docs set n = 1")  # it leaves the large value out, and may arrive before the first load
    every.fill_postgres(p.source, 101)
    consumer = p.start()
    for n in range(2, 40):
        p.source(
            f"update docs set n = {n} where id = 1; insert into docs values ({n}, 'small'); "
            f"delete from docs where id = {n - 1} and id % 2 = 0"
        )
        if n == 20:
            p.sync()
            stack.connect.kill()
            stack.connect.start()
    p.sync()
    eventually(p.held, [])
    p.source("alter table docs drop secret")
    p.source("".join(f"alter table every_type drop {name};" for name in refused))
    p.assert_agrees("docs", "every_type")
    assert consumer.poll() is None


def test_log_capture_is_reconciled_healed_and_exchanged_for_triggers(p):
    p.source(f"create table t (id int primary key, body text); insert into t values (1, {LARGE}), (2, 'b')")
    p.configure('[tables.t]\ncapture = "wal"', top='owner = "us"').setup().start()
    p.sync()
    p.source("update t set id = 3 where id = 1")
    p.sync()
    eventually(lambda: p.agrees("t"))
    p.source("truncate t; insert into t values (4, 'd'), (5, 'e')")
    p.sync()
    p.assert_agrees("t")
    p.target("update t set body = 'edited'")
    p.cli("reconcile", "--repair")
    p.assert_agrees("t")

    p.source("insert into t values (6, repeat('x', 17000000))")
    eventually(lambda: "tieout heal" in p.problems())
    p.cli("heal")
    p.assert_agrees("t")

    p.source("update t set body = 'in the log' where id = 4")
    p.sync()
    p.configure("[tables.t]").setup()
    p.source("update t set body = 'by trigger' where id = 4")
    eventually(lambda: p.agrees("t"))
    assert p.source.one("select count(*) from pg_replication_slots where database = current_database()") == 1


@pytest.mark.disruptive
def test_mariadb_topics_with_no_source_and_connect_killed(p, maria, stack):
    every.create(maria, every.MARIADB)
    expected = every.fill_mariadb(maria, 1)
    maria("create table docs (id int primary key, n int); insert into docs values (0, 0)")
    connector = debezium.mariadb(p, maria, ["every_type", "docs"], partitions=2)
    connector.records("every_type", len(expected))
    connector.records("docs", 1)
    tables = "".join(f'[tables.{table}]\ntopic = "{topic}"\n' for table, topic in connector.topics.items())
    p.configure(tables, stream=KAFKA, source=False).cli("setup")
    p.start()
    expected += every.fill_mariadb(maria, 101)
    for half in (range(1, 50), range(50, 100)):
        maria(
            "".join(
                f"insert into docs values ({n}, 0); update docs set n = {n} where id < 3; "
                f"delete from docs where id = {n - 1} and id % 2;"
                for n in half
            )
        )
        if half[0] == 1:
            eventually(lambda: p.target("select n from docs where id = 0"), [(49,)])
            stack.connect.kill()
            maria("flush binary logs")
            stack.connect.start()
    rows = [tuple(map(int, row)) for row in maria("select * from docs order by id")]
    eventually(lambda: p.target("select * from docs order by id"), rows)
    p.target("create extension hstore")
    with Database(p.target.dsn, "target", "none") as db:
        eventually(lambda: db.column("select hstore_to_json(hstore(t)) from every_type t order by id"), expected)

    maria("alter table docs add note text; update docs set note = 'new' where id = 0")
    eventually(lambda: "setup --adopt docs" in p.cli("status", status=None))
    p.cli("setup", "--adopt", "docs")
    assert p.target.one("select note from docs where id = 0") == "new"


def test_versions_survive_replays_snapshots_and_a_log_that_begins_anew(p):
    topic = own_topic(p)
    with pytest.raises(ConfigError, match="has no row to show the columns"):
        p.configure(f'[tables.docs]\ntopic = "{topic}"', stream=KAFKA, source=False).setup()
    p.target("create table docs (id int primary key, note text)")
    p.setup()

    def notes(*records, **settings):
        send(p, topic, records, **settings)
        p.drain()
        return [note for (note,) in p.target("select note from docs order by id")]

    first, second = change(1, 100, "first"), change(1, 200, "second")
    assert notes(
        *(first, second, first),  # a restart sends old positions again
        *(change(2, 500, "snapshot", "r"), change(2, 400, "in flight during the snapshot")),
        *(change(3, 300, "tie"), change(3, 300, "later in the topic")),
    ) == ["second", "in flight during the snapshot", "later in the topic"]
    # In a transaction, whose last offset holds no record.
    assert (
        notes(change(1, None, "second snapshot", "r"), change(3, 301, None, "d"), **{"transactional.id": p.name})[0]
        == "second snapshot"
    )
    p.target(f"update {p.state}.progress set next_offset = 0; update docs set note = note || '!'")
    assert "Put it back with: tieout rederive docs" in p.drain(status=1)
    assert p.target.one("select note from docs where id = 2") == "in flight during the snapshot!"
    p.cli("rederive", "docs")
    assert notes()[1:] == ["in flight during the snapshot"]
    assert "there is no [source] to compare it with" in p.cli("status")

    send(p, topic, [change(2, 5, "after a failover", millis=1_800_000_000_000)])
    assert "positions have started again" in p.drain(status=1)
    p.cli("heal")
    assert p.target.one("select note from docs where id = 2") == "after a failover"


def test_schemaless_json_is_never_guessed_and_a_source_reconciles_it(p):
    schema = "create table t (id int primary key, amount numeric(9, 2))"
    p.source(f"{schema}; insert into t values (1, 12.34), (2, 5)")
    p.target(schema)
    connector = debezium.postgres(p, ["t"], debezium.SCHEMALESS | {"decimal.handling.mode": "precise"})
    connector.records("t", 2)
    table = f'[tables.t]\ntopic = "{connector.topics["t"]}"\n'
    said = p.configure(table, stream=KAFKA).setup().drain(status=1)
    assert ("t.amount is ambiguous" in said, "types = " in said, p.target("select * from t")) == (True, True, [])
    p.configure(table + 'types = { amount = "decimal(2)" }', stream=KAFKA).setup().drain()
    p.assert_agrees("t")
    p.target("update t set amount = 0 where id = 1")
    assert p.json("reconcile", "--repair")["tables"][0]["repaired"] == 1
    p.assert_agrees("t")
    assert p.source("select from pg_namespace where nspname like 'tieout%%'") == []


def test_avro_envelopes_wait_for_their_registry(p, registry):
    topic = own_topic(p, 2)
    send(p, topic, [as_avro(registry, change(n, n, f"row {n}", "c")) for n in range(1, 4)])
    p.configure(
        f'[registry]\nurl = "{registry.url}"\n[tables.docs]\ntopic = "{topic}"',
        top='owner = "us"',
        stream=KAFKA,
        source=False,
    ).setup()
    registry.failing = 503
    consumer = p.start()
    eventually(lambda: "does not answer as a registry" in consumer.log.read_text())
    registry.failing = None
    eventually(lambda: p.target("select * from docs order by id"), [(n, f"row {n}") for n in range(1, 4)])
    assert p.held() == []
    assert registry.password not in consumer.log.read_text()


def order_schema(*symbols, more=()):
    amount = {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 2}
    fields = {
        "amount": amount,
        "day": {"type": "int", "logicalType": "date"},
        "kind": {"type": "enum", "name": "Kind", "symbols": symbols},
    }
    return {"type": "record", "name": "Paid", "fields": [*({"name": n, "type": t} for n, t in fields.items()), *more]}


def test_avro_events_arrive_typed_and_an_unknown_symbol_halts(p, registry):
    handlers = """
        import dataclasses, datetime, decimal, typing

        @dataclasses.dataclass
        class Paid:
            amount: decimal.Decimal
            day: datetime.date
            kind: typing.Literal["cash"]

        @app.on("order")
        def paid(event: tieout.Event[Paid], tx):
            tx.execute("insert into done values (%s, %s)", (event.payload.amount, event.payload.day))
    """
    p.target("create table done (amount numeric, day date)")
    p.configure(f'[registry]\nurl = "{registry.url}"', handlers=handlers, stream=STREAM).setup()
    newer = tieout.Avro(
        registry.url, order_schema("cash", "card", more=[{"name": "note", "type": "string", "default": ""}])
    )
    paid = {"amount": Decimal("123456789012345678.90"), "day": date(2031, 2, 9), "kind": "cash"}
    with p.source.connect() as conn:
        tieout.emit(conn, "order", 1, "Paid", paid, avro=tieout.Avro(registry.url, order_schema("cash")))
        tieout.emit(conn, "order", 1, "Paid", paid | {"note": "added"}, avro=newer)
        tieout.emit(conn, "order", 1, "Paid", paid | {"kind": "card"}, avro=newer)
    assert "'card'" in p.drain(status=1)
    assert p.target("select * from done") == [(paid["amount"], paid["day"])] * 2
    assert p.target.one(f"select raw_value from {p.state}.held")[0] == 0

    p.target(f"truncate done, {p.state}.inbox, {p.state}.held, {p.state}.halts")
    assert p.json("reconcile", "--repair", status=None)["outbox"]["delivered"] == 3
    assert p.target.one("select count(*) from done") == 2


def test_someone_elses_outbox_topic_in_the_routers_default_shape(p):
    p.source(
        "create table outbox (id uuid primary key, aggregatetype text, aggregateid text, type text, payload jsonb)"
    )
    p.target("create table done (key text, amount numeric)")
    p.cluster.create(topic := f"outbox.event.{p.name}", 2)
    p.topics.append(topic)
    debezium.postgres(
        p, ["outbox"], {"transforms": "outbox", "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter"}
    )
    p.source("insert into outbox values (gen_random_uuid(), %s, '42', 'Paid', %s)", p.name, '{"amount": 10.50}')
    handlers = (
        f'app.on("{p.name}")(lambda event, tx: tx.execute("insert into done values (%s, %s)", (event.key, '
        'event.payload["amount"])))'
    )
    p.configure(top=f'outbox_topics = ["{topic}"]', handlers=handlers, stream=KAFKA, source=False)
    eventually(lambda: any(p.cluster.ends(p.cluster.topics([topic]).values()).values()))
    p.drain()
    p.target(f"update {p.state}.progress set next_offset = 0")
    p.drain()
    assert p.target.texts("done") == ["(42,10.50)"]
