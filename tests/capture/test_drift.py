"""A source whose schema changes under a running pipeline."""

import pytest

from tests.support.pipeline import eventually
from tieout.model.errors import ConfigError
from tieout.ops.recovery import rederive


def test_a_renamed_column_halts_its_table_and_recovers_with_the_replicas_rename(p, direct):
    p.source("create table fare (id int primary key, cost int); create table other (id int primary key)")
    direct.setup("[tables.fare]\n[tables.other]")
    p.source("insert into fare values (1, 40); alter table fare rename cost to cents; alter table fare rename to fares")
    p.source("insert into fares values (2, 55); insert into other values (1)")
    early, *rest = direct.take()
    direct.apply(rest)
    assert "no longer have the column cost" in direct.halts()["table fare"]
    direct.apply([early])
    direct.watch()
    assert "cost of fare was renamed to cents" in direct.halts()["table fare"]
    assert (p.target("select * from fare"), p.target("select * from other")) == ([], [(1,)])

    p.target("alter table fare rename cost to cents")
    direct.watch()
    direct.release()
    assert (p.target("select * from fare order by id"), p.held()) == ([(1, 40), (2, 55)], [])


@pytest.mark.parametrize(
    ("change", "named"), [("drop b", "b of t was dropped"), ("alter b type timestamp", "from date to timestamp")]
)
def test_a_dropped_or_retyped_column_is_reported_and_never_nulled(p, direct, change, named):
    p.source("create table t (id int primary key, a int, b date); insert into t values (1, 1, '2031-01-01')")
    direct.setup("[tables.t]")
    p.source(f"alter table t {change}; update t set a = 2")
    direct.watch()
    direct.apply()
    assert named in direct.halts()["table t"]
    assert p.target.texts("t") == ["(1,1,2031-01-01)"]
    p.target(f"alter table t {change}")
    direct.watch()
    direct.release()
    p.assert_agrees("t")


def test_an_undeclared_value_halts_the_load_and_a_repair_too(p, direct):
    declared = '[tables.t]\nenums = {{ kind = ["a"{}] }}'
    p.source("create table t (id int primary key, kind text); insert into t values (1, 'a'), (2, 'b'), (3, 'a')")
    direct.setup(declared.format(""))
    assert ("'b'" in direct.halts()["table t"], p.target("select id from t")) == (True, [(1,)])
    direct.setup(declared.format(', "b"')).release()
    p.assert_agrees("t")

    p.source("alter table t disable trigger all; update t set kind = 'c' where id = 1")
    assert "diverged" in p.cli("reconcile", "t", "--repair", status=1)
    assert ("'c'" in direct.halts()["table t"], p.target("select kind from t where id = 1")) == (True, [("a",)])


def test_drift_under_a_running_consumer_from_status_to_adoption(p):
    p.source(
        "create table t (id int primary key, kind text); create table u (id int primary key); "
        "create table v (id int primary key)"
    )
    p.source("insert into v values (1)")
    tables = '[tables.u]\n[tables.t]\nenums = {{ kind = ["a"{}] }}\n'
    consumer = p.configure(tables.format("")).setup().start()
    p.sync()
    p.source(
        "insert into t values (1, 'b'); update t set kind = 'a'; alter table u add note text; "
        "insert into u values (1, 'kept')"
    )
    p.sync()
    eventually(lambda: p.status().tables[1].unmapped)
    shown = p.cli("status", status=1)
    assert "t.kind has the undeclared value 'b'" in shown
    assert "u has the column note, which the replica lacks. If it is not wanted, `exclude` it." in shown
    assert p.target("select * from u") == [(1,)]

    p.configure(tables.format(', "b"') + "[tables.v]").cli("setup", "--adopt", "u")
    eventually(lambda: p.agrees("t", "u", "v"))
    eventually(p.problems, "")
    assert consumer.log.read_text().count("has the new column note") == 1


def test_rederive_rebuilds_from_the_ledger_without_the_source(p, direct, monkeypatch):
    p.source(
        "create table t (id int primary key, net int, vat int); insert into t select g, g, 1 "
        "from generate_series(1, 50) g"
    )
    p.target("create table t (id int primary key, total int)")
    direct.setup('[tables.t]\ncolumns = { total = "net - vat" }')
    p.source("delete from t where id > 48")
    direct.apply()
    p.env["TIEOUT_SOURCE_DSN"] = f"postgresql://127.0.0.1:{p.stack.source.port}/no_such_database"
    assert "nope" in p.configure('[tables.t]\ncolumns = { total = "nope" }').cli("rederive", "t", status=2)
    p.configure('[tables.t]\ncolumns = { total = "net + vat" }\nwhere = "id > 1"').cli("rederive", "t")
    expected = [(n, n + 1) for n in range(2, 49)]
    assert p.target("select * from t order by id") == expected

    monkeypatch.setattr("tieout.apply.reproject._BYTES", 100)
    p.target("delete from t; insert into t values (50, 0)")
    assert rederive.rederive(p.direction, "t").done == 50
    assert p.target("select * from t order by id") == expected
    with pytest.raises(ConfigError, match="Did you mean 't'"):
        rederive.rederive(p.direction, "T")


def test_a_corrected_handler_runs_again_over_a_range_of_dates(p, direct):
    p.target("create table done (n int)")
    direct.setup("[keep]\nmessages = true")
    for day in (1, 2, 3):
        p.source(
            "insert into tieout.outbox (aggregatetype, aggregateid, type, payload, created_at) "
            "values ('a', 'k', 'T', %s, %s)",
            day,
            f"2031-01-0{day} 12:00Z",
        )
    records = direct.take()
    direct.apply(records + records)
    p.configure(handlers='app.on("a")(lambda event, tx: tx.execute("insert into done values (%s)", [event.payload]))')
    assert "2 events would be handled again" in p.cli("rerun", "a", "--since", "2031-01-02", "--dry-run")
    assert "1 event handled again" in p.cli("rerun", "a", "--since", "2031-01-02", "--until", "2031-01-03")
    assert p.target("select * from done") == [(2,)]


def test_a_halted_aggregate_resumes_when_new_code_joins_the_old(p):
    handlers = """
        import os
        app.declare("a", *os.environ.get("KNOWN", "Old").split())
    """
    p.configure(handlers=handlers).setup().start()
    p.emit(("a", 1, "New", None))
    eventually(lambda: "Unknown event type 'New'" in p.problems())
    p.start(env={"KNOWN": "Old New"})
    eventually(lambda: p.status().unhandled, {"a New": 1})
