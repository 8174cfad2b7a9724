"""Status is green only on fresh evidence, and names what is missing."""

from datetime import timedelta

import psutil
import pytest

from tests.chaos import promise
from tests.support import debezium
from tests.support.pipeline import KAFKA, eventually
from tests.support.servers import ours
from tieout.ops.recovery import reconciliation
from tieout.ops.status import inspector
from tieout.reconcile import replica_watch
from tieout.reconcile.compare import Comparison
from tieout.reconcile.request import Request
from tieout.runtime.gauges import exposition

TABLE = "create table t (id int primary key, n int)"
ROWS = "insert into t select g, g from generate_series(1, 1000) g"
TRIGGERS = "select count(*) from pg_trigger where not tgisinternal"


def missing(p):
    return {(one.part, one.subject) for one in p.status().evidence if not one.is_fresh}


def test_an_edit_shows_everywhere_and_is_mended_on_request_and_the_watch_goes_at_cutover_and_teardown(p):
    p.source(f"{TABLE}; {ROWS}; create table u (id int primary key)")
    p.configure("[tables.t]\n[tables.u]", relay=True).setup()
    assert ("verdict", "t") in missing(p)
    p.drain()
    p.target("update t set n = 0 where id = 42")

    assert "t has diverged: the role postgres updated key 42" in p.cli("status", status=1)
    gauges = exposition(p.config, p.status())
    assert f'tieout_evidence_fresh{{part="replica",pipeline="{p.name}",subject="t"}} 0.0' in gauges
    assert f'tieout_verdict{{pipeline="{p.name}",table="t",verdict="diverged"}} 1.0' in gauges
    consumer = p.start()
    eventually(lambda: "updated key 42" in consumer.log.read_text())
    assert "t is diverged" in p.cli("cutover", "t", status=1)

    assert "1 row compared (those that others wrote): 1 changed; 1 repaired" in p.cli(
        "reconcile", "--touched", "--repair"
    )
    eventually(p.problems, "")
    p.cli("cutover", "t", "--quiet-for", "0s")
    assert p.target.one(TRIGGERS) == 2
    consumer.terminate()
    consumer.wait()
    p.cli("teardown", "--yes")
    assert p.target.one(TRIGGERS) == 0
    assert not [name for (name,) in ours(p.target) if "cutover" not in name]


@pytest.mark.parametrize("capture", ["trigger", "wal"])
def test_with_no_consumer_status_is_green_only_until_a_change_waits(p, capture):
    p.source(f"{TABLE}; {ROWS}")
    p.configure(f'[tables.t]\ncapture = "{capture}"').setup().drain()
    eventually(lambda: all(partition.lag for partition in p.status().partitions))  # a heartbeat waits
    assert p.problems() == ""
    p.source("update t set n = 0 where id = 1")
    eventually(p.problems, "No consumer is running, and messages wait. Start one with: tieout run", seconds=10)


def test_a_crash_that_empties_an_unlogged_table_is_noticed_on_either_side(own_database, pipelines):
    p = pipelines(source=own_database("source"), target=own_database("target"))
    for db in (p.source, p.target):
        db(TABLE.replace("table", "unlogged table"))
    p.source(ROWS)
    p.configure("[tables.t]", relay=True).setup().drain()

    def crash(db):
        db.disconnect()
        db.server.kill()
        db.server.start()
        assert db.one("select count(*) from t") == 0

    crash(p.target)
    assert "its replica was emptied" in p.problems()
    p.drain()
    assert p.target.one("select count(*) from t") == 1000
    crash(p.source)
    assert "t has changed in the source" in p.problems()
    assert "would delete 1,000 of 1,000 rows" in p.drain(status=1)


def test_a_source_that_hangs_is_named(own_database, pipelines, monkeypatch):
    monkeypatch.setattr(inspector, "_PATIENCE_SECONDS", 3)
    p = pipelines(source=own_database())
    p.source(TABLE)
    p.configure("[tables.t]", relay=True).setup().drain()
    looking = inspector.Inspector(p.direction)  # as in the console, it keeps its connections
    assert not looking.status().problems
    backends = p.source("select pid from pg_stat_activity where application_name = %s", p.capture)
    frozen = [psutil.Process(pid) for (pid,) in backends]
    try:
        for process in frozen:
            process.suspend()
        now = looking.status()
    finally:
        for process in frozen:
            process.resume()
    assert [one.text for one in now.problems] == [
        "The source has not answered for 3 s. Check its server and the network."
    ]
    assert now.tables
    assert not looking.status().problems
    looking.close()


def test_a_verdict_expires_and_a_catch_up_renews_it(p):
    p.source(f"{TABLE}; {ROWS}")
    p.configure("[tables.t]", relay=True).setup().drain()
    old = (p.status().tables[0].last.at - timedelta(days=2)).isoformat()
    p.target(f"update {p.state}.verdicts set brief = jsonb_set(brief::jsonb, '{{at}}', to_jsonb(%s::text))", old)
    assert "t was last compared 2 d ago" in p.problems()
    assert missing(p) == {("verdict", "t")}
    p.drain()


def test_a_table_that_is_asked_for_and_not_set_up_is_a_problem(p):
    p.source(TABLE)
    p.configure('[tables."public.*"]', relay=True).setup().drain()
    p.source("create table fresh (id int primary key)")
    assert p.problems() == "tieout.toml asks for fresh, which is not set up. Run: tieout setup"


@pytest.mark.parametrize("exclude", ["", '"secret", '])
def test_a_new_column_is_a_problem_until_it_is_adopted_or_excluded(p, exclude):
    p.source("create table t (id int primary key, secret text, old text); insert into t values (1)")
    p.target("create table t (id int primary key)")
    assert "old out of public.t" in p.configure(f"[tables.t]\nexclude = [{exclude}]", relay=True).cli("setup")
    p.source("alter table t add memo text")
    assert "t has the column memo, which the replica lacks" in p.drain(status=1)
    assert "memo" in p.status().tables[0].last.left_out
    assert "t has the column memo" in p.setup().drain(status=1), "a set-up for some other reason does not accept it"
    p.configure(f'[tables.t]\nexclude = [{exclude}"memo"]', relay=True).setup().drain()
    assert "old, which is neither copied nor compared" in p.cli("status")


def test_someone_elses_connector_that_stalls_is_found_by_comparing(p):
    for db in (p.source, p.target):
        db(TABLE)
    p.source(ROWS)
    theirs = debezium.postgres(p, ["t"], {})
    theirs.records("t", 1000)
    quick = "from tieout.reconcile import schedule\nschedule._SPOT_CHECK_SECONDS = 1"
    sections = f'[reconcile]\nsettle = "100ms"\n[tables.t]\ntopic = "{theirs.topics["t"]}"'
    p.configure(sections, stream=KAFKA, handlers=quick).setup().drain()
    shown = p.cli("status")
    assert "all is well" not in shown
    assert "Its connector sends us no heartbeat" in shown

    theirs.connect.stop()
    eventually(lambda: not p.source("select from pg_replication_slots where active and database = current_database()"))
    p.source("update t set n = 0 where id = 1")
    p.start()
    eventually(lambda: "Its connector may have stalled" in p.problems())
    assert not p.agrees("t"), "a repair would hide the stall"


@pytest.mark.postgres
def test_alone_old_rows_need_no_more_settling_than_is_left_and_new_ones_need_all(p, monkeypatch):
    for db in (p.source, p.target):
        db(f"{TABLE}; {ROWS}")
    p.target("update t set n = 0 where id = 1; delete from t where id = 2")
    p.configure('[reconcile]\nsettle = "30s"', stream="")
    clock, waits, meanwhile, scan = [0.0], [], [], Comparison.run

    def slow_scan(self, **options):
        for statement in meanwhile:
            p.source(statement)
        scan(self, **options)
        clock[0] += 20

    class Stop:
        def wait(self, seconds):
            waits.extend([seconds] * (seconds > 0))
            clock[0] += max(0, seconds)

    monkeypatch.setattr(Comparison, "run", slow_scan)
    monkeypatch.setattr("tieout.reconcile.confirm.time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def waited():
        waits.clear()
        (found,) = reconciliation.reconcile(p.direction, [], lambda *_: Request(), Stop(), print).tables
        return found.diverged, waits

    eventually(waited, (2, [10]))  # once no other test's transaction is older than those rows
    meanwhile.append("update t set n = -1 where id = 3")
    assert waited() == (3, [10, 20])


def test_the_promise_is_broken_when_the_watch_is_taken_away(p, monkeypatch):
    for name in ("tend", "sights"):
        monkeypatch.setattr(replica_watch, name, lambda *_, **__: [])
    (found,) = promise.run(p, seed=1, rounds=3, only=["edit_replica"], env={"WITHOUT": "the watch"}, promised=8)
    assert "green over a wrong copy" in found
