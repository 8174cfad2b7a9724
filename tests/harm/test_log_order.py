"""Changes from a log, which Kafka spreads over partitions that are read at different speeds."""

import random

import pytest

from tests.capture.debezium import built
from tests.support import debezium
from tests.support.pipeline import KAFKA, eventually
from tests.support.topics import Topic
from tieout.model.messages import log_version
from tieout.ops.dlq.actions import Replay
from tieout.store.dead_letters import Selection

MARK = "__debezium_unavailable_value"
LARGE = "(select string_agg(md5((g + id)::text), '') from generate_series(1, 300) g)"
START = 1_700_000_000_000


def postgres(n):
    return {"connector": "postgresql", "lsn": 1000 + n}


def sqlserver(n, seqval=1):
    return {"connector": "sqlserver", "commit_lsn": f"00000027:{n:08x}:0001", "change_lsn": f"00000027:0:{seqval:04x}"}


def binlog(server, file, pos, seconds):
    place = {"file": f"bin.{file:06}", "pos": pos, "server_id": server}
    return {"connector": "mysql", "ts_ms": START + seconds * 1000, **place}


@pytest.fixture
def topic(p):
    with Topic(p) as made:
        yield made


def test_log_capture_keeps_rows_whose_key_is_spelled_anew_and_large_values_whose_key_changes(p):
    p.source(f"""
        create extension citext;
        create table scaled (id numeric primary key, body text);
        create table cased (id citext primary key);
        create table padded (id bpchar primary key);
        create table large (id int primary key, body text);
        insert into scaled select id, {LARGE} from generate_series(1, 20) id;
        insert into cased select 'k' || id from generate_series(1, 20) id;
        insert into padded select 'k' || id from generate_series(1, 20) id;
        insert into large select id, {LARGE} from generate_series(1, 20) id""")
    p.target("create extension citext")
    tables = ["scaled", "cased", "padded", "large"]
    p.configure("".join(f'[tables.{table}]\ncapture = "wal"\n' for table in tables)).setup()
    p.source("update large set id = -id where id < 6")  # before the first load has brought their old keys
    consumer = p.start()
    p.sync()
    p.source("""
        update scaled set id = round(id, 2);
        update cased set id = upper(id);
        update padded set id = concat(id, '  ');
        update large set id = id + 100; update large set id = id + 100; delete from large where id = 210""")
    p.sync()
    eventually(p.held, [])
    p.assert_agrees(*tables)
    assert consumer.poll() is None
    assert p.target(f"select from {p.state}.halts") == []


@pytest.mark.parametrize(
    ("type", "source", "at_one_position"),
    [("citext", postgres, 1), ("text collate caseless", sqlserver, 6)],
)
def test_any_delivery_of_spellings_ends_with_the_one_that_is_left(p, topic, type, source, at_one_position):
    p.target(f"""
        create extension citext;
        create collation caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        create table docs (id {type} primary key, note text)""")
    topic.setup()
    rng, rows, step = random.Random(9), {}, 0
    for _ in range(15):
        for step in range(step + 1, step + 25):  # noqa: B020
            key, at = rng.choice(["ab", "Ab", "aB", "AB", "c", "C"]), source(step // at_one_position + 1)
            old = rows.pop(key.lower(), (None,))[0]
            stays = rng.random() < 0.8
            if old and (old != key or not stays):
                topic.write("d", old, None, at)
            if stays:
                topic.write("u" if old == key else "c", key, str(step), at)
                rows[key.lower()] = (key, str(step))
        topic.deliver(rng)
        assert topic.rows() == sorted(rows.values())
    assert p.target(f"select from {p.state}.rivals") == []


def test_a_replica_that_ignores_case_keeps_a_row_whose_source_does_not(p, direct):
    p.source("create table t (id text primary key); insert into t values ('a')")
    p.target("create extension citext; create table t (id citext primary key)")
    direct.setup("[tables.t]")
    p.source("update t set id = 'A'")
    for record in reversed(direct.take()):
        direct.apply([record])
    p.assert_agrees("t")


def test_a_polled_table_keeps_rows_whose_key_is_spelled_anew(p):
    p.source("create table t (id numeric primary key); insert into t select generate_series(1, 20)")
    p.configure('[tables.t]\ncapture = "poll"', stream=KAFKA).setup().drain()
    p.source("update t set id = round(id, 2); delete from t where id = 3")
    p.drain()
    p.assert_agrees("t")


def test_with_no_source_a_moved_row_takes_its_large_value_from_its_old_key_in_any_order(p, topic):
    p.target("create table docs (id text primary key, note text)")
    topic.setup()
    rng, rows, step = random.Random(10), {}, 0
    for _ in range(10):
        for step in range(step + 1, step + 20):  # noqa: B020
            at, key = postgres(step), rng.choice([*rows, None])
            if key and rng.random() < 0.6:
                rows[new := f"k{step}"] = rows.pop(key)
                topic.write("d", key, None, at, header="__debezium.newkey")
                topic.write("c", new, MARK, at, header="__debezium.oldkey")
            else:
                topic.write("u" if key else "c", key := key or f"k{step}", f"value {step}", at)
                rows[key] = f"value {step}"
        topic.deliver(rng)
        eventually(lambda: topic.release() or p.held(), [], 10)
        assert topic.rows() == sorted(rows.items())
    assert p.target(f"select from {p.state}.moves") == []


@pytest.mark.parametrize("seed", range(4))
def test_nothing_vanishes_when_binlogs_follow_each_other(p, topic, seed):
    """Failovers, some to a server whose clock is behind, resets, truncates, and a connector that sends again."""
    p.target("create table docs (id text primary key, note text)")
    topic.setup()
    rng, rows, seconds = random.Random(seed), {}, 1000
    for server, file in [(1, 50), (2, 3), (2, 1), (3, 70), (1, 51), (1, 1)]:
        seconds += rng.choice([1, -30]) if file != 1 and server != 1 else 1
        recent = []
        for pos in range(100, 130):
            seconds += rng.random() < 0.3
            key, at = rng.choice("abcdefghijklmnop"), binlog(server, file, pos, seconds)
            op = rng.choices("udt", [12, 3, 1])[0]
            recent.append((op, key, f"{server} {file} {pos}", at))
            topic.write(*recent[-1])
            if op == "u":
                rows[key] = recent[-1][2]
            else:
                rows = {other: note for other, note in rows.items() if op == "d" and other != key}
            if rng.random() < 0.05:
                for change in recent[-5:]:
                    topic.write(*change)
        if rng.random() < 0.6:
            topic.deliver(rng)
            assert topic.rows() == sorted(rows.items())
    topic.deliver(rng)
    assert (topic.rows(), p.held()) == (sorted(rows.items()), [])


def test_one_binlog_with_two_servers_writes_stays_one_binlog(p, topic):
    p.target("create table docs (id text primary key, note text)")
    topic.setup()
    rng, rows = random.Random(1), {}
    for pos in range(1, 200):
        key, op = rng.choice("abcdefgh"), "t" if pos % 50 == 40 else "u"
        topic.write(op, key, str(pos), binlog(rng.choice([1, 2]), 1, pos, pos))
        rows = rows | {key: str(pos)} if op == "u" else {}
        if pos % 25 == 24:
            topic.deliver(rng)
            assert topic.rows() == sorted(rows.items())
    assert p.target.one(f"select count(distinct epoch) from {p.state}.binlogs") < 5


def test_a_real_binlog_that_is_reset_after_a_truncate_loses_nothing(p, maria):
    maria("create table docs (id int primary key, n int); reset master to 7")
    connector = debezium.mariadb(p, maria, ["docs"], {"snapshot.mode": "no_data"}, partitions=2)
    p.target("create table docs (id int primary key, n int)")
    p.configure(f'[tables.docs]\ntopic = "{connector.topics["docs"]}"', stream=KAFKA, source=False).setup().start()

    def arrives(key):
        """The connector says RUNNING before it has noted where to begin."""
        maria(f"insert into docs values ({key}, 0) on duplicate key update n = n + 1")
        return p.target("select from docs where id = %s", key)

    eventually(lambda: arrives(9))
    maria("truncate docs; insert into docs values (1, 1), (2, 1)")
    eventually(lambda: p.target("select * from docs order by id"), [(1, 1), (2, 1)])
    connector.connect.forget_offsets()
    maria("reset master")
    connector.connect.start()
    eventually(lambda: arrives(9), seconds=30)
    maria("update docs set n = 2; insert into docs values (3, 2)")
    eventually(lambda: p.target("select * from docs order by id"), [(1, 2), (2, 2), (3, 2), (9, 2)], 30)


def test_versions_from_before_epochs_and_a_held_change_keep_their_order(p, topic):
    p.target("create table docs (id text primary key, note text constraint short check (length(note) < 9))")
    topic.setup(top='owner = "us"')
    floor = log_version(5 << 48 | 200, 0, START + 20_000)
    p.target(f"update {p.state}.tables set floor = {floor}")
    topic.write("u", "a", "gone", binlog(1, 5, 100, 10))
    topic.write("u", "b", "kept", binlog(1, 5, 300, 30))
    topic.deliver()
    topic.write("u", "b", "much too long", binlog(2, 1, 10, 31))
    topic.deliver()
    assert (topic.rows(), p.held()) == ([("b", "kept")], [("dead", "b")])
    assert p.operations.plan(Replay(selection=Selection())).report.superseded == []
    p.target(f"alter table docs drop constraint short; update {p.state}.held set state = 'waiting'")
    topic.release()
    assert topic.rows() == [("b", "much too long")]


def test_a_dead_letter_that_ended_a_binlog_does_not_outrank_the_next_binlog(p, topic):
    p.target("create table docs (id text primary key, note text)")
    topic.setup(top='owner = "us"')
    for note, at in [("old", binlog(1, 5, 100, 1)), ("\0", binlog(1, 5, 200, 2)), ("new", binlog(2, 1, 10, 3))]:
        topic.write("u", "a", note, at)
    topic.deliver()
    mended = p.target.one(f"select raw_value from {p.state}.held").replace(b"\\u0000", b"mended")
    p.target(f"update {p.state}.held set state = 'waiting', raw_value = %s", mended)
    topic.release()
    assert (topic.rows(), p.held()) == ([("a", "new")], [])


@pytest.mark.parametrize(
    "history",
    [
        [("t", 500, 0), None, ("u", 5, 1)],
        [("u", 500, 0), None, ("u", 5, 1)],
        [("u", 500, 0), ("u", 5, 1)],
        [("u", 500, 0), None, ("t", 5, 1)],
        [("t", 500, 0), ("u", 600, 0), None, ("t", 5, 1)],
    ],
    ids=["below a truncate", "a second later", "in one batch", "a truncate", "a truncate below a truncate"],
)
def test_any_other_log_that_begins_anew_halts_until_it_is_healed(p, topic, history):
    p.target("create table docs (id text primary key, note text)")
    topic.setup()
    for change in [*history, None]:
        if change:
            op, lsn, seconds = change
            topic.write(op, "a", str(lsn), postgres(lsn) | {"ts_ms": START + seconds * 1000})
        else:
            topic.deliver()
    assert "positions have started again" in p.target.one(f"select cause from {p.state}.halts")
    topic.heal()
    assert (topic.rows(), p.held()) == ([("a", "5")] if op == "u" else [], [])


def test_sql_server_is_ordered_by_commit_and_then_by_offset(p, topic):
    """`set id = id + 1` deletes every row and then inserts them, and each row's pair shares a __$seqval."""
    p.target("create table docs (id text primary key, note text)")
    topic.setup()
    for key in "12":
        topic.write("c", key, f"was {key}", sqlserver(1))
    topic.deliver()
    for op, key, note, seqval in [
        ("d", "1", None, 1),
        ("d", "2", None, 2),
        ("c", "2", "was 1", 1),
        ("c", "3", "was 2", 2),
    ]:
        topic.write(op, key, note, sqlserver(2, seqval))
        topic.deliver()
    assert topic.rows() == [("2", "was 1"), ("3", "was 2")]
    in_format_2 = log_version((0x27 << 48 | 2 << 16 | 1) << 112 | (1 << 80) - 1 << 32, 99, START)
    assert in_format_2 < built.decode(built.envelope(source=sqlserver(2))).version
    assert built.decode(built.envelope(source=sqlserver(1))).version < in_format_2
