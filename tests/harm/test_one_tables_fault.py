"""A fault in one table stays with that table."""

import contextlib
import threading

import psycopg
import pytest

from tests.support.pipeline import eventually
from tests.support.watching import loaded
from tieout.capture import load
from tieout.capture.watch import TableWatch
from tieout.model.errors import ConfigError

WIDEN = "alter table {} drop constraint {}_pkey, add primary key (id, rev)"


def create(db, *names):
    for name in names:
        db(f"create table {name} (id int primary key, rev int not null default 1, n int)")
        db(f"insert into {name} select generate_series(1, 20)")


def sections(*names):
    return "".join(f"[tables.{name}]\n" for name in names)


def halted(p):
    return sorted(halt.stream.removeprefix("table ") for halt in p.status().halts)


def load_pending(direct):
    load.load_pending(direct.direction, TableWatch(direct.direction), threading.Event(), direct.source, direct.target)


@pytest.mark.postgres
def test_setup_leaves_broken_tables_as_they_are_and_does_the_rest(p, direct):
    old = ("dropped", "keyless", "narrowed", "sound")
    create(p.source, *old, "added")
    direct.setup(sections(*old))
    installed = f"select table_name, arguments from {p.capture}.captured where table_name in ('keyless', 'narrowed')"
    registered = f"select id, spec::text from {p.state}.tables where name <> 'added' order by id"
    p.source("drop table dropped; alter table keyless drop constraint keyless_pkey; alter table narrowed drop n")
    before = sorted(p.source(installed)), p.target(registered)

    for mistake in ("[tables.nope]", 'where = "nope"'):  # a new section, and an edited one
        with pytest.raises(ConfigError, match="nope"):
            p.configure(sections(*old) + mistake).setup()
    assert direct.halts() == {}

    direct.setup(sections(*old, "added"))
    p.assert_agrees("added")
    assert (sorted(p.source(installed)), p.target(registered)) == before
    assert sorted(direct.halts()) == ["table dropped", "table keyless", "table narrowed"]
    assert all("tieout setup" in cause for cause in direct.halts().values())
    script = p.cli("sql", "install")
    assert ("-- dropped is left as it is" in script, ".release_table('" in script) == (True, False)

    p.source("alter table keyless add primary key (id)")
    assert direct.setup(sections("keyless", "sound")).halts() == {}


@pytest.mark.postgres
def test_a_pattern_lets_a_dropped_table_go_and_leaves_out_a_new_one_with_no_key(p, direct):
    create(p.source, "a_old", "b_old")
    patterns = sections('"a*"', '"b*"')
    direct.setup(patterns)
    p.source("drop table a_old; create table b_keyless (n int)")
    create(p.source, "b_new")
    assert direct.setup(patterns).halts() == {}
    assert p.target(f"select name from {p.state}.tables where not removed order by 1") == [("b_new",), ("b_old",)]


@pytest.mark.postgres
def test_reconcile_alone_compares_the_tables_that_are_left(p):
    for db in (p.source, p.target):
        create(db, "dropped", "rekeyed")
    p.configure(sections("dropped", "rekeyed"), stream="").cli("reconcile")
    p.source("drop table dropped")
    for db in (p.source, p.target):
        db(WIDEN.format("rekeyed", "rekeyed"))
    verdicts = {table["table"]: table["verdict"] for table in p.json("reconcile", status=1)["tables"]}
    assert verdicts == {"dropped": "unverified", "rekeyed": "agreed"}


def test_a_two_way_table_is_left_in_both_directions(p):
    for name in ("dropped", "rekeyed"):
        p.source(f"create table {name} (id int, rev int, n int, primary key (id, rev))")
    owners = 'owners = { rows = "source", target = ["n"] }\n'
    p.configure(f"[tables.dropped]\n{owners}[tables.rekeyed]\n{owners}", relay=True).setup()
    p.source("drop table dropped")
    for db in (p.source, p.target):
        db("alter table rekeyed drop constraint rekeyed_pkey, add primary key (rev, id)")
    said = p.cli("setup", status=1)
    assert "dropped is left as it is" in said
    assert "take the table out of tieout.toml" in said
    assert p.source.one("select to_regclass('dropped')") is None  # the way back has not made it again


@pytest.mark.postgres
@pytest.mark.parametrize(
    "change",
    [
        "add primary key (id)",
        "add primary key (id, n)",
        "add primary key (rev, id)",
        "drop id; alter table t rename n to id; alter table t add primary key (id, rev)",
    ],
    ids=["narrower", "other", "order", "same names"],
)
def test_any_new_key_halts_its_table_until_setup_loads_it_again(p, direct, change):
    p.source("create table t (id int, rev int, n int not null, primary key (id, rev)); insert into t values (1, 2, 3)")
    direct.setup("[tables.t]")
    for db in (p.source, p.target):
        db(f"alter table t drop constraint t_pkey, {change}")
    direct.watch()
    assert "under the new key, run: tieout setup" in direct.halts()["table t"]
    p.source("insert into t (id, rev) values (4, 5)" if "drop id" in change else "insert into t values (4, 5, 6)")
    late = direct.take()
    direct.setup("[tables.t]").apply(late)
    p.assert_agrees("t")
    assert (direct.halts(), p.held()) == ({}, [])


@pytest.mark.postgres
def test_a_new_key_does_not_cost_a_handler_its_held_changes(p, direct):
    create(p.source, "t")
    direct.setup("[tables.t]")
    p.target(f"update {p.state}.tables set handled = true")  # as a consumer with the handler does
    for db in (p.source, p.target):
        db(WIDEN.format("t", "t"))
    direct.watch()
    p.source("update t set n = 1 where id = 1")
    direct.apply()
    assert "its handler has yet to see" in direct.setup("[tables.t]").halts()["table t"]
    assert p.held() == [("halted", "1")]


def test_new_keys_and_a_dropped_table_under_traffic_with_each_capture(p):
    names = ("triggered", "logged", "polled")
    create(p.source, *names, "dropped")
    p.configure(
        '[tables.triggered]\n[tables.dropped]\ncapture = "wal"\n[tables.logged]\ncapture = "wal"\n'
        '[tables.polled]\ncapture = "poll"\ninterval = "1s"'
    )
    consumer = p.setup().start()
    p.sync()
    eventually(lambda: p.agrees(*names))
    connector = p.cli("connector", "print", "--wal")
    with p.source.writing("; ".join(f"update {name} set n = random() * 1e6 where id < 4" for name in names)):
        p.source("drop table dropped")
        for name in names:
            p.source(WIDEN.format(name, name))
            p.target(WIDEN.format(name, name))
        eventually(lambda: halted(p), sorted([*names, "dropped"]))
        for name in names:
            p.source(f"delete from {name} where id = 20; update {name} set rev = 2 where id = 19")
            p.source(f"insert into {name} values (1, 2)")
        p.target("insert into triggered values (100, 1)")
        assert "dropped is left as it is" in p.cli("setup", status=1)
        p.sync()
    eventually(lambda: p.target("select id from triggered where id > 18 order by 1"), [(19,), (100,)])
    p.target("delete from triggered where id = 100")  # it was not ours to delete
    eventually(lambda: p.agrees(*names))
    assert (halted(p), p.held(), consumer.poll()) == (["dropped"], [], None)
    assert p.cli("connector", "print", "--wal") == connector


def test_a_load_that_fails_halts_its_table_and_setup_resumes_it(p, direct):
    create(p.source, "a", "b")
    p.target("create table a (id int primary key, rev int, n int check (id < 10))")
    said = p.configure(sections("a", "b"), relay=True).setup().drain(status=1)
    assert ("The table a is halted" in said, "a_id_check" in said, "Traceback" in said) == (True, True, False)
    p.assert_agrees("b")
    p.target("alter table a drop constraint a_id_check")
    p.relay = True
    direct.setup(sections("a", "b")).release()
    p.assert_agrees("a")


@pytest.mark.postgres
def test_a_composite_key_loads_and_one_that_cannot_be_paged_halts_alone(p, direct):
    p.source("create extension hstore; create type pair as (a int, b text)")
    p.source("create table a (k hstore primary key); insert into a values ('x=>1')")
    p.source(
        "create table b (k pair primary key); insert into b select (g, 'x y')::pair from generate_series(1, 1100) g"
    )
    load_pending(direct.setup(sections("a", "b"), load=False))
    assert list(direct.halts()) == ["table a"]
    p.assert_agrees("b")


@pytest.mark.postgres
def test_a_locked_table_keeps_no_other_from_loading(p, direct):
    create(p.source, "a", "b", "c")
    direct.setup(sections("a", "b", "c"), load=False)
    with p.source.connect() as source, p.target.connect() as target, pytest.raises(psycopg.errors.LockNotAvailable):
        source.execute("lock a")
        target.execute("lock b")
        load_pending(direct)
    p.assert_agrees("c")
    load_pending(direct)
    assert (p.agrees("a", "b"), direct.halts()) == (True, {})


@pytest.mark.postgres
def test_an_unexpected_error_halts_its_table_alone(direct):
    direct.p.source("create table u (id int primary key)")
    p = loaded(direct, section="[tables.t]\n[tables.u]")
    direct.applier.refresh()
    with contextlib.ExitStack() as broken:
        broken.callback(delattr, projection := direct.applier.projections["t"], "write")
        projection.write = lambda *_, **__: 1 / 0
        p.source("update t set amount = 0; insert into u values (1)")
        direct.apply()
    assert "Changes to t cannot be applied: ZeroDivisionError: division by zero" in direct.halts()["table t"]
    assert p.agrees("u")
    direct.setup("[tables.t]\n[tables.u]").release()
    p.assert_agrees("t")
