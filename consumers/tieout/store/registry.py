"""The replicated tables as set up in the target. Consumers follow this, and not their own copy of the configuration."""

import functools
from collections.abc import Iterable
from datetime import datetime

import msgspec

from tieout.apply.projection import Projection
from tieout.config import Config
from tieout.model.errors import ConfigError, nearest
from tieout.model.tables import INTEGERS, Column, Shape, Table
from tieout.pg.arrays import array
from tieout.pg.create import collate
from tieout.pg.db import Database
from tieout.store import polls
from tieout.store.ledger import Ledger


class Replica(msgspec.Struct, dict=True):
    name: str
    id: int
    spec: Table
    revision: int
    key_types: list[str]
    input_types: dict[str, str]
    born: int
    floor: int
    handled: bool
    captured: bool
    loaded: bool
    load_cursor: list[str] | None
    loaded_rows: int
    storage: str | None
    doubt: str | None
    doubted_at: datetime | None
    unknown: list[str]
    removed: bool
    cut_at: datetime | None = None
    cause_known: bool | None = None
    load_run: int | None = None

    @functools.cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.id, self.key_types, self.spec.settings.kind)

    @functools.cached_property
    def projection(self) -> Projection:
        return Projection(self.spec, self.ledger, self.input_types, loaded=self.loaded)


def read(db: Database, *, removed: bool = False) -> dict[str, Replica]:
    rows = db.column("select to_json(t) from @.tables t where $1 or not removed order by name", removed)
    return {replica.name: replica for replica in msgspec.convert(rows, list[Replica])}


def by_id(db: Database, table_id: int) -> Replica:
    return msgspec.convert(db.value("select to_json(t) from @.tables t where id = $1", table_id), Replica)


def marked_topics(db: Database, config: Config) -> list[str]:
    """The topics that our own connectors write, and that our fences therefore reach."""
    logged = db.column(
        "select spec -> 'source' from @.tables where not removed and spec #>> '{settings,capture}' = 'wal'"
    )
    return [*config.own_topics, *(config.wal_topic(shape) for shape in msgspec.convert(logged, list[Shape]))]


def input_topics(db: Database, config: Config) -> list[str]:
    return [*marked_topics(db, config), *config.polled_topics, *config.subscribed_topics, *config.foreign_topics]


def require(db: Database, name: str) -> Replica:
    if found := db.value("select to_json(t) from @.tables t where name = $1 and not removed", name):
        return msgspec.convert(found, Replica)
    remedy = nearest(name, read(db)) or " Add it to tieout.toml, and run: tieout setup"
    raise ConfigError(f"The table {name!r} is not set up.{remedy}")


def require_applying(db: Database, name: str) -> Replica:
    if (replica := require(db, name)).cut_at:
        raise ConfigError(f"{name} has been cut over, so the source no longer says what it should hold. Leave it out.")
    return replica


def lock(db: Database, names: Iterable[str], exclusive: Iterable[str]) -> None:
    """Stream batches share a table. Whatever else writes to it, or changes how it is written, has it alone."""
    db.run(
        """select case when name = any ($3::text[]) then pg_advisory_xact_lock(key)
           else pg_advisory_xact_lock_shared(key) end
           from unnest($2::text[]) as name, hashtextextended($1 || ' table ' || name, 0) as key""",
        db.schema,
        array(sorted(names)),
        array(list(exclusive)),
    )


def _merges_spellings(db: Database, text: Column) -> bool:
    loose = "select not collisdeterministic from pg_collation where oid = to_regcollation($1)"
    return text.base not in ("text", "character varying") or bool(text.collation and db.value(loose, text.collation))


def _key_types(db: Database, table: Table) -> list[str]:
    types = []
    for column, copy in zip(table.key_columns, map(table.target.column, table.target_key), strict=True):
        if column.category == copy.category == "S" and _merges_spellings(db, copy):
            types.append(copy.base + collate(db, copy))  # or the old spelling's delete would remove the new one's row
        elif column.base in INTEGERS:
            types.append("bigint")  # so that widening the key needs no new ledger
        elif column.builtin or (column.category != "E" and db.value("select to_regtype($1)", column.base)):
            types.append(column.base + collate(db, column))
        else:
            types.append("text")
    return types


def _input_types(db: Database, table: Table) -> str:
    known = {
        column.name: column
        for column in table.source.columns
        if column.builtin or db.value("select to_regtype($1)", column.base)
    }
    return msgspec.json.encode({name: column.base + collate(db, column) for name, column in known.items()}).decode()


def save(db: Database, table: Table, old: Replica | None, born: int = 0) -> None:
    """Add a table, or change it, in the caller's transaction."""
    key_types = _key_types(db, table)
    described = (table.name, msgspec.json.encode(table).decode(), key_types, _input_types(db, table))
    lock(db, [table.name], [table.name])
    if old and not old.removed:
        changed = "spec = $2, key_types = $3, input_types = $4, unknown = '{}', revision = revision + 1"
        db.run(f"update @.tables set {changed} where name = $1", *described)
        if (old.spec.source.columns, old.spec.recipe) != (table.source.columns, table.recipe):
            same_replica = str(old.spec.target) == str(table.target)
            doubt(db, table.name, "its columns or their mapping changed", cause_known=same_replica)
        if key_types != old.key_types:
            Ledger(old.id, key_types, table.settings.kind).retype(db)
        return
    db.run("delete from @.tables where name = $1", table.name)
    table_id = db.value(
        """insert into @.tables (name, spec, key_types, input_types, born, floor, revision)
           values ($1, $2, $3, $4, $5::bigint, $5::bigint, $6) returning id""",
        *described,
        born,
        old.revision + 1 if old else 1,
    )
    Ledger(table_id, key_types, table.settings.kind).create(db)


def remove(db: Database, replica: Replica) -> None:
    """Stop replicating a table. Its row stays, so that changes still on their way are known to be unwanted."""
    lock(db, [replica.name], [replica.name])
    db.run("update @.tables set removed = true, revision = revision + 1 where id = $1", replica.id)
    replica.ledger.drop(db)
    polls.forget(db, replica.id)
    db.run("delete from @.verdicts where table_name = $1", replica.name)


def doubt(db: Database, name: str, reason: str, *, cause_known: bool | None = None) -> None:
    """Make a table unverified until a full reconciliation that starts after this. With no source, none ever could.

    `cause_known` is true if the reason would explain any number of differences, so that a repair need not ask. It is
    false if the source itself may be the wrong one, which no later reason outweighs.
    """
    db.run(
        """update @.tables set doubt = $2, doubted_at = clock_timestamp(),
               cause_known = case when doubt is null then $3 else coalesce(cause_known and $3, cause_known, $3) end
           where name = $1 and spec #>> '{source,origin}' in ('catalog', 'source') and cut_at is null
             and (spec #>> '{settings,sink}' is null or spec #>> '{settings,capture}' <> 'trigger')""",
        name,
        reason,
        cause_known,
    )


def restart(db: Database, name: str, version: int, reason: str) -> None:
    """Begin a new epoch, in the caller's transaction: versions so far cannot be compared with those to come."""
    lock(db, [name], [name])
    (replica := require(db, name)).ledger.restart(db, version)
    polls.forget(db, replica.id)
    db.run(
        "update @.tables set born = $2::bigint, floor = $2::bigint, revision = revision + 1 where name = $1",
        name,
        version,
    )
    doubt(db, name, reason, cause_known=True)


def note_unknown(db: Database, name: str, fields: Iterable[str]) -> None:
    db.run(
        "update @.tables set unknown = array(select unnest(unknown) union select unnest($2::text[])), "
        "revision = revision + 1 where name = $1",
        name,
        array(list(fields)),
    )
