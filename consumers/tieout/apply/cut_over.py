"""The writer of a table whose master is now the target."""

from tieout.apply.images import Prepared
from tieout.apply.writer import ReplicaWriter
from tieout.model.errors import TieoutError
from tieout.model.messages import Change

_CUT_OVER = "The source wrote this after the table was cut over. Stop that writer, and carry the change over by hand"


class CutOverWriter(ReplicaWriter):
    """What the source still writes is kept for a person to see, and is not applied."""

    def truncate(self, truncate: Change) -> None:
        self.apply([truncate], None)

    def apply(self, changes: list[Change], prepared: Prepared | None) -> None:
        tx, replica = self.tx, self.replica
        keyed = [change for change in changes if len(change.key) == len(replica.key_types)]
        known = dict(zip(map(id, keyed), replica.ledger.versions(tx.db, [c.key for c in keyed]), strict=True))
        news = [change for change in changes if change.version > max(replica.floor, known.get(id(change)) or 0)]
        tx.hold(changes if tx.mode == "repair" else news, "dead", _CUT_OVER)
        changes.clear()  # so that no handler gets them

    def reproject(self, entries: list[Change]) -> None:
        raise TieoutError(f"{self.replica.name} has just been cut over, so nothing more is written to it.")
