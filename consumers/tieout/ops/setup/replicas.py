"""Brings the target's tables, and its registry of them, into line with the configuration."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

import msgspec
import psycopg

from tieout.apply import replaced
from tieout.apply.writer import BEGAN_ANEW
from tieout.capture.patterns import expand
from tieout.capture.steps import SourceTable
from tieout.capture.survey import Survey
from tieout.capture.trigger import audit
from tieout.config import Config
from tieout.guards import claims, hazards, own_columns, requirements
from tieout.model.errors import ConfigError, Drift
from tieout.model.lifecycle import TableState, Transition
from tieout.model.messages import table_stream
from tieout.model.problems import refuse
from tieout.model.retry import is_outage, summary
from tieout.model.tables import Table
from tieout.ops.setup import new_key
from tieout.pg import catalog, create, dumps, mapping
from tieout.pg.db import Database
from tieout.pg.snapshots import take_snapshot
from tieout.pipeline.direction import Direction
from tieout.store import cutovers, held, neighbours, progress, registry, state
from tieout.store.neighbours import Claim
from tieout.store.registry import Replica
from tieout.twoway import pair

# For each table with a new key, the version of its load. A sync that finds none halts the table and enters None.
Reloads = dict[str, int | None]


def sync(
    direction: Direction,
    source: Database | None,
    target: Database,
    survey: Survey,
    adopt: Collection[str] = (),
    unfit: Mapping[str, str] | None = None,
    reloads: Reloads | None = None,
) -> list[str]:
    """Do it, in the caller's transaction, and say what was done. `survey` learns of the tables that had to be left.

    Without `reloads`, nothing can be on its way under an old key.
    """
    config = direction.config
    refuse(hazards.of_target(config, target))
    with dumps.kept_working(target):
        done = [] if target.exists() else [f"create the schema {target.schema} in the {target.side}"]
        state.migrate(target)
        if (config.kafka is None and progress.read(target)) or (state.read(target).source and not config.installs):
            remedy = "Restore [kafka] and [connect], or use another `name`."
            raise ConfigError(f"{config.name!r} is a streaming pipeline in this target. {remedy}")
        known = registry.read(target, removed=True)
        registry.lock(target, known, known)
        known = registry.read(target, removed=True)
        cutovers.keep(target)
        target.run("select pg_advisory_xact_lock(hashtextextended('tieout claims', 0))")
        taken = neighbours.claims_in(target) if config.kafka else []  # comparing alone writes nothing
        for table in list(survey.tables):
            if (old := known.get(table.name)) and old.state is TableState.CUT_OVER:
                continue  # the replica is its owners' to alter now
            with survey.sparing(table.name, table.settings), _blaming(table.name), target.transaction():
                done += _sync_one(direction, source, target, table, old, taken, reloads, adopt=table.name in adopt)
        left = {table.name: table.cause for table in survey.left}
        if config.kafka:
            for name in (name for name in left if survey.as_set_up(name) and not known[name].cut_at):
                _halt(target, name, left[name])
        unfit = {} if config.kafka else {**(unfit or {}), **left}
        state.update(target, unfit=msgspec.json.encode(unfit).decode())
        for name in known.keys() - {table.name for table in survey.tables} - {*left, *unfit}:
            if not known[name].removed:
                registry.remove(target, known[name])
                state.lift(target, table_stream(name))
                done.append(f"stop replicating {name}; {known[name].spec.target} keeps its rows")
    return done


def _halt(target: Database, name: str, cause: str) -> None:
    stream = table_stream(name)
    if not any((halt.stream, halt.cause) == (stream, BEGAN_ANEW) for halt in state.halts(target)):  # heal goes by it
        state.halt(target, stream, cause)


@contextlib.contextmanager
def _blaming(table: str) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        if is_outage(error):
            raise
        suspect = (
            "our rights" if isinstance(error, psycopg.errors.InsufficientPrivilege) else "its `columns` and `where`"
        )
        raise ConfigError(f"[tables.{table}] cannot be set up: {summary(error)}. Check {suspect}.") from None


def _sync_one(
    direction: Direction,
    source: Database | None,
    target: Database,
    table: SourceTable,
    old: Replica | None,
    taken: list[Claim],
    reloads: Reloads | None,
    *,
    adopt: bool,
) -> list[str]:
    config, capture, name, done = direction.config, direction.capture_of(table.settings), table.name, []
    current = old if old and not old.removed else None
    created = config.kafka is not None and catalog.find(target, table.settings.target or name) is None
    if created:
        create.create_table(source or target, target, name, table.settings, table.relation)
        done.append(f"create the table {table.settings.target or name} in the {target.side}")
    plan = _plan(config, source, target, table, done)
    if adopt and plan.unmapped:
        create.add_columns(source or target, target, plan.source, plan.target, plan.unmapped)
        done.append(f"add {', '.join(plan.unmapped)} to {plan.target}")
        plan = _plan(config, source, target, table, done)
    load_version, now = capture.load_version(source) if old else 0, capture.now(source)
    new_epoch = current and _input_of(direction, current.spec) != _input_of(direction, plan)
    if (
        current
        and current.is_applied
        and source
        and config.installs
        and current.spec.settings.owners != table.settings.owners
    ):
        _require_caught_up(config, source, target, name)
    key_change = current and mapping.key_change(current.spec, plan)
    if current and not key_change:
        plan = _succeed(current.spec, plan, now)
    if current and not adopt:
        own_columns.require_untouched(target, current.spec, plan)
    if config.kafka and source and (loop := claims.loop(config, source, target, plan)):
        raise ConfigError(loop)
    plan = claims.take(target, taken, plan)
    # The catalog vouches for the columns, so a held change that lacks one was made while it had another name.
    was_halted = plan.source.origin == "catalog" and any(h.stream == table_stream(name) for h in state.halts(target))
    if new_epoch or key_change or was_halted or not current:
        plan = msgspec.structs.replace(plan, shaped_at=now)
    if current and key_change:
        new_key.require_nothing_lost(direction, target, current, plan)
        if (version := 0 if reloads is None else reloads.setdefault(name, None)) is None:
            _halt(target, name, f"{key_change}. If set-up is no longer running, run: tieout setup")
            return done
        new_key.begin_again(direction, target, current, plan, version)
        done.append(f"{'load' if config.kafka else 'compare'} {name} anew, under the key ({', '.join(plan.key)})")
        current = new_epoch = None
    elif current is None or plan != current.spec:
        registry.save(target, plan, old, load_version)
        done.append(f"{'update the replication of' if current else 'start replicating'} {name} into {plan.target}")
    else:  # an earlier format had none
        registry.add_layout(target, plan)
    if config.kafka:
        if new_epoch:
            if held.any_of(target, [table_stream(name)]):
                raise ConfigError(f"{name} has held messages from its old capture. Replay or discard them first.")
            registry.restart(target, name, load_version, "its kind of capture changed")
            registry.move(target, name, Transition.LOSE_CAPTURE)
        if table.settings.pushes:  # it has no replica to load
            registry.move(target, name, Transition.SKIP_LOAD)
        capture.register(target, replica := registry.require(target, name), current)
        capture.decoders([replica])  # which refuses wrong `types`
        if current and current.is_applied and created:
            registry.mark_unverified(target, name, "its replica was made again")
        elif not (key_change or (current and current.is_applied)) and (run := replaced.begin(target, plan)):
            done.append(
                f"keep the rows of {plan.target} that the first load replaces, for: "
                f"{config.command} reconcile --undo {run}"
            )
        direction.writer_of(replica).check(target, replica)
    state.lift(target, table_stream(name), unless_cause=BEGAN_ANEW)
    return done


def _require_caught_up(config: Config, source: Database, target: Database, name: str) -> None:
    """An edit is judged by the owners that there are when it arrives."""
    if any(change[2] == name for change in audit.find(config, source, target, take_snapshot(source)).changes):
        raise ConfigError(
            f"The owners of {name} cannot change while edits are on their way. Pause its writers, let a consumer "
            "with the old tieout.toml catch up, and run this again."
        )


def _input_of(direction: Direction, table: Table) -> tuple[object, str | None]:
    capture = direction.capture_of(table.settings)
    return capture, capture.own_topic(table)


def _plan(config: Config, source: Database | None, target: Database, table: SourceTable, done: list[str]) -> Table:
    relation = catalog.require(target, table.settings.target or table.name)
    if source and table.relation.oid == relation.oid and catalog.is_one_database(source, target):
        raise ConfigError(
            f"{table.name} would be copied onto itself. Set `target` in [tables.{table.name}], or check target.dsn."
        )
    if table.settings.owners and not config.is_back:
        pair.require_owners(table.name, table.settings, table.relation, relation.shape)
    plan = mapping.plan(table.name, table.settings, table.relation, relation)
    if config.kafka:  # comparing alone needs no right to write
        refuse(requirements.replica(target, relation.shape, table.settings))
        plain = [(origin, name) for name, origin in plan.mapping.items() if plan.is_plain(name)]
        alike = [origin for origin, name in plain if plan.source.column(origin).type == plan.target.column(name).type]
        computed = plan.inputs([name for name in plan.mapping if not plan.is_plain(name)])
        done += create.copy_types(source or target, target, plan.source, alike + computed)
    return plan


def _succeed(old: Table, new: Table, now: int) -> Table:
    try:
        return mapping.succeed(old, new, now, accept_types=True)
    except Drift as drift:
        raise ConfigError(str(drift)) from None


def remap(direction: Direction, target: Database, name: str) -> None:
    """Take a table's `columns` and `where` from the file, going by the source's columns as they were last seen."""
    state.read(target)
    old = registry.require(target, name)
    known, settings = old.spec, expand(direction.config, [name]).get(name, old.spec.settings)
    if settings.what_is_captured != known.settings.what_is_captured:
        raise ConfigError(
            f"[tables.{name}] has changed in what is captured, and not only in its mapping. Run: tieout setup"
        )
    table = mapping.onto(name, settings, known.source, known.key, catalog.require(target, settings.target or name))
    shared = known.shares_replica and table.filters_by_key
    table = msgspec.structs.replace(
        table, former_names=known.former_names, shaped_at=known.shaped_at, shares_replica=shared
    )
    if table != known and not old.cut_at:
        with target.transaction(), _blaming(name):
            table = claims.take(target, neighbours.claims_in(target), table)
            registry.save(target, table, old)
            direction.writer_of(old).check(target, new := registry.require(target, name))
            if new.left_out is None:
                registry.leave_out(target, new)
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
