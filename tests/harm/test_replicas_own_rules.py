"""What the replica's own triggers and foreign keys make of our writes."""

import threading

import pytest

from tests.support.pipeline import eventually
from tieout.model.errors import ConfigError

STAMPED = """
create table audit (id int);
create function stamp() returns trigger language plpgsql as
    $$ begin insert into audit values (new.id); new.updated_at = now(); return new; end $$;
"""
PARTITIONED = """create table t (id int primary key, parent int, updated_at date) partition by range (id);
                 create table t1 partition of t default; create table parent (id int primary key);"""
STAMP = "create trigger stamp before insert or update on {} for each row execute function stamp()"


@pytest.mark.parametrize("when", ["before set-up", "a moment ago"])
@pytest.mark.parametrize(
    "rule", [STAMP.format("t"), STAMP.format("t1"), "alter table t1 add foreign key (parent) references parent"]
)
def test_the_triggers_and_keys_of_a_one_way_replica_and_of_its_partitions_are_off(p, direct, rule, when):
    p.source(PARTITIONED + "insert into t values (1, null, '2001-01-01')")
    p.target(PARTITIONED + STAMPED + (rule if when == "before set-up" else ""))
    direct.setup("[tables.t]")
    if when == "a moment ago":
        p.target(rule)
    p.source("insert into t values (2, 9, '2002-01-01'); update t set parent = 9")
    direct.apply()
    p.assert_agrees("t")
    assert (p.target("select * from audit"), p.held()) == ([], [])


def test_a_role_that_cannot_turn_triggers_off_is_refused_with_the_grant(p):
    p.source("create table t (id int primary key, updated_at date)")
    p.target(f"create role {p.name} login password 'secret'; alter database {p.name} owner to {p.name}")
    p.target(f"set role {p.name}; create table t (id int primary key, updated_at date); {STAMPED} {STAMP.format('t')}")
    p.env["TIEOUT_TARGET_DSN"] = f"postgresql://{p.name}:secret@127.0.0.1:{p.stack.target.port}/{p.name}"
    with pytest.raises(ConfigError, match="GRANT SET ON PARAMETER session_replication_role"):
        p.configure("[tables.t]", relay=True).setup()


BOOKS = """
create table invoices (id int primary key, code text not null unique, note text);
create table lines (id serial primary key, invoice int references invoices on delete cascade on update cascade);
insert into invoices select g, 'c' || g, '' from generate_series(1, 50) g;
insert into lines (invoice) select g % 50 + 1 from generate_series(1, 150) g;
create table updated (id int);
create function note() returns trigger language plpgsql as
    $$ begin insert into updated values (new.id); return new; end $$;
create trigger note after update on invoices for each row execute function note()
"""
SWAP = """update invoices set code = 'spare' where id = 3; update invoices set code = 'c3' where id = 4;
          update invoices set code = 'c4' where id = 3;"""


def books(p, owner):
    """Returns the side that owns the fields, and the other."""
    for db in (p.source, p.target):
        db(BOOKS)
    owners = f'owners = {{ {owner} = ["code", "note"], rows = "{owner}" }}'
    p.configure(f"[tables.invoices]\n{owners}", top='owner = "tests"', relay=True).setup().drain()
    return (p.source, p.target) if owner == "source" else (p.target, p.source)


@pytest.mark.parametrize("owner", ["source", "target"])
def test_unique_values_move_between_two_way_rows_and_no_child_is_touched(p, owner):
    writer, other = books(p, owner)
    before = other("select xmin::text, * from lines order by id")
    writer(
        f"""update invoices set code = 'new' where id = 2; update invoices set code = 'c2' where id = 1; {SWAP}
            update invoices set note = 'edited' where id < 44"""
    )
    p.drain()
    p.assert_agrees("invoices")
    assert other("select xmin::text, * from lines order by id") == before
    assert other.one("select count(distinct id) from updated") == 43


def test_an_update_that_meets_a_swap_is_not_lost(p):
    for db in (p.source, p.target):
        db("create table invoices (id int primary key, code text not null unique)")
        db("insert into invoices values (3, 'c3'), (4, 'c4')")
    p.target("alter table invoices add visits int default 0")
    p.configure('[tables.invoices]\nowners = { source = ["code"], rows = "source" }', relay=True).setup().start()
    p.sync()
    stop, counts = threading.Event(), []

    def visit():
        with p.target.connect(autocommit=True) as conn:
            while not stop.wait(0.001):
                counts.append(conn.execute("update invoices set visits = visits + 1 where id = 3").rowcount)

    visitor = threading.Thread(target=visit)
    visitor.start()
    try:
        for three, four in [("c4", "c3"), ("c3", "c4")] * 4:
            p.source(
                f"""update invoices set code = 'spare' where id = 3; update invoices set code = '{four}' where id = 4;
                    update invoices set code = '{three}' where id = 3"""
            )
            eventually(lambda: p.target("select code from invoices order by id"), [(three,), (four,)])
    finally:
        stop.set()
        visitor.join()
    assert set(counts) == {1}


@pytest.mark.parametrize(
    "change", ["update invoices set id = 99, code = 'c99' where id = 1", "truncate invoices cascade"]
)
def test_a_new_key_or_a_truncate_waits_for_the_other_sides_own_children(p, change):
    books(p, "source")
    p.source(change)
    assert "held" in p.drain(status=1)
    assert p.target.one("select count(*) from lines") == 150
    assert "Rows of lines refer to" in p.cli("dlq", "list", status=1)
    p.target("delete from lines")
    p.drain(status=None)
    p.assert_agrees("invoices")


def test_a_repair_does_not_cascade_because_it_could_not_be_undone(p):
    books(p, "source")
    p.target("insert into invoices values (77, 'stray'); insert into lines (invoice) values (77)")
    assert "Rows of lines refer to" in p.cli("reconcile", "--repair", status=1)
    assert p.target.one("select count(*) from lines") == 151


def test_a_row_that_moves_to_another_partition_does_not_cascade_as_a_delete(p):
    p.source(
        """create table t (id int primary key) partition by list (id); create table t1 partition of t for values in (1);
           create table t2 partition of t default; insert into t values (1)"""
    )
    p.target("create table t (id int primary key); create table child (t int references t on delete cascade)")
    p.configure('[tables.t]\nowners = { rows = "source" }', relay=True).setup().drain()
    p.target("insert into child values (1)")
    p.source("update t set id = 2")
    p.drain(status=1)
    assert (p.target("select * from child"), p.held()) == ([(1,)], [("blocked", "1")])


def test_a_two_way_key_change_waits_rather_than_erase_a_value_that_only_the_other_side_has(p):
    p.source("create table t (id int primary key, note text, state varchar(9) default 'new', rank int default 0)")
    p.target("create table t (id int primary key); insert into t values (1), (2), (3), (4)")
    p.configure('[tables.t]\nowners = { rows = "target" }', relay=True).setup().drain()
    p.source("update t set note = 'ours' where id in (1, 4); update t set state = 'paid' where id = 2")
    p.target("delete from t where id = 4; update t set id = id + 10")
    p.drain(status=1)
    assert "its value of" in p.cli("--back", "dlq", "list", status=None)
    assert p.source("select id from t order by 1") == [(1,), (2,), (11,), (12,), (13,)]
    p.source("update t set note = null; delete from t where id = 2")
    p.drain(status=None)
    assert p.source("select id from t order by 1") == [(11,), (12,), (13,)]
