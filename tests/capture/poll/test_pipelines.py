"""MariaDB and OData, from set-up to cutover."""

import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from tests.support import debezium_types as every
from tests.support.pipeline import KAFKA, eventually
from tieout.ops.recovery import reconciliation
from tieout.reconcile.request import Request

POLLED = 'cursor = "updated_at"\ninterval = "100ms"\nexclude = ["secret"]\n'


def verdicts(p, **request):
    report = reconciliation.reconcile(p.direction, [], lambda *_: Request(**request), threading.Event(), lambda _: None)
    return {one.table: (one.verdict, one.missing, one.changed, one.extra) for one in report.tables}


def notes(p):
    return dict(p.target("select id, note from docs"))


def test_mariadb_is_loaded_followed_repaired_and_cut_over(p, maria):
    every.create(maria, every.MARIADB)
    expected = every.fill_mariadb(maria, 1)
    maria("""create table docs (id int primary key, note text, secret text, key (updated_at),
                                updated_at timestamp(6) not null default now(6) on update now(6));
             insert into docs (id, note, secret) select seq, 'new', 's' from seq_1_to_4;
             create table quick like docs""")
    p.env["TIEOUT_SOURCE_DSN"] = maria.url
    tables = f"""[tables.every_type]\ncapture = "poll"\n[tables.docs]\ncapture = "poll"\n{POLLED}
                 [tables.quick]\ncapture = "poll"\noverlap = "0s"\n{POLLED}"""
    p.configure(tables, top='owner = "tests"', stream=KAFKA).setup().start()
    p.target("create extension hstore; set timezone = 'UTC'")
    eventually(
        lambda: p.target("select hstore_to_json(hstore(t)) from every_type t order by id"), [(e,) for e in expected]
    )
    eventually(lambda: len(notes(p)), 4)
    p.first_verdicts()
    assert "secret" not in str(p.target("select to_json(docs) from docs"))

    with maria.connect() as slow:
        slow.cursor().execute("insert into quick (id) values (1)")
        later = datetime.now(UTC) + timedelta(seconds=2)
        maria("""update docs set note = 'edited' where id = 1; insert into quick (id) values (2);
                 insert into docs values (5, 'slow clock', null, now() - interval 2 minute)""")
        eventually(lambda: notes(p), {1: "edited", 2: "new", 3: "new", 4: "new", 5: "slow clock"})
        eventually(lambda: p.target.one(f"select min(began_at) from {p.state}.polls where cursor <> '{{}}'") > later)
        slow.commit()
    eventually(lambda: p.target("select id from quick order by id"), [(1,), (2,)])

    maria("delete from docs where id = 2; update docs set note = 'quiet', updated_at = '2020-01-01' where id = 3")
    assert "docs is diverged" in p.cli("cutover", "docs", "--yes", status=1)
    report = {one["table"]: one for one in p.json("reconcile", "--repair")["tables"]}
    assert [report[name]["verdict"] for name in ("docs", "every_type", "quick")] == ["repaired", "agreed", "agreed"]
    assert notes(p) == {1: "edited", 3: "quiet", 4: "new", 5: "slow clock"}

    assert "The target is the master now" in p.cli("cutover", "docs", "--yes", "--quiet-for", "100ms")
    maria("update docs set note = 'too late'; insert into quick (id) values (3)")
    eventually(lambda: p.target.one("select count(*) from quick"), 3)
    assert "too late" not in notes(p).values()
    assert maria.server.password not in p.logs() + str(p.target(f"select t::text from {p.state}.tables t"))


def test_a_copy_of_mariadb_is_reconciled_with_no_kafka(p, maria):
    maria("""create table docs (id varchar(9), at datetime(6), paid tinyint(1), note text, primary key (id, at));
             insert into docs select char(96 + seq), '2024-02-29 12:00:00.5', 1, 'right' from seq_1_to_4""")
    p.target("""create table docs (id text, at timestamp, paid boolean, note text, primary key (id, at));
                insert into docs select id, '2024-02-29 12:00:00.5', true, note
                from (values ('a', 'right'), ('b', 'wrong'), ('C', 'right'), ('d', 'right')) as v (id, note)""")
    p.env["TIEOUT_SOURCE_DSN"] = maria.url
    p.configure('[reconcile]\nsettle = "10ms"\n[tables.docs]\ntypes = { paid = "boolean" }', stream="")
    assert verdicts(p) == {"docs": ("diverged", 1, 1, 1)}
    assert verdicts(p, repair=True, delete_unknown=True) == {"docs": ("repaired", 1, 1, 1)}
    assert notes(p) == dict.fromkeys("abcd", "right")
    maria("set sql_mode = ''; insert into docs (id, at) values ('e', '2024-00-15')")
    assert "2024-00-15" in p.cli("reconcile", "--repair", status=1)
    assert len(notes(p)) == 4


def test_odata_is_loaded_followed_and_repaired_and_its_outage_deletes_nothing(p, odata):
    odata.version, odata.cap, odata.authorization = 2, 3, "Bearer s3same"
    columns = {"id": "Int64", "note": "String", "sum": "Decimal", "secret": "String", "updated_at": "DateTimeOffset"}
    docs, past = odata.add("Documents", columns), datetime(2020, 1, 1, tzinfo=UTC)
    for id in range(1, 6):
        docs.put(id=id, note="new", sum=Decimal("0.12345678901234567890"), updated_at=past)
    service = f'[odata]\nurl = "{odata.url}"\ntoken = "s3same"\nrate = 1000\n'
    table = f'[tables.docs]\ncapture = "odata"\nentity = "Documents"\n{POLLED}'
    p.configure(service + table, top='owner = "tests"', stream=KAFKA, source=False).setup().start()
    eventually(lambda: p.target("select count(*), min(sum)::text from docs"), [(5, "0.12345678901234567890")])
    docs.put(id=1, note="edited")
    eventually(lambda: notes(p)[1], "edited")

    p.first_verdicts()
    docs.delete(2)
    docs.put(id=3, note="quiet", updated_at=past)
    odata.intercept = lambda path: "id gt 4L" in path and (200, {"Content-Type": "text/html"}, b"<p>Sign in")
    assert verdicts(p, repair=True) == {"docs": ("unverified", 0, 0, 0)}
    odata.intercept = None
    assert p.json("reconcile", "--repair")["tables"][0]["verdict"] == "repaired"
    assert notes(p) == {1: "edited", 3: "quiet", 4: "new", 5: "new"}
    assert not any("secret" in path for _, path, _ in odata.requests)
    assert "s3same" not in p.logs() + str(p.target(f"select t::text from {p.state}.tables t"))
