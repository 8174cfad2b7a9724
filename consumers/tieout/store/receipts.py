"""The large packs that the target has lately taken. They spare the audit a look at each of their rows."""

from collections.abc import Sequence

from tieout.model.messages import Pack
from tieout.pg.arrays import arrays
from tieout.pg.db import Database

FEWEST_ROWS = 8


def add(db: Database, packs: Sequence[Pack]) -> None:
    db.run(
        "insert into @.receipts select unnest($1::bigint[]), unnest($2::uuid[]) on conflict do nothing",
        *arrays([(pack.version, pack.event_id) for pack in packs], 2),
    )


def between(db: Database, lowest: int, highest: int) -> str:
    """The ids of the packs with these versions, as an array."""
    ids = "select array(select event_id from @.receipts where version between $1 and $2)::text"
    return str(db.value(ids, lowest, highest))


def prune(db: Database) -> None:
    """An audit that finds no receipt looks at the rows, so this is always safe."""
    db.run("delete from @.receipts where at < (select audited_at from @.pipeline) - interval '10 min'")
