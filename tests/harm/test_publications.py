"""A publication FOR ALL TABLES would send our tables to subscribers that stop at them."""

import pytest

from tests.support.pipeline import KAFKA
from tests.support.servers import ours, psql
from tieout.model.errors import ConfigError

EVERYTHING = "create publication everything for all tables"
REFUSAL = 'has the publication "everything" FOR ALL TABLES'


def vouch(p, *sides):
    file = p.folder / "tieout.toml"
    for side in sides:
        file.write_text(file.read_text().replace(f"[{side}]", f'[{side}]\nfiltered_publications = ["everything"]'))


@pytest.mark.parametrize("side", ["source", "target"])
def test_it_is_refused_before_anything_is_changed_and_is_a_problem_if_it_comes_later(p, side):
    db = getattr(p, side)
    p.source("create table t (id int primary key)")
    db(EVERYTHING)
    p.configure("[tables.t]", relay=True)
    with pytest.raises(ConfigError, match=rf"The {side} {REFUSAL}.* to \[{side}\]"):
        p.setup()
    assert ours(p.source) == ours(p.target) == []

    db("drop publication everything; create publication named for tables in schema public")
    p.setup().drain()
    db(EVERYTHING)
    assert f"The {side} {REFUSAL}" in p.problems()
    assert p.cli("doctor", status=1).count(REFUSAL) == 1


def test_one_whose_readers_filter_is_let_be_in_both_directions(p):
    for db in (p.source, p.target):
        db(f"create table t (id int primary key, a int, b int); {EVERYTHING}")
    sections = '[tables.t]\nowners = { source = ["a"], target = ["b"], rows = "source" }\n[keep]\nchangelog = "0s"'
    vouch(p.configure(sections, relay=True), "source", "target")
    p.setup().source("insert into t values (1, 1, 1)")
    p.drain()
    p.target("update t set b = 2")
    p.drain()
    assert p.source("select * from t") == [(1, 1, 2)]
    # Under such a publication, a table with no key takes no UPDATE or DELETE. The archive is only added to.
    keyless = """select relname from pg_class c where relkind = 'r' and relnamespace::regnamespace::text ~ '^tieout'
                 and not exists (select from pg_index where indrelid = c.oid and indisprimary)"""
    assert p.source(keyless) == p.target(keyless) == [("outbox_archive",)]


def test_what_needs_no_setup_is_refused_too(p, pipelines):
    for db in (p.source, p.target):
        db("create table t (id int primary key)")
    p.target(EVERYTHING)
    assert REFUSAL in p.configure(stream="").cli("reconcile", status=2)

    publisher = pipelines().configure(target=False, relay=True).setup()
    p.configure(top=f'subscribe = ["{publisher.name}"]', stream=KAFKA, source=False)
    assert REFUSAL in p.drain(status=2)
    assert ours(p.target) == []


def test_a_dbas_script_and_heal_stop_at_it(p):
    script = p.configure(relay=True).cli("sql", "install")
    p.source(EVERYTHING)
    assert REFUSAL in p.cli("sql", "install", status=2)
    assert "everything is FOR ALL TABLES" in psql(p.source.dsn, script).stderr
    assert ours(p.source) == []

    p.source("drop publication everything")
    p.setup().source(f"drop schema {p.capture} cascade; {EVERYTHING}")
    assert REFUSAL in p.cli("heal", status=2)
    assert p.source.one("select to_regnamespace(%s)", p.capture) is None
