"""`tieout setup`: checks everything first, then installs. A first set-up that fails takes back what it did."""

import contextlib
import logging
from collections.abc import Collection, Iterator

import psycopg

from tieout.capture import describe, watch
from tieout.capture.connector import settings as connector
from tieout.capture.connector.streams import Report, Stream, create_polled_topic, streams_of
from tieout.capture.debezium import purge
from tieout.capture.describe import SourceTable
from tieout.capture.topic import settings_check
from tieout.config import Config
from tieout.guards import copies, identity, requirements
from tieout.guards.requirements import refuse
from tieout.handlers import handled
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ConfigError, Gap, TieoutError, nearest
from tieout.model.lifecycle import Transition
from tieout.ops.recovery import rederive
from tieout.ops.setup import dba, losses, replicas, teardown
from tieout.ops.status import disk
from tieout.pg import catalog
from tieout.pg.db import Database, source_of, target_of
from tieout.pipeline import inputs
from tieout.store import ddl, installation, outbox, progress, registry, state
from tieout.twoway import pair

log = logging.getLogger(__name__)


class Setup:
    def __init__(
        self,
        config: Config,
        report: Report,
        skip: Collection[str] = (),
        adopt: Collection[str] = (),
        *,
        new_target: bool = False,
    ) -> None:
        self.config = config
        self.report = report
        self.adopt = adopt
        self.new_target = new_target
        ours = {"source": config.installs, "topics": config.kafka, "connector": config.has_connector}
        self.parts = {part for part, applies in ours.items() if applies} - set(skip)
        self.source = source_of(config) if config.source else None
        self.target = target_of(config) if config.target else None
        self.cluster = Cluster(config) if config.kafka else None
        self.tables: list[SourceTable] = []
        self._had_state = False
        self.streams: list[Stream] = []

    def run(self, *, dry_run: bool = False) -> None:
        with contextlib.ExitStack() as stack:
            for db in filter(None, (self.source, self.target)):
                stack.enter_context(db)
                stack.enter_context(db.locked("setup"))
            with self._trying_out():
                target_steps = self._check()
            if dry_run:
                for step in self._plan(target_steps):
                    self.report(step)
                return
            with contextlib.ExitStack() as undo:
                if "source" in self.parts and self.source and self.cluster and not self.source.exists():
                    had_outbox = outbox.exists(self.source)
                    topics = self.cluster.names(f"{self.config.name}.")
                    undo.callback(self._take_back, self._absent_replicas(), topics, had_outbox)
                self._install()
                undo.pop_all()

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
        config, source, target = self.config, self.source, self.target
        if target:
            identity.require(config, source or target, target, new_target=self.new_target)
        if self.cluster:
            # Two services may subscribe to each other, and one of them must be first. `run` insists on the other.
            inputs.require_topics(
                config, self.cluster, [*config.subscribed_topics * (not config.installs), *config.foreign_topics]
            )
            refuse(settings_check.problems(config))
            if "topics" not in self.parts:
                inputs.require_topics(config, self.cluster, config.polled_topics)
        if target:
            self.tables = describe.everything(config, source, target)
        if source:
            refuse(requirements.source_for_reading(source, [table.shape for table in self.tables]))
        names = [table.name for table in self.tables]
        for name in set(self.adopt) - set(names):
            raise ConfigError(f"--adopt names {name!r}, which is not in [tables].{nearest(name, names)}")
        if source and self.cluster and config.installs:
            self.streams = streams_of(config, source, [(table.settings, table.shape) for table in self.tables])
            self._check_capture(source)
            self._check_streams(source, self.cluster)
        steps: list[str] = []
        if target:
            refuse(requirements.target_itself(target))
            steps = replicas.sync(config, source, target, self.tables, self.adopt)
            steps += self._remove_copies(target)
        return steps

    def _remove_copies(self, target: Database) -> list[str]:
        return copies.remove(self.config, self.source, target) if self.source else []

    def _check_capture(self, source: Database) -> None:
        refuse(requirements.source_for_streaming(source, self.config))
        for table in self.tables:
            if table.settings.kind == "wal":
                refuse(watch.unloggable(table.name, table.settings, table.relation))
        ddl.installed_format(source, "outbox")
        if "source" in self.parts:
            ours = [table.shape for table in self.tables if table.settings.is_captured]
            refuse(requirements.source_for_installing(source, self.config, ours))
        if ddl.installed_format(source, self.config.capture_schema) != ddl.FORMAT and "source" not in self.parts:
            raise ConfigError(
                "The source's part is not installed, or is out of date. Have a DBA apply: tieout sql install"
            )
        dba.table_calls(self.config, source, self.tables)
        if "source" not in self.parts:
            refuse(requirements.triggers(source, self.tables))

    def _check_streams(self, source: Database, cluster: Cluster) -> None:
        config = self.config
        cluster.brokers()
        if self.target and self.target.exists() and state.read(self.target).source:
            watch.check_source(config, source, self.target)
            inputs.verify(config, cluster, self.target)
        in_use = ConfigError(
            f"Another source has, or had, a pipeline named {config.name!r} on this Kafka. "
            "Choose another `name`. If that one is gone for good, remove what is left of it: tieout teardown"
        )
        if not source.exists() and any(cluster.ends(cluster.topics([config.changes_topic]).values()).values()):
            raise in_use
        for stream in self.streams:
            if "topics" not in self.parts:
                inputs.require_topics(config, cluster, stream.topics)
            if "connector" in self.parts:
                running, ours = stream.connect.settings(), stream.settings()
                stream.connect.require_plugin(ours["connector.class"])
                if running and running.get(connector.SOURCE_ID) not in (None, ours[connector.SOURCE_ID]):
                    raise in_use
                if running and source.exists() and not stream.has_slot():
                    raise Gap(f"The replication slot is gone, and a new one would skip what it held. {inputs.HEAL}")
                if running != ours:  # its first statement calls what is not installed yet
                    stream.connect.validate(ours | {"database.initial.statements": ""})

    def _plan(self, target_steps: list[str]) -> list[str]:
        config, steps = self.config, []
        if self.source and "source" in self.parts and not self.source.exists():
            steps.append("install the outbox, the changelog and the publication in the source")
        for stream in self.streams:
            if "source" in self.parts and not stream.has_slot():
                steps.append(f"create the slot {stream.slot}")
            if self.cluster and "topics" in self.parts:
                missing = [name for name in stream.topics if not self.cluster.topics([name])]
                steps += [f"create the topic {name} with {config.topics.partitions} partitions" for name in missing]
            if "connector" in self.parts and not stream.is_running():
                steps.append(f"start the connector {stream.connect.name}")
        if self.cluster:
            absent = set(config.polled_topics) - set(self.cluster.topics(config.polled_topics))
            steps += [f"create the topic {name} with {config.topics.partitions} partitions" for name in absent]
        steps += target_steps
        if self.source and "source" in self.parts:
            steps += dba.table_calls(config, self.source, self.tables)
        if self.source and config.installs and self.tables:
            steps.append(disk.estimate(config, self.source, [t for t in self.tables if t.relation.oid]))
        return steps

    def _install(self) -> None:
        """The slot comes before the triggers, so that no captured change precedes the stream."""
        config, source, target = self.config, self.source, self.target
        if source and "source" in self.parts:
            self._install_source(source)
        for stream in self.streams:
            self._install_stream(stream)
        if self.cluster and "topics" in self.parts:
            create_polled_topic(config, self.cluster, self.report)
        remapped = self._install_target(target) if target else []
        if source and "source" in self.parts:
            for step, call in dba.table_calls(config, source, self.tables).items():
                ddl.run_ddl(source, call)
                self.report(step)
        if (
            source
            and len(self.streams) == 1
            and "connector" in self.parts
            and installation.slot_status(source, config.wal_slot)
        ):
            teardown.remove_stream(Stream(config, source, []), self.report, slot="source" in self.parts)
        if source and target and config.installs:
            identity.remember_target(config, source, target)
            _confirm_capture(source, target)
        for name in remapped:
            self.report(f"rederive {rederive.rederive(config, name).done:,} keys of {name}")

    def _install_source(self, source: Database) -> None:
        config = self.config
        if ddl.installed_format(source, config.capture_schema) != ddl.FORMAT:
            stale = ddl.installed_format(source, "outbox") != ddl.FORMAT
            ddl.run_ddl(source, ddl.install_script(config, outbox=stale))
            self.report("install the outbox, the changelog and the publication in the source")
        ddl.run_ddl(source, dba.grants(config))

    def _install_stream(self, stream: Stream) -> None:
        assert self.cluster is not None
        new_slot = "source" in self.parts and not stream.has_slot()
        if new_slot and stream.source.value(
            "select exists (select from pg_stat_activity where backend_xid is not null)"
        ):
            log.info("Creating the slot, which waits for the transactions that are open in the source")
        if "source" in self.parts:
            stream.create_slot()
        if new_slot:
            self.report(f"create the slot {stream.slot}")
        if "topics" in self.parts:
            stream.create_topics(self.cluster, self.report)
        stream.aim_markers(self.cluster)
        if "connector" in self.parts:
            if "source" in self.parts:
                stream.make_failover(self.report)
            changed = not stream.is_running()
            stream.configure()
            if new_slot:
                stream.connect.forget_offsets()
            stream.start(self.cluster)
            if changed:
                self.report(f"start the connector {stream.connect.name}")

    def _install_target(self, target: Database) -> list[str]:
        """Returns the tables whose mapping has changed, and that have no source to be reconciled with."""
        with target.transaction():
            if self._had_state:
                state.migrate(target)
            before = registry.read(target) if self._had_state else {}
            steps = replicas.sync(self.config, self.source, target, self.tables, self.adopt)
            steps += self._remove_copies(target)
            identity.remember_source(self.config, self.source or target, target)
            handled.reset(self.config, target)
            if self.cluster:
                absent = set(self.config.subscribed_topics) - set(self.cluster.topics(self.config.subscribed_topics))
                inputs.follow_new(self.config, self.cluster, target, absent)
                steps += [
                    f"leave {name} for later: Kafka has no such topic until its publisher is set up" for name in absent
                ]
            if self.source and self.config.installs and (health := installation.health(self.source)):
                state.update(target, source=state.read(target).source or health.identity)
        for step in (*steps, *purge.purge(self.config, target)):
            self.report(step)
        after = {name: now.spec for name, now in registry.read(target).items() if name in before}
        return [
            name
            for name, now in after.items()
            if now.source.origin in ("messages", "replica") and now.recipe != before[name].spec.recipe
        ]

    def _absent_replicas(self) -> list[str]:
        names = [table.settings.target or table.name for table in self.tables]
        return [name for name in names if self.target and not catalog.find(self.target, name)]

    def _take_back(self, new_tables: list[str], old_topics: Collection[str], had_outbox: bool) -> None:
        log.info("Set-up has failed, so what it did is being removed")
        skip = {"connector"} - self.parts
        with contextlib.suppress(TieoutError, psycopg.Error):  # the first error is the one to show
            teardown.remove(self.config, lambda _: None, skip=skip, keep_topics=old_topics, keep_state=self._had_state)
            if self.source and not had_outbox:
                teardown.remove_unused_outbox(self.config, self.source)
            if self.target and self._had_state:  # it goes back to what it was doing with no capture
                state.update(self.target, source=None)
                for replica in registry.read(self.target).values():
                    if replica.spec.settings.is_captured:
                        registry.move(self.target, replica.name, Transition.LOSE_CAPTURE)
                for topic in self.config.own_topics:
                    progress.forget(self.target, topic)
            for name in new_tables:
                if self.target and (relation := catalog.find(self.target, name)):
                    self.target.run(f"drop table {catalog.qualified(relation.shape)}")


def set_up(
    config: Config,
    report: Report,
    skip: Collection[str],
    adopt: Collection[str],
    *,
    dry_run: bool,
    new_target: bool = False,
) -> None:
    """Both directions. The way back is checked first where it can be, so that a refusal leaves nothing half done."""
    forward, back = Setup(config, report, skip, adopt, new_target=new_target), pair.back(config)
    trial = Setup(config, lambda _: None, skip, adopt, new_target=new_target)
    if back is None:
        for former in teardown.directions(config)[1:]:
            trial.run(dry_run=True)
            with pair.from_behind():
                if lost := losses.of(former, skip):
                    raise ConfigError(f"Removing `owners` would lose {lost}. Put them back until that is dealt with.")
                if not dry_run:
                    teardown.remove(former, lambda _: None, skip=skip)
            report(f"remove {former.name} with its conflict log, since no table has `owners` any more")
        forward.run(dry_run=dry_run)
        return
    trial.run(dry_run=True)
    with target_of(config) as target:
        checkable = all(catalog.find(target, name) for name in back.tables)
    with pair.from_behind(), source_of(back) as behind:
        refuse(requirements.source_for_streaming(behind, back))
        if checkable:
            Setup(back, lambda _: None, skip).run(dry_run=True)
    forward.run(dry_run=dry_run)
    with pair.from_behind():
        if checkable or not dry_run:
            Setup(back, lambda step: report(f"{step} (for {back.name})"), skip).run(dry_run=dry_run)


def _confirm_capture(source: Database, target: Database) -> None:
    """From here on the tables may be loaded: whatever a load misses, their capture has seen."""
    known = installation.captured(source)
    for replica in registry.read(target).values():
        if replica.spec.settings.is_captured and not replica.cut_at:
            found = installation.capture_of(source, replica.spec, known)
            if not (found and found.firing):
                raise ConfigError(f"{replica.name} is not captured in the source. Have a DBA apply: tieout sql install")
            registry.note_storage(target, replica, found.storage)
            registry.move(target, replica.name, Transition.SKIP_LOAD if replica.loaded else Transition.START_LOAD)
