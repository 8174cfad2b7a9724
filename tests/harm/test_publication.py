"""PostgreSQL refuses an application's updates to a published table whose replica identity it cannot send."""

import psycopg
import pytest

from tests.support.pipeline import eventually
from tieout.config.kinds import LogSettings
from tieout.model.errors import ConfigError

WAL = '[tables.t]\ncapture = "wal"\n'
PLAIN = "create table t (id int primary key, n int); insert into t values (1, 1);"
PARTED = """create table t (id int primary key, n int) partition by range (id);
            create table part partition of t default; insert into t values (1, 1);"""
GENERATED = "alter table t add twice int generated always as (n * 2) {};"
pg18 = pytest.mark.pg18


def updates(p):
    try:
        p.source("update t set n = n + 1")
    except (psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.InvalidColumnReference):
        return False
    return True


@pg18
@pytest.mark.parametrize(
    "schema",
    [
        PLAIN + GENERATED.format("stored") + "alter table t replica identity full",
        PLAIN + GENERATED.format("virtual") + "alter table t replica identity full",
        PARTED + GENERATED.format("stored") + "alter table part replica identity full",
    ],
    ids=["stored", "virtual", "on a partition"],
)
def test_a_full_identity_with_a_generated_column_is_refused(p, schema):
    p.source(schema)
    p.configure(WAL + 'exclude = ["twice"]' * ("stored" in schema))
    with pytest.raises(ConfigError, match=r"refuse every UPDATE .* generated column twice"):
        p.setup(skip=["connector"])
    assert (updates(p), p.source("select from pg_publication")) == (True, [])
    p.source(f"alter table {'part' if 'part' in schema else 't'} replica identity default")
    assert updates(p.setup(skip=["connector"]))


@pytest.mark.parametrize(
    ("schema", "change", "says"),
    [
        (PLAIN, "alter table t drop constraint t_pkey", "t has no replica identity"),
        (PARTED, "alter table part replica identity nothing", "part has no replica identity"),
        pytest.param(PLAIN + "alter table t replica identity full", GENERATED.format("virtual"), "twice", marks=pg18),
    ],
    ids=["key", "partition", "generated"],
)
def test_a_table_whose_updates_begin_to_fail_is_let_go_and_halted(p, direct, schema, change, says):
    p.source(schema)
    direct.setup(WAL, load=False)
    direct.direction.capture_of(LogSettings()).stand_aside(direct.source, direct.target)
    assert (updates(p), direct.halts()) == (True, {})
    p.source(change)
    assert not updates(p)
    direct.direction.capture_of(LogSettings()).stand_aside(direct.source, direct.target)
    assert updates(p)
    assert says in direct.halts()["table t"]


def test_a_consumer_lets_go_by_itself_and_setup_makes_up_for_what_was_missed(p):
    p.source(PLAIN)
    p.configure(WAL).setup().start()
    p.sync()
    p.source("alter table t replica identity nothing")
    eventually(lambda: updates(p), seconds=20)
    p.source("alter table t replica identity default")
    p.setup()
    eventually(lambda: p.agrees("t"))
