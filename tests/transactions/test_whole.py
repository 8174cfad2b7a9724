"""Transactions that are far larger than a message or a batch."""

import pytest

from tests.chaos.reader import Reader
from tests.support.pipeline import eventually
from tests.transactions import upsets
from tieout.pg.db import target_of
from tieout.store import progress

TABLES = "create table a (id int primary key, note text); create table b (like a including all)"
SECTIONS = "[tables.a]\n[tables.b]"
COUNTS = "select (select count(*) from a), (select count(*) from b)"


def counts_seen(reader):
    return [counts for (counts,) in reader.seen]


@pytest.mark.parametrize("relay", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_very_large_transaction_is_seen_only_whole_though_its_consumer_is_killed(p, relay):
    p.source(TABLES)
    p.configure(SECTIONS, stream=upsets.ONE_CONSUMER, relay=relay).setup().start()
    p.sync()
    with Reader(p.target, COUNTS, pause=0.05) as reader:
        with p.target.connect() as obstacle:  # the consumer cannot write the last row until this is gone
            obstacle.execute("insert into b values (1)")
            p.source("""insert into a select g, md5(g::text) from generate_series(1, 200000) g;
                        update a set note = 'changed' where id > 190000; insert into b values (1, 'last')""")
            waits = "select from pg_stat_activity where %s = any (pg_blocking_pids(pid))"
            eventually(lambda: p.target(waits, obstacle.info.backend_pid), seconds=120)
            with target_of(p.config) as target:  # which keeps a fence from giving up on a long write
                assert progress.is_being_written(target)
            upsets.kill(p)
            obstacle.rollback()
        assert p.target(COUNTS) == [(0, 0)]
        p.start()
        p.sync()
    assert counts_seen(reader) == [(0, 0), (200_000, 1)]
    digest = "select sum(hashtext(a::text)) from a"
    assert p.target(digest) == p.source(digest)


def test_a_connector_that_stops_inside_a_transaction_and_later_resends_from_there_splits_none(p):
    p.source(TABLES)
    p.configure(SECTIONS, stream=upsets.ONE_CONSUMER).setup().start()
    p.sync()
    rows = 10_000
    with Reader(p.target, COUNTS) as reader:
        before = sum(upsets.ends(p).values())
        p.source(
            f"do $$ begin for n in 1..{rows} loop insert into a values (n); end loop; insert into b values (1); end $$"
        )
        eventually(lambda: sum(upsets.ends(p).values()) > before + 20)
        bookmark = upsets.Bookmark(p)
        p.source("delete from a where id > 10; insert into b values (2)")
        p.sync()
        bookmark.go_back()
        p.source("insert into a values (0); insert into b values (3)")
        p.sync()
    states = [(0, 0), (rows, 1), (10, 2), (11, 3)]
    assert counts_seen(reader) in (states, [states[0], *states[2:]])
    assert upsets.resent(p)
    p.assert_agrees("a", "b")
