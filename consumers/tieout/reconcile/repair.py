"""Repairs diverged rows through the one write path, and records each as it was."""

from collections.abc import Sequence
from contextlib import closing

from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.projection import ROW_DIGEST, image_of
from tieout.apply.transaction import Transaction
from tieout.capture.sql import rows as postgres
from tieout.model.messages import Change, key_text
from tieout.model.tables import Table
from tieout.pg.arrays import array
from tieout.pg.catalog import qualified
from tieout.pg.db import Database, quote
from tieout.reconcile.confirm import Diverged, differ
from tieout.reconcile.sides import Side, key_casts
from tieout.store import polls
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
            still, overtaken, repaired = {}, 0, 0
            for (one, change), seen, version in zip(
                pairs, self._target.look(keys, tx.db, "for update"), ledger.versions(tx.db, keys), strict=True
            ):
                if version != one.version or one.stamp < tx.floors[name]:
                    overtaken += 1
                elif seen == one.candidate.target:
                    still[change.key] = (one, change)
                else:
                    self._fail(change.key, "something else has just written to it. Run it again")
            if still:
                ids = self._record(tx.db, list(still.values()))
                self._applier.write(tx, Batch([change for _, change in still.values()]))
                self._seal(tx, dict(zip(still, ids, strict=True)))
                if self._table.settings.kind == "poll":
                    polls.note_repairs(
                        tx.db, self._replica.id, {key: one.kind != "extra" for key, (one, _) in still.items()}
                    )
                repaired = self._verify(tx, [one for one, _ in still.values()])

        self._applier.transact("repair", work)
        self.overtaken += overtaken
        self.repaired += repaired

    def _verify(self, tx: Transaction, written: list[Diverged]) -> int:
        """How many of the rows now are what the source had."""
        for hold in tx.holds:
            self._fail([hold.message.ordering_key], (hold.error or hold.cause).splitlines()[0])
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

    def _record(self, db: Database, pairs: list[tuple[Diverged, Change]]) -> list[int]:
        """Keep the rows and their ledger entries as they are, and return the records' ids."""
        table, ledger, width = self._replica.spec, self._replica.ledger, len(self._replica.key_types)
        names = [column.name for column in table.target.columns if not column.generated]
        before = row_of(self._replica, image_of(names))
        key = ", ".join(f"unnest(${number}::text[])" for number in range(1, width + 1))
        return db.column(
            f"""insert into @.repairs
                    (run, table_name, key, kind, version, row_before, version_before, event_id_before, image_before)
                select ${width + 1}, ${width + 2}, key, kind, stamp, {before}, l.version, l.event_id, l.image
                from (select array[{key}] as key, unnest(${width + 3}::text[]) as kind,
                             unnest(${width + 4}::numeric[]) as stamp) as r
                left join lateral ({entry_of(self._replica)}) as l on true
                returning id""",
            *ledger.key_arrays([change.key for _, change in pairs]),
            *(self._run, table.name, array([one.kind for one, _ in pairs]), array([one.stamp for one, _ in pairs])),
        )

    def _seal(self, tx: Transaction, ids: dict[tuple[str, ...], int]) -> None:
        failed = [ids.pop(hold.message.key) for hold in tx.holds if isinstance(hold.message, Change)]
        tx.db.run("delete from @.repairs where id = any ($1::bigint[])", array(failed))
        seal = f"update @.repairs r set row_after = {digest_of(self._replica)} where id = any ($1::bigint[])"
        tx.db.run(seal, array(list(ids.values())))


def row_of(replica: Replica, expression: str) -> str:
    """An expression over the replica's row `t` whose key is in `r.key`."""
    casts = zip(replica.spec.target_key, key_casts(replica.spec), strict=True)
    match = " and ".join(f"t.{quote(name)} = r.key[{number}]::{cast}" for number, (name, cast) in enumerate(casts, 1))
    return f"(select {expression} from {qualified(replica.spec.target)} t where {match})"


def digest_of(replica: Replica) -> str:
    return row_of(replica, ROW_DIGEST)


def entry_of(replica: Replica) -> str:
    """The ledger's entry for the key in `r.key`."""
    casts = enumerate(replica.key_types, 1)
    return (
        f"select * from {replica.ledger.name} "
        f"where {' and '.join(f'k{n} = r.key[{n}]::{cast}' for n, cast in casts)} limit 1"
    )
