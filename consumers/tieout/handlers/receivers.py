"""Runs commands and answers them, hears replies, and keeps track of the commands that are owed one."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec

from tieout.config import Config
from tieout.handlers.emit import encode, new_id, traceparent
from tieout.handlers.handler import Handler
from tieout.handlers.runner import require_transaction
from tieout.model.errors import Refuse
from tieout.model.messages import Command, RawEvent, Reply, Route
from tieout.pg.connection import Connection
from tieout.pg.db import Database
from tieout.store import commands, outbox

_LONGEST_REFUSAL = 2000


class Receiver(Handler):
    """The reply commits with the handler's writes. A refusal commits without them."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(self._serve)
        self.name, self._handler = handler.name, handler

    def event(self, raw: RawEvent, json: bytes) -> tuple[RawEvent, Command[Any]]:
        return raw, Command(raw.event_id, raw.aggregate, raw.key, raw.type, self._handler.decoder()(json), raw.at)

    def _serve(self, pair: tuple[RawEvent, Command[Any]], tx: Connection) -> None:
        (raw, command), db = pair, tx.database
        step = raw.route.correlation  # a mediator that has had no answer asks again, under a new id
        if step and (known := commands.answer_to(db, step)):
            return reply(db, raw, known)
        tx.flush()
        db.run("savepoint command")  # the runner's own savepoint releases it
        try:
            payload = encode(self._handler.function(command, tx))
        except Refuse as refusal:
            db.roll_back_to("command")
            return reply(db, raw, encode(str(refusal)[:_LONGEST_REFUSAL] or "No reason was given"), refused=True)
        require_transaction(tx.pgconn.transaction_status)
        if step:
            commands.remember_answer(db, step, payload)
        return reply(db, raw, payload)


def reply(db: Database, command: RawEvent, payload: str, *, refused: bool = False) -> None:
    sender = command.route.reply_to or command.record.topic().removesuffix(".events")
    route = Route(sender, command.route.correlation, None, command.event_id, "refused" if refused else "done")
    parent = traceparent(command.aggregate, command.key, command.type, identity := new_id()) or command.traceparent
    outbox.add(
        db, [outbox.Outgoing(identity, "reply", command.aggregate, command.key, command.type, payload, parent, route)]
    )


class Listener(Handler):
    """A handler of the user's for replies."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(handler.function)

    def event(self, raw: RawEvent, json: bytes) -> Reply[Any]:
        refused = raw.route.outcome == "refused"
        payload, refusal = (None, refusal_in(json)) if refused else (self.decoder()(json), None)
        return Reply(raw.route.command or raw.event_id, raw.aggregate, raw.key, raw.type, payload, refusal)


def refusal_in(payload: bytes) -> str:
    try:
        return msgspec.json.decode(payload, type=str)
    except (msgspec.DecodeError, UnicodeDecodeError):  # someone else's receiver may give an object
        return payload.decode(errors="replace")[:_LONGEST_REFUSAL]


def tracker(config: Config) -> Callable[[list[RawEvent], Database], None]:
    """A process's steps are left out: it has deadlines of its own."""

    def track(messages: list[RawEvent], db: Database) -> None:
        rows: dict[Any, list[Any]] = {}
        for message in messages:
            route, facts = message.route, (message.aggregate, message.key, message.type, message.at)
            if route.correlation:
                continue
            if message.kind == "reply" and route.reply_to == config.name and route.command:
                rows.setdefault(route.command, [route.command, *facts, None, None])[6] = route.outcome
            elif (
                message.kind == "command"
                and message.record.topic() == config.events_topic
                and route.reply_to in (None, config.name)
            ):
                deadline = message.at + timedelta(seconds=max(0, min(route.timeout or 300, 1e9)))
                rows.setdefault(message.event_id, [message.event_id, *facts, None, None])[5] = deadline
        if rows:
            commands.track(db, list(rows.values()))

    return track
