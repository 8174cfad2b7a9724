"""Each table's last fingerprint, on each side."""

from typing import Literal

from tieout.pg.db import Database
from tieout.pg.fingerprints import Fingerprint

Side = Literal["source", "replica"]


def read(db: Database, side: Side) -> dict[int, Fingerprint]:
    """By the table's id."""
    rows = db.rows("select table_id, files, definitions from @.fingerprints where side = $1", side)
    return {table_id: Fingerprint(*parts) for table_id, *parts in rows}


def save(db: Database, table_id: int, side: Side, seen: Fingerprint) -> None:
    db.run(
        """insert into @.fingerprints values ($1, $2, $3, $4)
           on conflict (table_id, side) do update set files = $3, definitions = $4""",
        *(table_id, side, seen.files, seen.definitions),
    )
