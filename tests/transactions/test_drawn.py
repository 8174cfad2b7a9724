"""Drawn schemas and transactions, without Kafka: after each transaction the replica equals the source."""

import pytest

from tests.transactions.history import History, leaks

TRANSACTIONS = 40
SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(8, 200))]


@pytest.mark.postgres
@pytest.mark.parametrize("seed", SEEDS)
def test_the_replica_equals_the_source_after_each_transaction(p, direct, seed):
    with History(p, seed) as history:
        direct.setup(history.schema.sections)
        for _ in range(TRANSACTIONS):
            history.transact()
            if records := direct.take():
                direct.apply(records)
            assert (p.held(), direct.halts()) == ([], {}), p.target(f"select cause from {p.state}.held")
            assert history.state(p.target) == history.states[-1], "\n".join(history.differences())
        assert leaks(p) == []
        assert history.committed >= TRANSACTIONS / 3, "so many transactions failed that little was tested"
