import asyncio

import psycopg
import pytest
import sqlalchemy.orm

import tieout

HANDLERS = """
@app.on("order")
def note(event, tx):
    tx.execute("insert into seen values (%s)", [int(event.key)])
"""


def test_a_writer_reads_its_own_writes_or_hears_why_not(p, monkeypatch):
    p.source("create table docs (id int primary key, n int); create table memos (id int primary key)")
    p.target("create table docs (id int primary key, n int check (n >= 0)); create table seen (id int)")
    p.configure(
        '[tables.docs]\n[tables.memos]\ncapture = "poll"\ninterval = "1h"', top='owner = "tests"', handlers=HANDLERS
    ).setup()
    monkeypatch.chdir(p.folder)
    for name, value in p.env.items():
        monkeypatch.setenv(name, value)

    def write(statement):
        with p.source.connect() as conn:
            conn.execute(statement)
            return tieout.token(conn)

    token = write("insert into docs values (0, 0)")
    with pytest.raises(TimeoutError, match="still on its way"):
        tieout.wait_for(token, 0.1)
    p.start()
    tieout.wait_for(token, 60)
    for number in range(1, 15):
        statement = (
            "insert into docs values ({0}, {0}); insert into memos values ({0}); "
            "select tieout.emit('order', '{0}', 'Paid', '1')"
        )
        tieout.wait_for(write(statement.format(number)), 30)
        highest = "select (select max(n) from docs), (select max(id) from memos), (select max(id) from seen)"
        assert p.target(highest) == [(number,) * 3]
    tieout.wait_for(write("truncate docs"), 30)
    assert p.target("select from docs") == []

    for statement in ("insert into docs values (1, -1)", "select tieout.emit('order', 'x', 'Paid', '1')"):
        with pytest.raises(tieout.Parked, match="tieout dlq list"):
            tieout.wait_for(write(statement), 30)
    with p.source.connect() as conn:
        with pytest.raises(tieout.TieoutError, match="has written nothing"):
            tieout.token(conn)
        conn.execute("insert into docs values (2, 2)")
        token = tieout.token(conn)
        with pytest.raises(tieout.Timeout, match="still open"):
            tieout.wait_for(token, 0.05)
        conn.rollback()
    with pytest.raises(tieout.TieoutError, match="rolled back"):
        tieout.wait_for(token)
    with p.target.connect() as conn, pytest.raises(tieout.TieoutError, match="no source in"):
        conn.execute("insert into seen values (0)")
        tieout.wait_for(tieout.token(conn))

    engine = sqlalchemy.create_engine(
        p.source.dsn.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool
    )
    with sqlalchemy.orm.Session(engine) as session, session.begin():
        session.execute(sqlalchemy.text("insert into docs values (3, 3)"))
        first = tieout.token(session)

    async def second():
        async with await psycopg.AsyncConnection.connect(p.source.dsn) as conn:
            await conn.execute("insert into docs values (4, 4)")
            return await tieout.token(conn)

    for token in (first, asyncio.run(second())):
        tieout.wait_for(token, 30)
    assert p.target("select id from docs order by id") == [(3,), (4,)]
