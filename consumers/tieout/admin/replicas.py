"""Brings the target's tables, and its registry of them, into line with the configuration."""

import contextlib
import fnmatch
from collections.abc import Collection, Iterable, Iterator

import msgspec
import psycopg

from tieout.admin import requirements
from tieout.config import Config
from tieout.errors import ConfigError, Drift
from tieout.messages import table_stream
from tieout.pg import catalog, create, mapping
from tieout.pg.catalog import Relation
from tieout.pg.db import Database
from tieout.retry import is_outage, summary
from tieout.sources import capture
from tieout.store import registry, state
from tieout.store.registry import Replica
from tieout.tables import Settings, Table


class Wanted(msgspec.Struct):
    """A table of the configuration, as found in the source."""

    name: str
    settings: Settings
    relation: Relation


def refuse(problems: Iterable[str]) -> None:
    if found := list(problems):
        raise ConfigError("\n".join(found))


def expand(config: Config, names: Collection[str]) -> dict[str, Settings]:
    """The configuration's tables, with each pattern replaced by those of `names` that it matches."""
    tables = {}
    for pattern, settings in config.tables.items():
        if "*" in pattern:
            schema, table = catalog.split(pattern)
            for name in names:
                if catalog.split(name)[0] == schema and fnmatch.fnmatchcase(bare := catalog.split(name)[1], table):
                    tables[name] = msgspec.structs.replace(
                        settings, target=settings.target and settings.target.replace("*", bare)
                    )
    named = {name: settings for name, settings in config.tables.items() if "*" not in name}
    return {name: settings for name, settings in tables.items() if f"public.{name}" not in named} | named


def wanted(config: Config, source: Database) -> list[Wanted]:
    names, known = catalog.table_names(source), capture.captured(source)
    for pattern, settings in config.tables.items():
        if "*" in pattern and not expand(msgspec.structs.replace(config, tables={pattern: settings}), names):
            raise ConfigError(f"No table in the source matches {pattern!r}. Check the pattern and its schema.")
    tables = [
        Wanted(name, settings, capture.locate(source, name, known)) for name, settings in expand(config, names).items()
    ]
    for side, identities in (
        ("source", [table.relation.oid for table in tables]),
        ("target", [catalog.split(table.settings.target or table.name) for table in tables]),
    ):
        seen: dict[object, str] = {}
        for table, identity in zip(tables, identities, strict=True):
            if seen.setdefault(identity, table.name) != table.name:
                raise ConfigError(
                    f"{seen[identity]} and {table.name} are one table in the {side}. Keep one, or set `target`."
                )
    return tables


def sync(
    config: Config, source: Database | None, target: Database, tables: list[Wanted], adopt: Collection[str] = ()
) -> list[str]:
    """Do it, in the caller's transaction, and say what was done."""
    done = [] if target.exists() else [f"create the schema {target.schema} in the target"]
    state.migrate(target)
    if state.read(target).source and not config.captures:
        raise ConfigError(
            f"{config.name!r} is a streaming pipeline in this target. Restore [kafka] and [connect], "
            "or use another `name`."
        )
    known = registry.read(target, removed=True)
    registry.lock(target, known, known)
    known = registry.read(target, removed=True)
    for table in tables:
        assert source is not None
        with _blaming(table.name):
            done += _sync_one(config, source, target, table, known.get(table.name), adopt=table.name in adopt)
    for name in known.keys() - {table.name for table in tables}:
        if not known[name].removed:
            registry.remove(target, known[name])
            state.lift(target, table_stream(name))
            done.append(f"stop replicating {name}; {known[name].spec.target} keeps its rows")
    return done


@contextlib.contextmanager
def _blaming(table: str) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        if is_outage(error):
            raise
        raise ConfigError(
            f"[tables.{table}] cannot be set up: {summary(error)}. Check its settings and our rights."
        ) from None


def _sync_one(
    config: Config, source: Database, target: Database, table: Wanted, old: Replica | None, *, adopt: bool
) -> list[str]:
    name, settings, done = table.name, table.settings, []
    target_name = settings.target or name
    if (existed := catalog.find(target, target_name)) is None:
        if not config.captures:
            catalog.require(target, target_name)
        create.create_table(source, target, name, settings, table.relation)
        done.append(f"create the table {target_name} in the target")
    elif _same_table(source, target, table.relation, existed):
        raise ConfigError(f"{name} would be copied onto itself. Set `target` in [tables.{name}], or check target.dsn.")
    relation = catalog.require(target, target_name)
    if config.captures:  # comparing alone needs no right to write
        refuse(requirements.replica(target, relation.shape))
    plan = mapping.plan(name, settings, table.relation, relation)
    if adopt and plan.unmapped:
        create.add_columns(source, target, plan.source, plan.target, plan.unmapped)
        done.append(f"add {', '.join(plan.unmapped)} to {plan.target}")
        plan = mapping.plan(name, settings, table.relation, catalog.require(target, target_name))
    if config.captures:
        same_type = [
            origin
            for column, origin in plan.mapping.items()
            if plan.is_plain(column) and plan.source.column(origin).type == plan.target.column(column).type
        ]
        create.copy_types(source, target, plan.source, same_type)
    current = old if old and not old.removed else None
    if current:
        plan = _succeed(source, current.spec, plan)
    if current is None or plan != current.spec:
        registry.save(target, plan, old, born=capture.next_version(source) if old and not current else 0)
        done.append(f"{'update' if current else 'start'} replicating {name} into {plan.target}")
    if config.captures:
        if current and current.captured and existed is None:
            registry.doubt(target, name, "its replica was made again")
        elif not (current and current.captured) and target.value(
            f"select exists (select from {catalog.qualified(plan.target)})"
        ):
            registry.doubt(target, name, "its replica had rows before set-up")
        registry.require(target, name).projection.check(target)
    state.lift(target, table_stream(name))
    return done


def _succeed(source: Database, old: Table, new: Table) -> Table:
    if [column.number for column in old.key_columns] != [
        column.number for column in new.key_columns
    ] and old.key != new.key:
        raise ConfigError(
            f"The key of {new.name} was ({', '.join(old.key)}), and the ledger is kept by it. "
            "Take the table out of tieout.toml, run `tieout setup`, then put it back."
        )
    try:
        return mapping.succeed(old, new, capture.next_version(source), accept_types=True)
    except Drift as drift:
        raise ConfigError(str(drift)) from None


def _same_table(source: Database, target: Database, one: Relation, other: Relation) -> bool:
    where = "select (pg_control_system()).system_identifier, pg_postmaster_start_time(), current_database()"
    return one.oid == other.oid and source.rows(where) == target.rows(where)


def remap(config: Config, target: Database, name: str) -> None:
    """Take a table's `columns` and `where` from the file, going by the source's columns as they were last seen."""
    state.read(target)
    old = registry.require(target, name)
    known, settings = old.spec, expand(config, [name]).get(name, old.spec.settings)
    if (settings.key, settings.exclude) != (known.settings.key, known.settings.exclude):
        raise ConfigError(f"`key` or `exclude` of {name} has changed, which concerns its triggers. Run: tieout setup")
    table = mapping.onto(name, settings, known.source, known.key, catalog.require(target, settings.target or name))
    table = msgspec.structs.replace(table, former_names=known.former_names, shaped_at=known.shaped_at)
    if table != known:
        with target.transaction(), _blaming(name):
            registry.save(target, table, old)
            registry.require(target, name).projection.check(target)
            state.lift(target, table_stream(name))


def adopt_declarations(config: Config, target: Database) -> None:
    """At a consumer's start: take `enums` and `reconcile` from the file, and insist on `setup` for anything else."""
    known = registry.read(target)
    for name, settings in expand(config, known).items():
        if name not in known:
            raise ConfigError(f"[tables.{name}] is not set up yet. Run: tieout setup")
        spec = known[name].spec
        if msgspec.structs.replace(spec.settings, enums=settings.enums, reconcile=settings.reconcile) != settings:
            raise ConfigError(f"[tables.{name}] has changed since it was set up. Run: tieout setup")
        if settings != spec.settings:
            table = msgspec.structs.replace(spec, settings=settings)
            mapping.check_declarations(table)
            with target.transaction():
                registry.save(target, table, known[name])
                state.lift(target, table_stream(name))
