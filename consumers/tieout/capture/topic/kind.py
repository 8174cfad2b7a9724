"""`topic = "..."`, and `outbox_topics`: someone else's connector writes them, with no markers of ours."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, cast

from tieout.apply.batch import Batch
from tieout.apply.transaction import Transaction
from tieout.capture import shapes
from tieout.capture.debezium import binlogs, router
from tieout.capture.debezium.kind import EnvelopeCapture
from tieout.capture.steps import SetUp, Step
from tieout.capture.topic import settings_check
from tieout.config.kinds import TopicSettings
from tieout.config.user_code import blaming
from tieout.kafka.cluster import Cluster
from tieout.kafka.records import Decoders
from tieout.kafka.sample import latest_records
from tieout.model.errors import BadMessage, ConfigError, Drift
from tieout.model.messages import Change
from tieout.model.problems import Findings, as_problems, refuse
from tieout.model.tables import Table
from tieout.pg import catalog
from tieout.pg.catalog import Relation
from tieout.pg.db import Database
from tieout.store import held
from tieout.store.registry import Replica

if TYPE_CHECKING:
    from tieout.capture.debezium.envelopes import Description


class TopicCapture(EnvelopeCapture[TopicSettings]):
    name = "trigger"  # it is chosen by `topic`, which leaves `capture` at its default
    settings_type = TopicSettings
    can_fence = False

    def describe(self, target: Database, name: str, settings: TopicSettings, known: Replica | None) -> Relation:
        """With no source to ask, a table is what its latest message shows. With no message yet, what its replica is."""
        if self.config.other_source:
            with blaming(name), closing(self.reader(name, settings)) as reader:
                columns, key = reader.describe()
            # Its `types` name encodings, and its messages know what the connector has made of a column.
            types = dict(found.columns) if (found := self._latest_description(name, settings)) else {}
            return shapes.of_reader(target, name, settings, columns, key, types)
        if found := self._latest_description(name, settings):
            return shapes.typed(target, name, settings, dict(found.columns), found.key, "messages")
        if relation := shapes.as_known(target, name, settings, known):
            return relation
        raise ConfigError(
            f"The topic {settings.topic} has no row to show the columns of {name}. "
            "Wait for its first message, or create the table in the target."
        )

    def _latest_description(self, name: str, settings: TopicSettings) -> "Description | None":
        decoder, failure = self.envelopes(name, settings), None
        for record in latest_records(self.config, settings.topic):
            try:
                if description := decoder.describe(record):
                    return description
            except (BadMessage, Drift) as error:
                failure = failure or error
        if failure:
            raise ConfigError(f"The topic {settings.topic} cannot be read. {failure}")
        return None

    def relocate(self, source: Database, old: Table) -> Relation:
        """That connector sends every column, whatever we exclude."""
        return catalog.require(source, old.name)

    def check(self, setup: SetUp) -> None:
        refuse(settings_check.problems(self.config))

    def topic_steps(self, cluster: Cluster) -> Iterator[Step]:
        return iter(())

    def own_topic(self, table: Table) -> str:
        return cast(TopicSettings, table.settings).topic

    def topics(self, target: Database | None) -> list[str]:
        return self.config.foreign_topics

    def decoders(self, replicas: list[Replica]) -> Decoders:
        return {**dict.fromkeys(self.config.outbox_topics, router.event), **super().decoders(replicas)}

    def settle_versions(self, tx: Transaction, replica: Replica, batch: Batch) -> None:
        """A change from a binlog gets that binlog's epoch."""
        name, changes = replica.name, batch.changes.get(replica.name, [])
        if any(truncate.table == name for truncate in batch.truncates):  # each partition's must stay in their order
            changes = [message for message in batch.messages if type(message) is Change and message.table == name]
        if tx.mode == "release":
            changes = held.restore_versions(tx.db, changes)
        if changes := [change for change in changes if change.origin]:
            before = [change.version for change in changes]
            binlogs.place(tx.db, replica, tx.floors[name], changes)
            if len({change.version - version for change, version in zip(changes, before, strict=True)}) > 1:
                batch.prepared.pop(name, None)  # another change may now be its key's last
            elif name in batch.prepared:
                batch.prepared[name].restamp()

    def blind_spot(self, table: Table) -> str:
        return "Its connector sends us no heartbeat, so only a comparison shows whether it has stalled."

    def checks(self) -> dict[str, Callable[[], Findings]]:
        return (
            {"foreign connectors": lambda: as_problems(settings_check.problems(self.config))}
            if self.topics(None)
            else {}
        )
