"""What the consumer lets through, whatever order and repeats its records come in."""

import math
import random
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tieout.apply.batch import Batch
from tieout.config import Config
from tieout.kafka.records import commit_record, decode, with_commit
from tieout.model.messages import ORDERED, Commit, Pack, StoredRecord, event_record
from tieout.runtime import transactions
from tieout.runtime.intake import Intake
from tieout.store.progress import Progress

CHANGES, EVENTS = "erp.changes", "erp.events"
NOW, ID = datetime(2030, 1, 1, tzinfo=UTC), "00000000-0000-0000-0000-000000000000"


def standing(partition=0, offset=0, position=0, fence_at=None):
    return Progress(CHANGES, partition, "", offset, 0, fence_at, 0, None, position)


def pack(version):
    fields = {"v": 2, "id": ID, "table": "t", "version": version, "at": NOW, "kind": "pack", "columns": ["id"]}
    return StoredRecord(CHANGES, ORDERED, msgspec.json.encode(fields | {"keys": [["1"]], "rows": ["(1)"]}))


def marker(fence):
    return StoredRecord(CHANGES, b"any", msgspec.json.encode({"v": 1, "kind": "marker", "fence": fence, "at": NOW}))


def event(after):
    headers = [ID, "1", "event", "order", "Paid", "1", NOW.isoformat(), None, None]
    return with_commit(event_record(EVENTS, "k", b"1", headers), Commit(after, int(NOW.timestamp() * 1000)))


def let_through(intake, *records, partition=0):
    """The version of each pack that may now be applied, and "event" for each event."""
    intake.add(decode([StoredRecord(r.topic(), r.key(), r.value(), r.headers(), partition, 0) for r in records]))
    parts = Batch(intake.take(math.inf, ())[0]).parts(lambda _: None)
    found = [one for part in parts for one in part.messages if one.kind in ("pack", "event")]
    return [one.version if isinstance(one, Pack) else "event" for one in found]


@given(st.randoms(use_true_random=False))
def test_whatever_is_sent_again_only_whole_transactions_get_through(rng: random.Random):
    log, whole, version = [], [set()], 0
    for number in range(1, 9):
        size = rng.choice([0, 1, 2, 7])
        log += [pack(version + n) for n in range(size)] or [marker(number)]
        log += [commit_record(CHANGES, number * 10, size)]
        version += size
        whole.append(set(range(version)))
    intake, applied, place, restarts = Intake(Config("erp"), [standing()]), set(), 0, 4
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transactions, "PART_ROWS", 3)  # so that some are put aside on disk
        while place < len(log):
            applied.update(let_through(intake, log[place]))
            assert applied in whole
            place += 1
            if restarts and rng.random() < 0.2:
                place, restarts = rng.randrange(place), restarts - 1
    assert applied == whole[-1]


def test_a_connector_that_sends_no_commit_records_still_gets_its_changes_through_at_a_heartbeat():
    intake = Intake(Config("erp"), [standing()])
    assert let_through(intake, marker(1), pack(1), pack(2), marker(1)) == []
    assert let_through(intake, marker(2)) == [1, 2]


def test_an_event_waits_for_its_own_commit_and_so_do_those_behind_it():
    intake = Intake(Config("erp"), [standing()])
    assert let_through(intake, event(after=10), event(after=0), pack(1), commit_record(CHANGES, 10, 1)) == [1]
    assert let_through(intake, pack(2), commit_record(CHANGES, 20, 1), event(after=20)) == [2, "event", "event"]
    intake.learn([standing(position=30)])  # another consumer has the changes now
    assert let_through(intake) == ["event"]


def test_an_event_from_before_a_restore_is_freed_by_a_later_fence():
    intake = Intake(Config("erp"), [standing(fence_at=NOW + timedelta(seconds=1))])
    assert let_through(intake, event(after=10**12)) == []
    intake.learn([standing(position=5, fence_at=NOW + timedelta(minutes=1))])
    assert let_through(intake) == ["event"]


def test_a_partition_with_many_waiting_events_is_not_read_until_they_have_gone():
    intake = Intake(Config("erp"), [standing()])
    assert let_through(intake, *[event(after=10)] * 6000) == []
    assert intake.crowded == {(EVENTS, 0)}
    assert len(let_through(intake, commit_record(CHANGES, 20, 0))) == 6000
    assert intake.crowded == set()


def test_transactions_wait_for_the_older_changes_in_other_partitions():
    intake = Intake(Config("erp"), [standing(0), standing(1)], lambda: {(CHANGES, 0): 2, (CHANGES, 1): 50})
    assert let_through(intake, pack(1), commit_record(CHANGES, 10, 1)) == []
    older = StoredRecord(CHANGES, b"7", pack(0).value())
    assert let_through(intake, marker(1), older, partition=1) == [0]
    intake.learn([standing(0), standing(1, offset=49)])
    assert let_through(intake) == []
    intake.learn([standing(0), standing(1, offset=50)])
    assert let_through(intake) == [1]
