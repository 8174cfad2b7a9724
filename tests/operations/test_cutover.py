from tests.support.pipeline import eventually

SCHEMA = """create table sales_a (id serial primary key, n int);
            create table sales_b (id bigint generated always as identity primary key, n int);
            create table stock (id int primary key)"""


def test_a_group_is_cut_over_only_when_quiet_whole_and_clean_and_can_be_taken_back(p):
    for db in (p.source, p.target):
        db(SCHEMA)
    p.source(
        "insert into sales_a (n) values (1), (2); insert into sales_b (n) values (1); "
        "select setval('sales_a_id_seq', 40)"
    )
    p.target("alter table sales_a add check (n >= 0)")
    p.configure('[tables."*"]', top='owner = "tests"').setup().start()
    p.sync()
    assert "Did you mean 'stock'" in p.cli("cutover", "stok", status=2)

    with p.source.connect() as conn:
        conn.execute("insert into sales_a (n) values (3)")
        assert "An open transaction" in p.cli("cutover", "sales_*", status=1)
    with p.source.writing("update sales_b set n = n + 1; insert into stock select count(*) from stock"):
        assert "Ready" in p.cli("cutover", "sales_*", "--check")
        assert "Stop its writers first" in p.cli("cutover", "sales_*", status=1)
    p.source("update sales_a set n = -1 where id = 1")
    assert "dead letters" in p.cli("cutover", "sales_*", status=1)
    p.source("update sales_a set n = 1 where id = 1")
    p.cli("dlq", "replay", "--all")
    p.target("update sales_a set n = 99 where id = 2")
    assert "sales_a is diverged" in p.cli("cutover", "sales_*", "--trust", "0s", status=1)
    p.cli("reconcile", "--repair")

    p.source(f"alter table sales_b disable trigger tieout_{p.name}_update")
    assert "disabled or gone" in p.cli("cutover", "sales_*", status=1)
    p.setup()

    assert "advance sales_a_id_seq to 41" in p.cli("cutover", "sales_*")
    p.assert_agrees("sales_a", "sales_b")
    assert [p.target.one(f"insert into {table} (n) values (7) returning id") for table in ("sales_a", "sales_b")] == [
        42,
        2,
    ]
    assert [table["table"] for table in p.json("reconcile", "--repair")["tables"]] == ["stock"]
    assert "has been cut over" in p.cli("rederive", "sales_a", status=2)
    p.setup()
    eventually(p.problems, "")

    p.source("update sales_a set n = 5 where id = 2; insert into stock values (-1)")
    p.sync()
    p.assert_agrees("stock")
    assert p.target("select id, n from sales_a order by id") == [(1, 1), (2, 2), (41, 3), (42, 7)]
    assert "after the table was cut over" in p.problems()

    assert "only one of them" in p.cli("cutover", "sales_a", "--undo", "--check", "--yes", status=2)
    assert "not cut over" in p.cli("cutover", "stock", "--undo", "--yes")
    assert "master of sales_a, sales_b again" in p.cli("cutover", "s*", "--undo", status=2)
    p.cli("cutover", "sales_a", "--undo", "--yes")
    eventually(lambda: p.target.one("select n from sales_a where id = 2"), 5)
