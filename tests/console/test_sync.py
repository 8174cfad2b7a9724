"""Conflicts, the way back, and processes."""

import tieout
from tests.support.console import console, field, words
from tests.support.pipeline import eventually

TABLE = "create table bills (id int primary key, vat int, paid int not null default 0)"
SECTION = '[tables.bills]\nowners = { source = ["vat"], target = ["paid"], rows = "source" }'
PROCESS = 'app.process("order", [tieout.Step("reserve", "stock", "Reserve", "Release", timeout="200ms", retries=0)])'


def test_conflicts_are_resolved_and_a_letter_on_the_way_back_is_replayed(p):
    p.source(f"{TABLE}; alter table bills add constraint low check (paid < 9); insert into bills values (1, 1), (2, 2)")
    p.target(TABLE)
    p.configure(SECTION, top='owner = "tests"', relay=True).setup().start()
    p.sync()
    p.target("update bills set vat = 10 * id")
    with console(p) as served:
        eventually(lambda: "2 conflicts" in served.read("/"))
        numbers = {int(served.read(f"/conflicts/{n}").split("wrote ")[1].split()[0]): n for n in (2, 4)}
        assert served.post("/conflicts/resolve", id=2, how="drop").status_code == 400
        assert "Resolved 1 conflict." in words(served.post("/conflicts/resolve", id=numbers[10], how="restore"))
        assert "No conflict is open" in words(served.post("/conflicts/resolve", id=numbers[20], how="accept"))
        for db in (p.source, p.target):
            assert db("select vat from bills order by id") == [(1,), (20,)]
        assert "by ops (console)" in served.read("/conflicts/2")

        back = f"{served.url}-back"
        p.target("update bills set paid = 9 where id = 1")
        eventually(lambda: f'href="/{p.name}-back/letters">Open' in served.get("/").text)
        served.crawl()
        p.source("alter table bills drop constraint low")
        assert "Replayed 1 message." in words(served.post(f"{back}/letters/replay", all=1))
        assert p.source.one("select paid from bills where id = 1") == 9
        assert "The source is written too" in served.read("/reconciliation/repair")
        assert "2 tables agreed" in words(served.post("/reconciliation/run"))
        assert "bills agreed" in served.read(f"{back}/reconciliation")


def test_a_stuck_process_is_retried_and_then_given_up(p):
    p.env["TIEOUT_TARGET_DSN"] = p.source.dsn
    p.configure(top='owner = "tests"', handlers=PROCESS, relay=True).setup().start()
    with p.source.connect() as conn:
        tieout.start(conn, "order", "A-1", {"sku": "bolt"})
        tieout.send(conn, "stock", "x", "Count", {}, timeout="100ms")
    with console(p) as served:
        eventually(lambda: "1 process is stuck" in served.read("/"))
        served.crawl()
        assert "order A-1 stuck" in served.read("/search", q="A-1")
        process = field(served.get("/processes"), "id")
        assert "ops (console)" in words(served.post("/processes/retry", id=process))
        eventually(lambda: "A-1 stuck" in served.read(f"/processes/{process}"))
        assert "given up" in words(served.post("/processes/cancel", id=process))
        command = field(served.get("/processes"), "id")
        assert "Dismissed 1 command." in words(served.post("/processes/dismiss", id=command))
        assert "No process is under way" in served.read("/processes")
