"""Plan and apply, which the command line and the console share."""

import pytest

from tieout.model.errors import TieoutError
from tieout.ops.dlq.actions import Discard, Edit, Replay
from tieout.store.dead_letters import Selection

pytestmark = pytest.mark.postgres


@pytest.fixture
def park(p, direct):
    p.source("create table t (id int primary key, n int)")
    p.target("create table t (id int primary key, n int check (n > 0))")
    direct.setup("[tables.t]")

    def park(id):
        p.source("insert into t values (%s, 0)", id)
        direct.apply()

    return park


@pytest.mark.parametrize("meanwhile", ["another is parked", "one is edited", "one is discarded"])
def test_an_action_is_refused_if_its_letters_have_changed_since_the_preview(p, park, meanwhile):
    park(1), park(2)
    operations, discard = p.operations, Discard(selection=Selection(), reason="They are wrong")
    preview = operations.plan(discard)
    assert preview.changes == ["Would discard 2 dead letters, with 0 messages waiting behind."]
    if meanwhile == "another is parked":
        park(3)
    elif meanwhile == "one is edited":
        operations.apply(Edit(selection=Selection((1,)), text='{"n": "5"}', whole=False))
    else:
        operations.apply(Discard(selection=Selection((1,)), reason="By someone else"))
    held = p.held()
    with pytest.raises(TieoutError, match="changed since the preview"):
        operations.apply(discard, preview.fingerprint)
    assert p.held() == held
    assert operations.apply(discard, operations.plan(discard).fingerprint).good
    assert p.held() == []


def test_a_preview_changes_nothing_and_stands_while_other_letters_come(p, park):
    park(1)
    operations, edit = p.operations, Edit(selection=Selection(upto=1), text='{"n": "5"}', whole=False, then_replay=True)
    preview = operations.plan(edit)
    assert not operations.apply(Replay(selection=Selection())).good
    park(2)
    assert operations.apply(edit, preview.fingerprint).text == "Edited 1 message. Replayed 1 message."
    assert (p.target("select * from t"), p.held()) == ([(1, 5)], [("dead", "2")])
