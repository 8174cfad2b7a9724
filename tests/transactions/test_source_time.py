"""The moment in the source's history that the replica stands at."""

from datetime import datetime

import pytest

from tests.support.pipeline import eventually
from tests.transactions import upsets


@pytest.mark.parametrize("relay", [False, True])
def test_it_follows_what_the_replica_has_and_stands_still_when_the_replica_does(p, relay):
    def now():
        return p.source.one("select clock_timestamp()")

    def source_time():
        return p.target.one(f"select {p.state}.source_time()")

    p.source("create table t (id int primary key)")
    p.configure("[tables.t]", stream=upsets.ONE_CONSUMER, relay=relay).setup().start()
    p.sync()
    before = now()
    p.source("insert into t values (1)")
    eventually(lambda: p.target("table t"))
    assert before <= source_time() <= now()

    with p.target.connect() as obstacle:
        obstacle.execute("insert into t values (2)")
        p.source("insert into t values (2)")
        missing_since = now()
        waits = "select from pg_stat_activity where %s = any (pg_blocking_pids(pid))"
        eventually(lambda: p.target(waits, obstacle.info.backend_pid))
        reported = datetime.fromisoformat(p.json("status", status=None)["source_time"])
        assert before <= reported == source_time() < missing_since
        obstacle.rollback()

    idle_since = now()
    eventually(lambda: source_time() > idle_since, seconds=20)  # heartbeats move it when nothing is written
    assert p.target("select * from t order by id") == [(1,), (2,)]
