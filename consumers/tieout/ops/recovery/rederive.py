"""Does again, from what the target has kept, what a wrong mapping or handler did wrongly. The source is not touched."""

import logging
import time
from datetime import datetime

from msgspec import Struct, field

from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.transaction import Transaction
from tieout.handlers.app import App
from tieout.handlers.runner import HandlerRunner, applier_for
from tieout.model.errors import ConfigError, TieoutError
from tieout.model.messages import Change, RawEvent, aggregate_stream, table_stream
from tieout.pipeline.direction import Direction
from tieout.store import archive, inbox, registry, state
from tieout.store.held import Hold

log = logging.getLogger(__name__)

_ROWS = 5000
_BYTES = 6_000_000
_SHOWN = 10


class Redone(Struct):
    done: int = 0
    failed: int = 0
    failures: list[str] = field(default_factory=list)  # the first few

    def add(self, offered: int, holds: list[Hold]) -> None:
        self.done += offered - len(holds)
        self.failed += len(holds)
        self.failures += [
            f"{hold.message.ordering_key}: {hold.error or hold.cause}" for hold in holds[: _SHOWN - len(self.failures)]
        ]


def rederive(direction: Direction, name: str) -> Redone:
    """Project every image of the ledger again. Each page has the table to itself, so the stream runs in between."""
    if direction.config.kafka is None:
        raise ConfigError("With no stream, the ledger has no images to rebuild from. Use: tieout reconcile --repair")
    result, after, reported = Redone(), None, time.monotonic()
    with Applier(direction) as applier:
        state.read(applier.db)
        if registry.require_applying(applier.db, name).spec.settings.owners:
            raise ConfigError(
                f"Both sides write {name}, so its ledger has stale fields. Use: tieout reconcile --repair"
            )
        page: list[Change] = []

        def work(tx: Transaction) -> None:
            applier.lock(tx, [name], [name])
            replica = applier.replicas[name]
            page[:] = replica.ledger.page(tx.db, name, after, _ROWS, _BYTES)
            for entry in page:
                entry.partial = True  # whatever columns it had when it was made
            applier.writer(tx, name).reproject(page)

        while True:
            tx = applier.transact("repair", work)
            if cause := tx.halts.get(table_stream(name)):
                raise TieoutError(f"The table {name} is halted. {cause}")
            if not page:
                return result
            result.add(len(page), tx.holds)
            after = page[-1].key
            if time.monotonic() - reported > 2:
                reported = time.monotonic()
                log.info("Rederiving %s: %s keys", name, f"{result.done:,}")


def rerun(
    direction: Direction, app: App, aggregate: str, type: str | None, since: datetime, until: datetime, *, dry_run: bool
) -> Redone:
    """Run the handlers again on kept events. Events that are held are left to `tieout dlq`."""
    result, after = Redone(), 0
    with applier_for(direction, app) as applier:
        state.read(applier.db)
        if not archive.has_any(applier.db):
            raise ConfigError("No messages have been kept. Set messages = true in [keep] to keep those to come.")
        events: list[RawEvent] = []

        def work(tx: Transaction) -> None:
            applier.lock(tx, [], [])
            inbox.forget(tx.db, [event.event_id for event in events])
            tx.any_held = False
            HandlerRunner(tx, app, direction.config).run(events)

        while True:
            after, records = archive.page(applier.db, aggregate_stream(aggregate), since, until, after)
            if not records:
                return result
            events[:] = [
                e
                for e in Batch(applier.decode(records)).events
                if type in (None, e.type) and app.handler_for(e.aggregate, e.type)
            ]
            result.add(len(events), [] if dry_run or not events else applier.transact("repair", work).holds)
