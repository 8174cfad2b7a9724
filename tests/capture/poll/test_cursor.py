"""Polling by a cursor, against a simulated source whose clock and transactions the test moves."""

import itertools
import json
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tieout.capture.row_text import literal
from tieout.capture.sql.cursor import Clock, CursorSource
from tieout.config.kinds import PollSettings
from tieout.model.errors import ConfigError

ZONED, ZONELESS = "timestamp with time zone", "timestamp without time zone"
AUTUMN, SPRING = datetime(2026, 10, 25, 0, 40, tzinfo=UTC), datetime(2026, 3, 29, 0, 40, tzinfo=UTC)


class Simulated(CursorSource):
    """`shows` is what it tells of open transactions: their "starts", only their "names", or "nothing"."""

    key = ("id",)

    def __init__(self, type=ZONED, shows="starts", now=AUTUMN, **settings):
        super().__init__(
            "t", PollSettings("poll", **{"cursor": "at", "overlap": "1m", "timezone": "Europe/Riga"} | settings)
        )
        self.type, self.shows, self.now = type, shows, now
        self.rows, self.log, self.open, self.copy = {}, [], {}, {}
        self.numbers, self.saved, self.reads, self.meanwhile = itertools.count(1), None, 0, lambda: None

    def stamp(self):
        local = self.now.astimezone(ZoneInfo("Europe/Riga")).replace(tzinfo=None, microsecond=0, fold=0)
        return {ZONED: self.now, ZONELESS: local, "date": local.date()}.get(self.type) or next(self.numbers)

    def begin(self, *ids, gone=False, **values):
        name = f"x{next(self.numbers)}"
        rows = [{"id": id, "at": self.stamp(), "value": name} | values for id in ids]
        self.open[name] = (self.now, rows, gone)
        return name

    def commit(self, name):
        _, rows, gone = self.open.pop(name)
        self.log += rows
        for row in rows:
            self.rows[row["id"]] = row
            if gone:
                del self.rows[row["id"]]

    def write(self, *ids, **values):
        self.commit(self.begin(*ids, **values))

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def clock(self):
        self.meanwhile()
        told = {name: began if self.shows == "starts" else None for name, (began, *_) in self.open.items()}
        return Clock(self.now, {} if self.shows == "nothing" else told)

    def cursor_type(self):
        return self.type

    def stamped(self):
        return [row for row in (self.log if self.settings.changes else self.rows.values()) if row["at"] is not None]

    def highest(self):
        return max((row["at"] for row in self.stamped()), default=None)

    def read(self, since, after):
        order = ["id"] if since is None else ["at", "id"]
        parse = int if isinstance(since, int) else getattr(since, "fromisoformat", None)
        last = after and [*map(parse, after[:-1]), int(after[-1])]
        for size in itertools.chain([3] * 4, itertools.repeat(40)):
            self.meanwhile()
            rows = self.rows.values() if since is None else [row for row in self.stamped() if row["at"] >= since]
            placed = sorted((([row[name] for name in order], row) for row in rows), key=lambda pair: pair[0])
            if not (page := [pair for pair in placed if not last or pair[0] > last][:size]):
                return
            last, self.reads = page[-1][0], self.reads + len(page)
            yield [row for _, row in page]

    def unstamped(self):
        rows = [row for row in self.rows.values() if row["at"] is None]
        self.reads += len(rows)
        return iter([rows] if rows else [])

    def fetch(self, keys):
        return [self.rows[id] for (text,) in keys if (id := int(float(text))) in self.rows]

    def follow(self, pages=None):
        """Poll as tieout does, and stop after so many pages. Returns how many rows were read."""
        self.reads = 0
        for page in itertools.islice(self.poll(self.saved), pages):
            self.copy |= {row["id"]: row for row in page.rows}
            for row in page.gone:
                self.copy.pop(int(float(literal(row["id"]))), None)
            self.saved = json.loads(json.dumps(page.cursor))
        return self.reads

    def settle(self):
        for _ in range(4):
            self.follow()
            self.wait(61)


@pytest.mark.parametrize("changes", [None, "log"])
@pytest.mark.parametrize("shows", ["starts", "names", "nothing"])
@pytest.mark.parametrize("type", [ZONED, ZONELESS, "date", "bigint"])
def test_no_order_of_late_commits_restarts_and_clock_changes_loses_a_row(type, shows, changes):
    for seed in range(6):
        chance = random.Random(seed)
        source = Simulated(type, shows, chance.choice([AUTUMN, SPRING, AUTUMN + timedelta(hours=21)]), changes=changes)

        def work(source=source, chance=chance):
            step = chance.choice([0, 0, 0, 0.3, 2, 20, 100])
            for name, (began, *_) in list(source.open.items()):
                overdue = shows == "nothing" and (source.now - began).total_seconds() + step > 59
                if overdue or chance.random() < 0.05:
                    source.commit(name)
                elif shows == "names" and name[0] == "x" and chance.random() < 0.05:
                    source.open[f"prepared {name}"] = source.open.pop(name)
            source.wait(step)
            locked = {row["id"] for _, rows, _ in source.open.values() for row in rows}
            if chance.random() < 0.3 and (ids := set(chance.sample(range(300), chance.choice([1, 1, 5]))) - locked):
                name = source.begin(*sorted(ids), gone=bool(changes) and chance.random() < 0.3)
                if chance.random() < 0.7:
                    source.commit(name)

        source.meanwhile = lambda work=work, chance=chance: chance.random() < 0.3 and work()
        for _ in range(40):
            work()
            source.follow(chance.choice([None, None, 1, 2]))
        source.meanwhile = lambda: None
        for name in list(source.open):
            source.commit(name)
        source.follow()  # which may only end one that was cut short
        source.follow()
        assert source.copy == source.rows, seed
        source.wait(2 * 86400)
        source.settle()
        assert source.follow() == (type == "bigint"), seed


def test_a_restart_inside_a_tie_reads_the_rest_and_then_polls_afresh():
    source = Simulated()
    for _ in range(2):
        source.write(*range(10))
        assert (source.follow(1), source.follow()) == (3, 7 + 10)
        assert source.copy == source.rows


def test_transactions_of_unknown_age_that_come_and_go_let_the_watermark_move():
    source = Simulated(shows="names")
    source.write(*range(100, 130))
    name = source.begin(0)
    for id in range(1, 8):
        source.wait(61)
        read = source.follow()
        source.commit(name)
        name = source.begin(id)
    assert read < 5


def test_rows_without_a_stamp_arrive_and_many_of_them_are_read_less_often():
    source = Simulated()
    source.follow()
    source.write(1, at=None)
    source.follow()
    assert source.copy == source.rows
    source.write(*range(5000), at=None)
    assert (source.follow(), source.follow()) == (5000, 0)
    source.write(-1, at=None)
    source.wait(5)
    source.follow()
    assert source.copy == source.rows


def test_a_row_from_the_future_hides_no_other_and_lateness_is_measured():
    source = Simulated()
    source.write(1, at=AUTUMN + timedelta(days=400))
    source.settle()
    source.follow()
    source.write(2, at=source.now - timedelta(seconds=45))
    page = next(source.poll(source.saved))
    assert [row["id"] for row in page.rows] == [2, 1]
    assert page.lateness(page.rows[0]) == 45


def test_a_stamp_without_a_fraction_needs_no_overlap():
    source = Simulated(ZONELESS, overlap="0s")
    source.wait(0.5)
    source.follow()
    source.write(1)
    source.follow()
    assert source.copy == source.rows


@pytest.mark.parametrize("again", [[100], [2, 1], [100.5]])
def test_numbers_that_tie_or_start_again_are_followed(again):
    source = Simulated("numeric")
    source.write(1, at=100)
    source.settle()
    if again[0] < 100:
        source.rows.clear()
    for id, number in enumerate(again, 2):
        source.write(id, at=number)
        source.follow()
        assert source.copy[id] == source.rows[id]


def test_a_corrected_time_zone_reads_everything_again():
    source = Simulated(ZONELESS, timezone="Asia/Seoul")
    source.follow()
    source.write(1)
    source.settle()
    assert not source.copy
    source.settings = Simulated().settings
    source.follow()
    assert source.copy == source.rows


def test_a_key_that_the_change_table_spells_differently_is_not_deleted():
    source = Simulated(changes="log")
    source.write(1, 2)
    source.settle()
    source.log += [{"id": id, "at": source.now} for id in (1.0, 2.0)]
    del source.rows[2]
    source.follow()
    assert list(source.copy) == [1]


@pytest.mark.parametrize(
    ("type", "settings", "said"),
    [
        ("daterange", {}, "Choose a timestamp or a whole number"),
        (ZONELESS, {"timezone": None}, "has no time zone"),
        (ZONED, {"cursor": "att"}, "Did you mean 'at'"),
    ],
)
def test_a_cursor_that_cannot_be_followed_is_refused(type, settings, said):
    with pytest.raises(ConfigError, match=said):
        Simulated(type, **settings).check(["id", "at"])
