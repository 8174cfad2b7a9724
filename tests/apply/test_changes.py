"""The ledger and the projection."""

import random
import threading
from collections import Counter

import pytest

from tieout.capture.sql import rows as postgres
from tieout.capture.watch import TableWatch
from tieout.ops.dlq.actions import Replay
from tieout.store import dead_letters
from tieout.store.dead_letters import Selection

pytestmark = pytest.mark.postgres


def scramble(direct, records, rng):
    """Any order, any batches, and some twice: more than Kafka and a crash can do."""
    records = records + rng.sample(records, len(records) // 3)
    rng.shuffle(records)
    while records:
        size = rng.randint(1, 12)
        direct.apply(records[:size])
        records = records[size:]


@pytest.mark.parametrize(
    ("type", "keys"),
    [("int", list("123456")), ("numeric", ["1", "1.0", "1.00", "2", "2.0"]), ("citext", ["a", "A", "b", "B", 'q"\\'])],
)
def test_any_delivery_of_any_history_ends_as_the_source_does(p, direct, type, keys):
    p.source(f"create extension citext; create table t (k {type}, j int, n int, primary key (k, j))")
    direct.setup("[tables.t]")
    for seed in range(6):
        rng = random.Random(seed)
        for step in range(40):
            key, other = rng.choice(keys), rng.choice(keys)
            statement, *parameters = rng.choices(
                [
                    (
                        "insert into t values (%s, 1, %s) on conflict (k, j) do update "
                        "set k = excluded.k, n = excluded.n",
                        key,
                        step,
                    ),
                    ("delete from t where k = %s", key),
                    ("update t set k = %s where k = %s and not exists (select from t where k = %s)", other, key, other),
                    ("truncate t",),
                ],
                [12, 4, 4, 1],
            )[0]
            p.source(statement, *parameters)
        scramble(direct, direct.take(), rng)
        p.assert_agrees("t")
    assert p.held() == []


def test_duplicates_and_stale_changes_are_counted_and_write_nothing(p, direct):
    p.source("create table t (id int primary key, n int)")
    direct.setup("[tables.t]")
    p.source("insert into t values (1, 1); insert into t values (2, 1); update t set n = 2 where id = 1")
    old, other, new = direct.take()
    direct.apply([new, other])
    before = p.target("select xmin from t")
    assert direct.apply([old, other]).counts == {("table t", "stale"): 1, ("table t", "duplicate"): 1}
    assert p.target("select xmin from t") == before


def test_the_first_load_resumes_and_loses_to_the_stream(p, direct, monkeypatch):
    monkeypatch.setattr(postgres, "_CHUNK_ROWS", 100)
    p.source(
        "create table t (a text, b int, n int, primary key (a, b)); insert into t select g % 9, g, 0 "
        "from generate_series(1, 1000) g"
    )
    direct.setup("[tables.t]", load=False)

    class AfterThreeChunks(threading.Event):
        calls = 0

        def is_set(self):
            self.calls += 1
            return self.calls > 3

    direct.load(AfterThreeChunks())
    assert p.target.one("select count(*) from t") == 300
    p.source("update t set n = 1 where b % 2 = 0; delete from t where b % 5 = 0")
    direct.apply()
    p.source(
        "set session_replication_role = replica; alter table t disable trigger all; update t set n = 9 where b % 2 = 0"
    )
    direct.load()
    p.source("update t set n = 1 where n = 9")
    p.assert_agrees("t")
    assert p.target.one(f"select loaded_rows from {p.state}.tables") < 1000


MISFITS = [  # the source's type, the replica's, a value that fits, and one that does not
    ("text", "varchar(3)", "abc", "abc "),
    ("numeric", "numeric(5,2)", "1.5", "1.005"),
    ("numeric", "integer", "5.00", "5.5"),
    ("numeric", "real", "0.1", "0.123456789"),
    ("float8[]", "real[]", "{0.5}", "{0.123456789}"),
    ("timestamp", "date", "2031-02-09", "2031-02-09 10:00"),
    ("timestamptz", "timestamptz(0)", "2031-02-09 10:00Z", "2031-02-09 10:00:00.5Z"),
]


def test_a_value_that_does_not_fit_is_parked_and_not_rounded(p, direct):
    for side, db in enumerate((p.source, p.target)):
        db(f"create table t (id int primary key, {', '.join(f'v{n} {case[side]}' for n, case in enumerate(MISFITS))})")
    direct.setup("[tables.t]")
    for n, (*_, fits, does_not) in enumerate(MISFITS):
        p.source(f"insert into t (id, v{n}) values (%s, %s), (%s, %s)", n, fits, 100 + n, does_not)
    direct.apply()
    assert p.target("select id from t order by id") == [(n,) for n in range(len(MISFITS))]
    assert p.held() == [("dead", str(100 + n)) for n in range(len(MISFITS))]


@pytest.mark.slow
def test_a_target_of_another_shape(p, direct):
    p.source(
        """create schema erp;
           create table erp.doc (id int primary key, doc_no text not null unique, org_id int, amt numeric, vat numeric,
                                 "odd @. %" text);
           insert into erp.doc values (1, 'A', 7, 10, 2, 'x'), (2, 'B', 8, 20, 4, 'y'), (3, 'C', 7, 30, 6, 'z')"""
    )
    p.target(
        """create schema billing;
           create table billing.invoice (
               number text primary key, total numeric(9, 2), "odd @. %" text, note text default 'ours',
               twice numeric generated always as (total * 2) stored, deleted boolean)"""
    )
    direct.setup(
        """[tables."erp.doc"]
           target = "billing.invoice"
           key = ["doc_no"]
           columns = { number = "doc_no", total = "doc.amt + vat -- gross" }
           where = "org_id % 100 = 7"
           mark_deleted = "deleted"
        """
    )
    p.target("update billing.invoice set note = 'edited'")
    p.source("update erp.doc set org_id = 15 - org_id where id < 3; update erp.doc set amt = 1 where id = 3")
    direct.apply()
    rows = 'select number, total::text, "odd @. %", note, twice::int, deleted from billing.invoice order by 1'
    assert p.target(rows) == [
        ("A", "12.00", "x", "edited", 24, True),
        ("B", "24.00", "y", "ours", 48, False),
        ("C", "7.00", "z", "edited", 14, False),
    ]
    assert p.json("reconcile")["tables"][0]["verdict"] == "agreed"

    p.target(
        "update billing.invoice set deleted = not deleted where number < 'C'; update billing.invoice set total = 0 "
        "where number = 'C'"
    )
    found = p.json("reconcile", "--repair", "--allow-mass-change")["tables"][0]
    assert (found["missing"], found["changed"], found["extra"], found["repaired"]) == (1, 1, 1, 3)
    p.source("truncate erp.doc")
    direct.apply()
    assert [row[3:] for row in p.target(rows)] == [("edited", 24, True), ("ours", 48, True), ("edited", 14, True)]


@pytest.mark.parametrize("one_batch", [True, False])
def test_swapped_unique_values_converge(p, direct, one_batch):
    desk = "create table desk (id int primary key, code text unique"
    p.source(f"{desk}); insert into desk values (1, 'n'), (2, 's')")
    p.target(f"{desk}, ours int)")
    direct.setup("[tables.desk]", top="")
    p.target("update desk set ours = id")
    p.source(
        "update desk set code = 'x' where id = 1; update desk set code = 'n' where id = 2; "
        "update desk set code = 's' where id = 1"
    )
    first, second, third = direct.take()
    for batch in [[first, second, third]] if one_batch else [[first, third], [second], [first, second, third]]:
        direct.apply(batch)
    direct.release()
    assert p.target("select * from desk order by id") == [(1, "s", 1), (2, "n", 2)]
    assert p.held() == []


def test_children_may_come_before_parents_and_cascades_do_not_fire(p, direct):
    schema = (
        "create table ship (id int primary key); create table cargo (id int primary key, ship int references ship "
        "on delete cascade)"
    )
    p.source(schema)
    p.target(schema)
    direct.setup("[tables.ship]\n[tables.cargo]")
    p.source(
        "insert into ship values (1); insert into cargo values (1, 1); delete from ship; "
        "insert into ship values (1); insert into cargo values (1, 1)"
    )
    records = direct.take()
    for record in sorted(records, key=lambda record: record.key().startswith(b"ship")):
        direct.apply([record])
    p.assert_agrees("ship", "cargo")
    assert p.held() == []


def test_an_always_identity_takes_the_sources_values(p, direct):
    schema = "create table ticket (code text primary key, seq int generated always as identity, n int)"
    p.source(schema)
    p.target(schema + "; alter table ticket alter seq restart 100")
    direct.setup("[tables.ticket]")
    for statement in (
        "insert into ticket (code, n) values ('a', 1)",
        "update ticket set n = 2",
        "update ticket set seq = default",
    ):
        p.source(statement)
        direct.apply()
        p.assert_agrees("ticket")


def test_a_bad_change_is_parked_alone_and_its_replay_never_undoes_a_newer_one(p, direct):
    p.source("create table t (id int primary key, n int)")
    p.target("create table t (id int primary key, n int constraint positive check (n > 0))")
    direct.setup("[tables.t]")
    p.source("insert into t select g, case when g in (7, 400) then -1 else 1 end from generate_series(1, 500) g")
    direct.apply()
    assert (p.held(), p.target.one("select count(*) from t")) == ([("dead", "7"), ("dead", "400")], 498)
    p.source("update t set n = 5 where id = 7")
    direct.apply()
    p.target("alter table t drop constraint positive")
    assert p.operations.plan(Replay(selection=Selection())).report.superseded == [1]
    assert direct.replay().still_held == 0
    p.assert_agrees("t")


def test_a_deferred_constraint_parks_only_the_change_that_breaks_it(p, direct):
    p.source("create table t (id int primary key, n int)")
    p.target(
        """create table t (id int primary key, n int);
           create function refuse() returns trigger language plpgsql as $$ begin raise 'no thirteen'; end $$;
           create constraint trigger refuse after insert on t initially deferred
             for each row when (new.n = 13) execute function refuse();
           alter table t enable always trigger refuse"""
    )
    direct.setup("[tables.t]")
    p.source("insert into t select g, g from generate_series(1, 50) g")
    direct.apply()
    assert (p.held(), p.target.one("select count(*) from t")) == ([("dead", "13")], 49)


def test_a_flood_of_bad_changes_halts_its_table(p, direct):
    p.source("create table t (id int primary key, n int)")
    p.target("create table t (id int primary key, n int check (n > 0))")
    direct.setup("[dead_letters]\nflood = 10\n[tables.t]")
    p.source("insert into t select g, -1 from generate_series(1, 100) g")
    direct.apply()
    assert "That is a flood" in direct.halts()["table t"]
    held = Counter(state for state, _ in p.held())
    assert (held.total(), 10 <= held["dead"] < 20) == (100, True)


def test_with_no_owner_a_bad_change_halts_its_table_alone_until_the_replica_is_mended(p, direct):
    p.source("create table t (id int primary key, n int); create table u (id int primary key)")
    p.target("create table t (id int primary key, n int constraint positive check (n > 0))")
    direct.setup("[tables.t]\n[tables.u]", top="")
    p.source("insert into t values (1, 1), (2, -1), (3, 3); insert into u values (1)")
    direct.apply()
    assert (list(direct.halts()), p.agrees("u")) == (["table t"], True)
    assert "dead" not in dict(p.held())

    (watch := TableWatch(direct.direction)).check(direct.source, direct.target)
    assert direct.halts(), "nothing has changed yet"
    p.target("alter table t drop constraint positive")
    watch.check(direct.source, direct.target)
    direct.release()
    assert (direct.halts(), p.held(), p.agrees("t")) == ({}, [], True)


def test_a_replica_that_cannot_be_written_halts_its_table_and_loses_nothing(p, direct):
    p.source("create table t (id int primary key); create table u (id int primary key)")
    direct.setup("[tables.t]\n[tables.u]")
    p.target("alter table t rename to away")
    p.source("insert into t values (1), (2); insert into u values (1)")
    direct.apply()
    assert "does not exist" in direct.halts()["table t"]
    p.assert_agrees("u")
    p.target("alter table away rename to t")
    direct.setup("[tables.t]\n[tables.u]").release()
    p.assert_agrees("t")


def test_tables_can_be_removed_and_added_again(p, direct):
    p.source("create table t (id int primary key, n int not null unique)")
    p.target("create table t (id int primary key, n int unique)")
    direct.setup("[tables.t]")
    p.source("insert into t values (1, 1)")
    late = direct.take()
    direct.setup("")
    p.source("update t set n = 2")
    direct.apply(late)
    assert (direct.take(), p.target("select * from t")) == ([], [])
    direct.setup("[tables.t]").apply(late)
    p.assert_agrees("t")


def test_a_filter_sees_the_sources_types_and_a_key_in_any_order_loads(p, direct, monkeypatch):
    monkeypatch.setattr(postgres, "_CHUNK_ROWS", 2)
    p.source(
        """create type priority as enum ('low', 'medium', 'high');
           create table t (a int, b int, priority priority, primary key (a, b));
           insert into t select a, b, (enum_range(null::priority))[b] from generate_series(1, 3) a, generate_series(1,
             3) b"""
    )
    p.target("create table t (a int, b int, priority text, primary key (a, b))")
    direct.setup("""[tables.t]\nkey = ["b", "a"]\nwhere = "priority >= 'medium'" """)
    assert p.target("select priority, count(*) from t group by 1 order by 1") == [("high", 3), ("medium", 3)]


@pytest.mark.slow
def test_a_changes_image_can_be_edited_and_its_version_cannot(p, direct):
    p.source("create table t (id int primary key, code text)")
    p.target("create table t (id int primary key, code varchar(2))")
    direct.setup("[tables.t]")
    p.source("insert into t values (1, 'long')")
    direct.apply()
    newer = dead_letters.letter(direct.target, 1).value.replace('"version":', '"version":9')
    assert "only a change's image" in p.cli("dlq", "edit", 1, "--value", newer, status=2)
    p.cli("dlq", "edit", "--table", "t", "--set", '{"code": "ok"}')
    p.cli("dlq", "replay", 1)
    assert p.target("select * from t") == [(1, "ok")]
