"""The two writers of a two-way table whose source is polled, and is written through a sink."""

import threading

import msgspec

from tieout.apply.images import Prepared
from tieout.model.messages import Change, Key
from tieout.model.retry import wait_until
from tieout.model.tables import Table
from tieout.pg.db import Database
from tieout.pipeline import fence
from tieout.pipeline.direction import Direction
from tieout.store import beats, conflicts, queue, registry
from tieout.store.ledger import Entry
from tieout.twoway import pushes
from tieout.twoway.writers import TwoWayWriter

_PUSH_SECONDS = 120


class PolledSideWriter(TwoWayWriter):
    """From the polled side into the target."""

    @classmethod
    def await_writes_to_source(
        cls, direction: Direction, table: Table, target: Database, stop: threading.Event
    ) -> None:
        if direction.back:
            with direction.back.connected() as (back_source, back_target):
                fence.wait(direction.back, back_target, beats.fence(back_source), stop)
            wait_until(
                lambda: stop.is_set() or not queue.is_flowing(target, [table.settings.sink or ""]), _PUSH_SECONDS
            )

    def _find_edits(self, fresh: dict[Key, list[Change]], entries: dict[Key, Entry]) -> None:
        pushes.infer_edits(self.tx.db, self._table, fresh, {key: entry[2] for key, entry in entries.items()})

    def _examine(self, changes: list[Change]) -> None:
        super()._examine(changes)
        if self.tx.mode == "repair":  # the target's own fields are mended by sending them again
            self._restate.update(change.key for change in changes)


class PushWriter(TwoWayWriter):
    """The way back. It has no replica, and queues calls for the other direction's sink."""

    def _there(self) -> Database:
        return self.tx.db.beside(self._partner.state_schema)

    def truncate(self, truncate: Change) -> None:
        if self._table.settings.makes_rows:
            registry.mark_unverified(self._there(), self._table.name_across, "it was truncated", cause_known=True)
        super().truncate(truncate)

    def _project(self, prepared: Prepared, changes: list[Change]) -> list[Change]:
        return self._isolate(changes, lambda part: pushes.push(self._there(), self._table, part, self._fresh))

    def _examine_rows(
        self, latest: dict[Key, Change], entries: dict[Key, Entry], fresh: dict[Key, list[Change]]
    ) -> None:
        """There are no rows to look at."""

    def _owners_rows(self, keys: list[Key]) -> list[dict[str, str | None] | None]:
        """As they were last polled."""
        entries = registry.require(self._there(), self._table.name_across).ledger.entries(self._there(), keys)
        return [msgspec.json.decode(image or "null") for _, _, image in entries]


def forget_pushes(direction: Direction, target: Database, stop: threading.Event) -> None:
    """A value that was sent, and that a later poll has not shown, never will be. It must not excuse a real conflict."""
    if sent := conflicts.long_sent(target):
        fence.catch_up(
            direction, target, target, [r for r in registry.read(target).values() if r.spec.settings.sink], stop
        )
        conflicts.settle(target, sent)
