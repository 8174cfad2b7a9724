"""A pytest plugin for testing handlers on a real database, without Kafka.

pytest loads this file in every project that has tieout installed, so the rest of tieout is imported only on use.
"""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from uuid import UUID, uuid4

import msgspec
import pytest

from tieout.handlers.app import App
from tieout.handlers.emit import encode
from tieout.model.messages import Event, RawEvent, Reply, Route, StoredRecord

if TYPE_CHECKING:
    import psycopg

    from tieout.apply.applier import Applier
    from tieout.apply.transaction import Transaction

_payload = msgspec.json.Decoder(float_hook=Decimal).decode


class Courier:
    """Delivers events through the real inbox and handler runner, inside a transaction that is rolled back."""

    def __init__(self, applier: "Applier") -> None:
        self._applier = applier
        self.conn: psycopg.Connection[Any] = applier.db.conn

    def deliver(
        self,
        aggregate: str,
        key: object,
        type: str,
        payload: object = None,
        *,
        twice: bool = False,
        event_id: UUID | None = None,
    ) -> UUID:
        """Fails the test if the event would be parked, would halt its aggregate, or has no handler."""
        __tracebackhide__ = True
        message = RawEvent(
            event_id or uuid4(), aggregate, str(key), type, encode(payload).encode(), datetime.now(UTC), None, None
        )
        self._apply(message, twice)
        return message.event_id

    def send(self, receiver: str, key: object, type: str, payload: object = None) -> Reply[Any]:
        """Run a command, and return its reply."""
        __tracebackhide__ = True
        message = RawEvent(uuid4(), receiver, str(key), type, encode(payload).encode(), datetime.now(UTC), None, None)
        message.kind, message.route, message.record = "command", Route("test"), StoredRecord("", None, None)
        self._apply(message, False)
        replies = (
            "select payload, nullif(route, '')::json ->> 'outcome' from tieout.outbox "
            "where nullif(route, '')::json ->> 'command' = $1"
        )
        for answer, outcome in self._applier.db.rows(
            f"{replies} and xid = pg_current_xact_id()::text::bigint", str(message.event_id)
        ):
            result, refusal = (None, _payload(answer)) if outcome == "refused" else (_payload(answer), None)
            return Reply(message.event_id, receiver, str(key), type, result, refusal)
        pytest.fail(f"No handler is for the receiver {receiver}.", pytrace=False)

    def queued(self, sink: str) -> list[tuple[str, Any]]:
        """The key and payload of each call that handlers have queued for a sink."""
        rows = self._applier.db.rows("select key, payload from @.queue where sink = $1 order by id", sink)
        return [(key, _payload(payload)) for key, payload in rows]

    def _apply(self, message: RawEvent, twice: bool) -> None:
        from tieout.apply.batch import Batch

        __tracebackhide__ = True
        batch, aggregate, type = Batch([message]), message.aggregate, message.type

        def work(tx: "Transaction") -> None:
            tx.suspicion.deferred = True  # nothing will commit, so check now what a commit would
            self._applier.write(tx, batch)
            self.conn.execute(self._applier.db.text("delete from @.halts"))

        for _ in range(1 + twice):
            tx = self._applier.transact("repair", work)
            for cause in tx.new_halts.values():
                pytest.fail(f"The event would halt the aggregate {aggregate}: {cause}", pytrace=False)
            if message.kind == "event" and not self._applier.app.handler_for(aggregate, type):
                pytest.fail(f"No handler takes {aggregate} {type}.", pytrace=False)
            for hold in tx.holds:
                pytest.fail(f"The event would be parked: {hold.traceback or hold.error}", pytrace=False)

    def emitted(self) -> list[Event[Any]]:
        """What has been emitted on `conn`, by handlers or by the test, in order."""
        rows = self._applier.db.rows(
            """select id, aggregatetype, aggregateid, type, coalesce(payload, 'null'), created_at from tieout.outbox
               where xid = pg_current_xact_id()::text::bigint and kind = 'event' order by seq"""
        )
        return [
            Event(id, aggregate, key, type, _payload(payload), at) for id, aggregate, key, type, payload, at in rows
        ]


@contextlib.contextmanager
def _courier(app: App, dsn: str) -> Iterator[Courier]:
    import psycopg

    from tieout.apply.applier import Applier
    from tieout.config import Config, DeadLetters, Target
    from tieout.runtime.handlers import wired
    from tieout.store import ddl, state

    config = Config(f"test{secrets.token_hex(4)}", target=Target(dsn), dead_letters=DeadLetters(attempts=1))
    with Applier(config, wired(app, config)) as applier, applier.db.transaction():
        state.migrate(applier.db)
        if not applier.db.value("select to_regclass('tieout.outbox')"):
            applier.db.conn.execute(ddl.script(config, "outbox.sql").encode())
        yield Courier(applier)
        raise psycopg.Rollback


@pytest.fixture
def courier() -> Iterator[Callable[..., Courier]]:
    """`courier(app)` uses the database in $TIEOUT_TEST_DSN, and `courier(app, dsn)` another."""
    with contextlib.ExitStack() as stack:

        def make(app: App, dsn: str | None = None) -> Courier:
            if not (dsn := dsn or os.environ.get("TIEOUT_TEST_DSN")):
                pytest.fail("Which database? Set TIEOUT_TEST_DSN, or call courier(app, dsn).", pytrace=False)
            return stack.enter_context(_courier(app, dsn))

        yield make
