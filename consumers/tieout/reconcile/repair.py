"""Repairs diverged rows through the one write path, and records each as it was."""

from collections.abc import Sequence
from contextlib import closing

from tieout.apply import failures
from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.transaction import Transaction
from tieout.capture.sql import rows as postgres
from tieout.model.messages import Change, key_text
from tieout.model.tables import Table
from tieout.reconcile.confirm import Diverged, differ
from tieout.reconcile.sides import Side
from tieout.store import repairs
from tieout.store.ledger import REPAIRED
from tieout.store.registry import Replica


class Repairer:
    def __init__(self, applier: Applier, replica: Replica, sides: tuple[Side, Side], run: int, table: Table) -> None:
        """`table` is where the source's rows are to be read, which may be a staged copy."""
        self._table = table
        self._applier, self._replica, self._run = applier, replica, run
        self._source, self._target = sides
        self.repaired = 0
        self.overtaken = 0  # keys that changed again first, and were left to the stream
        self.failure: str | None = None

    def repair(self, diverged: list[Diverged]) -> None:
        name = self._replica.name
        diverged = [one for one in diverged if not one.is_flawed]
        gone = [
            (one, Change(1, "change", name, one.candidate.key, one.stamp, REPAIRED))
            for one in diverged
            if one.kind == "extra"
        ]
        self._write(gone)
        present = [one for one in diverged if one.kind != "extra"]
        # Only a row that is still the one compared may take the stamp that was read with it.
        wanted = [(one.candidate.key, one.candidate.source.xmin) for one in present if one.candidate.source]
        self.overtaken += len(present)
        with closing(postgres.fetch(self._source.db, self._table, wanted, self._source.xmin)) as chunks:
            for chunk in chunks:
                self.overtaken -= len(chunk)
                pairs = [(present[change.version], change) for change in chunk]
                for one, change in pairs:
                    change.version, change.event_id = one.stamp, REPAIRED
                self._write(pairs)

    def _write(self, pairs: list[tuple[Diverged, Change]]) -> None:
        if not pairs:
            return
        name, ledger = self._replica.name, self._replica.ledger
        overtaken = repaired = 0

        def work(tx: Transaction) -> None:
            nonlocal overtaken, repaired
            self._applier.lock(tx, [name], [name])
            keys = [change.key for _, change in pairs]
            still, overtaken, repaired, twins = {}, 0, 0, 0
            for (one, change), seen, version in zip(
                pairs, self._target.look(keys, tx.db, "for update"), ledger.versions(tx.db, keys), strict=True
            ):
                if version != one.version or one.stamp < tx.floors[name]:
                    overtaken += 1
                elif seen == one.candidate.target:
                    twins += change.key in still  # the replica spells its key another way, so it was found twice
                    still[change.key] = (one, change)
                else:
                    self._fail(change.key, "something else has just written to it. Run it again")
            if still:
                kinds, stamps = zip(*((one.kind, one.stamp) for one, _ in still.values()), strict=True)
                begun = repairs.begin(tx.db, self._replica, self._run, list(still), kinds, stamps)
                ids = dict(zip(still, begun, strict=True))
                self._applier.write(tx, Batch([change for _, change in still.values()]))
                refused = [hold.message.key for hold in tx.holds if isinstance(hold.message, Change)]
                for key in refused:
                    ledger.put_back(tx.db, key, still[key][0].version)
                failed = [ids.pop(key) for key in refused]
                repairs.finish(tx.db, self._replica, list(ids.values()), failed)
                present = {key: one.kind != "extra" for key, (one, _) in still.items()}
                self._applier.direction.capture_of(self._table.settings).note_repairs(tx.db, self._replica, present)
                repaired = self._verify(tx, [one for one, _ in still.values()])
                repaired += twins * (repaired == len(still))

        self._applier.transact("repair", work)
        self.overtaken += overtaken
        self.repaired += repaired

    def _verify(self, tx: Transaction, written: list[Diverged]) -> int:
        """How many of the rows now are what the source had."""
        for hold in tx.holds:
            self._fail([hold.message.ordering_key], failures.why(hold))
        if self._table.settings.sink:  # the target's own fields are now on their way, and the next run checks them
            return len(written) - len(tx.holds)
        now = self._target.look([one.candidate.key for one in written], tx.db)
        wrong = [one for one, seen in zip(written, now, strict=True) if differ(one.candidate.source, seen)]
        for one in wrong:
            self._fail(
                one.candidate.key,
                "it still differs once written. Look for a trigger on the replica, or check the mapping",
            )
        return len(written) - len(wrong)

    def _fail(self, key: Sequence[str], why: str) -> None:
        self.failure = self.failure or f"Key {key_text(key)} cannot be repaired: {why}."
