"""What the pages make of a verdict, a status and a payload."""

import json
from datetime import UTC, date, datetime

from hypothesis import given
from hypothesis import strategies as st

from tieout.console import text
from tieout.model.problems import Problem
from tieout.ops.status import heatmap, overview
from tieout.ops.status.report import Status
from tieout.store.verdicts import Bucket, Verdict

NOW = datetime(2027, 3, 1, tzinfo=UTC)
labels = st.none() | st.text(max_size=3) | st.dates(date(2027, 1, 1), date(2027, 3, 9)).map(str) | st.dates().map(str)
totals = st.sampled_from(["0", "-1.50", "7", "NaN", "Infinity"])


@given(st.lists(st.tuples(labels, labels, totals, totals), min_size=1, max_size=60))
def test_every_differing_bucket_is_on_the_grid_or_counted_as_hidden(rows):
    buckets = [Bucket([day, account], (0, 1), {"amount": (left, right)}) for day, account, left, right in rows]
    grid = heatmap.grid(Verdict(1, "t", NOW, by=("day", "account"), buckets=buckets, differing_buckets=len(rows)))
    shown = [grid.cells.get((x, *y)) for x in grid.across for y in grid.down]
    assert sum(cell.rows for cell in shown if cell) == len(rows) - grid.hidden > 0
    assert len(grid.across) <= 31


def test_days_without_a_difference_keep_their_place():
    buckets = [Bucket([day], (1, 2), {}) for day in ("2027-02-20", "2027-02-27")]
    across = heatmap.grid(Verdict(1, "t", NOW, by=("day",), buckets=buckets)).across
    assert across == [*(f"2027-02-{day}" for day in range(20, 29)), "2027-03-01"]


@given(st.lists(st.just("It cannot be known.")), st.lists(st.sampled_from(["pending", "error"])))
def test_the_headline_is_good_only_with_no_problem_and_nothing_unknown(unknowns, problems):
    now = Status("erp", None, [Problem("code", "t", "Why.", severity=severity) for severity in problems], [], unknowns)
    assert (overview.headline(now).level == "good") == (not unknowns and not problems)


def test_a_payload_is_laid_out_with_its_digits_and_only_within_reason():
    assert "0.12345678901234567890123" in text.indented('{"n":0.12345678901234567890123}').splitlines()[1]
    for awkward in ("not json", "[" * 9000 + "]" * 9000, "[" * 400 + json.dumps([0] * 4000) + "]" * 400):
        assert text.indented(awkward) == awkward
