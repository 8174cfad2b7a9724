"""Moves processes, in the transaction that claims the news and sends the next command.

Timeouts and an operator's orders go through the outbox as replies, so that every move is made here.
"""

import threading
from collections.abc import Iterable
from typing import Literal

import msgspec

from tieout.handlers import receivers
from tieout.handlers.app import Process
from tieout.handlers.emit import encode, new_id, process_receiver, traceparent
from tieout.handlers.handler import RawHandler
from tieout.handlers.machine import Machine, correlation, plan_of, run_of, split
from tieout.model.errors import BadMessage
from tieout.model.messages import RawEvent, Route
from tieout.pg.connection import Connection
from tieout.pg.db import Database
from tieout.pipeline import fence
from tieout.pipeline.direction import Direction
from tieout.store import beats, outbox, processes
from tieout.store.processes import ENDED, Instance

_TIMEOUTS_PER_TRANSACTION = 1000


class Mediator:
    def __init__(self, pipeline: str, declared: dict[str, Process]) -> None:
        self._pipeline, self._declared = pipeline, declared
        self.replies = RawHandler(self.move, batch=True)

    def starter(self, process: Process) -> RawHandler:
        def start(message: RawEvent, tx: Connection) -> None:
            if processes.lock(tx.database, [message.event_id]):  # `tieout rerun` hands us old events again
                return
            parent = traceparent(process.name, message.key, "start", message.event_id) or message.traceparent
            input = msgspec.json.decode(message.payload, type=msgspec.Raw)
            one = Instance(message.event_id, process.name, message.key, plan_of(process), input, parent)
            machine = Machine(one, process, self._pipeline)
            machine.advance()
            self._save([machine], tx)
            if message.kind == "command":
                receivers.reply(tx.database, message, encode(message.event_id))

        return RawHandler(start)

    def move(self, replies: list[RawEvent], tx: Connection) -> None:
        ids = [split(reply.route.correlation or "")[0] for reply in replies]
        found = processes.lock(tx.database, ids)
        machines = {id: Machine(one, self._declared.get(one.name), self._pipeline) for id, one in found.items()}
        for id, reply in zip(ids, replies, strict=True):
            if machine := machines.get(id):
                machine.one.traceparent = reply.traceparent or machine.one.traceparent
                machine.hear(reply.route, reply.payload)
            elif reply.route.outcome == "done":
                raise BadMessage("A step has succeeded whose process is not here. Compensate it by hand")
        self._save(list(machines.values()), tx)

    def _save(self, machines: list[Machine], tx: Connection) -> None:
        for one in (machine.one for machine in machines):
            if one.state in ENDED and not one.has_ended:
                one.has_ended = True
                if (declared := self._declared.get(one.name)) and declared.ending:
                    declared.ending.function(run_of(one), tx)
        processes.save(tx.database, [machine.one for machine in machines])
        outbox.add(tx.database, [command for machine in machines for command in machine.commands])


def tell(
    db: Database,
    pipeline: str,
    instances: Iterable[Instance],
    news: Literal["timeout", "retry", "cancel"],
    who: str = "",
) -> None:
    """It takes the awaited receiver's name, so that it waits behind a reply from there that is parked."""
    messages = []
    for one in instances:
        sent = one.awaited or one.unanswered
        step = correlation(one.id, sent.step if sent else "", bool(sent and sent.undo))
        route = Route(
            pipeline,
            step,
            None,
            sent.id if sent else None,
            "abandon" if news == "cancel" and one.state == "stuck" and one.failure else news,
        )
        receiver = (sent and sent.receiver) or process_receiver(one.name)
        messages.append(
            outbox.Outgoing(new_id(), "reply", receiver, one.key, news, encode(who), one.traceparent, route)
        )
    outbox.add(db, messages)


def fire_timeouts(direction: Direction, stop: threading.Event, source: Database, target: Database) -> None:
    """An answer that is in Kafka is not late, however far behind we are. So catch up first."""
    config = direction.config
    if moment := processes.overdue_now(target):
        ends = fence.ends_of(config, config.subscribed_topics)
        fence.wait(direction, target, beats.fence(source), stop, ends=ends, expect_consumer=True)
        while not stop.is_set():
            with target.transaction():
                tell(
                    target,
                    config.name,
                    overdue := processes.take_overdue(target, moment, _TIMEOUTS_PER_TRANSACTION),
                    "timeout",
                )
            if not overdue:
                return
