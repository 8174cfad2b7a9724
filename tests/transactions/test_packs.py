"""PostgreSQL opens most packs and Python the rest, and nobody can tell which."""

import json
import random

import pytest

from tieout.apply.pack_writer import PackWriter
from tieout.capture.trigger import audit
from tieout.model import packs
from tieout.pg.snapshots import take_snapshot
from tieout.store import registry

pytestmark = pytest.mark.postgres
PIECES = ['"', "\\", ",", "(", ")", " ", "\n", "{", "null", "NULL", "é", "x", '""', "\\\\", "\x1f"]


def awkward(rng):
    return None if rng.random() < 0.15 else "".join(rng.choices(PIECES, k=rng.randrange(4)))


def missing(direct):
    return audit.find(direct.config, direct.source, direct.target, take_snapshot(direct.source))


def test_python_reads_a_row_literal_as_postgresql_wrote_it(p):
    rng = random.Random(1)
    rows = [[awkward(rng) for _ in range(3)] for _ in range(3000)]
    literals = p.source("select row(e->>0, e->>1, e->>2)::text from json_array_elements(%s) e", json.dumps(rows))
    assert [packs.values_of(literal) for (literal,) in literals] == rows


@pytest.mark.parametrize("separator", ["", packs.SEPARATOR])
def test_the_replica_and_the_ledger_are_the_same_whoever_opens_a_pack(p, direct, monkeypatch, separator):
    rng, unopened, apply_packs = random.Random(2), [], PackWriter.apply_packs
    monkeypatch.setattr(PackWriter, "apply_packs", lambda *given: unopened.append(done := apply_packs(*given)) or done)
    p.source('create table t (k text primary key, "a ""b" text, c text)')
    direct.setup("[tables.t]").applier.refresh()
    rows = [[f"{n}{awkward(rng)}", awkward(rng), (awkward(rng) or "") + separator] for n in range(500)]
    p.source("insert into t select e->>0, e->>1, e->>2 from json_array_elements(%s) e", json.dumps(rows))
    direct.apply()
    assert unopened == ([] if separator else [True])
    p.assert_agrees("t")
    entries = registry.require(direct.target, "t").ledger.entries(direct.target, [row[:1] for row in rows])
    assert [list(json.loads(image).values()) for _, _, image in entries] == rows
    assert len({event_id for _, event_id, _ in entries}) == len(rows)


def test_a_replica_is_written_again_from_literals_of_columns_that_the_table_no_longer_has(p, direct):
    p.source("create table t (id int primary key, gone text, n int)")
    direct.setup("[tables.t]")
    p.source("insert into t values (1, 'x', 1)")
    direct.apply()
    for db in (p.source, p.target):
        db("alter table t drop gone")
    direct.setup("[tables.t]")
    p.source("insert into t values (2, 2)")
    direct.apply()
    p.target("update t set n = 0")
    p.cli("rederive", "t")
    p.assert_agrees("t")


def test_the_audit_finds_a_lost_pack_beside_those_with_receipts_and_delivers_it_whole(p, direct):
    p.source("create table t (id int primary key, n int)")
    direct.setup("[tables.t]")
    for first in (1, 101, 201):
        p.source(f"insert into t select g, 0 from generate_series({first}, {first + 99}) g")
    first, _, last = direct.take()
    direct.apply([first, last])
    assert len(missing(direct)) == 100
    p.target(f"delete from {p.state}.receipts")
    lost = missing(direct)
    assert len(lost) == 100
    audit.deliver(direct.config, direct.source, direct.applier, lost)
    assert not missing(direct)
    p.assert_agrees("t")


def test_a_statement_of_large_rows_is_cut_into_packs_that_kafka_takes(p, direct):
    p.source("create table t (id int primary key, note text)")
    direct.setup("[tables.t]")
    note = "repeat(md5(g::text), case g when 7 then 40000 else 3000 end)"
    p.source(f"insert into t select g, {note} from generate_series(1, 40) g")
    p.source("update t set id = -id")
    records = direct.take()
    assert max(len(record.value()) for record in records) < 900_000
    direct.apply(records)
    p.assert_agrees("t")


def test_status_names_the_tables_that_do_not_stand_at_the_source_time(p, direct):
    for name in ("whole", "parked", "halted", "loading"):
        p.source(f"create table {name} (id int primary key, n int)")
    p.target("create table parked (id int primary key, n int check (n > 0))")
    direct.setup(sections := "[tables.whole]\n[tables.parked]\n[tables.halted]")
    direct.setup(f"{sections}\n[tables.loading]", load=False)
    p.target("drop table halted")
    p.source("insert into whole values (1, 1); insert into parked values (1, 1), (2, 0); insert into halted values (1)")
    direct.apply()
    expected = {"parked": "1 change held", "halted": "halted", "loading": "loading"}
    assert p.json("status", status=None)["exceptions"] == expected
