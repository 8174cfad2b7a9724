"""`capture = "trigger"`, the default. It also installs the outbox, so it is on even with no table of its own."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial

from tieout.apply.pack_writer import PackWriter
from tieout.capture import describe
from tieout.capture.base import Signature
from tieout.capture.connector import settings as connector
from tieout.capture.connector.streams import Relayed, Stream, name_in_use
from tieout.capture.installed import InstalledCapture
from tieout.capture.steps import LeftTable, Report, SetUp, SourceTable, Step
from tieout.capture.trigger import source_needs
from tieout.capture.trigger.relay import Relay
from tieout.config.kinds import TriggerSettings
from tieout.guards import history
from tieout.kafka.cluster import Cluster
from tieout.model.errors import ConfigError, Gap
from tieout.model.messages import Change, Key
from tieout.model.problems import Findings, as_problems, refuse
from tieout.model.tables import Table
from tieout.pg import catalog, mapping, slots
from tieout.pg.catalog import Relation
from tieout.pg.db import Database, quote, source_of
from tieout.pg.snapshots import Snapshot
from tieout.pipeline.inputs import HEAL
from tieout.pipeline.job import Job
from tieout.store import changelog, ddl, installation
from tieout.store.registry import Replica

_UNBOUNDED_SLOT = (
    "Nothing bounds the slot, so a stopped connector would fill the {}'s disk with WAL. Choose a size that the disk "
    "can spare, and run: ALTER SYSTEM SET max_slot_wal_keep_size = '20GB'; SELECT pg_reload_conf(). "
    "`tieout heal` recovers a slot that passes it."
)


class TriggerCapture(InstalledCapture[TriggerSettings]):
    name = "trigger"
    settings_type = TriggerSettings
    has_changelog = True
    writer = PackWriter

    def locate(self, source: Database, name: str, settings: TriggerSettings) -> Relation:
        """The table of this name or, if its owner has renamed it, the one that has its triggers."""
        if relation := catalog.find(source, name):
            return relation
        return catalog.require(
            source, next((t.source for t in installation.captured(source) if t.table_name == name), name)
        )

    def shows_settings(self, source: Database, stored: Table) -> bool:
        triggers = installation.triggers_of(stored.name, stored.source, installation.captured(source))
        has_sql = stored.settings.where or stored.settings.columns
        return not has_sql and triggers is not None and triggers.sends(stored.settings, stored.source, stored.key)

    def now(self, source: Database | None) -> int:
        return installation.next_version(source) if source else 0

    def load_version(self, source: Database | None) -> int:
        return self.now(source)

    def version_to_load_again(self, source: Database | None, target: Database, old: Replica) -> int:
        return self.now(source)

    def _refusals(self, source: Database, tables: list[SourceTable], *, installing: bool) -> Iterator[str]:
        yield from source_needs.for_streaming(source, self.config)
        ddl.installed_format(source, "outbox")  # which refuses a newer one
        if installing:
            yield from source_needs.for_installing(
                source, self.config, [t.shape for t in tables if t.settings.installs]
            )
        else:
            yield from source_needs.of_triggers(source, self.config, self.own(tables))

    def check(self, setup: SetUp) -> None:
        assert setup.source is not None
        config, source, installing = self.config, setup.source, "source" not in setup.skip
        if ddl.installed_format(source, config.capture_schema) != ddl.FORMAT and not installing:
            refuse(source_needs.for_streaming(source, config))
            raise ConfigError(
                f"The {source.side}'s part is not installed, or is out of date. Have a DBA apply: "
                f"{config.command} sql install"
            )
        refuse(self._refusals(source, setup.tables, installing=installing))
        cluster = None if source.exists() else setup.cluster
        if cluster and any(cluster.ends(cluster.topics([config.changes_topic]).values()).values()):
            raise name_in_use(config)
        super().check(setup)

    def steps_before_target(self, setup: SetUp) -> Iterator[Step]:
        if (source := setup.source) and "source" not in setup.skip:
            if ddl.installed_format(source, self.config.capture_schema) != ddl.FORMAT:
                script = ddl.install_script(self.config, outbox=ddl.installed_format(source, "outbox") != ddl.FORMAT)
                text = f"install the outbox, the changelog and the publication in the {source.side}"
                yield Step(text, partial(ddl.run_ddl, source, script))
            yield Step(None, partial(ddl.run_ddl, source, ddl.grants(self.config)))
        yield from super().steps_before_target(setup)

    def source_calls(self, source: Database, tables: list[SourceTable], left: Sequence[LeftTable]) -> dict[str, str]:
        config, known, ours = self.config, installation.captured(source), self.own(tables)
        kept = [installation.triggers_of(table.name, table.relation.shape, known) for table in ours]
        calls = {
            f"take the triggers off {t.source}": ddl.release_call(config, t.source)
            for t in known
            if t not in kept and all(table.name != t.table_name for table in left)
        }
        for table, found in zip(ours, kept, strict=True):
            shape, key = mapping.source_side(table.name, table.settings, table.relation)
            is_current = found and found.by_key == config.by_key and not found.is_outdated
            if not (found and is_current and found.sends(table.settings, shape, key)):
                calls[f"capture {table.name} with triggers"] = ddl.capture_call(
                    config, table.name, table.settings, shape, key
                )
        outbox = catalog.require(source, config.source.outbox) if config.source and config.source.outbox else None
        adopted = "select tgrelid from pg_trigger where tgname = $1 and tgparentid = 0 and tgenabled <> 'D'"
        if source.column(adopted, f"{config.slot}_forward") != ([outbox.oid] if outbox else []):
            refuse(source_needs.of_outbox(outbox.shape) if outbox else ())
            script = ddl.script(config, "adopt_outbox.sql", outbox=catalog.qualified(outbox.shape) if outbox else "")
            calls[f"publish what is inserted into {outbox.shape if outbox else 'no outbox but ours'}"] = script
        ordering = "select count(*) from pg_trigger where tgname = $1 and tgenabled = 'A'"
        if source.value(ordering, f"{config.slot}_commit") != 2 * config.relays:
            step = f"{'note' if config.relays else 'stop noting'} the order in which events commit, for the relay"
            calls[step] = f"call {quote(config.capture_schema)}.order_commits({config.relays});\n"
        return calls

    def stream(self, source: Database, tables: list[SourceTable], left: Sequence[LeftTable]) -> Stream:
        return Relayed(self.config, source) if self.config.relays else Stream(self.config, source)

    def existing_topics(self, cluster: Cluster) -> list[str]:
        return list(cluster.topics(self.config.own_topics))

    def remove(self, source: Database, skip: Collection[str], report: Report) -> None:
        config = self.config
        if "connector" not in skip and config.has_connector:
            Stream(config, source).remove_connector(report)
        if "source" not in skip and source.exists():
            for table in installation.captured(source):  # one at a time, so that no writer waits for all the locks
                ddl.run_ddl(source, ddl.release_call(config, table.source))
            slots.drop_slot(source, config.slot)
            ddl.run_ddl(source, ddl.script(config, "uninstall.sql"))
            report(f"remove the triggers, the slot, the publication and the changelog from the {source.side}")

    @property
    def shared_topic(self) -> str:
        return self.config.changes_topic

    def topics(self, target: Database | None) -> list[str]:
        return self.config.own_topics

    def jobs(self, stop: threading.Event) -> Iterable[Job]:
        if self.config.relays:  # it has a lock of its own, in the source
            relay = Relay(self.config, stop)
            yield Job("relay", lambda source, _: relay.run(source), every=0.002, feeds=True)

    def may_have_changed(self, source: Database, name: str, since: Snapshot) -> bool:
        return changelog.written_since(source, since, [name]) is not None

    def logged_versions(self, source: Database, name: str, since: int, keys: Sequence[Key]) -> tuple[list[int], int]:
        return changelog.newest_versions(source, name, since, keys)

    def logged_changes(self, source: Database, name: str, key: Sequence[str], limit: int) -> list[Change]:
        return changelog.latest(source, name, key, limit) if self.is_on else []

    def signatures(self, source: Database, tables: Sequence[Table]) -> dict[str, Signature]:
        known = installation.captured(source)
        found = {table.name: installation.triggers_of(table.name, table.source, known) for table in tables}
        return {
            name: Signature(one.firing, one.storage) if one else Signature(False, None) for name, one in found.items()
        }

    def check_source(self, source: Database, target: Database) -> None:
        if reason := history.why_rewound(self.config, source, target):
            raise Gap(f"{reason} First check that {source.side}.dsn is right. {HEAL}")
        if self.config.has_connector:
            self.require_slot(source, self.config.slot)

    def why_stalled(self) -> str | None:
        for connect in connector.connects_of(self.config, patient=False):
            if (status := connect.status()).state in ("MISSING", "FAILED", "STOPPED", "PAUSED"):
                return connector.trouble(connect, status)
        return None

    def examine_source(self, source: Database, tables: list[SourceTable]) -> Findings:
        installed = ddl.installed_format(source, self.config.capture_schema) is not None
        yield from as_problems(self._refusals(source, tables, installing=not installed))
        if self.config.has_connector:
            if source.value("show max_slot_wal_keep_size") == "-1":
                yield "problem", _UNBOUNDED_SLOT.format(source.side)
            yield from self.examine_slot(source, self.config.slot)

    def checks(self) -> dict[str, Callable[[], Findings]]:
        return {"connector": self._examine_connectors} if self.config.has_connector else {}

    def _examine_connectors(self) -> Findings:
        with source_of(self.config) as source:
            for stream in describe.streams(self.direction, source, describe.from_source(self.direction, source)):
                running, ours = stream.connect.settings() or {}, stream.settings()
                stream.connect.require_plugin(ours["connector.class"])
                names = sorted((running.keys() | ours.keys()) - {connector.SOURCE_ID}) if running else []
                if drifted := ", ".join(name for name in names if running.get(name) != ours.get(name)):
                    yield "problem", f"The connector's {drifted} is not what tieout.toml asks for. Run: tieout setup"
