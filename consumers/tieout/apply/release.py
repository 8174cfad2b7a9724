"""Applies held messages once nothing stands in their way."""

import math
import time

from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.transaction import Transaction
from tieout.model.messages import table_stream
from tieout.store import held, registry
from tieout.store.held import HeldState
from tieout.telemetry.traces import Tracer

LOCK = "release"  # one releaser at a time keeps each key's order
_ROWS = 2000
_BYTES = 6_000_000
_BLOCKED_SECONDS = 60


class Releaser:
    def __init__(self, applier: Applier, tracer: Tracer, *, replaying: bool = False) -> None:
        """What a person replays may fail again freely. Anything else is failing for the first time."""
        self._replaying = replaying
        self._applier = applier
        self._tracer = tracer
        self._after = 0
        self._due_at = 0.0

    def due(self) -> bool:
        return time.monotonic() >= self._due_at

    def sweep(self, seconds: float = math.inf) -> None:
        """Go on through the held messages, in the order they were held, for about this long."""
        began = time.monotonic()
        self._due_at = began + 0.5
        if seconds == math.inf:
            self._after = 0
        if not held.any_in_line(self._applier.db):
            return
        while time.monotonic() - began < seconds:
            searched = time.monotonic()
            if not self._release_next():
                self._after = 0
                # Many messages may wait behind a dead letter for days; looking at them must not take the writer's time.
                self._due_at = max(self._due_at, searched + 20 * (time.monotonic() - searched))
                return
        self._due_at = 0

    def _release_next(self) -> bool:
        last = None

        def work(tx: Transaction) -> None:
            nonlocal last
            if not tx.db.try_lock(LOCK):
                return
            tx.may_halt = not self._replaying
            fate: HeldState = "dead" if self._applier.config.owner else "halted"
            for stream, cause in [] if self._after else held.give_up_on_blocked(tx.db, _BLOCKED_SECONDS, fate):
                if fate == "halted":
                    remedy = "Mend the replica and restart, or set `owner` to park it."
                    tx.halt(stream, f"A change stays blocked, {cause}. {remedy}", retried=True)
            if records := held.take_releasable(tx.db, self._after, _ROWS, _BYTES):
                batch = Batch(self._applier.decode(records))
                tx.trace = self._tracer.batch(batch.messages)
                self._applier.write(tx, batch)
                edited = held.finish_release(tx.db, records)
                for name in batch.tables:
                    if table_stream(name) in edited:
                        registry.mark_unverified(tx.db, name, "an edited change was replayed")
                    elif self._replaying:
                        registry.compare_again(tx.db, name, "a change was replayed")
                last = records[-1].held.id

        tx = self._applier.transact("release", work)
        tx.trace.end()
        self._after = last or 0
        return last is not None
