"""`consistency = "key"`: the replica ends right, and the changes are spread for more consumers."""

import pytest

from tests.support.pipeline import eventually
from tests.transactions import upsets
from tests.transactions.history import History


@pytest.mark.parametrize(("seed", "relay"), [(2001, False), pytest.param(2002, True, marks=pytest.mark.long)])
def test_two_consumers_share_the_changes_and_the_replica_ends_right(p, seed, relay):
    with History(p, seed) as history:
        p.configure(history.schema.sections, top='consistency = "key"', relay=relay).setup()
        p.start(), p.start()
        eventually(lambda: len(p.cluster.members()), 2)
        p.sync()
        for _ in range(60):
            history.transact()
        before = upsets.ends(p)
        p.source("insert into aside select g, 0 from generate_series(10, 409) g")
        p.sync()
        assert history.differences() == []
        assert p.target(f"select table_name, key from {p.state}.repairs") == [], "a repair has hidden a loss"
        grown = [end - before[partition] for partition, end in upsets.ends(p).items()]
        assert len(grown) == 4 and min(grown) >= 4  # three packs each, and a marker


def test_a_running_pipeline_is_switched_and_status_goes_by_its_triggers(p):
    p.source("create table t (id int primary key, n int); insert into t select generate_series(1, 100), 0")
    p.configure("[tables.t]").setup().drain()
    assert "in whole transactions" in p.cli("status")
    p.source("update t set n = 1")

    p.configure("[tables.t]", top='consistency = "key"')
    assert "t is not set up for that. Run: tieout setup" in p.cli("status", status=1)
    p.setup().start()
    p.source("update t set n = 2 where id <= 50")
    p.sync()
    p.cli("repartition", 4)
    p.source("update t set n = 3 where id <= 25")
    p.sync()
    p.assert_agrees("t")
    assert p.status().whole_transactions == []

    p.configure("[tables.t]")
    assert "not set up for that" in p.problems()
    p.setup()
    p.source("update t set n = 4 where id <= 10")
    p.sync()
    p.assert_agrees("t")
    assert p.status().whole_transactions == ["t"]
