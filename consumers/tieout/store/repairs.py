"""The undo log: each row that a repair or a first load replaced, as it was in the replica and in the ledger."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

from tieout.model.messages import Key
from tieout.pg.arrays import array, arrays
from tieout.pg.catalog import qualified
from tieout.pg.db import Database, quote
from tieout.pg.row_sql import ROW_DIGEST, image_of, key_casts
from tieout.store.ledger import REPAIRED
from tieout.store.registry import Replica

_LOADED = "loaded"  # A row that a first load replaced has this as its kind.
_PAGE = 500


class Undoable(NamedTuple):
    id: int
    key: list[str]
    row: str | None  # as an image under the replica's names, if it had the row
    version: int | None  # this and the rest are the ledger's entry, if it had one
    event_id: UUID | None
    image: str | None


def begin(
    db: Database, replica: Replica, run: int, keys: Sequence[Key], kinds: Sequence[str], versions: Sequence[int]
) -> list[int]:
    """Keep the rows and their ledger entries as they are, and return the records' ids."""
    names, width = (
        [column.name for column in replica.spec.target.columns if not column.generated],
        len(replica.key_types),
    )
    key = ", ".join(f"unnest(${number}::text[])" for number in range(1, width + 1))
    return db.column(
        f"""insert into @.repairs
                (run, table_name, key, kind, version, row_before, version_before, event_id_before, image_before)
            select ${width + 1}, ${width + 2}, key, kind, stamp, {_row_of(replica, image_of(names))},
                   l.version, l.event_id, l.image
            from (select array[{key}] as key, unnest(${width + 3}::text[]) as kind,
                         unnest(${width + 4}::numeric[]) as stamp) as r
            left join lateral ({_entry_of(replica)}) as l on true
            returning id""",
        *(*replica.ledger.key_arrays(keys), run, replica.name, array(kinds), array(versions)),
    )


def finish(db: Database, replica: Replica, written: Sequence[int], failed: Sequence[int]) -> None:
    db.run("delete from @.repairs where id = any ($1::bigint[])", array(failed))
    db.run(f"update @.repairs r set row_after = {_digest_of(replica)} where id = any ($1::bigint[])", array(written))


def add_loaded(db: Database, replica: Replica, rows: Sequence[tuple[str, str, int, str | None]]) -> None:
    """Each is a key and the row that it had, both as JSON, and then its version and its row's digest now."""
    db.run(
        f"""insert into @.repairs (run, table_name, key, kind, row_before, version, row_after)
            select $1, $2, array(select json_array_elements_text(key)), '{_LOADED}', before, version, after
            from unnest($3::json[], $4::json[], $5::numeric[], $6::text[]) as s (key, before, version, after)""",
        *(replica.load_run, replica.name, *arrays(rows, 4)),
    )


def counts(db: Database, run: int) -> dict[str, int]:
    """By table, the run's rows that have not been put back."""
    select = "select table_name, count(*) from @.repairs where run = $1 and not undone group by 1 order by 1"
    return dict(db.rows(select, run))


def latest_runs(db: Database) -> list[int]:
    return db.column("select distinct run from @.repairs where not undone order by 1 desc limit 5")


def undoable(db: Database, replica: Replica, run: int, after: int) -> list[Undoable]:
    """The run's next records whose rows are still as it left them."""
    select = f"""select id, key, row_before::text, to_json(version_before), event_id_before, image_before
                 from @.repairs r, lateral ({_entry_of(replica)}) as l
                 where run = $1 and table_name = $2 and id > $3 and not undone
                   and l.version = r.version and (l.event_id = '{REPAIRED}' or kind = '{_LOADED}')
                   and row_after is not distinct from {_digest_of(replica)}
                 order by id limit {_PAGE}"""
    return list(map(Undoable._make, db.rows(select, run, replica.name, after)))


def mark_undone(db: Database, ids: Sequence[int]) -> None:
    db.run("update @.repairs set undone = true where id = any ($1::bigint[])", array(ids))


def _row_of(replica: Replica, expression: str) -> str:
    """An expression over the replica's row `t` whose key is in `r.key`."""
    casts = zip(replica.spec.target_key, key_casts(replica.spec), strict=True)
    match = " and ".join(f"t.{quote(name)} = r.key[{number}]::{cast}" for number, (name, cast) in enumerate(casts, 1))
    return f"(select {expression} from {qualified(replica.spec.target)} t where {match})"


def _digest_of(replica: Replica) -> str:
    return _row_of(replica, ROW_DIGEST)


def _entry_of(replica: Replica) -> str:
    """The ledger's entry for the key in `r.key`."""
    casts = enumerate(replica.key_types, 1)
    return (
        f"select * from {replica.ledger.name} "
        f"where {' and '.join(f'k{n} = r.key[{n}]::{cast}' for n, cast in casts)} limit 1"
    )
