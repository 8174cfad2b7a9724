"""Each pipeline's account in the source: what its target has, and so what the outbox and the changelog may drop."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field

from tieout.config import Config
from tieout.pg.db import Database
from tieout.pg.spool import detached, paged

PAGE_ROWS = 20_000
PRUNED_AT_ONCE = 5_000
NOBODY = "(none)"  # the account that stands for all pipelines once the last is removed

# The rows that the snapshot $2 sees and the snapshot $1 does not.
BETWEEN = """(xid >= pg_snapshot_xmax($1::text::pg_snapshot)::text::bigint
              or xid = any (array(select pg_snapshot_xip($1::text::pg_snapshot)::text::bigint)))
             and pg_visible_in_snapshot(xid::text::xid8, $2::text::pg_snapshot)"""


class Account(Struct):
    accounted: int = 0  # the target has all that transactions below this one wrote
    owed_after: str | None = field(default=None, name="born")  # it is owed the events that this snapshot does not see
    relayed: str | None = None  # the relay has published all that this snapshot sees
    target: str | None = None  # the id of the one target that it fills
    missing: int | None = None  # with no target: the events that the last audit did not find in Kafka
    name: str | None = None  # None if there is no such account

    @property
    def relay_cursor(self) -> str:
        """Before the relay's first round: what the pipeline is owed, and has not accounted for under Debezium."""
        return self.relayed or (f"{self.accounted}:{self.accounted}:" if self.accounted else self.owed_after or "3:3:")


def read(db: Database, config: Config | None) -> Account:
    """With no `config`, that of nobody."""
    found = db.value("select to_json(p) from tieout.pipelines p where name = $1", config.slot if config else NOBODY)
    return msgspec.convert(found or {}, Account)


def update(db: Database, config: Config, **values: object) -> None:
    columns = ", ".join(f"{name} = ${number}" for number, name in enumerate(values, 2))
    db.run(f"update tieout.pipelines set {columns} where name = $1", config.slot, *values.values())


def others(db: Database, config: Config) -> list[str]:
    """The names of the other pipelines that stream the outbox."""
    return db.column("select substr(name, 8) from tieout.pipelines where name not in ($1, $2)", config.slot, NOBODY)


def forget_transactions(db: Database, config: Config) -> None:
    """After a restore, transaction numbers say nothing. A dump even brings another cluster's with it."""
    for table in ("tieout.outbox", "tieout.binary_outbox", "@.changelog", "@.commits"):
        db.run(f"update {table} set xid = 3 where xid > pg_current_xact_id()::text::bigint")
    born = "case when pg_snapshot_xmax(born) > pg_current_xact_id() then pg_current_snapshot() else born end"
    db.run(f"update tieout.pipelines set accounted = 0, born = {born} where name = $1", config.slot)


def read_detached(db: Database, select: str, parameters: Sequence[Any]) -> Iterator[Any]:
    """The second column is a message."""
    for page in detached(paged(db.stream(select, *parameters), PAGE_ROWS, lambda row: len(row[1] or ""), 500_000)):
        yield from page


def delete_oldest(table: str, order: str, accounted: str) -> str:
    """The first few rows, if they are old and accounted for. A batch of young rows ends the search."""
    first = (
        f"select ctid, created_at from {table} where xid < ({accounted}) order by xid, {order} limit {PRUNED_AT_ONCE}"
    )
    return (
        f"delete from {table} where ctid = any (array(select ctid from ({first}) as first "
        "where created_at < now() - $1))"
    )
