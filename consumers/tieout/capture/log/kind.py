"""`capture = "wal"`: a second connector reads the tables themselves, so they need no triggers."""

import logging
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

from msgspec import structs

from tieout.apply.batch import Batch
from tieout.apply.transaction import Transaction
from tieout.capture.base import Signature
from tieout.capture.connector.streams import Stream, wal_topic
from tieout.capture.debezium.kind import EnvelopeCapture
from tieout.capture.installed import InstalledCapture
from tieout.capture.log import publication, reloaded
from tieout.capture.steps import LeftTable, Report, SetUp, SourceTable, Step
from tieout.config.kinds import LogSettings
from tieout.kafka.cluster import Cluster
from tieout.kafka.records import Decoders
from tieout.model.messages import log_version, table_stream
from tieout.model.problems import Findings, as_problems, refuse
from tieout.model.settings import Settings
from tieout.model.tables import Shape, Table
from tieout.pg import mapping, slots
from tieout.pg.db import Database
from tieout.pipeline.job import Job
from tieout.store import ddl, installation, registry, state
from tieout.store.registry import Replica

log = logging.getLogger(__name__)


class LogCapture(InstalledCapture[LogSettings], EnvelopeCapture[LogSettings]):
    name = "wal"
    settings_type = LogSettings
    follows_from_end = True

    def cannot_capture(self, table: SourceTable) -> Iterator[str]:
        name, settings, relation = table.name, table.settings, table.relation
        from tieout.capture.debezium.postgres import unsupported

        shape, key = mapping.source_side(name, settings, relation)
        primary = next((unique.columns for unique in relation.unique_keys if unique.primary), ())
        if set(key) != set(primary) or not relation.logs_key:
            yield (
                f'capture = "wal" needs {name} keyed by its primary key, with REPLICA IDENTITY DEFAULT or FULL. '
                "Use triggers."
            )
        for column in shape.columns:
            if reason := unsupported(column):
                yield (
                    f'capture = "wal" cannot copy {name}.{column.name} exactly: {reason}. Exclude it, or use triggers.'
                )

    def version_to_load_again(self, source: Database | None, target: Database, old: Replica) -> int:
        """The source's time, and no position: a transaction that is still open has written at earlier ones."""
        assert source is not None
        return log_version(0, 0, int(source.now().timestamp() * 1000))

    def decoders(self, replicas: list[Replica]) -> Decoders:
        decoders = dict(super().decoders(replicas))
        for replica in (replica for replica in replicas if replica.load_version and not replica.removed):
            topic, any_key = self.own_topic(replica.spec), self._decoder(structs.replace(replica.spec, key=()))
            decoders[topic] = partial(reloaded.read, replica, decoders[topic], any_key)
        return decoders

    def settle_versions(self, tx: Transaction, replica: Replica, batch: Batch) -> None:
        if replica.load_version:
            reloaded.hold_misread(tx, replica, batch, lambda: self.decoders([replica])[self.own_topic(replica.spec)])

    def check_table(self, source: Database, table: SourceTable) -> None:
        refuse(publication.refusals(source, [table.relation.oid]))

    def _logged(self, tables: list[SourceTable], left: Sequence[LeftTable]) -> list[tuple[Settings, Shape]]:
        """A table that is left keeps its place, or the connector's settings would change."""
        kept = [table for table in left if type(table.settings) is self.settings_type]
        every: list[SourceTable | LeftTable] = [*self.own(tables), *kept]
        return [(t.settings, shape) for t in sorted(every, key=lambda t: self._place(t.name)) if (shape := t.shape)]

    def _place(self, name: str) -> tuple[int, str]:
        return list(self.sections).index(name) if name in self.sections else -1, name

    def source_calls(self, source: Database, tables: list[SourceTable], left: Sequence[LeftTable]) -> dict[str, str]:
        logged, published = self.own(tables), publication.tables(source, self.config.wal_slot)
        refuse(publication.refusals(source, [table.relation.oid for table in logged]))
        kept = [shape for _, shape in self._logged([], left) if (shape.schema, shape.name) in published]
        shapes = [*(table.shape for table in logged), *kept]
        if published == {(shape.schema, shape.name) for shape in shapes}:
            return {}
        names = ", ".join(table.name for table in logged) or "no table"
        return {f"read {names} from the log": ddl.publish_call(self.config, shapes)}

    def steps_after_target(self, setup: SetUp) -> Iterator[Step]:
        yield from super().steps_after_target(setup)
        source, unused = setup.source, not self._logged(setup.tables, setup.left) and self.config.has_connector
        if source and unused and "connector" not in setup.skip and slots.slot_status(source, self.config.wal_slot):
            text = f"delete the connector {self.config.connector}.wal and its offsets"
            yield Step(text, partial(self.remove, source, setup.skip, lambda _: None))

    def stream(self, source: Database, tables: list[SourceTable], left: Sequence[LeftTable]) -> Stream | None:
        logged = self._logged(tables, left)
        return Stream(self.config, source, logged) if logged else None

    def existing_topics(self, cluster: Cluster) -> list[str]:
        return cluster.names(f"{self.config.name}.wal.")

    def remove(self, source: Database, skip: Collection[str], report: Report) -> None:
        if "connector" not in skip and self.config.has_connector:
            Stream(self.config, source, []).remove_connector(report)
        if "source" not in skip and source.exists() and slots.slot_status(source, self.config.wal_slot):
            ddl.set_topics(source, {}, wal=True)
            slots.drop_slot(source, self.config.wal_slot)

    def own_topic(self, table: Table) -> str:
        return wal_topic(self.config, table.source)

    def topics(self, target: Database | None) -> list[str]:
        return [self.own_topic(replica.spec) for replica in registry.with_capture(target, self.name)] if target else []

    def jobs(self, stop: threading.Event) -> Iterable[Job]:
        return [Job("publication", self.stand_aside, every=2)] if self.config.installs else []  # set-up may add a table

    def stand_aside(self, source: Database, target: Database) -> None:
        """Let go of each table whose writes fail because we publish it, and then halt it: the target may be away."""
        for table, what in list(publication.stand_aside(source, self.config.wal_slot)):
            log.error("%s", what)
            for replica in registry.read(target).values():
                if (replica.spec.source.schema, replica.spec.source.name) == table:
                    state.halt(target, table_stream(replica.name), what)

    def signatures(self, source: Database, tables: Sequence[Table]) -> dict[str, Signature]:
        found = {table.name: installation.published(source, table.source) for table in tables}
        return {name: Signature(storage is not None, storage) for name, storage in found.items()}

    def check_source(self, source: Database, target: Database) -> None:
        if self.topics(target):
            self.require_slot(source, self.config.wal_slot)

    def examine_source(self, source: Database, tables: list[SourceTable]) -> Findings:
        yield from as_problems(publication.refusals(source, [table.relation.oid for table in self.own(tables)]))
        yield from self.examine_slot(source, self.config.wal_slot)
