"""The replicated tables as set up in the target. Consumers follow this, and not their own copy of the configuration."""

import functools
from collections.abc import Iterable
from datetime import datetime

import msgspec

from tieout.config.kinds import stored_table
from tieout.model.errors import ConfigError, nearest
from tieout.model.lifecycle import TableState, Transition
from tieout.model.tables import INTEGERS, Column, Table
from tieout.pg.arrays import array
from tieout.pg.create import collate
from tieout.pg.db import Database
from tieout.store import layouts, polls, verdicts
from tieout.store.ledger import Ledger

# How each state is stored. `loaded` outlasts LOSE_CAPTURE, so a new kind of capture need not load the table again.
_STATE = """case when removed then 'removed' when cut_at is not null then 'cut over'
                 when not captured then 'new' when not loaded then 'loading' else 'live' end"""
_ENTER = {
    TableState.NEW: "captured = false",
    TableState.LOADING: "captured = true, loaded = false",
    TableState.LIVE: "captured = true, loaded = true, cut_at = null",
    TableState.CUT_OVER: "cut_at = now(), doubt = null",
    TableState.REMOVED: "removed = true",
}
CHANGED_UNSEEN = "its columns, key, types, files, partitions or triggers changed, or a crash emptied it"
_STORED_AS = {"load_version": "born", "unverified_because": "doubt", "unverified_since": "doubted_at"}


class Replica(msgspec.Struct, dict=True, rename=_STORED_AS):
    """One row of `tables`. Its columns are described in schema_*.sql."""

    name: str
    id: int
    spec: Table
    state: TableState
    revision: int  # rises with each change that a consumer must know of
    key_types: list[str]
    input_types: dict[str, str]
    load_version: int
    floor: int
    handled: bool
    loaded: bool
    load_cursor: list[str] | None
    loaded_rows: int
    storage: str | None
    unverified_because: str | None
    unverified_since: datetime | None
    unknown: list[str]
    cut_at: datetime | None = None
    cause_known: bool | None = None
    load_run: int | None = None
    left_out: list[str] | None = None
    counted_writes: int | None = None
    has_layout: bool = False

    @property
    def lacking(self) -> list[str]:
        """The source's columns that the replica does not use."""
        return [*self.spec.unmapped, *self.unknown]

    @property
    def newly_lacking(self) -> list[str]:
        """Those that nobody has agreed to go without."""
        return [] if self.left_out is None else [name for name in self.lacking if name not in self.left_out]

    @property
    def is_applied(self) -> bool:
        """Whether its changes are captured and written to the replica."""
        return self.state in (TableState.LOADING, TableState.LIVE)

    @property
    def removed(self) -> bool:
        return self.state is TableState.REMOVED

    @property
    def is_comparable(self) -> bool:
        """Whether there is a source that says what it should hold."""
        return self.spec.has_source and not self.cut_at

    @functools.cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.id, self.key_types, self.spec.settings.version_type)


def _select(db: Database, condition: str, *parameters: object) -> list[Replica]:
    select = f"select to_json(t) from (select *, {_STATE} as state from @.tables where {condition}) t order by name"
    return [
        msgspec.convert(row | {"spec": stored_table(row["spec"])}, Replica) for row in db.column(select, *parameters)
    ]


def read(db: Database, only: str | None = None, *, removed: bool = False) -> dict[str, Replica]:
    return {
        replica.name: replica
        for replica in _select(db, "($1 or not removed) and coalesce(name = $2, true)", removed, only)
    }


def find(db: Database, name: str) -> Replica | None:
    return next(iter(_select(db, "name = $1 and not removed", name)), None)


def with_capture(db: Database, capture: str) -> list[Replica]:
    """For a capture that needs its own tables often: most pipelines have none of them."""
    return _select(db, "not removed and spec #>> '{settings,capture}' = $1", capture)


def revision(db: Database) -> int:
    """It changes whenever `read` would give something new that a consumer must know of."""
    return int(db.value("select coalesce(sum(revision), 0) from @.tables"))


def move(db: Database, name: str, transition: Transition) -> bool:
    """The only way to change a table's state. Returns false, and does nothing, if it is not where that starts."""
    starts, end = transition.value
    update = f"update @.tables set {_ENTER[end]}, revision = revision + 1 where name = $1 and {_STATE} = any ($2)"
    return bool(db.run(update, name, list(map(str, starts))).rowcount)


def by_id(db: Database, table_id: int) -> Replica:
    return _select(db, "id = $1", table_id)[0]


def require(db: Database, name: str) -> Replica:
    if found := find(db, name):
        return found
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


def save(db: Database, table: Table, old: Replica | None, load_version: int = 0) -> None:
    """Add a table, or change it, in the caller's transaction."""
    key_types = _key_types(db, table)
    described = (table.name, msgspec.json.encode(table).decode(), key_types, _input_types(db, table))
    lock(db, [table.name], [table.name])
    if old and not old.removed:
        changed = "spec = $2, key_types = $3, input_types = $4, unknown = '{}', revision = revision + 1"
        db.run(f"update @.tables set {changed} where name = $1", *described)
        if (old.spec.source.columns, old.spec.recipe) != (table.source.columns, table.recipe):
            same_replica = str(old.spec.target) == str(table.target)
            mark_unverified(db, table.name, "its columns or their mapping changed", cause_known=same_replica)
        if (old.spec.settings.columns, str(old.spec.target)) != (table.settings.columns, str(table.target)):
            db.run("update @.tables set left_out = null where name = $1", table.name)
        if key_types != old.key_types:
            Ledger(old.id, key_types, table.settings.version_type).retype(db)
        add_layout(db, table)
        return
    db.run("delete from @.tables where name = $1", table.name)
    table_id = db.value(
        """insert into @.tables (name, spec, key_types, input_types, born, floor, revision)
           values ($1, $2, $3, $4, $5::bigint, $5::bigint, $6) returning id""",
        *described,
        load_version,
        old.revision + 1 if old else 1,
    )
    Ledger(table_id, key_types, table.settings.version_type).create(db)
    add_layout(db, table)


def add_layout(db: Database, table: Table) -> None:
    usable = table.settings.installs and layouts.add(db, table.source.names)
    update = "update @.tables set has_layout = $2, revision = revision + 1 where name = $1 and has_layout <> $2"
    db.run(update, table.name, usable)


def remove(db: Database, replica: Replica) -> None:
    """Stop replicating a table. Its row stays, so that changes still on their way are known to be unwanted."""
    lock(db, [replica.name], [replica.name])
    move(db, replica.name, Transition.REMOVE)
    replica.ledger.drop(db)
    polls.forget(db, replica.id)
    for table in ("fingerprints", "own_writes"):
        db.run(f"delete from @.{table} where table_id = $1", replica.id)
    db.run("delete from @.verdicts where table_name = $1", replica.name)


def mark_unverified(db: Database, name: str, reason: str, *, cause_known: bool | None = None) -> None:
    """Make a table unverified until a full reconciliation that starts after this. With no source, none ever could.

    `cause_known` is true if the reason would explain any number of differences, so that a repair need not ask. It is
    false if the source itself may be the wrong one, which no later reason outweighs.
    """
    if (replica := find(db, name)) and replica.spec.has_source:
        cause = "case when doubt is null then $3 else coalesce(cause_known and $3, cause_known, $3) end"
        changed = f"doubt = $2, doubted_at = clock_timestamp(), cause_known = {cause}"
        db.run(f"update @.tables set {changed} where name = $1 and cut_at is null", name, reason, cause_known)


def compare_again(db: Database, name: str, reason: str) -> None:
    """For what may have mended a table that was last found to have diverged."""
    if (last := verdicts.last(db, name)) and last.verdict == "diverged":
        mark_unverified(db, name, reason)


def clear_unverified(db: Database, replica: Replica, checked_from: datetime) -> None:
    db.run("update @.tables set doubt = null where id = $1 and doubted_at < $2", replica.id, checked_from)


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
    mark_unverified(db, name, reason, cause_known=True)


def note_unknown(db: Database, name: str, fields: Iterable[str]) -> None:
    db.run(
        "update @.tables set unknown = array(select unnest(unknown) union select unnest($2::text[])), "
        "revision = revision + 1 where name = $1",
        name,
        array(list(fields)),
    )


def leave_out(db: Database, replica: Replica) -> None:
    """A person has been told which columns the replica lacks."""
    db.run("update @.tables set left_out = $2::text[] where id = $1", replica.id, array(replica.lacking))


def note_loaded(db: Database, replica: Replica, rows: int, last_key: list[str] | None = None) -> None:
    if last_key and "\0" in "".join(last_key):  # it cannot be stored, and the last place is as safe to resume from
        last_key = None
    changed = "loaded_rows = loaded_rows + $2, load_cursor = coalesce($3, load_cursor)"
    db.run(f"update @.tables set {changed} where id = $1", replica.id, rows, last_key)


def note_truncate(db: Database, name: str, version: int) -> None:
    db.run("update @.tables set floor = $2 where name = $1", name, version)


def floor(db: Database, name: str) -> int:
    return int(db.value("select floor from @.tables where name = $1", name))


def note_storage(db: Database, replica: Replica, storage: str | None) -> None:
    """A table is unverified when its digest changes, since no change was sent for whatever did that."""
    if storage != replica.storage:
        with db.transaction():
            db.run("update @.tables set storage = $2 where id = $1", replica.id, storage)
            if replica.is_applied:
                mark_unverified(db, replica.name, CHANGED_UNSEEN, cause_known=True)


def note_handled(db: Database, names: Iterable[str]) -> None:
    """These tables, and no others, have a handler for their changes."""
    db.run("update @.tables set handled = name = any ($1::text[])", array(list(names)))


def set_load_run(db: Database, name: str, run: int | None) -> int | None:
    """Keep the rows that get replaced under this run, or under an earlier one that is still set. None ends that."""
    changed = "load_run = case when $2::bigint is not null then coalesce(load_run, $2) end, revision = revision + 1"
    kept: int | None = db.value(f"update @.tables set {changed} where name = $1 returning load_run", name, run)
    return kept
