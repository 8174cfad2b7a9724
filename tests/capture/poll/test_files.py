"""File drops, from the folder to the replica."""

from decimal import Decimal

from tests.support.docs import blocks
from tests.support.pipeline import eventually

TABLE = blocks("docs/file-drops.md")["toml files"].replace('"op"', '"op", settle = "0s"')
HEADER = "Invoices\n\nDoc No.;Day;Amount;Op\n"


def drop(p, name, body=None, *, done=False):
    (p.folder / "drop").mkdir(exist_ok=True)
    (p.folder / "drop" / name).write_text("" if body is None else HEADER + body)
    if done:
        (p.folder / "drop" / f"{name}.done").touch()


def amounts(p):
    return dict(p.target("select doc_no, amount from invoices"))


def test_snapshots_delete_and_a_cut_empty_or_older_one_changes_nothing(p):
    drop(p, "full_2024-01-10.csv", "1;31.01.2024;1 000,50;\n2;01.02.2024;2;\n3;01.02.2024;3;\n4;;4;\nTotal;;1009,5;\n")
    p.configure(TABLE, source=False).setup().drain()
    assert amounts(p) == {1: Decimal("1000.5"), 2: 2, 3: 3, 4: 4}
    drop(p, "full_2024-01-11.csv", "1;2024-01-31;1000.5;\n3;2024-02-01;30;\n4;;4;\n")
    p.drain()
    assert amounts(p) == (expected := {1: Decimal("1000.5"), 3: 30, 4: 4})

    drop(p, "full_2024-01-09.csv", "1;;9;\n2;;9;\n4;;9;\n", done=True)
    drop(p, "full_2024-01-12.csv", "1;2024-01-31;1000.5;\n3;2024-02-01;30;\n")
    drop(p, "full_2024-01-13.csv", "1;2024-01-31;10")
    drop(p, "full_2024-01-14.csv")
    p.drain(status=1)
    assert "full_2024-01-13.csv, row 4 has 3 cells" in p.problems()
    p.cli("reconcile", "--repair", status=1)
    assert amounts(p) == expected

    drop(p, "full_2024-01-15.csv", "1;2024-01-31;1000.5;\n3;2024-02-01;31;\n", done=True)
    p.drain()
    assert amounts(p) == {1: Decimal("1000.5"), 3: 31}
    assert not p.problems()


def test_a_full_export_repairs_what_no_increment_carried(p):
    drop(p, "delta_2024-01-10.csv", "1;31.01.2024;1;I\n2;;2;I\n3;;3;I\n4;;4;I\n")
    drop(p, "delta_2024-01-11.csv", "1;31.01.2024;10;U\n2;;;D\n")
    assert "A full export is needed" in p.configure(TABLE, source=False).setup().drain(status=1)
    assert amounts(p) == {1: 10, 3: 3, 4: 4}

    p.start()
    eventually(lambda: p.status().consumers)
    drop(p, "full_2024-01-12.csv", "1;31.01.2024;10;\n4;;44;\n", done=True)  # 3 was deleted and 4 edited, unannounced
    drop(p, "delta_2024-01-13.csv", "5;;5;I\n")
    p.cli("reconcile", "--repair")
    assert amounts(p) == {1: 10, 4: 44, 5: 5}
    p.target("update invoices set amount = 0 where doc_no = 5; insert into invoices (doc_no) values (3)")
    p.cli("reconcile", "--repair")
    assert amounts(p) == {1: 10, 4: 44, 5: 5}


def test_a_copy_is_compared_with_an_export_without_kafka(p):
    p.target("create table invoices (doc_no int primary key, day date, amount numeric(14, 2))")
    p.target("insert into invoices values (1, '2024-01-31', 1.5), (2, null, 0), (3, null, 3)")
    drop(p, "full_1.csv", "1;31.01.2024;1,5;\n2;;2;\n")
    p.configure(TABLE, source=False, stream="")
    assert "create the file drop/full_1.csv.done" in p.cli("reconcile", "--repair", status=1)
    (p.folder / "drop/full_1.csv.done").touch()
    p.cli("reconcile", "--repair")
    assert amounts(p) == {1: Decimal("1.5"), 2: 2}
