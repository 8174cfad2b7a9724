"""Which transactions had committed at one moment."""

import msgspec

from tieout.pg.db import Database


class Snapshot(msgspec.Struct):
    text: str

    @property
    def xmin(self) -> int:
        """All transactions below this one had ended."""
        return int(self.text.split(":")[0])

    @property
    def xmax(self) -> int:
        return int(self.text.split(":")[1])


def take_snapshot(db: Database) -> Snapshot:
    return Snapshot(db.value("select pg_current_snapshot()::text"))
