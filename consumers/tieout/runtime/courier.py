"""What the `courier` fixture gives a test of handlers."""

import contextlib
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID, uuid4

import msgspec
import psycopg
import pytest

from tieout import plan
from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.transaction import Transaction
from tieout.config import Config, DeadLetters, TargetSection
from tieout.handlers.app import App
from tieout.handlers.emit import encode
from tieout.handlers.loading import wired
from tieout.handlers.runner import applier_for
from tieout.model.messages import Event, RawEvent, Reply, Route, StoredRecord
from tieout.store import ddl, outbox, queue, state

_payload = msgspec.json.Decoder(float_hook=Decimal).decode


class Courier:
    """Delivers events through the real inbox and handler runner, inside a transaction that is rolled back."""

    def __init__(self, applier: Applier, app: App) -> None:
        self._applier, self._app = applier, app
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
        for *_, answer, _, _, route in outbox.uncommitted(self._applier.db):
            if route and route.get("command") == str(message.event_id):
                result, refusal = (
                    (None, _payload(answer)) if route.get("outcome") == "refused" else (_payload(answer), None)
                )
                return Reply(message.event_id, receiver, str(key), type, result, refusal)
        pytest.fail(f"No handler is for the receiver {receiver}.", pytrace=False)

    def queued(self, sink: str) -> list[tuple[str, Any]]:
        """The key and payload of each call that handlers have queued for a sink."""
        return [(key, _payload(payload)) for key, payload in queue.payloads(self._applier.db, sink)]

    def _apply(self, message: RawEvent, twice: bool) -> None:
        __tracebackhide__ = True
        batch, aggregate, type = Batch([message]), message.aggregate, message.type

        def work(tx: Transaction) -> None:
            tx.precautions.check_deferred = True  # nothing will commit, so check now what a commit would
            self._applier.write(tx, batch)
            for stream in tx.new_halts:
                state.lift(tx.db, stream)

        for _ in range(1 + twice):
            tx = self._applier.transact("repair", work)
            for cause in tx.new_halts.values():
                pytest.fail(f"The event would halt the aggregate {aggregate}: {cause}", pytrace=False)
            if message.kind == "event" and not self._app.handler_for(aggregate, type):
                pytest.fail(f"No handler takes {aggregate} {type}.", pytrace=False)
            for hold in tx.holds:
                pytest.fail(f"The event would be parked: {hold.traceback or hold.error}", pytrace=False)

    def emitted(self) -> list[Event[Any]]:
        """What has been emitted on `conn`, by handlers or by the test, in order."""
        rows = outbox.uncommitted(self._applier.db)
        return [
            Event(id, name, key, type, _payload(payload), at)
            for id, name, key, type, payload, at, kind, _ in rows
            if kind == "event"
        ]


@contextlib.contextmanager
def courier_for(app: App, dsn: str) -> Iterator[Courier]:
    config = Config(f"test{secrets.token_hex(4)}", target=TargetSection(dsn), dead_letters=DeadLetters(attempts=1))
    with applier_for(plan.decide(config), app := wired(app, config)) as applier, applier.db.transaction():
        state.migrate(applier.db)
        if not outbox.exists(applier.db):
            applier.db.conn.execute(ddl.script(config, "outbox.sql").encode())
        yield Courier(applier, app)
        raise psycopg.Rollback
