"""Calls a sink for what handlers have queued: after the commit, one call at a time for each key, until it has worked.

One dispatcher owns the connection. A call leaves the queue before its key's next one is made, so after a crash only
the last call of a key can come again.
"""

import contextlib
import logging
import queue as channels
import random
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator

from tieout.apply.failures import dead_letter
from tieout.config import Config
from tieout.handlers.app import App, Sink
from tieout.handlers.emit import encode
from tieout.handlers.handler import RawHandler
from tieout.kafka.records import decode
from tieout.model.errors import BadMessage, Drift, Outage
from tieout.model.messages import Call, RawEvent, Route, event_record
from tieout.model.retry import is_outage
from tieout.pg.connection import Connection
from tieout.pg.db import Database
from tieout.store import held, queue
from tieout.store.queue import Queued
from tieout.telemetry import metrics
from tieout.telemetry.traces import Tracer

log = logging.getLogger(__name__)

_AWAY = (408, 425, 429, 502, 503, 504)
_FIRST_REST, _LONGEST_REST = 0.2, 60
_IDLE = 0.05
_MOST_HUNG = 100  # No new call starts while more threads than this have yet to come back.

Results = channels.SimpleQueue[tuple[str, threading.Thread, BaseException | None]]


def wire(app: App) -> None:
    def requeue(call: RawEvent, tx: Connection) -> None:
        place, payload = int(call.route.correlation or 0), call.payload.decode()
        queue.add_one(tx.database, call.aggregate, call.key, call.event_id, payload, call.traceparent, place)

    handler = RawHandler(requeue)
    app.routers["call"] = lambda call: handler if call.record.offset() < 0 else None  # only our own dead letters


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def is_away(error: BaseException) -> bool:
    """Whether the other side is to blame and not the call: it cannot be reached, or says that it is busy."""
    import httpx  # it is slow to load

    unreached = (ConnectionError, TimeoutError, socket.gaierror)
    by_httpx = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int):
            return status in _AWAY
        if isinstance(cause, (*unreached, *by_httpx)) or is_outage(cause):
            return True
    return False


class Dispatcher:
    def __init__(self, config: Config, sink: Sink, tracer: Tracer, stop: threading.Event) -> None:
        self._config, self._sink, self._tracer, self._stop = config, sink, tracer, stop
        self._stream = f"sink {sink.name}"
        self._hung: list[threading.Thread] = []
        self._complaint: str | None = None

    def run(self, db: Database) -> None:
        """Until we are stopped and the calls that are under way have ended."""
        running: dict[str, tuple[threading.Thread, float]] = {}
        try:
            self._dispatch(db, running)
        finally:  # or, once the database is back, they could be overtaken
            for thread, deadline in running.values():
                thread.join(max(0, deadline - time.monotonic()))

    def _dispatch(self, db: Database, running: dict[str, tuple[threading.Thread, float]]) -> None:
        lines: dict[str, deque[Queued]] = {}
        results: Results = channels.SimpleQueue()
        look_at = 0.0
        while running or not self._stop.is_set():
            if len(lines) < self._sink.threads and (began := time.monotonic()) >= look_at:
                for call in (calls := queue.due(db, self._sink.name, list(lines))):
                    lines.setdefault(call.key, deque()).append(call)
                # Many calls may wait behind a dead letter, and looking past them must not keep the database busy.
                look_at = 0 if calls else began + max(_IDLE, 10 * (time.monotonic() - began))
            self._hung = [thread for thread in self._hung if thread.is_alive()]
            for key, line in lines.items():
                if len(running) >= self._sink.threads or self._stop.is_set() or len(self._hung) > _MOST_HUNG:
                    break
                if key not in running:
                    thread = threading.Thread(target=self._call, args=(line[0], results), name="sink", daemon=True)
                    running[key] = (thread, time.monotonic() + self._sink.timeout)
                    thread.start()
            done = []
            for key, error in self._ended(running, results):
                if error is not None:
                    self._fail(db, lines.pop(key)[0], error)
                    continue
                done.append(lines[key].popleft().id)
                if not lines[key]:
                    del lines[key]
                    look_at = 0
            if done:
                queue.remove(db, done)
                metrics.count_messages({(self._stream, "applied"): len(done)})

    def _ended(
        self,
        running: dict[str, tuple[threading.Thread, float]],
        results: Results,
    ) -> Iterator[tuple[str, BaseException | None]]:
        with contextlib.suppress(channels.Empty):
            wait = _IDLE
            while True:
                key, thread, error = results.get(timeout=wait)
                wait = 0
                if key in running and running[key][0] is thread:  # otherwise it had timed out
                    del running[key]
                    yield key, error
        for key in [key for key, (_, deadline) in running.items() if deadline < time.monotonic()]:
            self._hung.append(running.pop(key)[0])
            yield key, Outage(f"It did not return within {self._sink.timeout:g} s")

    def _call(self, call: Queued, results: Results) -> None:
        failure, handler = None, self._sink.handler
        try:
            payload = handler.decoder()(call.payload.encode())
            with self._tracer.calling(self._sink.name, call.key, call.traceparent):
                handler.function(Call(str(call.call_id), call.key, payload, call.attempts + 1))
        except BaseException as error:
            failure = error
        results.put((call.key, threading.current_thread(), failure))

    def _fail(self, db: Database, call: Queued, error: BaseException) -> None:
        route = encode(Route(correlation=str(call.id)))
        facts = (call.call_id, 1, "call", call.sink, "", call.id, call.queued_at.isoformat(), call.traceparent, route)
        record = event_record(
            self._config.events_topic, call.key, call.payload.encode(), [f if f is None else str(f) for f in facts]
        )
        letter = dead_letter(decode([record])[0], error, self._sink.handler.name)
        call.attempts += 1
        call.failures += not is_away(error)
        if call.failures < self._sink.attempts and not isinstance(error, BadMessage | Drift):
            rest = min(_LONGEST_REST, _FIRST_REST * 2 ** min(call.attempts - 1, 20))
            queue.put_off(db, call, rest * random.uniform(0.75, 1), letter.cause)
            if self._complaint != letter.cause:
                self._complaint = letter.cause
                log.warning("The sink %s will be called again: %s", call.sink, letter.cause)
            return
        letter.claimed = letter.ordered = True
        letter.trace_id = call.traceparent and call.traceparent[3:35]
        with db.transaction():
            queue.remove(db, [call.id])
            held.add(db, [letter])
        metrics.count_messages({(self._stream, "parked"): 1})
        log.error("Parked a call to the sink %s, key %r: %s", call.sink, call.key, letter.cause)
