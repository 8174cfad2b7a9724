"""`tieout.emit` through each kind of connection."""

import asyncio
import contextlib
import dataclasses
import subprocess
import sys
import uuid
from decimal import Decimal

import msgspec
import psycopg
import pydantic
import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as async_orm

import tieout


@pytest.fixture
def emitted(p, direct):
    direct.setup()
    return lambda: p.source("select aggregateid, payload from tieout.outbox order by seq")


@pytest.fixture
def url(p):
    return p.source.dsn.replace("postgresql:", "postgresql+psycopg:")


def test_synchronous_connections_join_the_transaction_or_refuse(p, emitted, url):
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    scoped = orm.scoped_session(orm.sessionmaker(engine))
    kinds = {
        "psycopg": p.source.connect(),
        "connection": engine.connect(),
        "session": orm.Session(engine),
        "scoped": scoped,
    }
    for name, conn in kinds.items():
        with contextlib.closing(conn):
            tieout.emit(conn, "a", "rolled back", "T")
            conn.rollback()
            tieout.emit(conn, "a", name, "T")
            conn.commit()
    assert emitted() == [(name, "null") for name in kinds]

    alone = engine.execution_options(isolation_level="AUTOCOMMIT")
    for conn in (p.source.connect(autocommit=True), alone.connect(), orm.Session(alone)):
        with contextlib.closing(conn), pytest.raises(tieout.TieoutError, match="on its own"):
            tieout.emit(conn, "a", "alone", "T")
    with pytest.raises(tieout.TieoutError, match="cannot join a transaction through a Engine"):
        tieout.emit(engine, "a", "engine", "T")
    assert len(emitted()) == len(kinds)


def test_asynchronous_connections(p, emitted, url):
    async def main():
        engine = async_orm.create_async_engine(url, poolclass=sqlalchemy.NullPool)
        kinds = [
            await psycopg.AsyncConnection.connect(p.source.dsn),
            await engine.connect(),
            async_orm.AsyncSession(engine),
        ]
        for number, conn in enumerate(kinds):
            await tieout.emit(conn, "a", "rolled back", "T")
            await conn.rollback()
            assert isinstance(await tieout.emit(conn, "a", number, "T"), uuid.UUID)
            await conn.commit()
            await conn.close()
        async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as alone:
            with pytest.raises(tieout.TieoutError, match="on its own"):
                await tieout.emit(alone, "a", "alone", "T")

    asyncio.run(main())
    assert [key for key, _ in emitted()] == ["0", "1", "2"]


def test_django(p, emitted):
    server = p.source.server
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": p.name,
        "USER": "postgres",
        "PASSWORD": server._password,
        "HOST": "127.0.0.1",
        "PORT": server.port,
    }
    script = f"""
import django.conf, tieout
django.conf.settings.configure(DATABASES={{"default": {database}}})
from django.db import connection, transaction
for key in ("rolled back", "kept"):
    with transaction.atomic():
        tieout.emit(connection, "a", key, "T")
        transaction.set_rollback(key != "kept")
tieout.emit(connection, "a", "alone", "T")
"""
    assert "on its own" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert emitted() == [("kept", "null")]


def test_payloads_keep_decimals_and_a_retried_request_emits_once(p, emitted):
    amount = Decimal("0.123456789012345678901230")
    models = [
        dict,
        dataclasses.make_dataclass("A", ["amount"]),
        msgspec.defstruct("B", ["amount"]),
        pydantic.create_model("C", amount=(Decimal, ...)),
    ]
    own = uuid.uuid4()
    with p.source.connect() as conn:
        for model in models:
            tieout.emit(conn, "a", 1, "T", model(amount=amount))
        assert {tieout.emit(conn, "a", 2, "T", n, event_id=str(own)) for n in (1, 2)} == {own}
        assert len({tieout.emit(conn, "a", 3, "T", n, idempotency_key="request 7") for n in (1, 2)}) == 1
        for arguments, refusal in (
            ((1, "T", object()), "cannot be written as JSON"),
            ((1, "T", "x" * 900000), "limit is"),
            ((None, "T"), "needs a key"),
        ):
            with pytest.raises(tieout.TieoutError, match=refusal):
                tieout.emit(conn, "a", *arguments)
    assert emitted() == [*[("1", f'{{"amount":{amount}}}')] * 4, ("2", "1"), ("3", "1")]
