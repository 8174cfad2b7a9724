"""The released tieout leaves a pipeline in mid-flight, and this one takes it over as CHANGELOG.md says.

The tests know nothing of what a newer format adds. They use commands, the user's own tables, and pg_dump.
"""

import difflib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.pipeline import eventually
from tests.support.servers import psql
from tieout.stack import system

SOURCE = """create table docs (id int primary key, n int, note text);
            create table logged (id int primary key, n int);
            create table shared (id int primary key, vat int, paid bool not null default false);
            create table moved (id int primary key, n int);
            create table outbox (id uuid, aggregatetype text, aggregateid text, type text, payload text);
            insert into docs select g, g, 'first' from generate_series(1, 100) g;
            insert into logged select g, g from generate_series(1, 10) g;
            insert into shared select g, g from generate_series(1, 10) g;
            insert into moved values (1, 1)"""
TARGET = "create table handled (at serial, key text, n int constraint not_two check (n <> 2))"
TABLES = """
[tables.docs]
[tables.logged]
capture = "wal"
[tables.shared]
owners = { source = ["vat"], target = ["paid"], rows = "source" }
[tables.moved]
"""
HANDLERS = """
@app.on("order")
def keep(event, tx):
    tx.execute("insert into handled (key, n) values (%s, %s)", [event.key, event.payload])
"""


@pytest.fixture(scope="session")
def release():
    folder = os.environ.get("TIEOUT_TEST_RELEASE")
    assert folder, "These tests need the released tieout. Run: make test-upgrade"
    return Path(folder) / "bin" / "tieout"


def runner(release, p):
    def run(*arguments, status=0):
        done = subprocess.run(
            [release, *arguments], cwd=p.folder, env=os.environ | p.env, capture_output=True, text=True
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done.stdout

    return run


def prepared(p, tables=TABLES, **options):
    p.source(SOURCE)
    p.target(TARGET)
    p.configure(tables, top='owner = "tests"', handlers=HANDLERS, **options)
    file = p.folder / "tieout.toml"
    file.write_text(file.read_text().replace("[source]", '[source]\noutbox = "outbox"'))
    return p


def schema(p, db):
    """Every object and grant, without what differs between two pipelines, or tells only the order of creation."""
    dump = subprocess.check_output([system.postgres_bin() / "pg_dump", "--schema-only", db.dsn], text=True)
    dump = re.sub(r"""(?<="oid": )"?\d+"?|'\d+'(?=::regclass)|tieout\.s\w{12}|\b[0-9a-f]{32}\b""", "…", dump)
    lines = [line for line in dump.replace(p.name, "NAME").splitlines() if line and not re.match(r"--|\\", line)]
    return re.sub(
        r"(?ms)^(CREATE TABLE [^\n]*\n)(.*?)(?=^\))",
        lambda table: table[1] + "".join(sorted(f"{column.rstrip(',')}\n" for column in table[2].splitlines())),
        "\n".join(lines),
    ).splitlines()


def assert_same_schemas(upgraded, fresh):
    for side in ("source", "target"):
        both = [schema(p, getattr(p, side)) for p in (upgraded, fresh)]
        assert not (difference := "\n".join(difflib.unified_diff(*both, "upgraded", "fresh", lineterm=""))), difference


def ledgers(p):
    """How many keys each ledger has that a change has written."""
    names = p.target("select tablename from pg_tables where schemaname = %s and tablename ~ '^ledger_'", p.state)
    return {name: p.target.one(f"select count(*) from {p.state}.{name} where version > 0") for (name,) in names}


def test_all_that_the_release_left_is_whole(release, pipelines):
    p = prepared(pipelines())
    old = runner(release, p)
    old("setup")
    old("run", "--until-idle")
    p.source("update docs set note = 'streamed' where id <= 10; delete from docs where id = 100")
    old("run", "--until-idle")
    consumer = subprocess.Popen([release, "run"], cwd=p.folder, env=os.environ | p.env)
    try:
        eventually(lambda: json.loads(old("status", "--json", status=None))["consumers"])
        old("cutover", "moved")
    finally:
        consumer.terminate()
        consumer.wait()
    p.target("update moved set n = 2; update docs set note = 'by hand' where id = 50")
    repair = json.loads(old("reconcile", "docs", "--repair", "--json"))["run"]
    p.emit(*(("order", "stuck", "Paid", n) for n in (1, 2, 3, 4)), ("order", "free", "Paid", 5))
    old("run", "--until-idle", status=1)
    assert p.held() == [("dead", "stuck"), ("waiting", "stuck"), ("waiting", "stuck")]

    # One backlog waits in Kafka, and another in the slots.
    topics = p.cluster.topics(p.topics[1:]).values()
    before = sum(p.cluster.ends(topics).values())
    p.source("update docs set n = -n where id between 5 and 20; update logged set n = -n; update shared set vat = 21")
    p.target("update shared set paid = true where id <= 3")
    p.emit(("order", "stuck", "Paid", 6), *(("order", "free", "Paid", n) for n in range(7, 100)))
    eventually(lambda: sum(p.cluster.ends(topics).values()) >= before + 94)
    p.connect.stop()
    p.source("insert into docs values (101, 101, 'in the slot'); delete from docs where id = 1")
    p.emit(("order", "free", "Paid", 100))
    remembered = ledgers(p)
    assert sum(remembered.values()) >= 11

    assert "tieout setup" in p.drain(status=2)
    p.cli("setup")
    assert ledgers(p) == remembered
    p.source("insert into outbox values (gen_random_uuid(), 'order', 'free', 'Paid', '101')")
    p.source("insert into docs values (102, 102, 'after'); insert into logged values (11, 11)")
    assert "1 dead letter" in p.drain(status=1)
    assert [state for state, _ in p.held()] == ["dead", "waiting", "waiting", "waiting"]
    p.assert_agrees("docs", "logged", "shared")
    assert p.source("select count(*) filter (where paid), min(vat) from shared") == [(3, 21)]
    assert p.target("select * from moved") == [(1, 2)]
    assert p.target.one(f"select count(*) from {p.state}.repairs") == 1  # the stream brought it all

    p.target("alter table handled drop constraint not_two")
    p.cli("dlq", "replay", "--all")
    p.drain()
    assert p.target("select key, array_agg(n order by at) from handled group by 1 order by 1") == [
        ("free", [5, *range(7, 102)]),
        ("stuck", [1, 2, 3, 4, 6]),
    ]
    p.cli("reconcile")
    assert p.target("select * from moved") == [(1, 2)]
    p.cli("reconcile", "--undo", str(repair))
    assert p.target.one("select note from docs where id = 50") == "by hand"

    fresh = prepared(pipelines()).setup()
    fresh.target("alter table handled drop constraint not_two")
    fresh.start()
    fresh.sync()
    fresh.cli("cutover", "moved")
    assert_same_schemas(p, fresh.setup())


def test_a_dba_upgrades_the_source(release, pipelines):
    def install(p, script, setup):
        done = psql(p.source.dsn, script)
        assert done.returncode == 0, done.stderr
        setup("setup", "--skip", "source")

    p, fresh = (prepared(pipelines(), "[tables.docs]", relay=True) for _ in range(2))
    old = runner(release, p)
    install(p, old("sql", "install"), old)
    old("run", "--until-idle")
    p.source("update docs set n = 0")
    p.emit(("order", "k", "Paid", 1))

    assert "Have a DBA apply" in p.cli("setup", "--skip", "source", status=2)
    install(p, p.cli("sql", "upgrade"), p.cli)
    p.drain()
    p.assert_agrees("docs")
    assert p.target("select key, n from handled") == [("k", 1)]

    install(fresh, fresh.cli("sql", "install"), fresh.cli)
    assert_same_schemas(p, fresh)


def test_a_change_handler_gets_the_old_backlog_before_the_new_changes_and_hstore_is_freed(release, pipelines):
    p = pipelines()
    p.source("create table docs (id int primary key, n int); insert into docs select generate_series(1, 40), 0")
    p.target("create table heard (at serial, id int, n int)")
    handlers = """
    @app.on_change("docs")
    def hear(change, tx):
        tx.execute("insert into heard (id, n) values (%(id)s, %(n)s)", change.image)
    """
    p.configure("[tables.docs]", handlers=handlers)
    old = runner(release, p)
    old("setup")
    old("run", "--until-idle")
    p.source("update docs set n = n + 1;" * 100)

    p.configure("[tables.docs]", top='consistency = "key"')
    assert "could get changes out of order" in p.cli("setup", status=2)
    p.configure("[tables.docs]").cli("setup")
    p.source("update docs set n = n + 1;" * 3)
    p.start(), p.start()
    p.sync()
    assert p.target("select distinct array_agg(n order by at) from heard group by id") == [(list(range(1, 104)),)]
    p.source("create extension hstore")
