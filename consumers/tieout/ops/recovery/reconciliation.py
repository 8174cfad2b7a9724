"""`tieout reconcile`, and the same on a schedule: every table's verdict, and the outbox audit."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import UTC, datetime
from uuid import UUID

import msgspec
from msgspec import Struct, field

from tieout import plan
from tieout.capture import describe, watch
from tieout.capture.trigger import audit
from tieout.capture.watch import TableWatch
from tieout.config import Config
from tieout.config.kinds import TriggerSettings
from tieout.guards import claims, identity, requirements
from tieout.handlers import handled
from tieout.handlers.app import App
from tieout.handlers.loading import load_app
from tieout.handlers.runner import applier_for
from tieout.model.errors import ConfigError, Gap, Halt
from tieout.model.problems import refuse
from tieout.model.tables import Table
from tieout.ops.setup import replicas
from tieout.pg import catalog, mapping
from tieout.pg.db import Database, source_of
from tieout.pg.snapshots import Snapshot, take_snapshot
from tieout.pipeline import fence
from tieout.pipeline.direction import Direction
from tieout.reconcile import replica_watch
from tieout.reconcile.request import Request
from tieout.reconcile.table import Reconciler
from tieout.store import beats, neighbours, registry, state, verdicts
from tieout.store.verdicts import Verdict

_SHOWN_EVENTS = 10_000


class Audit(Struct):
    """Of the outbox's events that are behind a fence."""

    missing: int
    delivered: int
    event_ids: list[UUID]


class Report(Struct):
    run: int
    tables: list[Verdict] = field(default_factory=list)
    outbox: Audit | None = None
    back_run: int | None = None

    @property
    def is_good(self) -> bool:
        return all(table.is_good for table in self.tables) and not (
            self.outbox and self.outbox.missing > self.outbox.delivered
        )


def register(direction: Direction, source: Database, target: Database) -> dict[str, str]:
    """With no stream there is no set-up: tables are looked up afresh. With none listed, all that both sides have.

    Returns those of them that cannot be compared, with the reason.
    """
    config = direction.config
    with target.transaction():
        if target.exists():
            state.migrate(target)
        identity.require(config, source, target)
    unfit = {}
    if not config.tables:
        replicas_now = {*catalog.table_names(target), *_compared_before(target)}  # one that has vanished is news
        common = sorted(set(describe.table_names(config, source)) & replicas_now)
        if not common:
            raise ConfigError(
                "The source and the target have no table in common. List them under [tables], with `target`."
            )
        unfit = {name: reason for name in common if (reason := _obstacle(config, source, target, name))}
        direction = _with_tables(config, [name for name in common if name not in unfit])
    survey = describe.everything(direction, source, target)
    shapes = [table.shape for table in survey.tables]
    refuse([*requirements.source_for_reading(source, shapes), *requirements.target_itself(target)])
    with target.transaction():
        replicas.sync(direction, source if config.source else None, target, survey, unfit=unfit)
        identity.remember_source(config, source, target)
    return state.read(target).unfit


def _with_tables(config: Config, names: list[str]) -> Direction:
    return plan.decide(msgspec.structs.replace(config, tables=dict.fromkeys(names, TriggerSettings())))


def _compared_before(target: Database) -> list[str]:
    return list(registry.read(target)) if target.exists() else []


def _obstacle(config: Config, source: Database, target: Database, name: str) -> str | None:
    try:
        survey = describe.everything(_with_tables(config, [name]), source, target)
        refuse(table.cause for table in survey.left)
        (found,) = survey.tables
        table = mapping.plan(name, found.settings, found.relation, catalog.require(target, name))
        refuse(requirements.source_for_reading(source, [table.source]))
    except ConfigError as error:
        return f"{error} To leave it out, list the tables that you want under [tables]."
    return None


def reconcile(
    direction: Direction,
    names: Sequence[str],
    request: Callable[[Database, str], Request],
    stop: threading.Event,
    on_verdict: Callable[[Verdict], None],
) -> Report:
    config = direction.config
    if not config.can_reconcile:
        raise ConfigError('This needs both sides. Add [source] and [target], each with dsn = "...".')
    with closing(Reconciler(direction, stop)) as reconciler:
        source, target, obstacle = reconciler.source, reconciler.target, None
        unfit: dict[str, str] = {}
        if config.kafka:
            identity.require_unswapped(config, source, target)
            state.read(target)
            if not config.installs:
                identity.require_source(config, source, target)
                identity.remember_source(config, source, target)
            replica_watch.look(target)
            try:
                watch.check_source(direction, source, target)
                if config.source:
                    with source_of(config) as writable:  # it takes a version for a table whose columns have changed
                        TableWatch(direction).check(writable, target)
            except Gap as gap:
                obstacle = str(gap)
        else:
            unfit = register(direction, source, target)
        known, report = registry.read(target), Report(verdicts.next_run(target))
        for name in set(names) - unfit.keys():
            if not registry.require_applying(target, name).spec.has_source:
                raise ConfigError(f"{name} has no source to be compared with. Add its database as [source].")
        comparable = [name for name, replica in known.items() if replica.is_comparable]
        for name in dict.fromkeys(names or [*comparable, *unfit]):
            if name in known:
                asked = request(target, name)
                if asked.repair and not config.kafka:
                    asked = msgspec.structs.replace(asked, refusal=_refusal(config, source, target, known[name].spec))
                verdict = reconciler.reconcile(name, report.run, asked, obstacle or unfit.get(name))
            else:
                verdict = Verdict(report.run, name, datetime.now(UTC), "unverified", unfit[name])
            report.tables.append(verdict)
            on_verdict(verdict)
        return report


def _refusal(config: Config, source: Database, target: Database, table: Table) -> str | None:
    """Why a pipeline that only reconciles may not repair this table."""
    for claim in claims.on(target, neighbours.claims_in(target), table.target):
        return f"Nothing was repaired. {claims.refusal(claim, table.target)}"
    if loop := claims.loop(config, source, target, table):
        return f"Nothing was repaired. {loop}"
    return next(requirements.replica(target, table.target, table.settings), None)


def both_ways(
    direction: Direction, names: Sequence[str], request: Request, on_verdict: Callable[[Verdict], None]
) -> Report:
    """With no name, every table and the outbox. A verdict of the way back says so in its table's name."""
    config, stop = direction.config, threading.Event()
    app = load_app(config) if request.repair and not (names or request.touched) else None
    report = reconcile(direction, names, lambda *_: request, stop, on_verdict)
    mirrored = [
        t.target or name for name, t in config.tables.items() if t.owners and not t.sink and name in (names or [name])
    ]

    def add(verdict: Verdict) -> None:
        report.tables.append(msgspec.structs.replace(verdict, table=f"{verdict.table} (back)"))
        on_verdict(report.tables[-1])

    if mirrored and direction.back:  # each direction compares the fields that it carries
        with direction.back.naming_errors():
            report.back_run = reconcile(direction.back, mirrored, lambda *_: request, stop, add).run
    if config.installs and not (names or request.touched):
        with direction.connected() as (source, target):
            report.outbox = audit_outbox(direction, source, target, app)
    return report


def audit_outbox(
    direction: Direction, source: Database, target: Database, app: App | None, stop: threading.Event | None = None
) -> Audit | None:
    """Check every event that the outbox still has and, given the handlers, deliver those that are missing."""
    config, seen = direction.config, take_snapshot(source)
    try:
        fence.wait(direction, target, beats.fence(source), stop)
    except (fence.NotPassed, Halt):
        if not (fenced := state.read(target).fenced):
            return None
        seen = Snapshot(fenced)  # the last fence that was passed still vouches for what came before it
    missing = audit.find(config, source, target, seen, whole_outbox=True)
    found = Audit(len(missing.events), 0, [event_id for _, event_id in sorted(missing.events)[:_SHOWN_EVENTS]])
    if app and missing:
        handled.require(config, app, target)
        with applier_for(direction, app) as applier:
            found.delivered = sum(len(lot.events) for lot in audit.mend(config, source, applier, target, seen))
    else:
        audit.record(config, source, target, seen, missing)
    return found
