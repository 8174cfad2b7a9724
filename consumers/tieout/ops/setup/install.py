"""`tieout setup`: checks everything first, then installs. A first set-up that fails takes back what it did."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from functools import partial

import psycopg

from tieout.capture import describe, watch
from tieout.capture.steps import LeftTable, Report, SetUp, run_steps
from tieout.capture.survey import Survey
from tieout.capture.trigger import source_needs
from tieout.guards import copies, identity, requirements
from tieout.handlers import handled
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ON_THE_WAY_BACK, ConfigError, TieoutError, counted, nearest
from tieout.model.lifecycle import Transition
from tieout.model.problems import refuse
from tieout.ops.recovery import rederive
from tieout.ops.setup import losses, replicas, teardown, watching
from tieout.ops.setup.topics import require_handled_in_order
from tieout.ops.status import disk
from tieout.pg import catalog
from tieout.pg.db import Database, source_of, target_of
from tieout.pipeline import inputs
from tieout.pipeline.direction import Direction
from tieout.store import ddl, installation, jobs, outbox, progress, registry, state

log = logging.getLogger(__name__)


class Setup:
    """One direction's. Its captures say what must be done outside the target."""

    def __init__(
        self,
        direction: Direction,
        skip: Collection[str] = (),
        adopt: Collection[str] = (),
        *,
        new_target: bool = False,
        left_across: Collection[LeftTable] = (),
    ) -> None:
        """`left_across` are the tables that the other direction has left."""
        self.direction, self.adopt, self.new_target = direction, adopt, new_target
        self._left_across = {table.settings.target or table.name: table.cause for table in left_across}
        self.config = config = direction.config
        self.source = source_of(config) if config.source else None
        self.target = target_of(config) if config.target else None
        self.given = SetUp(self.source, Cluster(config) if config.kafka else None, skip)
        self._had_state = False
        self._survey = Survey(config, {})
        self._reloads: replicas.Reloads = {}

    def run(self, report: Report, *, dry_run: bool = False) -> list[LeftTable]:
        """Returns the tables that it had to leave as they are."""
        source, given = self.source, self.given
        with contextlib.ExitStack() as stack:
            for db in filter(None, (source, self.target)):
                stack.enter_context(db)
                stack.enter_context(db.locked("setup"))
            with self._trying_out():
                target_steps = self._check()
            with contextlib.ExitStack() as undo:
                is_first = self.config.installs and "source" not in given.skip and source and not source.exists()
                if is_first and source and given.cluster and not dry_run:
                    topics = given.cluster.names(f"{self.config.name}.")
                    undo.callback(self._take_back, self._absent_replicas(), topics, outbox.exists(source))
                for capture in self.direction.captures:
                    run_steps(capture.steps_before_target(given), report, dry_run=dry_run)
                remapped = self._install_target(self.target, report) if self.target and not dry_run else []
                for step in target_steps if dry_run else ():
                    report(step)
                for capture in self.direction.captures:
                    run_steps(capture.steps_after_target(given), report, dry_run=dry_run)
                if self._reloads and self.target:
                    self._load_again(self.target, report)
                if not dry_run:
                    self._finish(remapped, report)
                elif source and self.config.installs and given.tables:
                    report(disk.estimate(self.config, source, [table for table in given.tables if table.relation.oid]))
                undo.pop_all()
        return given.left

    @contextlib.contextmanager
    def _trying_out(self) -> Iterator[None]:
        """Whatever the block does to the target, on top of an upgrade of our tables there, is rolled back."""
        if self.target is None:
            yield
            return
        with self.target.transaction():
            self._had_state = self.target.exists()
            if self._had_state:
                state.migrate(self.target)
            yield
            raise psycopg.Rollback

    def _check(self) -> list[str]:
        """Refuse whatever can be foreseen, and return what would be done in the target."""
        direction, config, source, target, given = self.direction, self.config, self.source, self.target, self.given
        if target:
            identity.require(config, source or target, target, new_target=self.new_target)
        if given.cluster:
            given.cluster.brokers()
            # Two services may subscribe to each other, and one of them must be first. `run` insists on the other.
            others = [*config.subscribed_topics * (not config.installs), *config.foreign_topics]
            inputs.require_topics(config, given.cluster, others)
        if target:
            self._survey = describe.everything(direction, source, target)
        for table in [table for table in self._survey.tables if table.name in self._left_across]:
            self._survey.leave(table.name, table.settings, self._left_across[table.name])
        given.tables, given.left = self._survey.tables, self._survey.left
        if source:
            refuse(requirements.source_for_reading(source, [table.shape for table in given.tables]))
            refuse(describe.cannot_capture(direction, given.tables))
        names = [*(table.name for table in given.tables), *(table.name for table in given.left)]
        for name in set(self.adopt) - set(names):
            raise ConfigError(f"--adopt names {name!r}, which is not in [tables].{nearest(name, names)}")
        if config.installs and source and target and given.cluster and self._had_state and state.read(target).source:
            ddl.installed_format(source, config.capture_schema)  # which refuses a newer one
            watch.check_source(direction, source, target)
            inputs.verify(direction, given.cluster, target)
            require_handled_in_order(config, given.cluster, source, target)
        for capture in direction.captures:
            capture.check(given)
        if target is None:
            return []
        refuse(requirements.target_itself(target))
        return self._sync(target, None)

    def _sync(self, target: Database, reloads: replicas.Reloads | None) -> list[str]:
        steps = replicas.sync(self.direction, self.source, target, self._survey, self.adopt, reloads=reloads)
        return steps + (copies.remove(self.config, self.source, target) if self.source else [])

    def _install_target(self, target: Database, report: Report) -> list[str]:
        """Returns the tables whose mapping has changed, and that have no source to be reconciled with."""
        config, source, cluster = self.config, self.source, self.given.cluster
        with target.transaction():
            if self._had_state:
                state.migrate(target)
            before = registry.read(target) if self._had_state else {}
            steps = self._sync(target, self._reloads if config.kafka else None)
            identity.remember_source(config, source or target, target)
            handled.reset(config, target)
            jobs.clear(target)
            if cluster:
                absent = set(config.subscribed_topics) - set(cluster.topics(config.subscribed_topics))
                inputs.follow_new(self.direction, cluster, target, absent)
                steps += [
                    f"leave {name} for later: Kafka has no such topic until its publisher is set up" for name in absent
                ]
            if source and config.installs and (health := installation.health(source)):
                state.update(target, source=state.read(target).source or health.identity)
        for step in steps:
            report(step)
        tables = [replica.spec for replica in registry.read(target).values()]
        for table in (table for table in tables if table.settings.exclude):
            if count := self.direction.capture_of(table.settings).purge_excluded(target, table):
                report(f"take the excluded columns of {table.name} out of {counted(count, 'stored message')}")
        sourceless = [
            table for table in tables if table.name in before and table.source.origin in ("messages", "replica")
        ]
        return [table.name for table in sourceless if table.recipe != before[table.name].spec.recipe]

    def _load_again(self, target: Database, report: Report) -> None:
        """Only now that the source sends the new keys is there a version below which all the old ones are."""
        for table in (table for table in self.given.tables if table.name in self._reloads):
            capture, old = self.direction.capture_of(table.settings), registry.require(target, table.name)
            self._reloads[table.name] = capture.version_to_load_again(self.source, target, old)
        self._install_target(target, report)

    def _finish(self, remapped: list[str], report: Report) -> None:
        if self.source and self.target and self.config.installs:
            identity.remember_target(self.config, self.source, self.target)
            _confirm_capture(self.direction, self.source, self.target, {table.name for table in self.given.left})
        if self.target and self.config.kafka:
            watching.begin(self.direction, self.source, self.target, report)
        for name in remapped:
            report(f"rederive {rederive.rederive(self.direction, name).done:,} keys of {name}")

    def _absent_replicas(self) -> list[str]:
        names = [table.settings.target or table.name for table in self.given.tables]
        return [name for name in names if self.target and not catalog.find(self.target, name)]

    def _take_back(self, new_tables: list[str], old_topics: Collection[str], had_outbox: bool) -> None:
        log.info("Set-up has failed, so what it did is being removed")
        skip = {"connector"} & set(self.given.skip)
        with contextlib.suppress(TieoutError, psycopg.Error):  # the first error is the one to show
            teardown.remove(
                self.direction, lambda _: None, skip=skip, keep_topics=old_topics, keep_state=self._had_state
            )
            if self.source and not had_outbox:
                teardown.remove_unused_outbox(self.config, self.source)
            if self.target and self._had_state:  # it goes back to what it was doing with no capture
                state.update(self.target, source=None)
                for replica in registry.read(self.target).values():
                    if replica.spec.settings.installs:
                        registry.move(self.target, replica.name, Transition.LOSE_CAPTURE)
                for topic in self.config.own_topics:
                    progress.forget(self.target, topic)
            for name in new_tables:
                if self.target and (relation := catalog.find(self.target, name)):
                    self.target.run(f"drop table {catalog.qualified(relation.shape)}")


def set_up(
    direction: Direction,
    report: Report,
    skip: Collection[str] = (),
    adopt: Collection[str] = (),
    *,
    dry_run: bool = False,
    new_target: bool = False,
) -> list[str]:
    """Both directions. The way back is checked first where it can be, so that a refusal leaves nothing half done.

    Returns a sentence for each table that had to be left as it is.
    """
    forward, back = partial(Setup, direction, skip, adopt, new_target=new_target), direction.back
    former = None if back else teardown.as_installed(direction).back
    left = forward().run(lambda _: None, dry_run=True) if back or former else []
    if former:
        with former.naming_errors():
            if lost := losses.of(former.config, skip):
                raise ConfigError(f"Removing `owners` would lose {lost}. Put them back until that is dealt with.")
            if not dry_run:
                teardown.remove(former, lambda _: None, skip=skip)
        report(f"remove {former.config.name} with its conflict log, since no table has `owners` any more")
    checkable = back is not None and _check_way_back(back, skip, left)
    left, left_back = forward().run(report, dry_run=dry_run), []
    if back and (checkable or not dry_run):
        with back.naming_errors():
            setup = Setup(back, skip, left_across=left)
            left_back = setup.run(lambda step: report(f"{step} (for {back.config.name})"), dry_run=dry_run)
    said = {table.settings.target or table.name for table in left}
    return [*map(str, left), *(f"{ON_THE_WAY_BACK}{table}" for table in left_back if table.name not in said)]


def _check_way_back(back: Direction, skip: Collection[str], left: Collection[LeftTable]) -> bool:
    """Returns false if set-up has yet to create its tables, so that it could check only their database."""
    with back.naming_errors(), source_of(back.config) as behind:
        refuse(source_needs.for_streaming(behind, back.config))
        if checkable := all(catalog.find(behind, name) for name in back.config.tables):
            Setup(back, skip, left_across=left).run(lambda _: None, dry_run=True)
    return checkable


def _confirm_capture(direction: Direction, source: Database, target: Database, left: Collection[str]) -> None:
    """From here on the tables may be loaded: whatever a load misses, their capture has seen."""
    known = {name: replica for name, replica in registry.read(target).items() if not (replica.cut_at or name in left)}
    for name, (firing, storage) in watch.signatures(direction, source, known.values()).items():
        if not firing:
            remedy = f"Have a DBA apply: {direction.config.command} sql install"
            raise ConfigError(f"{name} is not captured in the {source.side}. {remedy}")
        registry.note_storage(target, known[name], storage)
        registry.move(target, name, Transition.SKIP_LOAD if known[name].loaded else Transition.START_LOAD)
