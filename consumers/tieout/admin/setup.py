"""`tieout setup`: checks everything first, then installs. A first set-up that fails takes back what it did."""

import contextlib
import logging
from collections.abc import Callable, Collection

import psycopg

from tieout import fence
from tieout.admin import replicas, requirements, teardown
from tieout.admin.replicas import refuse
from tieout.config import Config
from tieout.errors import ConfigError, Gap, TieoutError, nearest
from tieout.jobs import inputs, watch
from tieout.kafka import connector
from tieout.kafka.cluster import Cluster
from tieout.pg import catalog, mapping
from tieout.pg.db import Database, source_of, target_of
from tieout.retry import wait_until
from tieout.sources import capture
from tieout.store import registry, state

log = logging.getLogger(__name__)

_FIRST_MARKER_SECONDS = 60


def table_calls(config: Config, source: Database, tables: list[replicas.Wanted]) -> dict[str, str]:
    """The SQL that makes the source's triggers match these tables, by what each statement does."""
    known, calls = capture.captured(source), {}
    kept = [capture.triggers_of(table.name, table.relation.shape, known) for table in tables]
    for stale in known:
        if stale not in kept:
            calls[f"take the triggers off {stale.source}"] = capture.release_call(config, stale.source)
    for table in tables:
        shape, key = mapping.source_side(table.name, table.settings, table.relation)
        calls[f"capture {table.name} with triggers"] = capture.capture_call(
            config, table.name, table.settings, shape, key
        )
    if config.source and config.source.outbox:
        shape = catalog.require(source, config.source.outbox).shape
        refuse(requirements.outbox(shape))
        script = capture.script(config, "adopt_outbox.sql", outbox=catalog.qualified(shape))
        calls[f"publish what is inserted into {config.source.outbox}"] = script
    return calls


def grants(config: Config) -> str:
    script = "".join(
        capture.script(config, "grant_emitter.sql", role=role)
        for role in (config.source.emitters if config.source else ())
    )
    role = str(config.connect.config.get("database.user", "")) if config.connect else ""
    if role and not role.startswith("${"):
        script += capture.script(config, "grant_connector.sql", role=role)
    return script


def start_connector(config: Config, source: Database, cluster: Cluster) -> None:
    """Start it, and see a marker through to Kafka: Connect says RUNNING of a task that is getting nowhere."""
    connect = connector.connect_of(config)
    connect.start()
    topics = cluster.topics(config.own_topics).values()
    before = cluster.ends(topics)
    fence.request(source)

    def arrived() -> bool:
        return connect.status().state == "FAILED" or all(end > before[at] for at, end in cluster.ends(topics).items())

    if not wait_until(arrived, _FIRST_MARKER_SECONDS, 0.1):
        raise TieoutError(
            f"The connector is running, but nothing has reached Kafka in {_FIRST_MARKER_SECONDS} s. "
            "See the worker's log, and check that its role has REPLICATION and may write to the topics."
        )
    if (status := connect.status()).state == "FAILED":
        raise TieoutError(f"The connector has failed. Connect says: {status.error}")


def connector_settings(config: Config, source: Database) -> dict[str, str]:
    health = capture.health(source)
    return connector.settings(config, capture.login(source)) | {
        connector.SOURCE_ID: health.installation if health else ""
    }


class Setup:
    def __init__(
        self, config: Config, report: Callable[[str], None], skip: Collection[str] = (), adopt: Collection[str] = ()
    ) -> None:
        self.config = config
        self.report = report
        self.adopt = adopt
        self.parts = {"source", "topics", "connector"} - set(skip) if config.captures else set()
        self.source = source_of(config) if config.source else None
        self.target = target_of(config) if config.target else None
        self.cluster = Cluster(config) if config.kafka else None

    def run(self, *, dry_run: bool = False) -> None:
        with contextlib.ExitStack() as stack:
            for db in filter(None, (self.source, self.target)):
                stack.enter_context(db)
                stack.enter_context(db.locked("setup"))
            target_steps = self._check()
            if dry_run:
                for step in self._plan(target_steps):
                    self.report(step)
                return
            first = (
                self.config.captures and "source" in self.parts and self.source is not None and not self.source.exists()
            )
            with contextlib.ExitStack() as undo:
                if first and self.cluster:
                    undo.callback(
                        self._take_back,
                        self._absent_replicas(),
                        set(self.cluster.topics(self.config.own_topics)),
                    )
                self._install()
                undo.pop_all()

    def _check(self) -> list[str]:
        """Refuse whatever can be foreseen, and return what would be done in the target."""
        config, source, target = self.config, self.source, self.target
        self.tables = replicas.wanted(config, source) if source else []
        names = [table.name for table in self.tables]
        for name in set(self.adopt) - set(names):
            raise ConfigError(f"--adopt names {name!r}, which is not in [tables].{nearest(name, names)}")
        if source:
            shapes = [mapping.source_side(table.name, table.settings, table.relation)[0] for table in self.tables]
            refuse(requirements.source_for_reading(source, shapes))
            if config.captures:
                refuse(requirements.source_for_streaming(source))
                if "source" in self.parts:
                    refuse(requirements.source_for_installing(source, config, shapes))
                table_calls(config, source, self.tables)
                self._check_stream(source)
        if self.cluster:
            skipped = [] if "topics" in self.parts else config.own_topics
            inputs.require_topics(config, self.cluster, [*skipped, *(f"{name}.events" for name in config.subscribe)])
        steps: list[str] = []
        if target:
            refuse(requirements.target_itself(target))
            with target.transaction():
                steps = replicas.sync(config, source, target, self.tables, self.adopt)
                raise psycopg.Rollback
        return steps

    def _check_stream(self, source: Database) -> None:
        config = self.config
        assert self.cluster is not None
        capture.installed_format(source, "outbox")
        installed = capture.installed_format(source, config.capture_schema) is not None
        if not installed and "source" not in self.parts:
            raise ConfigError("The source's part is not installed. Have a DBA apply: tieout sql install")
        self.cluster.brokers()
        if self.target and self.target.exists() and state.read(self.target).source:
            watch.check_source(source, self.target, config.own_topics)
            inputs.verify(config, self.cluster, self.target)
        in_use = (
            f"Another source has, or had, a pipeline named {config.name!r} on this Kafka. "
            "Choose another `name`, or remove what is left of it: tieout teardown"
        )
        if not installed and any(self.cluster.ends(self.cluster.topics([config.changes_topic]).values()).values()):
            raise ConfigError(in_use)
        if "connector" in self.parts:
            connect, wanted = connector.connect_of(config), connector_settings(config, source)
            connect.require_plugin(wanted["connector.class"])
            running = connect.settings()
            if running and running.get(connector.SOURCE_ID, wanted[connector.SOURCE_ID]) != wanted[connector.SOURCE_ID]:
                raise ConfigError(in_use)
            if running and (health := capture.health(source)) and health.slot in (None, "lost"):
                raise Gap(f"The replication slot is gone, and a new one would skip what it held. {inputs.HEAL}")
            if running != wanted:
                connect.validate(wanted | {"database.initial.statements": ""})  # they call what is not installed yet

    def _plan(self, target_steps: list[str]) -> list[str]:
        config, steps = self.config, []
        if self.source and "source" in self.parts:
            steps.append(f"install the outbox, the changelog, and the publication and slot {config.slot} in the source")
        if self.cluster and "topics" in self.parts:
            missing = [name for name in config.own_topics if not self.cluster.topics([name])]
            steps += [f"create the topic {name} with {config.topics.partitions} partitions" for name in missing]
        if "connector" in self.parts:
            steps.append(f"start the connector {config.connector}")
        steps += target_steps
        if self.source and "source" in self.parts:
            steps += table_calls(config, self.source, self.tables)
        if self.source and config.captures and self.tables:
            steps.append(_disk_estimate(config, self.source, self.tables))
        return steps

    def _install(self) -> None:
        """The slot comes before the triggers, so that no captured change precedes the stream."""
        config, source, target, cluster = self.config, self.source, self.target, self.cluster
        if source and cluster and config.captures:
            self._install_stream(source, cluster)
        if target:
            with target.transaction():
                steps = replicas.sync(config, source, target, self.tables, self.adopt)
                if cluster:
                    inputs.follow_new(config, cluster, target)
                if source and (health := capture.health(source)):
                    target.run("update @.pipeline set source = $1 where source is null", health.identity)
            for step in steps:
                self.report(step)
        if source and "source" in self.parts:
            before = capture.captured(source)
            for step, call in table_calls(config, source, self.tables).items():
                capture.run_ddl(source, call)
                if before != (before := capture.captured(source)) or step.startswith("publish"):
                    self.report(step)
        if source and target and config.captures:
            _confirm_capture(source, target)

    def _install_stream(self, source: Database, cluster: Cluster) -> None:
        config = self.config
        new_slot = False
        if "source" in self.parts:
            if capture.installed_format(source, config.capture_schema) != capture.FORMAT:
                outbox = capture.installed_format(source, "outbox") != capture.FORMAT
                capture.run_ddl(source, capture.install_script(config, outbox=outbox))
                self.report("install the outbox, the changelog and the publication in the source")
            if script := grants(config):
                capture.run_ddl(source, script)
            if new_slot := (health := capture.health(source)) is not None and health.slot is None:
                if source.value("select exists (select from pg_stat_activity where backend_xid is not null)"):
                    log.info("Creating the slot, which waits for the transactions that are open in the source")
                self.report(f"create the slot {config.slot}")
            capture.create_slot(source, config)
        for name in config.own_topics:
            if "topics" in self.parts and not cluster.topics([name]):
                cluster.create(name, config.topics.partitions)
                self.report(f"create the topic {name} with {config.topics.partitions} partitions")
        topics = cluster.topics(config.own_topics)
        source.run(capture.topics_call(config, {name: topic.partitions for name, topic in topics.items()}))
        if "connector" in self.parts:
            connect, wanted = connector.connect_of(config), connector_settings(config, source)
            running = connect.settings()
            changed = running != wanted or connect.status().state != "RUNNING"
            if running is None:
                connect.create_stopped(wanted)
            elif running != wanted:
                connect.stop()  # or the old task's state could be taken for the new one's
                connect.put(wanted)
            if new_slot:
                connect.forget_offsets()
            start_connector(config, source, cluster)
            if changed:
                self.report(f"start the connector {config.connector}")

    def _absent_replicas(self) -> list[str]:
        names = [table.settings.target or table.name for table in self.tables]
        return [name for name in names if self.target and not catalog.find(self.target, name)]

    def _take_back(self, new_tables: list[str], old_topics: Collection[str]) -> None:
        log.info("Set-up has failed, so what it did is being removed")
        with contextlib.suppress(TieoutError, psycopg.Error):  # the first error is the one to show
            teardown.remove(self.config, lambda _: None, keep_topics=old_topics, skip={"connector"} - self.parts)
            for name in new_tables:
                if self.target and (relation := catalog.find(self.target, name)):
                    self.target.run(f"drop table {catalog.qualified(relation.shape)}")


def _confirm_capture(source: Database, target: Database) -> None:
    """From here on the tables may be loaded: whatever a load misses, the triggers have seen."""
    known = capture.captured(source)
    for replica in registry.read(target).values():
        triggers = capture.triggers_of(replica.name, replica.spec.source, known)
        if not (triggers and triggers.firing):
            raise ConfigError(f"{replica.name} lacks its triggers. Have a DBA apply: tieout sql install")
        watch.note_storage(target, replica, triggers.storage)
        target.run("update @.tables set captured = true where id = $1 and not captured", replica.id)


def _disk_estimate(config: Config, source: Database, tables: list[replicas.Wanted]) -> str:
    """An image is about its row plus its column names; a changelog row adds its envelope."""
    rows = replica = ledger = 0
    for table in tables:
        count, size = catalog.estimate(source, table.relation.shape)
        rows, replica = rows + count, replica + size
        ledger += size + count * (60 + sum(len(name) + 8 for name in table.relation.shape.names))
    change = (ledger // rows if rows else 300) + 220
    pretty = source.rows(
        "select pg_size_pretty($1::bigint), pg_size_pretty($2::bigint), pg_size_pretty($3::bigint)",
        replica,
        ledger,
        change * 10**6,
    )[0]
    return (
        f"need about {pretty[0]} for the replicas and {pretty[1]} for the ledger in the target, and in the source "
        f"{pretty[2]} for each million changes, which stay {config.keep.changelog}"
    )
