"""Changes to a source table that send no message."""

import pytest

from tests.support.watching import ROWS, TABLE, doubt, loaded, reconcile

pytestmark = pytest.mark.postgres


@pytest.mark.parametrize(
    "change",
    [
        "alter table t drop constraint t_pkey; update t set id = id + 1; alter table t add primary key (id)",
        """create table brief partition of t for values from (-9) to (0); insert into t values (-1); drop table brief;
           select pg_stat_force_next_flush()""",
    ],
)
def test_a_key_or_partition_that_is_changed_and_changed_back_makes_the_table_unverified(direct, change):
    p = direct.p
    p.source(f"{TABLE} partition by range (id); create table rest partition of t for values from (0) to (999); {ROWS}")
    assert reconcile(direct.setup("[tables.t]")).verdict == "agreed"
    p.source(change)
    direct.apply()
    assert not p.agrees("t")
    direct.watch()
    assert doubt(direct)


def test_setup_resumes_a_table_that_was_written_while_a_column_had_another_name(direct):
    p = loaded(direct)
    p.source("alter table t rename day to x; update t set x = null where id = 1; alter table t rename x to day")
    direct.apply()
    direct.watch()
    assert "no longer have the column day" in direct.halts()["table t"]
    direct.setup("[tables.t]").release()
    assert (direct.halts(), bool(doubt(direct)), reconcile(direct, repair=True).repaired) == ({}, True, 1)


@pytest.mark.parametrize(
    ("change", "alters_rows"),
    [
        ("alter type mood rename value 'sad' to 'blue'", True),
        ("alter type pair add attribute c int", True),
        ("alter type mood rename value 'sad' to 'x'; alter type mood rename value 'x' to 'sad'", True),
        ("alter type mood add value 'new'", False),
        ("create index on t (moods)", False),
    ],
)
def test_a_type_that_changes_the_sources_rows_makes_the_table_unverified(direct, change, alters_rows):
    p = direct.p
    p.source("""create type mood as enum ('sad', 'glad'); create domain moods as mood[];
                create type pair as (a int, b int); create table t (id int primary key, moods moods, pair pair);
                insert into t values (1, '{sad}', (1, 2))""")
    direct.setup("[tables.t]")
    p.source(change)
    direct.watch()
    assert bool(doubt(direct)) == alters_rows


def test_a_verdict_says_what_it_left_out(direct):
    direct.p.source(f"{TABLE}; {ROWS}")
    direct.p.target("create table t (id int primary key)")
    found = reconcile(direct.setup('[tables.t]\nexclude = ["day"]'))
    assert found.summary.endswith("no difference. Not compared: amount (the replica lacks it), day (excluded).")
