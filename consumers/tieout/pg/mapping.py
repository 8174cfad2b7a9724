"""Works out how a source table maps to its replica, and refuses a mapping that could not be kept right."""

from collections.abc import Iterable

import msgspec

from tieout.model.errors import ConfigError, Drift, nearest
from tieout.model.settings import Settings
from tieout.model.tables import Column, Shape, Table
from tieout.pg.catalog import Relation
from tieout.pg.db import quote


def source_side(name: str, settings: Settings, source: Relation) -> tuple[Shape, tuple[str, ...]]:
    """The columns that may leave the source, and the key."""
    _require_columns(name, "key", settings.key, source.shape.names)
    if source.shape.origin == "catalog" and not settings.owners:  # there, it may name a column of either side
        _require_columns(name, "exclude", settings.exclude, source.shape.names)
    if source.inherited:
        raise ConfigError(
            f"Other tables inherit from {name}, and its triggers would miss their rows. List them instead."
        )
    if source.hidden_by_policy:
        raise ConfigError(
            f"Row-level security hides rows of {name} from our role, so the copy would lack them. "
            "Use the table's owner, or a role with BYPASSRLS."
        )
    key = _key(name, settings, source)
    if excluded := set(key) & set(settings.exclude):
        raise ConfigError(
            f"[tables.{name}] excludes {excluded.pop()}, which is part of its key. Take it out of exclude."
        )
    kept = tuple(column for column in source.shape.columns if column.name not in settings.exclude)
    if settings.owners:
        kept = _shared(name, settings, kept, key)
    return msgspec.structs.replace(
        source.shape, columns=kept, has_foreign_keys=False, has_triggers=False, key_order=_indexed(key, source)
    ), key


def _shared(name: str, settings: Settings, columns: tuple[Column, ...], key: tuple[str, ...]) -> tuple[Column, ...]:
    """Only the key and the fields that have an owner leave a table that both sides write."""
    owned, names = [*settings.owned("source"), *settings.owned("target")], [column.name for column in columns]
    _require_columns(name, "owners", owned, names)
    for origin in set(settings.columns.values()) - set(names):
        raise ConfigError(
            f"[tables.{name}] has `owners`, so `columns` can only rename, and {origin!r} is not a column."
        )
    if keyed := set(owned) & set(key):
        raise ConfigError(f"{keyed.pop()} is in the key of {name}, which `rows` owns. Take it out of `owners`.")
    for column in columns:
        if column.name in settings.digits and column.category != "N":
            raise ConfigError(f"`round` of [tables.{name}] names {column.name}, which is not a number. Remove it.")
    return tuple(column for column in columns if column.name in (*key, *owned))


def _indexed(key: tuple[str, ...], relation: Relation) -> tuple[str, ...]:
    index = next((unique.columns for unique in relation.unique_keys if set(unique.columns) <= set(key)), ())
    return (*index, *(name for name in key if name not in index))


def _key(name: str, settings: Settings, source: Relation) -> tuple[str, ...]:
    if settings.key and source.shape.is_view:  # nothing can vouch for it, so reconciliation refuses twins
        return settings.key
    if settings.key:
        keys = [key for key in source.unique_keys if set(key.columns) <= set(settings.key)]
        if not keys:
            raise ConfigError(
                f"Nothing makes ({', '.join(settings.key)}) unique in {name}. Choose a key with a unique index."
            )
    else:
        keys = [key for key in source.unique_keys if key.primary]
        if not keys:
            other = next((list(key.columns) for key in source.unique_keys), None)
            remedy = (
                f"Set key = {msgspec.json.encode(other).decode()}"
                if other
                else "Add one, or a unique index and `key`"
                if source.oid and not source.shape.is_view
                else 'Name its columns with key = ["..."]'
            )
            raise ConfigError(
                f"{name} has no primary key, so its rows cannot be told apart. {remedy} in [tables.{name}]."
            )
    if not any(key.immediate for key in keys):
        raise ConfigError(
            f"The key of {name} is DEFERRABLE, so two rows can share it for a moment and one would be lost. "
            "Make it NOT DEFERRABLE, or choose another with `key`."
        )
    key = settings.key or keys[0].columns
    if nullable := [column for column in key if source.shape.column(column).nullable]:
        raise ConfigError(f"{nullable[0]} in the key of {name} may be NULL. Make it NOT NULL, or choose another key.")
    return key


def wanted(settings: Settings, source: Shape) -> dict[str, str]:
    """Every source column under its own name, unless `columns` gives it another, and what `columns` adds."""
    return {name: name for name in source.names if name not in settings.columns.values()} | settings.columns


def plan(name: str, settings: Settings, source: Relation, target: Relation) -> Table:
    return onto(name, settings, *source_side(name, settings, source), target)


def onto(name: str, settings: Settings, shape: Shape, key: tuple[str, ...], target: Relation) -> Table:
    _require_columns(name, "columns", settings.columns, target.shape.names)
    if excluded := set(settings.columns.values()) & set(settings.exclude):
        raise ConfigError(f"[tables.{name}] both maps and excludes {excluded.pop()}. Choose one.")
    writable = [column.name for column in target.shape.columns if not column.generated]
    offered = (
        wanted(settings, shape) if settings.owners else {column: column for column in shape.names} | settings.columns
    )
    mapping = {column: offered[column] for column in writable if column in offered and column != settings.mark_deleted}
    mapping |= {
        copy: f"round({quote(origin)}::text::numeric, {settings.digits[origin]})"
        for copy, origin in mapping.items()
        if origin in settings.digits
    }
    target_key = _target_key(name, key, mapping, target)
    replica = msgspec.structs.replace(target.shape, key_order=_indexed(target_key, target))
    table = Table(name, settings, shape, replica, key, target_key, mapping)
    for copy, origin in mapping.items():
        type = replica.column(copy).base
        parsed_loosely = type.startswith(("date", "time", "real", "double"))
        if (
            table.is_plain(copy)
            and shape.column(origin).category == "S"
            and parsed_loosely
            and shape.origin in ("catalog", "source")
        ):
            raise ConfigError(
                f"{name}.{origin} is text, and reading it as {type} can drop part of it. "
                f'If you mean to, say so in [tables.{name}]: columns = {{ {copy} = "{origin}::{type}" }}'
            )
    for column in target.shape.columns if settings.makes_rows else ():
        if not (
            column.name in mapping or column.nullable or column.has_default or column.name == settings.mark_deleted
        ):
            raise ConfigError(
                f"{target.shape}.{column.name} is NOT NULL, and nothing in {name} fills it. "
                "Map it in `columns`, or give it a default."
            )
    if settings.mark_deleted:
        _require_columns(name, "mark_deleted", [settings.mark_deleted], writable)
        if target.shape.column(settings.mark_deleted).category not in "BD":
            raise ConfigError(
                f"{target.shape}.{settings.mark_deleted} must be a boolean or a timestamp to mark deletes."
            )
    check_declarations(table)
    return table


def _target_key(name: str, key: tuple[str, ...], mapping: dict[str, str], target: Relation) -> tuple[str, ...]:
    for unique in target.unique_keys:
        by_source = {mapping.get(column): column for column in unique.columns}
        if set(by_source) == set(key):
            return tuple(by_source[column] for column in key)
    raise ConfigError(
        f"{target.shape} has no unique index on the key of {name}, ({', '.join(key)}). "
        "Create one, or map the key's columns in `columns`."
    )


def check_declarations(table: Table) -> None:
    _require_columns(table.name, "enums", table.settings.enums, table.source.names)
    buckets = table.settings.reconcile
    named = [*buckets.by, *buckets.sum, *([buckets.date] if buckets.date else [])]
    _require_columns(table.name, "reconcile", named, table.mapping)
    for name in buckets.sum:
        if table.target.column(name).category != "N":
            raise ConfigError(f"reconcile.sum of {table.name} names {name}, which is not a number. Remove it.")
    if buckets.lookback and not lookback_column(table):
        raise ConfigError(f'reconcile.lookback of {table.name} needs a date column. Name one with date = "...".')


def lookback_column(table: Table) -> str | None:
    buckets = table.settings.reconcile
    candidates = [buckets.date] if buckets.date else buckets.by
    return next((name for name in candidates if table.target.column(name).base.startswith(("date", "timestamp"))), None)


def key_change(old: Table, new: Table) -> str | None:
    """What became of the key. It outlasts a rename of its columns, and a table that is made again with their names."""
    was, now = ({column.number: column.name for column in table.source.columns} for table in (old, new))
    before, after = ([column.number for column in table.key_columns] for table in (old, new))
    if before == after:
        return None
    if old.key != new.key:
        return f"The key of {new.name} changed from ({', '.join(old.key)}) to ({', '.join(new.key)})"
    put_aside = any(now.get(number) not in (None, *was.values()) for number in before)
    moved_in = any(was.get(number) not in (None, *now.values()) for number in after)
    if (put_aside or moved_in) and old.source.origin == new.source.origin:
        return f"The key of {new.name}, ({', '.join(new.key)}), is now made of other columns"
    return None


def succeed(old: Table, new: Table, version: int, *, accept_types: bool) -> Table:
    """Carry what `old` knew into `new`. Raises Drift if a column of the replica would go stale or lose precision.

    `version` is what `Table.shaped_at` would be now.
    """
    if change := key_change(old, new):
        raise Drift(f"{change}. To load it again under the new key, run: tieout setup")
    if old.source.origin == "replica":  # that was only a guess at the source's columns
        return msgspec.structs.replace(new, shaped_at=version)
    now = {column.number: column for column in new.source.columns}
    renamed = {
        column.name: now[column.number].name
        for column in old.source.columns
        if column.number in now
        and column.name not in new.source.names
        and now[column.number].name not in old.source.names
    }
    for origin in old.inputs([name for name in old.mapping if not old.is_plain(name)]):
        as_before = msgspec.structs.replace(new, source=old.source)
        if origin not in new.source.names and origin in as_before.inputs(
            [n for n in new.mapping if not new.is_plain(n)]
        ):
            became = f"renamed to {renamed[origin]}" if origin in renamed else "dropped"
            raise Drift(
                f"The column {origin} of {new.name} was {became}, and `columns` or `where` uses it. "
                f"Mend [tables.{new.name}], and run: tieout setup"
            )
    for name, origin in old.mapping.items():
        if name not in new.target.names or not old.is_plain(name) or origin in new.settings.exclude:
            continue
        if origin not in new.source.names and new.mapping.get(name, origin) == origin:
            became = f"renamed to {renamed[origin]}" if origin in renamed else "dropped"
            raise Drift(
                f"The column {origin} of {new.name} was {became}. Do the same to {new.target}.{name}, "
                "or map it in `columns` and run: tieout setup"
            )
        if not accept_types and origin in new.source.names:
            was, is_now = old.source.column(origin).sized, new.source.column(origin).sized
            if is_now not in (was, new.target.column(name).sized):
                raise Drift(
                    f"The column {origin} of {new.name} changed from {was} to {is_now}. "
                    f"Do the same to {new.target}.{name}, or keep its type and run: tieout setup"
                )
    former = {was: renamed.get(present, present) for was, present in old.former_names.items()} | renamed
    former = {was: present for was, present in former.items() if was not in new.source.names}
    return msgspec.structs.replace(
        new,
        former_names=former,
        shaped_at=version if new.is_reshaped_from(old) else old.shaped_at,
        shares_replica=old.shares_replica and new.filters_by_key,
    )


def _require_columns(table: str, setting: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            remedy = nearest(name, known) or f" Choose from: {', '.join(known)}."
            raise ConfigError(
                f"`{setting}` of [tables.{table}] names {name!r}, which is not one of its columns.{remedy}"
            )
