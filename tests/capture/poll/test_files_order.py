"""Which files are taken, and which never are."""

import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.drops import Drops
from tieout.capture.poll.files import export, history
from tieout.capture.poll.files.folder import Folder
from tieout.config.kinds import Files
from tieout.model.errors import Retry, TieoutError

TYPES = {"id": "bigint", "v": "text"}


@pytest.fixture
def d(tmp_path):
    return Drops(tmp_path, types=TYPES, deleted="op")


def refused(d, message):
    before = dict(d.rows)
    for _ in range(2):  # it stays in sight
        with pytest.raises(TieoutError, match=message):
            d.poll()
    assert d.rows == before


@pytest.mark.parametrize(
    "names",
    [
        ["full-9.csv", "full-10.csv", "full-11.csv"],
        ["full_31.12.2023.csv", "full_01.01.24.csv", "full_2024-01-02.csv"],
        ["full 12-31-2023.csv", "full 01-13-2024.csv", "full 02-01-2024.csv"],
        ["full_20240131_2359.csv", "delta_20240201_0900.csv", "full_20240201_1000.csv"],
        ["full 30 Nov 2023.csv", "full Dec 2023.csv", "full Jan 5, 2024.csv"],
        ["full_31.01.2024_10.15.csv", "full_01.02.2024_09.30.csv", "full_01.02.2024_18-00.csv"],
        ["full_11-2023.csv", "full_12-2023.csv", "full_01-2024.csv"],
    ],
)
def test_names_order_files_whenever_they_were_copied(d, names):
    for name in reversed(names):
        d.put(name)
    assert [drop.name for drop in d.source.folder.drops()] == names


def test_names_that_do_not_show_the_order(tmp_path):
    d = Drops(tmp_path, types=TYPES, order="modified")
    d.put("full_02-01-2024.csv", "id,v\n1,a\n")
    d.put("full_01-02-2024.csv", "id,v\n1,b\n")
    assert len(d.poll()) == 2 and d.rows == {"1": "b"}
    refused(Drops(tmp_path, types=TYPES), r"may be older or newer.*file\.dates")


def test_snapshots_are_taken_once_in_order_and_sealed_by_a_fresh_marker(d):
    for number in range(1, 5):
        d.put(f"full-{number}.csv", f"id,v\n1,{number}\n")
    for name in ("full-5.csv.part", "full-5.tmp.csv", "full-5.csv~"):
        d.put(name, "id,v\n1,half\n")
    assert [(page.rows[0]["v"], page.whole, page.sealed) for page in d.poll()] == [
        ("3", True, False),
        ("4", True, False),
    ]
    assert d.poll() == []
    d.put("full-4.csv.done")
    assert [page.sealed for page in d.poll()] == [True]
    d.put("full-4.csv", "id,v\n1,again\n")
    assert [page.sealed for page in d.poll()] == [False]
    d.put("full-3.csv", "id,v\n1,3\n")  # touched
    assert [page.rows for page in d.poll()] == [()]
    assert d.poll() == [] and d.scan() == d.rows == {"1": "again"}
    d.put("full-4.csv", "id,v\n1,fresh\n", age=120)  # of the same size and time of change
    assert d.poll() and d.rows == {"1": "fresh"}


def test_an_older_file_is_reported_until_it_is_superseded_or_accepted(d, caplog):
    d.put("full-2.csv", "id,v\n1,a\n")
    d.poll()
    d.put("full-1.csv", "id,v\n1,old\n")
    refused(d, "full-1.csv is skipped: by its name it is older than the full-2.csv")
    d.put("full-2.csv", "id,v\n1,b\n")
    assert d.poll() and "supersedes" in caplog.text and d.poll() == []
    d.put("full-2.csv", "id,v\n1,old\n", age=3600)
    refused(d, "by its time of change it is older")
    d.put("full-2.csv", "id,v\n1,a\n")
    refused(d, r"a copy of an earlier full-2\.csv.*full-2\.csv\.accept")
    d.put("full-2.csv.accept")
    assert d.poll() and d.poll() == [] and d.rows == {"1": "a"}


def test_the_cursor_column_shows_an_older_file_whatever_its_name(tmp_path):
    d = Drops(tmp_path, types=TYPES | {"at": "date"}, settings={"cursor": "at"})
    d.put("full-1.csv", "id,v,at\n1,b,2024-02-01\n2,typo,2924-01-01\n")
    d.poll()
    d.put("full-2.csv", "id,v,at\n1,a,31.01.2024\n")
    refused(d, "its newest row is of 2024-01-31, and an earlier file had one of 2024-02-01")
    d.put("full-3.csv", "id,v,at\n1,c,2024-02-02\n2,typo,2024-01-01\n")
    assert len(d.poll()) == 1 and d.rows["1"] == "c"


@pytest.mark.parametrize("ending", ["\n", ""])
def test_a_snapshot_cut_at_any_byte_gives_no_wrong_value_and_no_short_scan(d, ending):
    whole = 'id,v\n1,"a\nb"\n22,ёж\n3,12345' + ending
    d.put("full-1.csv", whole)
    d.poll()
    cursor, rows = d.source.cursor, dict(d.rows)
    for length in range(len(whole.encode())):
        d.source.cursor = cursor
        d.put("full-2.csv", whole.encode()[:length])
        try:
            d.poll()
            assert d.scan() == rows
        except TieoutError as error:
            assert "full-2.csv" in str(error)
        assert d.rows == rows


def test_a_scan_trusts_an_unsealed_snapshot_only_if_it_reaches_the_known_end(d):
    for number, (ids, trusted) in enumerate(
        [("123", True), ("13", True), ("134", True), ("13", False), ("13", False), ("1345", True)]
    ):
        d.put(f"full-{number}.csv", "id,v\n" + "".join(f"{id},a\n" for id in ids))
        d.poll()
        if trusted:
            assert list(d.scan()) == list(ids)
        else:
            with pytest.raises(TieoutError, match=r"may be cut short.*\.done"):
                d.scan()


def test_a_refused_file_is_read_once_and_a_later_snapshot_supersedes_it(d, monkeypatch):
    d.put("full-1.csv", "id,v\n1,a\n")
    d.poll()
    d.put("full-2.csv", "id,v\n" + "".join(f"{n},bad\n" for n in range(20_100)) + "x,y\n")
    refused(d, "row 20102, column id")
    with monkeypatch.context() as patch:
        patch.delattr(export, "grid")
        refused(d, "row 20102, column id")
    d.source = Drops(d.folder, types=TYPES).source  # a restart
    d.put("full-3.csv", "id,v\n")
    d.put("full-4.csv", "id,v\n1,b\n")
    d.poll()
    assert d.rows == {"1": "b"} and d.poll() == []


def test_a_file_is_left_while_it_is_written(tmp_path):
    d = Drops(tmp_path, types=TYPES, settle="1h")
    path = tmp_path / "full.csv"
    path.write_text("id,v\n" + "".join(f"{n},a\n" for n in range(20_100)))
    assert d.poll() == []
    os.utime(path, (time.time() - 3601,) * 2)
    pages = d.source.poll(None)
    assert next(pages).cursor is None
    with path.open("a") as file:
        file.write("-1,more\n")
    with pytest.raises(Retry, match="changed while it was read"):
        assert all(page.cursor is None for page in pages)


def test_a_broken_increment_holds_up_later_ones_and_a_late_one_does_not(d):
    d.put("delta-1.csv", "id,v,op\n1,a,I\n2,a,I\n1,b,U\n2,,D\n3,,D\n3,back,\n")
    (page,) = d.poll()
    assert (page.gone, page.whole, d.rows) == ([{"id": "2"}], False, {"1": "b", "3": "back"})
    with pytest.raises(TieoutError, match="A full export is needed"):
        d.scan()
    d.put("delta-3.csv", "id,v,op\n1,c,maybe\n")
    d.put("delta-4.csv", "id,v,op\n1,d,\n")
    refused(d, "delta-3.csv, row 2, column op")
    d.put("delta-3.csv", "id,v,op\n1,c,\n")
    d.put("delta-5.csv", "id,v,op\n")
    d.put("delta-6.csv")
    assert len(d.poll()) == 4 and d.rows["1"] == "d"
    d.put("delta-2.csv", "id,v,op\n1,late,\n")
    d.put("delta-7.csv", "id,v,op\n4,new,\n")
    with pytest.raises(TieoutError, match=r"delta-2\.csv is skipped"):
        d.poll()
    assert d.rows == {"1": "d", "3": "back", "4": "new"}


def test_a_late_snapshot_reverts_no_increment_and_a_scan_needs_every_file(d):
    d.put("delta_2024-01-01.csv", "id,v,op\n1,a,\n2,a,\n3,a,\n")
    d.put("delta_2024-01-03.csv", "id,v,op\n1,new,\n")
    d.poll()
    d.put("delta_2024-01-03.csv", "id,v,op\n1,new,\n2,,x\n")  # it grew
    d.poll()
    d.put("full_2024-01-02.csv", "id,v\n1,a\n2,a\n4,a\n")
    d.poll()
    assert d.rows == {"1": "new", "3": "a", "4": "a"}
    with pytest.raises(TieoutError, match="may be cut short"):
        d.scan()
    d.put("full_2024-01-02.done")
    d.poll()
    assert d.scan() == d.rows == {"1": "new", "4": "a"}
    (d.folder / "delta_2024-01-03.csv").unlink()
    with pytest.raises(TieoutError, match=r"full export is needed.*delta_2024-01-03\.csv was removed"):
        d.scan()


def test_the_cursor_is_bounded_and_forgotten_files_are_not_taken_again(d, monkeypatch):
    monkeypatch.setattr(history, "KEPT", 3)
    for number in range(8):
        d.put(f"delta-{number}.csv", f"id,v,op\n1,{number},\n")
        assert len(d.poll()) == 1
    assert len(d.source.cursor["taken"]) == 3 and d.rows == {"1": "7"}


@settings(max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 4), st.booleans()), max_size=7), st.randoms())
def test_in_any_order_of_arrival_no_row_goes_back(tmp_path_factory, steps, random):
    d, state, files = Drops(tmp_path_factory.mktemp("drops"), types=TYPES, deleted="op"), {"0": "0"}, []
    for day, (snapshot, id, deleted) in enumerate([*steps, (True, 0, False)], 1):
        state = {key: v for key, v in (state | {str(id): str(day)}).items() if not (deleted and key == str(id))}
        lines = [f"{key},{v},\n" for key, v in state.items()] if snapshot else [f"{id},{day},{deleted}\n"]
        files.append((f"{'full' if snapshot else 'delta'}_2024-01-{day:02}.csv", "id,v,op\n" + "".join(lines)))
    random.shuffle(files)
    for name, content in files:
        before = dict(d.rows)
        d.put(name, content)
        d.put(name + ".done")
        try:
            d.poll()
        except TieoutError as error:
            assert "is skipped" in str(error)
        assert all(int(v) >= int(before.get(key, 0)) for key, v in d.rows.items())
    assert d.scan() == d.rows == state


def test_a_folder_that_is_not_there_is_no_quiet_folder(tmp_path):
    with pytest.raises(TieoutError, match="Create or mount it"):
        Folder(tmp_path, Files(snapshots="share/*/full*.csv")).drops()
