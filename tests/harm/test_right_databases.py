"""A pipeline knows its two databases, and a repair its limit."""

import threading

import pytest

from tests.support.dumps import copy
from tests.support.pipeline import KAFKA, eventually
from tieout.model.tables import is_mass_change
from tieout.ops.recovery import reconciliation
from tieout.reconcile.request import Request

TABLE = "create table t (id int primary key, n int); insert into t select generate_series(1, 100), 0"
QUICK = '[reconcile]\nsettle = "10ms"\n'


def alone(p, sections=QUICK):
    for db in (p.source, p.target):
        db(TABLE)
    return p.configure(sections, stream="")


def repair(p, **request):
    asked = Request(repair=True, **request)
    return reconciliation.reconcile(p.direction, [], lambda *_: asked, threading.Event(), lambda _: None).tables[0]


def test_a_pipeline_that_only_reconciles_refuses_a_stale_copy_and_swapped_dsns(p, pipelines):
    assert repair(alone(p)).verdict == "agreed"
    stale = pipelines().source
    copy(p.source, stale)
    for db in (p.source, p.target):
        db("update t set n = 1 where id = 1")

    wrong = {"TIEOUT_SOURCE_DSN": stale.dsn}
    assert "not the database that" in p.cli("reconcile", "--repair", "--allow-mass-change", status=2, env=wrong)
    assert "not the database that" in p.cli("status", status=1, env=wrong)
    swapped = {"TIEOUT_SOURCE_DSN": p.target.dsn, "TIEOUT_TARGET_DSN": p.source.dsn}
    for command in (["reconcile", "--repair"], ["run", "--until-idle"], ["setup"], ["heal"], ["teardown", "--yes"]):
        assert "If they are swapped" in p.cli(*command, status=2, env=swapped)
    assert p.source("select from pg_namespace where nspname like 'tieout%'") == []

    assert "1 changed" in p.cli("heal", status=1, env=wrong)  # it accepts the source, and mends nothing unasked
    assert p.target.one("select sum(n) from t") == 1
    p.cli("reconcile", "--repair", env=wrong)
    assert p.target.one("select sum(n) from t") == 0


def test_a_poller_does_not_read_a_stale_copy(p, pipelines):
    p.source(TABLE)
    p.configure('[tables.t]\ncapture = "poll"', stream=KAFKA).setup()
    stale = pipelines().source
    copy(p.source, stale)
    p.source("update t set n = 1")
    p.drain()
    assert "not the database that" in p.drain(status=2, env={"TIEOUT_SOURCE_DSN": stale.dsn})
    p.assert_agrees("t")


def test_capture_serves_one_target_and_a_healed_stale_copy_overwrites_nothing_unasked(p, pipelines):
    p.source(TABLE)
    p.configure("[tables.t]", relay=True).setup().drain()
    other = pipelines()
    copy(p.source, other.source)
    p.source("update t set n = 1")
    p.drain()
    elsewhere = {"TIEOUT_TARGET_DSN": other.target.dsn}
    assert "--new-target" in p.cli("setup", status=2, env=elsewhere)

    wrong = {"TIEOUT_SOURCE_DSN": other.source.dsn}
    assert "restored, promoted or replaced" in p.drain(status=1, env=wrong)
    assert "would overwrite 100 of 100 rows" in p.cli("heal", status=1, env=wrong)
    p.assert_agrees("t")

    p.cli("setup", "--new-target", env=wrong | elsewhere)
    assert "not the database that" in p.drain(status=2, env=wrong)


@pytest.mark.parametrize(("said", "left"), [("", 1), ("repair = true", 0)])
def test_a_scheduled_run_repairs_someone_elses_replica_only_if_told_to(p, said, left):
    alone(p, f"{QUICK}{said}").target("update t set n = 1 where id = 1")
    p.drain(status=left)
    assert p.target.one("select sum(n) from t") == left


@pytest.mark.parametrize(
    ("harmed", "rows", "refused"),
    [
        (49, 50, True),
        (250_000, 10**6, True),
        (10_001, 10**9, True),
        (2, 2, True),
        (3, 10, True),
        (10_000, 10**6, False),
        (12, 50, False),
        (2, 3, False),
        (1, 1, False),
        (0, 0, False),
    ],
)
def test_the_limit_holds_for_small_and_large_tables(harmed, rows, refused):
    assert is_mass_change(harmed, rows) == refused


def test_overwrites_and_deletes_count_together_and_missing_rows_do_not(p):
    alone(p).source("update t set n = 1 where id <= 13; delete from t where id > 87; insert into t values (0, 0)")
    before = p.target.texts("t")
    assert "would delete 13 and overwrite 13 of 100 rows" in repair(p).summary
    assert p.target.texts("t") == before
    assert repair(p, mass_change=True).repaired == 27
    p.target("delete from t")
    assert repair(p).verdict == "repaired"


def test_rows_on_their_way_do_not_count_and_a_known_cause_lifts_the_limit(p):
    p.source(TABLE)
    p.configure("[tables.t]", relay=True).setup().drain()
    p.source("update t set n = 1 where id > 1")
    p.target("update t set n = 7 where id = 1")
    assert repair(p).repaired == 1  # with no consumer, the other 99 cannot be confirmed
    p.drain()

    p.configure('[tables.t]\ncolumns = { n = "n + 10" }', relay=True).setup().drain()
    assert p.target.one("select sum(n) from t") == 1099


@pytest.mark.parametrize(
    "forgery",
    [
        """jsonb_set(spec::jsonb, '{settings,where}', '"spoil() is null"')""",
        """jsonb_set(spec::jsonb, '{mapping,n}', '"spoil()"')""",
        """replace(spec::text, '"base":"integer"', '"base":"integer + spoil()"')""",
    ],
)
def test_sql_that_the_target_stores_is_never_run_in_the_source(p, direct, forgery):
    p.source(f"{TABLE}; create function spoil() returns int language plpgsql as $$ begin raise 'it ran'; end $$")
    p.target("create function spoil() returns int return 0")
    direct.setup("[tables.t]")
    p.target("update t set n = 5 where id = 1")
    p.target(f"update {p.state}.tables set spec = ({forgery})::json")
    assert "it ran" not in p.cli("explain", "t", 1, status=None) + p.cli("reconcile", "t", "--repair", status=None)


def test_the_users_own_sql_cannot_write_the_source(p):
    for db in (p.source, p.target):
        db("create table log (n int); create function noisy() returns bool return true")
    p.source(
        "create or replace function noisy() returns bool language sql as 'insert into log values (1) returning true'"
    )
    assert "read-only transaction" in repair(alone(p, '[tables.t]\nwhere = "noisy()"')).summary
    assert p.source("select * from log") == []


def test_a_running_consumer_takes_a_new_tables_filter_from_the_file(p):
    p.source(f"{TABLE}; create table u (like t including all); insert into u select * from t")
    p.configure("[tables.t]", relay=True).setup().start()
    p.sync()
    p.configure('[tables.t]\n[tables.u]\nwhere = "n = 0 and id < 4"', relay=True).setup()
    eventually(lambda: p.target.one("select count(*) from u"), 3)
