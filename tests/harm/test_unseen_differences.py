"""Ways in which a replica could come to differ, with nothing in status to say so."""

import pytest

from tests.support.pipeline import eventually
from tieout.model.messages import StoredRecord, log_version
from tieout.ops.dlq import edits
from tieout.store import registry
from tieout.store.dead_letters import Selection

TABLE = "create table t (id int primary key, city text)"


@pytest.mark.postgres
@pytest.mark.parametrize("topic", ["polled", "wal.public.t"])
def test_the_last_changes_of_an_earlier_capture_are_dropped(p, direct, topic):
    p.source(f"{TABLE}; insert into t values (1, 'a'), (2, 'a')")
    direct.setup("[tables.t]").applier.refresh()  # so that the batch is prepared ahead of its transaction
    p.source("update t set city = 'b' where id = 1")
    head = f'"v":1,"table":"t","version":{log_version(9, 0, 0)}'
    values = [
        f'{{{head},"kind":"change","key":["2"],"image":{{"id":"2","city":"old"}}}}',
        f'{{{head},"kind":"truncate"}}',
    ]
    direct.apply([*(StoredRecord(f"{p.name}.{topic}", b"", value.encode()) for value in values), *direct.take()])
    assert (p.target("select * from t order by id"), p.held()) == ([(1, "b"), (2, "a")], [])


def test_each_exchange_of_capture_under_traffic_leaves_a_replica_that_follows(p):
    p.source(
        """create table t (id int primary key, n int, at timestamptz not null default clock_timestamp());
           insert into t select generate_series(1, 20), 0"""
    )
    kinds = {"poll": 'capture = "poll"\ncursor = "at"', "wal": 'capture = "wal"', "trigger": ""}
    p.configure(f"[tables.t]\n{kinds['poll']}", top='owner = "us"').setup()
    consumer = p.start()
    eventually(lambda: p.agrees("t"))
    write = "update t set n = n + 1, at = clock_timestamp()"
    for kind in ("wal", "poll", "trigger"):
        with p.source.writing(write):
            p.configure(f"[tables.t]\n{kinds[kind]}", top='owner = "us"').setup()
            eventually(lambda: not p.status().tables[0].unverified_because)
        p.source(write)
        eventually(lambda: p.agrees("t"))
        assert p.held() == []
    assert "Traceback" not in consumer.log.read_text()


def test_a_dead_letter_can_be_replayed_after_a_repair_has_failed_too(p):
    p.source(f"{TABLE}; insert into t values (1, 'a')")
    p.target(f"{TABLE}; alter table t add constraint good check (city <> 'bad')")
    p.configure("[tables.t]", top='owner = "us"', relay=True).setup().drain()
    p.source("update t set city = 'bad'; insert into t values (2, 'bad')")
    p.drain(status=1)
    p.start()
    assert "cannot be repaired" in p.cli("reconcile", "--repair", status=1)
    p.target("alter table t drop constraint good")
    assert "superseded" not in p.cli("dlq", "replay", "--all", "--dry-run")
    p.cli("dlq", "replay", "--all")
    p.assert_agrees("t")


@pytest.mark.postgres
def test_replaying_an_edited_change_leaves_its_table_unverified(p, direct):
    p.source(TABLE)
    p.target(f"{TABLE}; alter table t add check (city <> 'bad')")
    direct.setup("[tables.t]")
    p.source("insert into t values (1, 'bad')")
    direct.apply()
    edits.edit(direct.direction, direct.target, Selection(), edits.set_members(b'{"city": "good"}'), "me")
    direct.replay()
    assert p.target("select city from t") == [("good",)]
    assert registry.require(direct.target, "t").unverified_because == "an edited change was replayed"


def test_an_edit_made_while_a_two_way_field_had_another_name_is_found(p):
    p.source(f"{TABLE}; insert into t values (1, 'a')")
    p.target(TABLE)
    p.configure('[tables.t]\nowners = { rows = "source", target = ["city"] }', top='owner = "us"', relay=True)
    p.setup().start()
    p.sync()
    eventually(p.problems, "")
    p.target("alter table t rename city to town; update t set town = 'b'; alter table t rename town to city")
    eventually(lambda: "diverged" in p.problems())
    assert p.cli("--back", "explain", "t", "1", status=None).splitlines()[1].split()[:2] == ["column", "target"]


def test_a_key_that_is_spelled_another_way_and_trailing_spaces_are_repaired(p):
    p.source("create table t (id numeric primary key, code bpchar); insert into t values (1, 'a'), (2, 'b')")
    p.configure("[tables.t]", relay=True).setup().start()
    p.first_verdicts()
    p.target("update t set code = 'a  ' where id = 1; update t set id = 2.0 where id = 2")
    assert "t: repaired" in p.cli("reconcile", "--touched", "--repair")
    p.assert_agrees("t")
