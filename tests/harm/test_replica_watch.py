"""Writes to a replica by anyone but tieout."""

import secrets
from datetime import UTC, datetime

import psycopg
import pytest

from tests.support.watching import TABLE, doubt, loaded, reconcile, run_jobs, said
from tieout.reconcile import replica_watch
from tieout.store import touches, verdicts

pytestmark = pytest.mark.postgres


@pytest.fixture
def role(p):
    name = f"clerk_{secrets.token_hex(3)}"
    p.target(f"create role {name} login password 'secret'")
    yield name
    p.target(f"reset role; drop owned by {name} cascade; drop role {name}")


def test_an_edit_is_known_with_its_role_and_time_and_only_its_key_is_compared_and_repaired(direct, role):
    p = loaded(direct)
    p.target(f"grant all on t to {role}")
    p.target(f"set session_replication_role = replica; set role {role}; update t set amount = 0 where id = 42")
    p.target("reset role; reset session_replication_role")

    assert f"t has diverged: the role {role} updated key 42 in its replica at {datetime.now(UTC):%Y-}" in said(direct)
    run_jobs(direct)
    found = verdicts.history(direct.target, "t", 1)[0]
    assert (found.verdict, found.source_rows, found.changed) == ("diverged", 1, 1)
    assert not p.agrees("t"), "it is mended on its schedule or on request, and not by being seen"

    assert reconcile(direct, touched=True, repair=True).repaired == 1
    assert (said(direct), p.agrees("t")) == ("", True)


def test_a_key_is_noted_alike_whatever_the_writers_settings(direct):
    direct.p.source("create table t (day date, at timestamptz, n int, primary key (day, at))")
    direct.p.source("insert into t values ('2020-01-02', '2020-01-02 03:00Z', 1), ('2020-02-01', '2020-01-02', 1)")
    direct.setup("[tables.t]").p.target("set datestyle = 'SQL, DMY'; set timezone = 'Asia/Tokyo'")
    direct.p.target("update t set n = 0 where day = '2020-01-02'")
    assert [one.key for one in reconcile(direct, touched=True).differences] == [
        ["2020-01-02", "2020-01-02 03:00:00+00"]
    ]


def test_the_other_writer_still_gets_its_own_id_from_lastval(direct):
    direct.p.source("create table t (id int primary key)")
    direct.setup("[tables.t]").p.target("create sequence ids start 70; insert into t values (nextval('ids'))")
    assert direct.p.target.one("select lastval()") == 70
    assert touches.summarise(direct.target)["t"].rows == 1


def test_rows_that_are_right_again_are_forgotten_and_the_rest_are_not(direct):
    p = loaded(direct)
    p.target("update t set amount = 0 where id < 4; update t set id = 500 where id = 5")
    p.target("update t set amount = 1 where id = 1")
    p.source("update t set amount = 7 where id = 2")
    direct.apply()
    run_jobs(direct)

    assert p.target(f"select distinct key[1] from {p.state}.touches order by 1") == [("3",), ("5",), ("500",)]
    assert verdicts.last(direct.target, "t").verdict == "agreed", "a look at some keys is no verdict on the table"


def test_our_writes_and_writes_that_change_no_mapped_column_are_no_touches(direct):
    p = loaded(direct, f"{TABLE}; alter table t add note text")
    p.source("update t set amount = 1; delete from t where id = 1; insert into t values (0)")
    direct.apply()
    p.target("update t set note = 'seen', amount = amount; alter table t add other int; create index on t (day)")
    assert said(direct) == ""


def test_a_handlers_write_to_a_replica_is_not_ours(direct):
    direct.app.on_change("t")(lambda change, tx: tx.execute("update t set amount = -1 where id = 9"))
    p = loaded(direct)
    p.source("update t set amount = 0 where id = 1")
    direct.apply()
    assert "a handler, or a trigger that fired for tieout, updated key 9" in said(direct)


@pytest.mark.parametrize(
    ("when", "body", "change"),
    [
        ("before insert", "return null", "insert into t values (0)"),
        ("before update", "new.amount := 5; return new", "update t set amount = 0 where id = 1"),
        ("before delete", "return null", "delete from t where id = 1"),
        ("before delete", "return null", "truncate t"),
        ("after insert", "update t set amount = 5 where id = new.id; return null", "insert into t values (0)"),
    ],
)
def test_a_trigger_that_alters_our_write_is_noticed(direct, when, body, change):
    p = loaded(direct)
    p.target(f"""create function f() returns trigger language plpgsql as $$ begin {body}; end $$;
                 create trigger f {when} on t for each row execute function f();
                 alter table t enable always trigger f""")
    run_jobs(direct)
    assert reconcile(direct).verdict == "agreed"
    p.source(change)
    direct.apply()
    assert not p.agrees("t")
    assert "t has diverged" in said(direct)


def test_a_trigger_that_leaves_our_write_alone_is_no_problem(direct):
    p = loaded(
        direct,
        """create table t (id bigint primary key, amount numeric(12, 4), day date, seen date);
           create function f() returns trigger language plpgsql as $$ begin new.seen := now(); return new; end $$;
           create trigger f before insert or update on t for each row execute function f();
           alter table t enable always trigger f""",
    )
    p.source("update t set amount = 1.5; insert into t values (0); delete from t where id = 7")
    direct.apply()
    assert said(direct) == ""


PARTITIONED = f"""{TABLE} partition by range (id);
create table low partition of t for values from (minvalue) to (50); create table high partition of t default"""


@pytest.mark.parametrize(
    ("replica", "damage"),
    [
        ("", "truncate t"),
        ("", "delete from t"),
        ("", f"drop table t; {TABLE}"),
        ("", f"alter table t rename to old; {TABLE}"),
        (PARTITIONED, "truncate low"),
    ],
)
def test_an_emptied_or_remade_replica_is_loaded_again_at_once(direct, replica, damage):
    p = loaded(direct, replica)
    p.target(damage)
    assert said(direct)
    run_jobs(direct)
    p.assert_agrees("t")
    assert doubt(direct)

    assert reconcile(direct).verdict == "agreed"
    p.target("update t set amount = 0 where id = 1")
    assert "updated key 1" in said(direct), "the new table is watched too"
    assert p.target("select from pg_trigger where tgrelid = to_regclass('old')") == []


def test_a_replica_that_was_gone_for_a_while_resumes_by_itself(direct):
    p = loaded(direct)
    p.target("drop table t")
    p.source("update t set amount = 0 where id = 1")
    direct.apply()
    assert "table t" in direct.halts()
    p.target(f"{TABLE}; insert into t values (2, -2)")
    run_jobs(direct)
    direct.release()
    assert p.target("select id, amount from t where id < 4 order by 1") == [(1, 0), (2, -2), (3, 3)]
    assert (reconcile(direct, repair=True).repaired, p.agrees("t")) == (1, True)


@pytest.mark.parametrize(
    "damage",
    [
        "alter table t disable trigger all; update t set amount = 0 where id = 1; alter table t enable trigger all",
        "alter table t alter amount type numeric(9, 2) using case when id > 1 then amount end",
        "alter table t drop day; alter table t add day date",
        "create table child () inherits (t); insert into child values (0)",
        "alter table t rename amount to x; update t set x = 0 where id = 1; alter table t rename x to amount",
    ],
)
def test_damage_that_names_no_key_puts_the_whole_table_in_doubt(direct, damage):
    p = loaded(direct)
    p.target(damage)
    assert said(direct)
    run_jobs(direct)
    assert doubt(direct)
    assert reconcile(direct).verdict == "diverged"


def test_the_watch_never_fails_another_writer(direct, role):
    p = loaded(direct, PARTITIONED)
    p.target(f"grant create on schema public to {role}; grant all on t to {role}")
    p.target(f"alter table t owner to {role}; alter table low owner to {role}; alter table high owner to {role}")
    with p.target.connect(user=role, password="secret", autocommit=True) as other:
        for statement in (
            "set search_path = ''; set default_transaction_isolation = serializable; update public.t set amount = 0",
            "reset search_path; create table top partition of t for values from (1000) to (2000)",
            "insert into top values (1000); update t set id = 1001 where id = 1",
            "alter table t alter amount type text; update t set amount = 'x'",
            "alter table t drop day; update t set amount = 'y'",
            "alter table t rename id to key; delete from t where key = 2; insert into t values (2)",
            "truncate t; drop table t",
        ):
            other.execute(statement)
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            other.execute(f"select from {p.state}.touches")
    assert {"INSERT", "UPDATE", "DELETE", "TRUNCATE"} == set(touches.summarise(direct.target)["t"].actions)


def test_past_the_limit_one_touch_stands_for_all(direct, monkeypatch):
    monkeypatch.setattr("tieout.store.watch_triggers.MOST_KEYS", 10)
    p = loaded(direct)
    p.target("update t set amount = 0")
    assert p.target(f"select count(*), count(key) from {p.state}.touches") == [(11, 10)]
    assert reconcile(direct, touched=True).changed == 100


def test_a_run_with_a_lookback_also_mends_older_rows_that_were_touched(direct):
    p = loaded(direct, section='[tables.t]\nreconcile = { date = "day", lookback = "7d" }')
    p.source("insert into t values (0, 0, now())")
    direct.apply()
    assert reconcile(direct, full=True).verdict == "agreed"
    p.target("update t set amount = -1 where id in (0, 3)")
    assert (found := reconcile(direct)).changed == 2
    assert not found.complete
    assert reconcile(direct, full=True, repair=True).repaired == 2
    assert said(direct) == ""


def test_a_row_that_was_added_by_hand_has_an_undo_once_the_stream_replaces_it(direct):
    p = loaded(direct)
    p.target("insert into t values (200, 1)")
    run_jobs(direct)
    p.source("insert into t values (200, 2)")
    direct.apply()
    assert p.target(f"select row_before ->> 'amount' from {p.state}.repairs") == [("1.00",)]


def test_where_we_may_not_add_a_trigger_the_servers_statistics_tell(direct, role):
    p = direct.p
    p.target(f"{TABLE}; grant all on t to {role}; grant create on database {p.name} to {role}")
    p.env["TIEOUT_TARGET_DSN"] = psycopg.conninfo.make_conninfo(p.target.dsn, user=role, password="secret")
    loaded(direct)
    for amount in range(20):
        p.source(f"update t set amount = {amount}; delete from t where id = {amount}")
        direct.apply()
        assert said(direct) == ""
        replica_watch.look(direct.target)

    p.target("update t set amount = 0 where id = 50; select pg_stat_force_next_flush()")
    assert "the server has counted writes to its replica that were not tieout's" in said(direct)
    run_jobs(direct)
    assert (reconcile(direct, repair=True).repaired, said(direct)) == (1, "")

    ((_, advice),) = replica_watch.examine(direct.target)
    p.target(advice.partition("run: ")[2])
    run_jobs(direct)
    p.target("delete from t where id = 60")
    assert "deleted key 60" in said(direct)
    direct.close()


def test_the_triggers_go_when_a_table_leaves_the_pipeline(direct):
    p = loaded(direct)
    p.source("create table u (id int primary key)")
    direct.setup("[tables.u]")
    assert p.target("select distinct tgrelid::regclass::text from pg_trigger") == [("u",)]
