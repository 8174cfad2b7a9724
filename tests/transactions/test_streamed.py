"""Drawn schemas and transactions, streamed: a reader of the replica sees only the source's states, in their order."""

import pytest

from tests.chaos.reader import Reader
from tests.support.pipeline import eventually
from tests.transactions import upsets
from tests.transactions.history import History, leaks

LONG = [pytest.param(seed, seed % 2 == 0, marks=pytest.mark.long) for seed in range(1003, 1021)]


@pytest.mark.parametrize(("seed", "relay"), [(1001, False), (1002, True), *LONG])
def test_the_replica_is_only_ever_as_the_source_was(p, seed, relay):
    def transact(count):
        for _ in range(count):
            history.transact()

    def catch_up():
        """This also spreads the transactions out, so that the reader can see most of the states."""
        eventually(lambda: p.held() or reader.seen[-1] == history.states[-1], seconds=30)

    def flow(count):
        for _ in range(count):
            transact(3)
            catch_up()

    with History(p, seed) as history:
        p.configure(history.schema.sections, top='owner = "tests"', stream=upsets.ONE_CONSUMER, relay=relay).setup()
        p.start()
        p.sync()
        with Reader(p.target, *history.digests) as reader:
            try:
                flow(5)
                bookmark = None if relay else upsets.Bookmark(p)
                transact(10)
                upsets.replace_consumer(p)
                flow(5)
                transact(10)
                upsets.redeliver(p, seed % 50 + 20)
                flow(5)
                transact(10)
                upsets.replace_consumer(p) if relay else bookmark.go_back()
                flow(5)
                p.sync()
            finally:
                print(*history.differences(), sep="\n")
        assert p.target(f"select cause from {p.state}.held union all select cause from {p.state}.halts") == []
        assert list(history.out_of_order(reader.seen)) == []
        assert reader.seen[-1] == history.states[-1]
        assert p.target(f"select table_name, key from {p.state}.repairs") == [], "a repair has hidden a loss"
        assert leaks(p) == []
        assert len(reader.seen) > 15
        assert relay or upsets.resent(p)
