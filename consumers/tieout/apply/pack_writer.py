"""The writer of a table that is captured by triggers. Where all is well, PostgreSQL opens its packs, and not Python."""

from collections.abc import Sequence

from tieout.apply.packed import Packed
from tieout.apply.writer import ReplicaWriter
from tieout.model.errors import BadMessage
from tieout.model.messages import Change, Pack
from tieout.store.ledger import Guard
from tieout.store.registry import Replica


class PackWriter(ReplicaWriter):
    @classmethod
    def prepare_packs(cls, replica: Replica, packs: Sequence[Pack]) -> Packed | None:
        table = replica.spec
        if not replica.has_layout or replica.load_run is not None or table.settings.enums:
            return None
        if {pack.columns for pack in packs} != {tuple(table.source.names)}:
            return None
        try:
            return Packed(replica, packs)
        except ValueError:
            return None

    def apply_packs(self, packed: Packed) -> bool:
        tx = self.tx

        def attempt(_: list[Change]) -> None:
            if self.replica.ledger.merge(tx.db, packed.claim, Guard.NEWER) < packed.keys:
                raise BadMessage("Some of the changes are not news")
            self.projection.write(tx.db, packed.rows)
            tx.check_deferred()

        if self.stream in tx.halts or packed.lowest < tx.floors[self.replica.name] or self._try(attempt, []):
            return False
        tx.policy.succeeded(self.stream, packed.offered)
        tx.count(self.stream, "applied", packed.keys)
        tx.count(self.stream, "stale", packed.offered - packed.keys)
        return True
