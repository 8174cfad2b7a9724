"""Reconciliation beside a stream."""

import random
import threading
from datetime import UTC, datetime

from tests.support.pipeline import eventually
from tieout.config import Reconcile
from tieout.ops.dlq.actions import Replay
from tieout.ops.recovery import reconciliation
from tieout.reconcile import repair, schedule
from tieout.reconcile.request import Request
from tieout.store.dead_letters import Selection


def run(p, **request):
    return reconciliation.reconcile(
        p.direction, [], lambda *_: Request(**request), threading.Event(), lambda _: None
    ).tables[0]


def test_fifty_runs_under_writes_and_a_lagging_consumer_find_nothing_and_revert_nothing(p):
    p.source(
        "create table t (id int primary key, n bigint); create sequence s; insert into t select g, 0 "
        "from generate_series(1, 200) g"
    )
    p.target(
        """create table t (id int primary key, n bigint); create table went_back (id int);
           create function lag() returns trigger language plpgsql as $$ begin
               if tg_level = 'STATEMENT' then perform pg_sleep(0.02); return null; end if;
               insert into went_back select new.id where new.n < old.n; return new;
           end $$;
           create trigger slow after delete on t execute function lag();
           create trigger watch before update on t for each row execute function lag();
           alter table t enable always trigger slow, enable always trigger watch"""
    )
    p.configure("[tables.t]").setup().start()
    p.sync()
    stop, rng = threading.Event(), random.Random(4)
    upsert = "insert into t values (%s, nextval('s')) on conflict (id) do update set n = excluded.n"

    def traffic():
        with p.source.connect(autocommit=True) as conn:
            while not stop.wait(0.001):
                conn.execute(
                    rng.choice([upsert, upsert, "delete from t where id = %s"]), [rng.choice([1, rng.randrange(300)])]
                )

    writer = threading.Thread(target=traffic)
    writer.start()
    try:
        assert {(verdict.verdict, verdict.diverged) for verdict in (run(p, repair=True) for _ in range(50))} == {
            ("agreed", 0)
        }
        p.source("insert into t select g, 0 from generate_series(1000, 1009) g")
        p.sync()
        p.target("delete from t where id >= 1005; update t set n = n + 1 where id >= 1000")
        verdict = run(p, repair=True)
        assert (verdict.verdict, verdict.missing, verdict.changed, verdict.extra) == ("repaired", 5, 5, 0)
    finally:
        stop.set()
        writer.join()
    p.sync()
    p.assert_agrees("t")
    assert p.target("select id from went_back where id < 1000") == []


def lose(p, statement):
    p.source(f"alter table t disable trigger all; {statement}")
    for operation in ("insert", "update", "delete", "truncate", "begin", "inserts", "updates", "deletes"):
        p.source(f"alter table t enable always trigger tieout_{p.name}_{operation}")


def test_a_repair_outranks_a_replay_and_yields_to_a_transaction_in_flight(p, direct):
    p.source("create table t (id int primary key, n int)")
    p.target("create table t (id int primary key, n int constraint positive check (n > 0))")
    direct.setup("[tables.t]")
    p.source("insert into t values (1, 1), (2, 1), (3, 1); update t set n = -1 where id = 1")
    history = direct.take()
    direct.apply(history)
    lose(p, "update t set n = 5 where id < 3; delete from t where id = 3")
    with p.source.connect() as in_flight:
        in_flight.execute("update t set n = 6 where id = 2")
        assert run(p, repair=True).repaired == 3
    p.target("alter table t drop constraint positive")
    assert p.operations.plan(Replay(selection=Selection())).report.superseded == [1]
    direct.replay()
    direct.apply(history + direct.take())
    assert p.target("select * from t order by id") == [(1, 5), (2, 6)]


def test_a_repair_does_not_undo_a_change_that_arrives_first(p, direct, monkeypatch):
    p.source("create table t (id int primary key, n int); insert into t values (1, 1)")
    direct.setup("[tables.t]")
    p.target("update t set n = 0")
    write = repair.Repairer._write

    def overtaken(self, pairs):
        if pairs:
            p.source("update t set n = 2")
            direct.apply()
        write(self, pairs)

    monkeypatch.setattr(repair.Repairer, "_write", overtaken)
    assert run(p, repair=True).repaired == 0
    assert p.target("select * from t") == [(1, 2)]


def test_what_cannot_be_checked_is_unverified(p, direct):
    p.source("create table t (id int primary key)")
    direct.setup("[tables.t]", load=False)
    assert run(p).summary.startswith("It is not loaded yet")
    direct.load()
    p.source("insert into t values (1)")
    verdict = run(p, repair=True)
    assert (verdict.verdict, verdict.unconfirmed, p.target("select * from t")) == ("unverified", 1, [])
    assert "No consumer is running" in verdict.summary


def test_what_fires_no_trigger_is_mended_unaided(p):
    p.source(
        """create table pot (id int primary key); create table t (id int primary key);
           create table sale (id int, zone int, primary key (id, zone)) partition by list (zone);
           create table sale1 partition of sale for values in (1); create table sale2 partition of sale for
             values in (2);
           create table sale3 (like sale); insert into sale3 values (1, 3);
           insert into sale select g, 1 + g % 2 from generate_series(1, 10) g"""
    )
    p.configure("[tables.pot]\n[tables.sale]\n[tables.t]").setup().drain()
    p.source("insert into pot values (1); alter table pot add litres int default 6; insert into pot values (2, 9)")
    p.target("alter table pot add litres int")
    p.source("truncate sale1; alter table sale attach partition sale3 for values in (3)")
    lose(p, "insert into t values (1)")
    assert p.problems().count("sends no message") == 3
    p.start()
    eventually(lambda: p.agrees("pot", "sale", "t"))
    assert p.target("select * from pot order by id") == [(1, 6), (2, 9)]
    p.source("insert into sale1 values (20, 1); alter table sale detach partition sale2")
    eventually(lambda: p.agrees("sale"))
    eventually(p.problems, "")

    p.source("alter table t disable trigger all")
    assert "capture of t is disabled" in p.problems()


def test_the_outbox_audit_reports_and_delivers_and_explain_shows_a_row(p):
    p.source("create table t (id int primary key, n int)")
    p.target("create table done (key text)")
    handlers = 'app.on("a")(lambda event, tx: tx.execute("insert into done values (%s)", [event.key]))'
    p.configure("[tables.t]", handlers=handlers).setup()
    _, lost = p.emit(("a", 1, "T", 1), ("a", 2, "T", 2))
    p.source("insert into t values (1, 10)")
    p.drain()
    p.target(
        f"delete from done where key = '2'; delete from {p.state}.inbox where event_id = '{lost}'; update t set n = 11"
    )

    shown = p.cli("explain", "t", "01")
    assert ["n", "'10'", "'10'", "'10'", "'11'", "diverged"] in [line.split() for line in shown.splitlines()]
    assert "not a key of t" in p.cli("explain", "t", "x", status=2)
    assert p.json("reconcile", status=1)["outbox"] == {"missing": 1, "delivered": 0, "event_ids": [str(lost)]}
    assert "have not arrived" in p.problems()
    assert "1 delivered" in p.cli("reconcile", "--repair")
    assert (p.target("select key from done order by 1"), p.problems()) == ([("1",), ("2",)], "")


def test_a_nightly_schedule_follows_its_time_zone():
    riga = Reconcile(schedule="0 2 * * *", timezone="Europe/Riga")
    assert schedule.next_after(riga, datetime(2031, 1, 1, 12, tzinfo=UTC)) == datetime(2031, 1, 2, 0, tzinfo=UTC)
    assert schedule.next_after(riga, datetime(2031, 7, 1, 12, tzinfo=UTC)) == datetime(2031, 7, 1, 23, tzinfo=UTC)
    assert schedule.next_after(Reconcile(schedule="never"), datetime.now(UTC)) is None
