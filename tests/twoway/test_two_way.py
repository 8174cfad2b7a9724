"""Accounting (the source) owns the VAT and the rows; the till (the target) owns the payment."""

import random
import threading

import pytest

from tests.support.pipeline import KAFKA, eventually
from tieout.model.errors import ConfigError
from tieout.twoway import resolution

INVOICES = """
[tables.invoices]
target = "bills"
columns = { tax = "vat" }
exclude = ["updated_at"]
owners = { source = ["vat"], target = ["paid"], rows = "source" }
round = { vat = 2 }
"""


def books(p, sections=INVOICES, *, relay=True, rows=3):
    p.source(
        f"""create table invoices (id int primary key, vat numeric(12, 4), paid bool not null default false,
                                   ledger_note text, updated_at timestamptz default now());
            insert into invoices (id, vat) select g, g from generate_series(1, {rows}) g"""
    )
    p.target(
        """create table bills (id bigint primary key, tax numeric(12, 2), paid bool not null, till text,
                               updated_at timestamptz default now())"""
    )
    return p.configure(sections, top='owner = "tests"', relay=relay)


def sides(p):
    return (
        p.source("select id, round(vat, 2)::float, paid from invoices order by id"),
        p.target("select id, tax::float, paid from bills order by id"),
    )


def written(p):
    return [
        db.one(f"select count(*) from {p.capture}{end}.changelog") for db, end in ((p.source, ""), (p.target, "_back"))
    ]


def logged(p):
    lines = resolution.lines(p.direction, limit=10**6)
    return sorted(((c.side, c.key[0], c.field or c.action, c.value, c.owner_value) for c in lines), key=lambda c: c[:3])


def test_both_edits_of_one_row_stand_whatever_updated_at_says_and_traffic_then_stops(p):
    books(p, relay=False).setup().start()
    p.sync()
    before = written(p)
    p.source("update invoices set vat = 21.005, updated_at = '2001-01-01' where id = 1")
    p.target("update bills set paid = true, updated_at = '2041-01-01' where id = 1")
    p.source("update invoices set ledger_note = 'private'; insert into invoices (id, vat, paid) values (4, 4, true)")
    for _ in range(2):
        p.sync()
    assert sides(p) == ([(1, 21.01, True), (2, 2, False), (3, 3, False), (4, 4, True)],) * 2
    assert p.source.one("select vat::text from invoices where id = 1") == "21.0050"
    assert [now - then for now, then in zip(written(p), before, strict=True)] == [2, 1]
    assert logged(p) == []
    assert p.status().contended >= 1
    report = p.json("reconcile")
    assert [(t["table"], t["verdict"]) for t in report["tables"]] == [
        ("invoices", "agreed"),
        ("bills (back)", "agreed"),
    ]
    eventually(p.problems, "")
    assert "the way back" in p.cli("status")

    p.processes[0].terminate()
    assert p.processes[0].wait() == 0
    p.cli("teardown", "--yes", "--outbox")
    for db in (p.source, p.target):
        assert db("select nspname from pg_namespace where nspname like 'tieout%'") == []
        assert db("select from pg_replication_slots where database = current_database()") == []


@pytest.mark.parametrize(
    ("owners", "complaint"),
    [
        ('{ source = ["vat"], rows = "source" }', "have paid, and `owners` gives no owner"),
        ('{ source = ["vat", "paid"], target = ["paid"], rows = "source" }', "paid has two owners"),
        ('{ source = ["vat"], target = ["tax", "paid"], rows = "source" }', "vat has two owners"),
        ('{ source = ["vat"], target = ["payed"], rows = "source" }', "Did you mean 'paid'"),
        ('{ source = ["vat", "ledger_note"], target = ["paid"], rows = "source" }', "has no column ledger_note"),
        ('{ source = ["vat"], target = ["paid"] }', "rows"),
    ],
)
def test_a_field_needs_exactly_one_owner(p, owners, complaint):
    books(p, INVOICES.replace('{ source = ["vat"], target = ["paid"], rows = "source" }', owners))
    with pytest.raises(ConfigError, match=complaint):
        p.setup()
    assert p.source("select from pg_namespace where nspname like 'tieout%'") == []


def test_the_owner_wins_in_either_order_and_a_person_restores_or_accepts(p):
    books(p, INVOICES + "reconcile = { tolerance = 0.01 }", rows=5).setup().drain()
    p.source("update invoices set vat = 11 where id = 1")
    p.target("update bills set tax = 91 where id = 1; update bills set tax = 92 where id = 2")
    p.source("update invoices set vat = 12 where id = 2")
    p.target("update bills set tax = 93 where id = 3; update bills set tax = 4.01 where id = 4")
    p.source("update invoices set paid = true where id = 5")
    assert "4 conflicts" in p.drain(status=1)
    source, target = sides(p)
    assert [row[1] for row in source] == [11, 12, 3, 4, 5]
    assert [row[1:] for row in target] == [(11, False), (12, False), (93, False), (4.01, False), (5, False)]
    assert logged(p) == [
        ("source", "5", "paid", "t", "f"),
        ("target", "1", "tax", "91.00", "11.0000"),
        ("target", "2", "tax", "92.00", "12.0000"),
        ("target", "3", "tax", "93.00", "3.0000"),
        ("target", "4", "tax", "4.01", "4.0000"),
    ]
    tables = p.json("reconcile", status=1)["tables"]
    assert [[difference["key"] for difference in table["differences"]] for table in tables] == [[["3"]], [["5"]]]
    assert sides(p) == (source, target)

    ids = {one["key"][0]: one["id"] for one in p.json("conflicts", "list", status=1)}
    assert p.source.one("select session_user") in p.cli("conflicts", "show", ids["2"])
    assert "Leave out --back" in p.cli("--back", "conflicts", "list", status=2)
    assert "No two-way table is called" in p.cli("conflicts", "resolve", "--table", "nothing", "--dismiss", status=2)
    assert "tieout --back dlq list" in p.cli("dlq", "list")
    p.cli("conflicts", "resolve", ids["2"], "--accept")
    assert "resolved already" in p.cli("conflicts", "resolve", ids["2"], "--restore", status=2)
    p.cli("conflicts", "resolve", "--all", "--restore")
    p.drain(status=None)
    assert sides(p) == ([(1, 11, False), (2, 92, False), (3, 3, False), (4, 4, False), (5, 5, False)],) * 2
    assert logged(p) == []


@pytest.mark.parametrize("owner", ["source", "target"])
def test_the_owner_of_the_rows_decides_whether_one_exists(p, owner):
    for db in (p.source, p.target):
        db("create table badge (id int primary key); insert into badge values (4), (5)")
    p.configure(f'[tables.badge]\nowners = {{ rows = "{owner}" }}', relay=True).setup().drain()
    p.source("delete from badge where id = 4")
    p.target("delete from badge where id = 4; insert into badge values (4)")
    p.drain(status=1)
    assert p.source.texts("badge") == p.target.texts("badge") == (["(5)"] if owner == "source" else ["(4)", "(5)"])
    found = [("target", "delete"), ("target", "insert")] if owner == "source" else [("source", "delete")]
    assert [(side, action) for side, _, action, *_ in logged(p)] == found
    assert written(p) == [1, 2]

    other = p.target if owner == "source" else p.source
    resolution.resolve(p.direction, [one.id for one in resolution.lines(p.direction)], "dismiss", "a test")
    other("delete from badge where id = 5; insert into badge values (6), (7)")
    p.drain(status=1)
    ids = {one.key[0]: one.id for one in resolution.lines(p.direction)}
    resolution.resolve(p.direction, [ids["5"], ids["6"]], "restore", "a test")
    resolution.resolve(p.direction, [ids["7"]], "accept", "a test")
    assert p.source.texts("badge") == p.target.texts("badge")
    assert p.source.texts("badge")[-2:] == ["(5)", "(7)"]


def test_triggers_on_both_sides_answer_a_write_once_and_do_not_bounce(p):
    for db, own in ((p.source, "a"), (p.target, "b")):
        db(
            f"""create table t (id int primary key, n int, a int default 0, b int default 0);
                insert into t values (1, 0);
                create function bump() returns trigger language plpgsql as $$ begin new.{own} = old.{own} + 1;
                return new; end $$;
                create trigger bump before update on t for each row execute function bump()"""
        )
    p.configure('[tables.t]\nowners = { source = ["n", "a"], target = ["b"], rows = "source" }', relay=True).setup()
    p.start()
    p.sync()
    p.source("update t set n = 5")
    for _ in range(3):
        p.sync()
    assert p.source("select n, b from t") == p.target("select n, b from t") == [(5, 1)]
    assert (written(p), logged(p)) == ([1, 1], [])


def test_random_edits_converge_across_kills_with_every_trespass_logged_and_no_other(p):
    books(p, rows=12).setup()
    p.configure(INVOICES, top='owner = "tests"', stream=KAFKA + '"group.instance.id" = "one"', relay=True)
    consumer = p.start()
    p.sync()
    found, stop = [], threading.Event()

    def edit(conn, side, statements, seed):
        chance, number = random.Random(seed), 100 * seed
        with conn:
            while not stop.wait(0.004):
                statement, trespass = chance.choices(list(statements), list(statements.values()))[0]
                key, number = chance.randrange(1, 13), number + 1
                if conn.execute(statement.format(key=key, n=number)).rowcount and trespass:
                    found.append((side, str(key), trespass))

    accounting = {
        ("update invoices set vat = {n} where id = {key}", None): 20,
        ("delete from invoices where id = {key}", None): 2,
        ("insert into invoices (id, vat) values ({key}, {n}) on conflict do nothing", None): 8,
        ("update invoices set paid = not paid where id = {key}", "paid"): 1,
    }
    till = {
        ("update bills set paid = not paid where id = {key}", None): 20,
        ("update bills set tax = -{n} where id = {key}", "tax"): 1,
        ("delete from bills where id = {key}", "delete"): 0.3,
    }
    source, target = (db.connect(autocommit=True) for db in (p.source, p.target))  # not in a thread: see `exported`
    arguments = ((source, "source", accounting, 1), (target, "target", till, 2))
    writers = [threading.Thread(target=edit, args=each) for each in arguments]
    for writer in writers:
        writer.start()
    try:
        for _ in range(2):
            p.sync()
            consumer.kill()
            consumer = p.start()
        p.sync()
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    for _ in range(2):
        p.sync()
    assert sorted(found) == [entry[:3] for entry in logged(p)] != []
    resolution.resolve(p.direction, [one.id for one in resolution.lines(p.direction, limit=10**6)], "restore", "a test")
    for _ in range(2):
        p.sync()
    source, target = sides(p)
    assert source == target
    assert (logged(p), p.held()) == ([], [])


def test_an_edit_on_its_way_to_a_row_that_is_made_anew_leaves_no_difference(p):
    books(p).setup().drain()
    p.target("update bills set paid = true where id = 1")
    p.source("delete from invoices where id = 1; insert into invoices (id, vat) values (1, 7)")
    p.source("insert into invoices (id, vat) values (9, 9); update invoices set paid = true where id = 9")
    p.drain(status=1)
    source, target = sides(p)
    assert source[0] == target[0] == (1, 7, False)
    assert (target[-1], [entry[:3] for entry in logged(p)]) == ((9, 9, False), [("source", "9", "paid")])


def test_a_conflict_neither_undoes_an_edit_before_it_nor_lends_its_values_to_the_owners_new_row(p):
    books(p).setup().drain()
    p.target("update bills set paid = true where id = 1; delete from bills where id = 1")
    p.target("update bills set paid = true where id = 2; truncate bills; insert into bills values (7, 0, true)")
    p.source("insert into invoices (id, vat) values (7, 7)")
    p.drain(status=1)
    assert sides(p) == ([(1, 1, True), (2, 2, True), (3, 3, False), (7, 7, False)], [(7, 7, False)])
    resolution.resolve(p.direction, [one.id for one in resolution.lines(p.direction)], "restore", "a test")
    assert sides(p)[1] == sides(p)[0]

    with pytest.raises(ConfigError, match="would lose 3 undelivered changes"):
        p.configure("", relay=True).setup()
    p.configure(INVOICES, relay=True).drain()
    p.configure("", relay=True).setup()
    assert p.target("select from pg_namespace where nspname like '%%\\_back'") == []


def test_a_live_side_keeps_its_foreign_keys_and_what_its_triggers_give_a_new_row_goes_back(p):
    for db in (p.source, p.target):
        db("create table a_line (id int primary key, head int, receipt text); create table head (id int primary key)")
    p.target(
        """alter table a_line add foreign key (head) references head on delete cascade;
           create function number() returns trigger language plpgsql as $$ begin new.receipt = 'R' || new.id;
           return new; end $$;
           create trigger number before insert on a_line for each row execute function number()"""
    )
    lines = '[tables.a_line]\nowners = { source = ["head"], target = ["receipt"], rows = "source" }\n'
    p.configure(lines + '[tables.head]\nowners = { rows = "source" }', relay=True).setup().start()
    p.sync()
    p.source("insert into a_line values (1, 1), (2, 2); insert into head values (1), (2)")
    eventually(lambda: p.source.texts("a_line"), ["(1,1,R1)", "(2,2,R2)"])
    p.source("delete from head where id = 1")
    eventually(lambda: p.target.texts("a_line"), ["(2,2,R2)"])
    p.sync()
    assert (logged(p), p.held()) == ([], [])
