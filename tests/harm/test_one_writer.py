"""A table of the target has one pipeline, none after a cutover, and keeps what it had before."""

import re

import pytest

from tests.support.dumps import copy
from tests.support.pipeline import eventually
from tieout.model.errors import ConfigError

TABLE = "create table t (id int primary key, n int)"


def test_a_cutover_outlasts_the_file_and_a_teardown_until_it_is_undone(p, pipelines):
    p.source(f"{TABLE}; insert into t values (1, 0), (2, 0)")
    consumer = p.configure("[tables.t]", relay=True).setup().start()
    p.sync()
    p.cli("cutover", "t")
    p.configure("", relay=True).setup()
    p.target("update t set n = 1 where id = 1")
    consumer.kill()
    consumer.wait()

    with pytest.raises(ConfigError, match=r"was cut over on .* tieout cutover --undo t"):
        p.configure("[tables.t]", relay=True).setup()
    eventually(lambda: p.status().consumers, 0)
    p.cli("teardown", "--yes")
    other = pipelines(source=p.source, target=p.target)
    for pipeline in (p, other):
        with pytest.raises(ConfigError, match="was cut over on"):
            pipeline.configure("[tables.t]", relay=True).setup()
    other.configure('[reconcile]\nsettle = "10ms"', stream="")
    assert "was cut over on" in other.cli("reconcile", "--repair", status=1)
    assert p.target.one("select sum(n) from t") == 1

    assert "Applying 1 table again" in p.cli("cutover", "--undo", "t", "--yes")
    eventually(lambda: not p.cluster.members())  # Kafka lists the killed consumer until its session times out
    p.setup().drain()
    p.assert_agrees("t")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", ""),
        ('where = "id < 10"', 'where = "id > 5"'),
        ('where = "n = 1"', 'where = "n = 2"'),
        ("", 'target = "t1"'),
    ],
)
def test_a_second_pipeline_may_not_write_the_first_ones_table(p, pipelines, first, second):
    other = pipelines(target=p.target)
    for db in (p.source, other.source):
        db(TABLE)
    p.target(f"{TABLE} partition by range (id); create table t1 partition of t default")
    p.configure(f"[tables.t]\n{first}", relay=True).setup()
    with pytest.raises(ConfigError, match=f"The pipeline {p.name} writes public.t already"):
        other.configure(f"[tables.t]\n{second}", relay=True).setup()
    assert other.source("select from pg_namespace where nspname like 'tieout%'") == []


def test_another_roles_pipeline_is_seen_too(p, pipelines):
    other = pipelines(source=p.source, target=p.target)
    p.source(TABLE)
    p.configure("[tables.t]", relay=True).setup()
    role = other.name
    p.target(f"create role {role} login password 'secret'; grant create on database {p.name} to {role}")
    p.target(f"grant all on t to {role}")
    other.env["TIEOUT_TARGET_DSN"] = f"postgresql://{role}:secret@127.0.0.1:{p.stack.target.port}/{p.name}"
    with pytest.raises(ConfigError, match=r"writes public\.t already"):
        other.configure("[tables.t]", relay=True).setup()


def test_pipelines_whose_keys_cannot_overlap_share_a_table_and_keep_to_their_own_rows(p, pipelines):
    other = pipelines(target=p.target)
    for number, (pipeline, where) in enumerate([(p, "id <= 5"), (other, "t.id > 5")], 1):
        pipeline.source(f"{TABLE}; insert into t select generate_series(1, 10), {number}")
        pipeline.configure(f'[tables.t]\nwhere = "{where}"', relay=True).setup().drain()
    p.source("update t set n = 3; delete from t where id in (1, 7)")
    other.source("truncate t; insert into t values (2, 4), (7, 4)")
    for pipeline in (p, other):
        pipeline.drain()
        assert "agreed" in pipeline.cli("reconcile", "t", "--repair")
    assert p.target("select * from t order by id") == [(2, 3), (3, 3), (4, 3), (5, 3), (7, 4)]


def test_a_first_load_can_be_undone_on_both_sides_of_a_two_way_table(p):
    for db, value in ((p.source, "source"), (p.target, "target")):
        db(f"create table t (id int primary key, a text, b text); insert into t values (1, '{value}', '{value}')")
        db("insert into t values (2, 'same', 'same')")
    before = p.source.texts("t"), p.target.texts("t")
    p.configure('[tables.t]\nowners = { source = ["a"], target = ["b"], rows = "source" }', relay=True)
    undos = re.findall(r"tieout ((?:--back )?reconcile --undo \d+)", p.cli("setup"))
    assert "tieout has replaced 1 row" in p.drain()
    assert p.source.texts("t") == p.target.texts("t") == ["(1,source,target)", "(2,same,same)"]
    assert [p.cli(*undo.split()).strip() for undo in undos] == ["t: 1 row put back."] * 2
    assert (p.source.texts("t"), p.target.texts("t")) == before


def test_what_a_one_way_load_or_an_early_change_replaces_can_be_put_back(p, direct):
    p.source(f"{TABLE}; insert into t values (1, 1), (2, 1), (3, -1), (4, 1), (5, 1)")
    p.target(f"{TABLE}; insert into t select generate_series(1, 4), 9")
    direct.setup('[tables.t]\nwhere = "n > 0"', load=False)
    p.source("delete from t where id = 2")
    direct.apply()
    direct.load()
    p.source("update t set n = 2 where id = 4")
    direct.apply()
    assert "3 rows put back; 1 have changed since" in p.cli("reconcile", "--undo", 1)
    assert p.target("select * from t order by id") == [(1, 9), (2, 9), (3, 9), (4, 2), (5, 1)]


def capture_in(db):
    return db("select nspname from pg_namespace where nspname ~ 'capture' union select pubname from pg_publication")


@pytest.mark.parametrize("options", [["--schema-only"], []])
def test_capture_that_a_dump_brings_into_the_target_is_removed(p, options):
    p.source(f"{TABLE}; insert into t values (1, 1)")
    p.configure("[tables.t]", relay=True).setup()
    p.target("drop table t")
    copy(p.source, p.target, *options)
    assert "A dump has put the source's capture triggers in the target" in p.problems()
    p.source("insert into t values (2, 2)")
    p.drain()
    p.assert_agrees("t")
    assert capture_in(p.target) == p.target("select from pg_trigger where tgname ~ '_(insert|update|delete)$'") == []


def test_the_original_capture_stays_when_a_pipeline_runs_from_its_copy(p, pipelines):
    p.source(f"{TABLE}; create table u (id int primary key)")
    p.configure("[tables.t]", relay=True).setup()
    before, copied = capture_in(p.source), pipelines().source
    copy(p.source, copied)
    pipelines(source=copied, target=p.source).configure('[tables.u]\ncapture = "poll"', relay=True).setup().drain()
    assert capture_in(p.source) == before != []


def test_a_table_is_not_copied_back_under_another_name_until_it_is_cut_over(p, pipelines):
    p.source(f"{TABLE}; insert into t values (1, 0)")
    p.configure("[tables.t]", relay=True).setup().drain()
    p.source("update t set n = 1")
    back = pipelines(source=p.target, target=p.source)
    with pytest.raises(ConfigError, match=f"{p.name} copies public.t the opposite way"):
        back.configure("[tables.t]", relay=True).setup()
    back.configure('[reconcile]\nsettle = "10ms"', stream="")
    assert "the opposite way" in back.cli("reconcile", "--repair", status=1)
    assert p.source.one("select n from t") == 1

    p.start()
    p.sync()
    p.cli("cutover", "t")
    back.configure("[tables.t]", relay=True).setup()
    assert "the opposite way" in p.cli("cutover", "--undo", "t", "--yes", status=2)


def test_rows_that_come_between_setup_and_the_first_run_can_be_put_back(p):
    p.source(f"{TABLE}; insert into t values (1, 0)")
    p.configure("[tables.t]", relay=True).setup()
    p.target("insert into t values (1, 7)")
    p.drain()
    assert p.target("select n from t") == [(0,)]
    p.cli("reconcile", "--undo", "1")
    assert p.target("select n from t") == [(7,)]


def test_a_new_source_column_does_not_take_over_the_replicas_own_unasked(p):
    p.source(f"{TABLE}; insert into t values (1, 0), (2, 0)")
    p.configure("[tables.t]", relay=True).setup().drain()
    p.target("alter table t add a int, add b int default 3, add note text; update t set note = 'ours' where id = 1")
    p.source("alter table t add a int default 2, add b int default 4")
    p.drain()
    assert p.target("select distinct a, b from t") == [(2, 4)]  # those were only prepared for the source's
    p.source("alter table t add note text; update t set n = 1")
    assert "would overwrite the values in public.t.note" in p.drain(status=1)
    assert "--adopt t" in p.cli("setup", status=1)
    assert p.target.one("select max(note) from t") == "ours"
    p.cli("setup", "--adopt", "t")
    p.drain()
    p.assert_agrees("t")


def test_a_replica_that_vanishes_is_not_left_out_of_the_comparison(p):
    for db in (p.source, p.target):
        db(f"{TABLE}; create table u (id int primary key)")
    p.configure("", stream="").cli("reconcile")
    p.target("drop table u")
    for _ in range(2):
        assert "unverified" in p.cli("reconcile", status=1)


def test_a_two_way_pipeline_is_no_loop_as_its_owners_come_and_go(p):
    p.source(f"{TABLE}; insert into t values (1, 0)")
    two_way = 'owners = { rows = "source", target = ["n"] }'
    for settings in ("", two_way, two_way, ""):
        p.configure(f"[tables.t]\n{settings}", relay=True).setup().drain()
    p.assert_agrees("t")
