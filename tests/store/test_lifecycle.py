"""A table's states, as the store keeps them."""

import random

import pytest

from tieout.model.lifecycle import TableState, Transition
from tieout.store import registry

pytestmark = pytest.mark.postgres


def test_a_table_goes_from_loading_to_live_to_removed_and_comes_back_anew(p, direct):
    def state():
        return registry.read(direct.target, removed=True)["t"].state

    p.source("create table t (id int primary key); insert into t values (1)")
    direct.setup("[tables.t]", load=False)
    assert state() is TableState.LOADING
    direct.load()
    assert state() is TableState.LIVE
    direct.setup("")
    assert state() is TableState.REMOVED
    direct.setup("[tables.t]", load=False)
    assert state() is TableState.LOADING


def test_any_sequence_of_moves_follows_the_declared_transitions_and_no_other(p, direct):
    p.source("create table t (id int primary key)")
    direct.setup("[tables.t]", load=False)
    rng, made = random.Random(1), set()
    moves = [rng.choice([one for one in Transition if one is not Transition.REMOVE]) for _ in range(80)]
    for move in (*moves, Transition.REMOVE, *Transition):
        before, (starts, end) = registry.read(direct.target, removed=True)["t"], move.value
        moved = registry.move(direct.target, "t", move)
        after = registry.read(direct.target, removed=True)["t"]
        assert moved == (before.state in starts) == (after.revision > before.revision)
        assert after.state is (end if moved else before.state)
        made |= {move} if moved else set()
    assert made == set(Transition)
