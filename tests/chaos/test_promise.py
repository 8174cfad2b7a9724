import pytest

from tests.chaos import promise
from tieout.reconcile import replica_watch


@pytest.fixture
def crashable(own_database, pipelines):
    return pipelines(source=own_database("source"), target=own_database("target"))


def test_the_copy_is_right_or_status_is_not_green_and_its_remedies_work(crashable):
    assert promise.run(crashable, seed=1, rounds=9) == []


def test_the_promise_is_broken_when_the_watch_is_taken_away(p, monkeypatch):
    for name in ("tend", "sights"):
        monkeypatch.setattr(replica_watch, name, lambda *_, **__: [])
    (found,) = promise.run(p, seed=1, rounds=3, only=["edit_replica"], env={"WITHOUT": "the watch"}, promised=8)
    assert "green over a wrong copy" in found
