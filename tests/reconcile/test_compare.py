"""Reconciliation with no stream: two databases, and the right to read one of them."""

import random
import threading

import pytest

from tests.support.pipeline import eventually
from tieout.ops.recovery import reconciliation
from tieout.reconcile import compare, sides
from tieout.reconcile.request import Request
from tieout.reconcile.undo import undo

pytestmark = pytest.mark.postgres

DOCS = """create table docs (id bigint primary key, day date, account int, amount numeric(12, 2), status text,
          memo text, at timestamptz);
          insert into docs select g, date '2031-01-01' + g % 20, g % 3, g, 'posted', null,
            '2031-01-01 00:00Z'::timestamptz + g * interval '1 h'
          from generate_series(1, 3000) g"""
QUICK = '[reconcile]\nsettle = "10ms"\n'


def alone(p, schema, sections, settings=QUICK):
    p.source(schema)
    p.target(schema)
    return p.configure(settings + sections, stream="")


def run(p, **request):
    return reconciliation.reconcile(
        p.direction, [], lambda *_: Request(**request), threading.Event(), lambda _: None
    ).tables[0]


def found(verdict):
    return {difference.key[0]: (difference.kind, *difference.columns) for difference in verdict.differences}


@pytest.mark.parametrize("buckets", ["", 'reconcile = { by = ["day", "account"], sum = ["amount"] }'])
def test_damage_that_counts_and_sums_miss_is_found_mended_and_undone(pipelines, buckets):
    p = pipelines(target_options="template template0 locale_provider icu icu_locale 'sv-SE'")
    alone(p, DOCS, f"[tables.docs]\n{buckets}")
    reader = f"{p.name}_reader"
    p.source(
        f"create role {reader} login password 'reader'; grant select on docs to {reader}; "
        f"alter role {reader} set default_transaction_read_only = on"
    )
    p.env["TIEOUT_SOURCE_DSN"] = f"postgresql://{reader}:reader@127.0.0.1:{p.stack.source.port}/{p.name}"
    p.target(f"alter database {p.name} set TimeZone = 'Asia/Tokyo'; alter database {p.name} set DateStyle = 'SQL, DMY'")
    assert run(p).verdict == "agreed"

    p.target(
        """update docs set status = 'void' where id = 1;
           update docs set amount = -amount where id = 2;
           update docs set amount = 66 - amount where id in (3, 63);
           update docs set amount = amount + case id when 4 then 5 else -5 end where id in (4, 64);
           update docs set memo = '' where id = 5;
           update docs set memo = status, status = null where id = 6;
           update docs set at = at + interval '1 microsecond' where id = 7;
           update docs set day = day + 1 where id = 8;
           update docs set id = id + 4294967297 where id = 9"""
    )
    damaged = p.target.texts("docs")
    verdict = run(p)
    amount = ("changed", "amount")
    assert found(verdict) == {
        "1": ("changed", "status"),
        "2": amount,
        "3": amount,
        "63": amount,
        "4": amount,
        "64": amount,
        "5": ("changed", "memo"),
        "6": ("changed", "status", "memo"),
        "7": ("changed", "at"),
        "8": ("changed", "day"),
        "9": ("missing",),
        "4294967306": ("extra",),
    }
    assert (verdict.verdict, p.target.texts("docs")) == ("diverged", damaged)
    if buckets:
        (flipped,) = [bucket for bucket in verdict.buckets if bucket.by == ["2031-01-03", "2"]]
        assert (flipped.rows, flipped.sums) == ((50, 50), {"amount": ("73600.00", "73596.00")})

    repaired = run(p, repair=True)
    assert (repaired.verdict, repaired.repaired) == ("repaired", 12)
    p.assert_agrees("docs")
    (undone,) = undo(p.direction, repaired.run)
    assert (undone.restored, p.target.texts("docs")) == (12, damaged)
    assert "diverged" in p.problems()

    again = run(p, repair=True)
    p.target("update docs set memo = 'edited since' where id = 1")
    assert [(one.restored, one.left) for one in undo(p.direction, again.run)] == [(11, 1)]
    assert p.source("select nspname from pg_namespace where nspname like 'tieout%%'") == []


def test_seeded_damage_to_text_keys_in_another_collation(pipelines, monkeypatch):
    monkeypatch.setattr(sides, "_PAGE_ROWS", 37)
    monkeypatch.setattr(compare, "_PAGE_KEYS", 7)
    p = pipelines(target_options="template template0 locale_provider icu icu_locale 'sv-SE'")
    alone(p, "create table t (a text, b uuid, n int, primary key (a, b))", "[tables.t]")
    rng = random.Random(3)
    names = list({"".join(rng.choices("aAzZåÄ _'\"\\,{%\n", k=rng.randrange(4))) for _ in range(400)})
    for db in (p.source, p.target):
        db("insert into t select name, md5(name)::uuid, 0 from unnest(%s::text[]) as name", names)
    for most_named in (50_000, 1):
        monkeypatch.setattr(compare, "_MOST_NAMED_BUCKETS", most_named)
        changed, missing, extra = (rng.sample(names[start::3], 9) for start in range(3))
        p.target("update t set n = null where a = any (%s)", changed)
        p.target("delete from t where a = any (%s)", missing)
        p.target("insert into t select name || '!', gen_random_uuid() from unnest(%s::text[]) as name", extra)
        verdict = run(p, repair=True)
        assert set(found(verdict)) == {*changed, *missing, *(name + "!" for name in extra)}
        p.assert_agrees("t")


def test_columns_of_other_types_agree_when_their_values_do(p):
    p.source("create table t (id numeric(5, 1) primary key, n numeric, b bool, j json, d date, c text)")
    p.target("create table t (id int primary key, n numeric(9, 2), b text, j jsonb, d timestamp, c char(4))")
    p.source("""insert into t values (1, 1.5, true, '{"b": 1,  "a": 2}', '2031-01-01', 'ab')""")
    p.configure(QUICK, stream="")
    assert [run(p, repair=True).verdict for _ in range(2)] == ["repaired", "agreed"]
    p.source("update t set n = 1.504")
    verdict = run(p, repair=True)
    assert (verdict.verdict, p.target.one("select n::text from t")) == ("diverged", "1.50")
    assert "cannot hold this value" in verdict.summary


def test_a_lookback_covers_its_window_and_says_so(p):
    schema = (
        "create table t (id int primary key, day date); insert into t select g, current_date - g "
        "from generate_series(1, 60) g"
    )
    alone(p, schema, '[tables.t]\nreconcile = { by = ["day"], lookback = "7d" }')
    p.target(
        "delete from t where id in (2, 40); update t set day = day - 30 where id = 3; "
        "update t set day = current_date where id = 50"
    )
    verdict = run(p, repair=True)
    assert found(verdict) == {"2": ("missing",), "3": ("changed", "day"), "50": ("changed", "day")}
    assert (verdict.complete, verdict.covered) == (False, f"day from {p.source.one('select current_date - 7')}")
    assert found(run(p, full=True)) == {"40": ("missing",)}
    assert run(p).verdict == "diverged"  # a narrower look must not hide it


@pytest.mark.slow
def test_an_empty_source_does_not_wipe_the_replica(p):
    alone(p, DOCS, "")
    p.source("truncate docs")
    assert "would delete 3,000 of 3,000 rows" in p.cli("reconcile", "--repair", status=1)
    assert p.target.one("select count(*) from docs") == 3000
    assert "--undo 2" in p.cli("reconcile", "--repair", "--allow-mass-delete")
    assert p.target.one("select count(*) from docs") == 0
    assert "3,000 rows put back" in p.cli("reconcile", "--undo", 2)


def test_a_row_that_something_else_brings_in_time_is_no_difference(p):
    alone(p, DOCS, "[tables.docs]")
    p.source("update docs set status = 'paid' where id <= 2")

    class Replicator(threading.Event):
        """Catches up with row 1 during the settling time, and keeps row 2 forever on the move."""

        def wait(self, seconds):
            if seconds:
                p.target("update docs set status = 'paid' where id = 1")
                p.source("update docs set account = account + 1 where id = 2")

    (verdict,) = reconciliation.reconcile(
        p.direction, [], lambda *_: Request(repair=True), Replicator(), lambda _: None
    ).tables
    assert (verdict.verdict, verdict.diverged, verdict.unconfirmed, verdict.repaired) == ("unverified", 0, 1, 0)


def test_rows_that_a_policy_hides_are_never_deleted(p):
    alone(p, "create table diary (id int primary key); insert into diary values (1), (2)", "[tables.diary]")
    p.source(
        f"create role {p.name} login password 'reader'; grant select on diary to {p.name}; "
        "alter table diary enable row level security"
    )
    p.env["TIEOUT_SOURCE_DSN"] = f"postgresql://{p.name}:reader@127.0.0.1:{p.stack.source.port}/{p.name}"
    assert "Row-level security hides rows of diary" in p.cli("reconcile", "--repair", status=2)
    assert p.target.one("select count(*) from diary") == 2


@pytest.mark.slow
def test_the_schedule_mends_an_old_document_and_only_reports_a_foreign_row(p):
    schema = (
        "create table t (id int primary key, day date); insert into t select g, current_date - g "
        "from generate_series(1, 60) g"
    )
    alone(
        p,
        schema,
        '[tables.t]\nreconcile = { by = ["day"], lookback = "7d" }',
        QUICK + 'schedule = "1s"\nfull_every = "4s"\nrepair = true\n',
    )
    p.start(), p.start()
    eventually(
        lambda: (
            p.target.one("select to_regnamespace(%s)", p.state)
            and p.target(f"select from {p.state}.verdicts where not complete")
        )
    )
    p.target("delete from t where id = 40")
    eventually(lambda: p.agrees("t"))
    p.target("insert into t values (100, current_date)")
    eventually(lambda: "that it never wrote" in p.problems())
    assert p.target.one("select count(*) from t") == 61
    gaps = p.target(f"select at - lag(at) over (order by run) from {p.state}.verdicts offset 1")
    assert min(gap.total_seconds() for (gap,) in gaps) > 0.5  # the two processes did not both run it


@pytest.mark.slow
def test_what_cannot_be_compared_or_mended_is_never_called_good(p):
    p.source(
        "create table knock (door int); create table nulls (k text primary key); "
        "create table t (id int primary key, s text)"
    )
    p.source("insert into t values (1, 'lower')")
    p.target(
        """create table knock (door int); create table nulls (k text unique); insert into nulls values (null);
           create table t (id int primary key, s text);
           create function shout() returns trigger language plpgsql as $$ begin new.s = upper(new.s); return new;
           end $$;
           create trigger shout before insert on t for each row execute function shout();
           alter table t enable always trigger shout"""
    )
    tables = p.configure(QUICK, stream="").json("reconcile", "--repair", status=1)["tables"]
    assert {table["table"]: table["verdict"] for table in tables} == {
        "knock": "unverified",
        "nulls": "unverified",
        "t": "diverged",
    }
    assert "knock is unverified" in p.problems()
    assert "no images to rebuild from" in p.cli("rederive", "t", status=2)
