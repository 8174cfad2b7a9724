"""Other databases through SQLAlchemy: MariaDB, and SQLite for what is not particular to it."""

import contextlib
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mssql, oracle

from tests.support import debezium_types as every
from tests.support.pipeline import eventually
from tieout.capture.sql import alchemy
from tieout.capture.sql.alchemy import SqlSource, table_names
from tieout.capture.sql.dialect import past
from tieout.config.kinds import settings_type
from tieout.model.errors import ConfigError, Outage, TieoutError
from tieout.pg.db import Database


@pytest.fixture
def opened():
    """Opens a source as tieout does."""
    with contextlib.ExitStack() as stack:

        def open(name, url, wanted=None, **settings):
            capture = "trigger" if "topic" in settings else "poll"
            source = stack.enter_context(
                contextlib.closing(
                    SqlSource(name, settings_type(settings | {"capture": capture}, "")(capture, **settings), url)
                )
            )
            columns, source.key = source.describe()
            source.types = {name: type.partition("(")[0] for name, type in columns.items()} | (wanted or {})
            return source

        yield open


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(alchemy, "_FIRST_ROWS", 1)
    monkeypatch.setattr(alchemy, "_MOST_ROWS", 1)
    monkeypatch.setattr(alchemy, "_FEWEST_ROWS", 1)


def polled(source, column="id"):
    pages = list(source.poll(source.cursor))
    source.cursor = pages[-1].cursor
    return [row[column] for page in pages for row in page.rows]


def test_every_type_is_read_as_its_debezium_topic_gives_it(p, maria, opened):
    every.create(maria, every.MARIADB)
    expected = every.fill_mariadb(maria, 1)
    source = opened(f"{maria.name}.every_type", maria.url)
    columns, key = source.describe()
    assert (list(columns.values())[1:], key) == ([type for type, _ in every.MARIADB.values()], ("id",))
    p.target(f"create extension hstore; create table copy ({', '.join(map(' '.join, columns.items()))})")
    for row in source.scan():
        p.target(f"insert into copy values ({', '.join(['%s'] * len(columns))})", *map(row.get, columns))
    with Database(p.target.dsn, "target", "none") as db:
        assert db.column("select hstore_to_json(hstore(copy)) from copy order by id") == expected


def test_awkward_values_suit_the_types_that_were_set_up(maria, opened):
    maria("""set sql_mode = '';
        create table t (id int(5) zerofill primary key, flag tinyint(1), one bit(1), f float, d date not null,
                        at datetime, secret text);
        insert into t values (7, 5, 1, 16777216, '0000-00-00', '0000-00-00', 'x')""")

    def row(*wanted, **settings):
        (found,) = opened("t", maria.url, *wanted, exclude=("secret",), **settings).scan()
        return list(found.values())

    assert row() == ["7", "5", "t", "16777216", "-infinity", "-infinity"]
    assert row({"flag": "boolean", "one": "smallint"}, topic="t") == ["7", "t", "1", "16777216", "1970-01-01", None]
    assert row(types={"d": "text"})[4] == "0000-00-00"


KEYS = {
    "varchar(9) collate utf8mb4_general_ci": ["'a'", "'B'", "'c%'", "'D\\\\'", "'é'''", "'Z'"],
    "enum('z','it''s','a')": ["'z'", "'it''s'", "'a'"],
    "set('z','a')": ["''", "'z'", "'a'", "'z,a'"],
    "bigint unsigned": ["18446744073709551613", "18446744073709551614", "18446744073709551615"],
    "decimal(30,2)": ["1000000000000000000000.01", "1000000000000000000000.02"],
    "float": ["0.1", "0.7", "16777216"],
    "bit(9)": ["2", "10", "256"],
    "varbinary(3)": ["x'00'", "x'7f'", "x'ff00'"],
    "time(6)": ["'-100:00:00'", "'09:00:00.5'", "'100:00:00'"],
    "timestamp(6)": ["0", "'2024-01-01 00:00:00.000001'", "'2024-01-01 00:00:00.000002'"],
    "uuid": ["'ffffffff-0000-1000-8000-000000000001'", "'00000000-0000-1000-8000-000000000002'"],
}


def test_paging_resuming_and_fetching_agree_with_the_servers_order_for_every_kind_of_key(maria, opened, small_pages):
    for number, (type, values) in enumerate(KEYS.items()):
        rows = ", ".join(f"({value}, {n})" for value in values for n in (9, 10))
        maria(f"create table t{number} (`k %` {type}, n int, primary key (`k %`, n)); insert t{number} values {rows}")
        source = opened(f"t{number}", maria.url, key=("n", "k %"))
        found = list(source.scan())
        keys = [(row["n"], row["k %"]) for row in found]
        assert len(set(keys)) == len(keys) == 2 * len(values), type
        assert [row for page in source.read(None, keys[2]) for row in page] == found[3:], type
        assert list(source.fetch([*keys[1:3], ("x", keys[0][1]), ("11", keys[0][1])])) == found[1:3], type


def test_a_page_deep_in_a_tie_and_an_idle_poll_use_the_index(maria, opened):
    maria("""create table t (a int, b int, at timestamp(6) default '2020-01-01', primary key (a, b), key (at));
        insert into t (a, b) select seq div 5000, seq from seq_1_to_20000; analyze table t""")
    source = opened("t", maria.url, cursor="at")

    def cost(action):
        def reads():
            with source.database.connection() as connection:
                return sum(int(n) for _, n in connection.exec_driver_sql("show session status like 'Handler_read%%'"))

        before = reads()
        assert action()
        return reads() - before

    assert cost(lambda: next(source.read(None, ["2", "14000"]))[0]["b"] == "14001") < 500
    since = datetime(2019, 1, 1, tzinfo=UTC)
    assert cost(lambda: next(source.read(since, ["2020-01-01 00:00:00+00", "2", "14000"]))[0]["b"] == "14001") < 500
    assert len(polled(source, "b")) == 20000
    eventually(lambda: not polled(source, "b"))
    assert cost(lambda: not polled(source, "b")) < 100
    assert len(list(source.fetch([(str(n // 5000), str(n)) for n in range(1, 1001)]))) == 1000


def test_a_commit_later_than_the_overlap_arrives_and_the_naive_poll_loses_it(maria, opened):
    maria("create table t (id int primary key, at timestamp(6) default now(6), key (at))")
    source = opened("t", maria.url, cursor="at", overlap="0s")
    polled(source)
    with maria.connect() as slow:
        slow.cursor().execute("insert into t (id) values (1)")
        maria("insert into t (id) values (2)")
        ((last_seen,),) = maria("select max(at) from t")
        assert polled(source) == ["2"]
        later = source.clock().now + timedelta(seconds=2)
        eventually(lambda: polled(source) is None or source.clock().now > later)
        slow.commit()
    assert "1" in polled(source)
    assert maria(f"select id from t where at > '{last_seen}'") == []
    eventually(lambda: not polled(source))


def test_a_list_of_transactions_that_another_reader_keeps_stale_is_not_believed(maria, opened):
    maria("create table t (id int primary key)")
    source = opened("t", maria.url)
    eventually(lambda: not source.clock().open)
    with maria.connect() as monitor, maria.connect() as slow:
        monitor.cursor().execute("select * from information_schema.innodb_trx")
        slow.cursor().execute("insert into t values (1)")
        began = now = datetime.now(UTC)
        while now < began + timedelta(seconds=0.7):
            monitor.cursor().execute("select * from information_schema.innodb_trx")
            clock = source.clock()
            assert min(clock.open.values()) <= began
            now = clock.now


def test_a_reader_with_few_rights_follows_a_view_a_change_table_and_rows_without_a_stamp(maria, opened):
    maria(f"""set sql_mode = '';
        create table t (id int primary key, at datetime, secret text); create view v as select id, at from t;
        create table log (n serial, id decimal(9,1));
        insert into t values (1, '2020-01-01', 's'), (2, '2020-01-01', 's');
        create user {maria.name}@'127.0.0.1' identified by 'p@ss/word';
        grant select (id, at) on t to {maria.name}@'127.0.0.1';
        grant select on v to {maria.name}@'127.0.0.1'; grant select on log to {maria.name}@'127.0.0.1'""")
    url = f"mysql+pymysql://{maria.name}:p%40ss%2Fword@127.0.0.1:{maria.server.port}/{maria.name}"
    assert table_names(url) == ["log", "t"]
    view = opened("v", url, key=("id",), cursor="at", timezone="Asia/Seoul")
    logged = opened("t", url, key=("id",), cursor="n", changes="log")
    assert polled(view) == polled(logged) == ["1", "2"]
    assert view.clock().open == logged.clock().open == {}
    maria("""set sql_mode = '', time_zone = '+09:00'; delete from t where id = 2;
        insert into t (id, at) values (3, now()), (4, null), (5, 0); insert into log (id) values (2), (3), (null)""")
    assert polled(view) == ["3", "4", "5"]
    page = next(logged.poll(logged.cursor))
    assert ([row["id"] for row in page.rows], [row["id"] for row in page.gone]) == (["3"], ["2.0"])


def test_what_goes_wrong_is_named_and_only_an_outage_is_waited_out(maria, opened):
    maria(
        "create table docs (id int primary key, at datetime, n int); create table bare (n int); insert bare values ()"
    )
    for name, settings, said in [
        ("doc", {}, "Did you mean 'docs'"),
        ("bare", {}, "has no primary key"),
        ("docs", {"exclude": ("att",)}, "`exclude` .* Did you mean 'at'"),
        ("docs", {"exclude": ("id",)}, "is in the key"),
        ("docs", {"cursor": "at"}, "has no time zone"),
    ]:
        with pytest.raises(ConfigError, match=said):
            opened(name, maria.url, **settings)
    with pytest.raises(TieoutError, match="never NULL"):
        list(opened("bare", maria.url, key=("n",)).scan())

    source = opened("docs", maria.url)
    with source.database.connection() as connection:
        session = connection.exec_driver_sql("select connection_id()").scalar()
    maria(f"kill {session}")
    with pytest.raises(Outage):
        list(source.scan())
    assert list(source.scan()) == []
    maria("alter table docs drop n")
    with pytest.raises(TieoutError, match=r"Unknown column.*tieout setup") as raised:
        list(source.scan())
    assert not isinstance(raised.value, Outage)

    wrong = maria.url.replace(maria.server.password, "hunter22")
    for url, error, said in [
        (wrong, Outage, "Access denied"),
        (wrong.replace("pymysql", "mysqldb"), ConfigError, "driver for mariadb.mysqldb is missing"),
        (wrong.replace("mariadb+", "maria+"), ConfigError, "cannot use source.dsn"),
        (wrong.replace("hunter22", "a@hunter22"), ConfigError, "%40"),
        (wrong.replace("://", ":"), ConfigError, "must look like"),
        (f"{wrong}?colour=red", ConfigError, "refuses an option"),
    ]:
        with pytest.raises(error, match=said) as raised:
            table_names(url)
        assert "hunter22" not in repr(raised.value)


def test_a_missing_sqlalchemy_has_a_remedy():
    code = "import sys; sys.modules['sqlalchemy'] = None; import tieout.capture.sql.alchemy"
    assert (
        "pip install 'tieout[sql]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_another_database_goes_by_reflection(tmp_path, opened, small_pages):
    with contextlib.closing(sqlite3.connect(tmp_path / "erp.db", isolation_level=None)) as db:
        db.execute("create table t (id integer primary key, at datetime default current_timestamp, ok boolean, b blob)")
        source = opened("t", f"sqlite:///{tmp_path}/erp.db", cursor="at", timezone="UTC")
        assert list(source.types.values()) == ["bigint", "timestamp without time zone", "boolean", "bytea"]
        assert polled(source) == []
        db.execute("insert into t (id, ok, b) values (9, 1, x'ff'), (10, 0, null), (11, null, null)")
    assert polled(source) == ["9", "10", "11"]
    assert [(row["ok"], row["b"]) for row in source.fetch([("9",), ("10",)])] == [("t", "\\xff"), ("f", None)]


@pytest.mark.parametrize("dialect", [mssql, oracle])
def test_paging_compares_no_rows_of_values(dialect):
    condition = past([(sa.column("a"), 1), (sa.column("b"), 2)])
    compiled = condition.compile(dialect=dialect.dialect(), compile_kwargs={"literal_binds": True})
    assert str(compiled) == "a >= 1 AND (a > 1 OR a = 1 AND b > 2)"
