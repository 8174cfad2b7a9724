"""Does again, from what the target has kept, what a wrong mapping or handler did wrongly. The source is not touched."""

from datetime import datetime

from msgspec import Struct, field

from tieout.apply import reproject
from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.transaction import Transaction
from tieout.handlers.app import App
from tieout.handlers.runner import HandlerRunner, applier_for
from tieout.model.errors import ConfigError
from tieout.model.messages import RawEvent, aggregate_stream, key_text
from tieout.pg.db import target_of
from tieout.pipeline.direction import Direction
from tieout.reconcile import replica_watch
from tieout.store import archive, inbox, registry, state, touches
from tieout.store.held import Hold

_SHOWN = 10


class Redone(Struct):
    done: int = 0
    failed: int = 0
    failures: list[str] = field(default_factory=list)  # the first few
    unknown: list[str] = field(default_factory=list)  # keys that someone else wrote, and that the ledger lacks

    def add(self, offered: int, holds: list[Hold]) -> None:
        self.done += offered - len(holds)
        self.failed += len(holds)
        self.failures += [
            f"{hold.message.ordering_key}: {hold.error or hold.cause}" for hold in holds[: _SHOWN - len(self.failures)]
        ]


def rederive(direction: Direction, name: str) -> Redone:
    """Project every image of the ledger again."""
    if direction.config.kafka is None:
        raise ConfigError("With no stream, the ledger has no images to rebuild from. Use: tieout reconcile --repair")
    result = Redone()
    with Applier(direction) as applier:
        state.read(db := applier.db)
        if (replica := registry.require_applying(db, name)).spec.settings.owners:
            raise ConfigError(
                f"Both sides write {name}, so its ledger has stale fields. Use: tieout reconcile --repair"
            )
        with target_of(direction.config) as target:
            replica_watch.look(target)
        seen = touches.see(db, replica)
        for offered, holds in reproject.pages(applier, name):
            result.add(offered, holds)
        if not (replica.spec.has_source or result.failed):  # with a source, a comparison settles them
            keys = list(seen.by_key)
            known = zip(keys, replica.ledger.versions(db, keys), strict=True)
            result.unknown = [key_text(key) for key, version in known if version is None]
            with db.transaction():
                touches.forget(db, replica.id, seen.ids)
    return result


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
