"""The triggers: they miss nothing, order each key rightly, and never fail the source's write."""

import threading

import psycopg
import pytest

from tests.support.pipeline import eventually
from tieout.model.errors import TieoutError
from tieout.store import ddl


def test_a_row_that_another_trigger_changes_again_arrives_as_it_ends(p, direct):
    p.source(
        """create table t (id int primary key, n int);
           create function meddle() returns trigger language plpgsql as $$ begin
               if tg_op = 'DELETE' and old.id = 5 then insert into t values (5, 55); end if;
               if tg_op = 'INSERT' and new.id = 1 then
                   update t set n = n + 100 where id <= 2;
                   delete from t where id = 3;
                   update t set id = 40 where id = 4;
               end if;
               return null;
           end $$;
           create trigger a_runs_first after insert or delete on t for each row execute function meddle()"""
    )
    direct.setup("[tables.t]")
    p.source("insert into t select g, g from generate_series(1, 5) g; delete from t where id = 5")
    direct.apply()
    assert p.target("select * from t order by id") == [(1, 101), (2, 102), (5, 55), (40, 4)]


def test_serializable_writers_do_not_conflict_through_capture(p, direct):
    p.source("create table t (id int primary key)")
    direct.setup("[tables.t]")
    writers = [p.source.connect() for _ in range(3)]
    for number, conn in enumerate(writers):
        conn.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        conn.execute("insert into t values (%s), (%s)", (number, number + 10))
    for conn in writers:
        conn.commit()
        conn.close()
    direct.apply()
    assert p.target.one("select count(*) from t") == 6


def test_writers_need_no_grant_cannot_forge_and_cannot_bypass(p, direct):
    role = f"{p.name}_app"
    p.source(f"create table t (id int primary key); create role {role}; grant all on t to {role}")
    direct.setup("[tables.t]")
    p.source(
        f"set session_replication_role = replica; set role {role}; insert into t values (1); truncate t; "
        "insert into t values (2)"
    )
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        p.source(f"select {p.config.trigger_schema}.capture('t', '{{id}}', '{{1}}', null, 'i', null, t) from t")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        p.source("select tieout.emit('a', 'k', 'T', '{}')")
    p.source(f"reset role; drop owned by {role}; drop role {role}")
    direct.apply()
    assert p.target("select * from t") == [(2,)]


def test_no_schema_change_fails_a_write(p, direct):
    p.source("create table t (id int primary key, a text, b int)")
    direct.setup("[tables.t]")
    changes = [
        "rename to u; alter table u rename to t",
        "add c json",
        "drop b",
        "alter a type varchar(9)",
        "rename id to k",
        "alter k type bigint",
        "drop k",
    ]
    for number, change in enumerate(changes):
        p.source(f"alter table t {change}; insert into t values ('{number}'); update t set a = 'x'")
    p.source("delete from t")
    assert p.source("select extname from pg_extension") == [("plpgsql",)]
    assert p.source.one(f"select count(*) from {p.capture}.changes") == 7 + 28 + 7
    p.source("drop table t")


def test_a_row_too_large_for_text_is_written_and_reported(p, direct):
    p.source("create table t (id int primary key, blob bytea)")
    direct.setup("[tables.t]")
    p.source("insert into t values (1, convert_to(repeat(repeat('w', 1000), 540000), 'UTF8'))")
    direct.apply()
    assert "a row is too large" in p.target.one(f"select cause from {p.state}.held")


def test_an_excluded_column_never_leaves_the_source_even_when_renamed(p, direct):
    p.source("create table t (id int primary key, passport text, n int); insert into t values (1, 'SECRET', 1)")
    direct.setup('[tables.t]\nexclude = ["passport"]')
    p.source("insert into t values (2, 'SECRET', 2); alter table t rename passport to pp; update t set n = 3")
    direct.apply()
    assert p.target("select * from t order by id") == [(1, 3), (2, 3)]
    assert "SECRET" not in str(
        p.source(f"select * from {p.capture}.changelog") + p.target(f"select * from {p.state}.ledger_1")
    )


def test_installing_on_a_busy_table_lets_its_writers_through(p):
    p.source("create table t (id int primary key); create table u (id int primary key)")
    p.configure("[tables.u]").setup(skip=["connector"]).configure("[tables.u]\n[tables.t]")
    installer = threading.Thread(target=p.setup, kwargs={"skip": ["connector"]})
    with p.source.connect() as long_transaction:
        long_transaction.execute("insert into t values (1)")
        installer.start()
        eventually(lambda: p.source("select from pg_locks where relation = 't'::regclass and not granted"))
        p.source("set statement_timeout = '5s'; insert into t values (2)")
    installer.join()
    assert p.source(f"select firing from {p.capture}.captured") == [(True,), (True,)]


def test_a_first_setup_that_fails_leaves_nothing(p, monkeypatch):
    monkeypatch.setattr(ddl, "_LOCK_PATIENCE", 0.1)
    p.source("create table t (id int primary key)")
    with p.source.connect() as blocker, pytest.raises(TieoutError, match="held a lock"):
        blocker.execute("lock t in row exclusive mode")
        p.configure("[tables.t]").setup()
    assert p.source("select nspname from pg_namespace where nspname like 'tieout%%'") == []
    assert p.source("select from pg_replication_slots where database = current_database()") == []
    assert p.target("select to_regclass('t'), to_regnamespace(%s)", p.state) == [(None, None)]
    assert (p.connect.settings(), p.cluster.topics(p.topics)) == (None, {})


def test_the_outbox_refuses_what_would_stop_the_connector(p, direct):
    direct.setup()
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="limit is 900000"):
        p.source("select tieout.emit('a', 'k', 'T', to_json(repeat('x', 900000)))")
    with pytest.raises(psycopg.errors.CheckViolation):
        p.source(
            "insert into tieout.outbox (aggregatetype, aggregateid, type, payload) "
            "values ('a', 'k', 'T', repeat('x', 900001))"
        )
    with pytest.raises(psycopg.errors.InvalidTextRepresentation):
        p.source("select tieout.emit('a', 'k', 'T', 'not json')")


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_a_writer_still_gets_its_own_id_from_lastval(p, direct, isolation):
    p.source(f"""create table t (id serial primary key);
                 create table outbox (n serial, id uuid, aggregatetype text, aggregateid text, type text, payload text);
                 create role {p.name}; grant all on t, t_id_seq, outbox, outbox_n_seq to {p.name}""")
    p.configure("[tables.t]")
    file = p.folder / "tieout.toml"
    file.write_text(file.read_text().replace("[source]", '[source]\noutbox = "outbox"'))
    p.setup(skip=["connector"])
    p.source(f"set role {p.name}; set default_transaction_isolation = '{isolation}'")
    for write, expected in [
        ("insert into t default values", 1),
        ("insert into t select from generate_series(1, 5000)", 5001),
        ("update t set id = -id; delete from t where id = -1; truncate t", 5001),
        ("insert into outbox (id, type) values (gen_random_uuid(), 'Paid')", 1),
    ]:
        p.source(write)
        assert p.source.one("select lastval()") == expected, write
    p.source(f"reset role; drop owned by {p.name}; drop role {p.name}")


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
@pytest.mark.parametrize(
    ("joins", "write"),
    [
        (
            "create table up (id int, n int); alter table t inherit up",
            "with a as (update t set n = 4 where id = 1 returning 1) update up set n = 5 from a where id = 2",
        ),
        (
            "create table up (id int, n int) partition by range (id); alter table up attach partition t default",
            "with a as (update t set n = 4 where id = 1 returning 1) insert into up select 5, 5 from a",
        ),
        (
            "create table down () inherits (t); insert into down values (1, 7), (2, 7), (9, 7)",
            "update t set n = n + 1; delete from t where tableoid = 'down'::regclass; drop table down",
        ),
    ],
    ids=["a parent", "a partitioned parent", "a child"],
)
def test_a_table_that_gains_a_relative_sends_all_its_own_rows_and_no_others(p, direct, isolation, joins, write):
    p.source("create table t (id int primary key, n int)")
    direct.setup("[tables.t]")
    with p.source.connect(autocommit=True) as writer:
        writer.execute("insert into t values (1, 1), (2, 2); update t set n = n")  # so that its plans are cached
        writer.execute(f"begin isolation level {isolation}; select 1")
        p.source(joins)
        writer.execute(f"{write}; commit")
    direct.apply()
    p.assert_agrees("t")
