"""The connectors that a pipeline owns, each with its slot and topics.

The first carries the outbox and the changelog. A second, with its own converter, carries `capture = "wal"` tables.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

from tieout.capture.connector import settings as connector
from tieout.capture.trigger import relay
from tieout.config import Config
from tieout.kafka.cluster import Cluster
from tieout.kafka.connect import Connect
from tieout.kafka.publish import LARGEST_RECORD
from tieout.model.errors import TieoutError
from tieout.model.retry import wait_until
from tieout.model.tables import Settings, Shape
from tieout.pg import slots
from tieout.pg.db import Database
from tieout.store import beats, ddl, installation

Report = Callable[[str], None]

_FIRST_MARKER_SECONDS = 60


class Stream:
    def __init__(
        self, config: Config, source: Database, logged: Sequence[tuple[Settings, Shape]] | None = None
    ) -> None:
        """With `logged`, this is the second connector, and those are its tables."""
        self.config = config
        self.source = source
        self.logged = logged
        self.wal = logged is not None
        self.slot = config.wal_slot if self.wal else config.slot
        self.topics = config.own_topics if logged is None else [config.wal_topic(shape) for _, shape in logged]

    @functools.cached_property
    def connect(self) -> Connect:
        return connector.connect_of(self.config, wal=self.wal)

    def stop(self) -> None:
        self.connect.stop()

    def mend(self, report: Report, *, new_slot: bool) -> None:
        """While it is stopped: give it settings and a slot from which it can go on."""
        self.configure()
        # A slot that someone made by hand is past the connector's offsets, so those go in any case. From an intact
        # slot, Debezium then resumes where the slot was last confirmed.
        self.connect.forget_offsets()
        if new_slot or not self.has_slot():
            ddl.drop_slot(self.source, self.slot)
            self.create_slot()
            report(f"create the slot {self.slot} again")

    def settings(self) -> dict[str, str]:
        health = installation.health(self.source)
        ours = connector.settings(self.config, installation.login(self.source), self.logged)
        return ours | {connector.SOURCE_ID: health.installation if health else ""}

    def has_slot(self) -> bool:
        return installation.slot_status(self.source, self.slot) not in (None, "lost")

    def create_slot(self) -> None:
        ddl.run_each(self.source, ddl.slot_script(self.config, wal=self.wal))

    def make_failover(self, report: Report) -> None:
        """For a slot from before PostgreSQL 17, or from an older tieout. That leaves the connector stopped."""
        if self.config.source and slots.lacks_failover(self.source, self.slot) and slots.may_replicate(self.source):
            self.stop()
            slots.make_failover(self.source, self.config.source.dsn, self.slot)
            report(f"make {self.slot} a failover slot")

    def create_topics(self, cluster: Cluster, report: Report) -> None:
        partitions = self.config.topics.partitions
        for name in sorted(set(self.topics) - set(cluster.topics(self.topics))):
            cluster.create(name, partitions, connector.LARGEST_RECORD[self.wal] * 2)
            report(f"create the topic {name} with {partitions} partitions")

    def aim_markers(self, cluster: Cluster) -> None:
        counts = {name: topic.partitions for name, topic in cluster.topics(self.topics).items()}
        ddl.set_topics(self.source, counts, wal=self.wal)

    def is_running(self) -> bool:
        """With the settings that it should have."""
        return self.connect.settings() == self.settings() and self.connect.status().state == "RUNNING"

    def configure(self) -> None:
        """Give the connector its settings. If that changes anything, it is left stopped."""
        running, wanted = self.connect.settings(), self.settings()
        if running is None:
            self.connect.create_stopped(wanted)
        elif running != wanted:
            self.connect.stop()  # or the old task's state could be taken for the new one's
            self.connect.put(wanted)

    def start(self, cluster: Cluster) -> None:
        """Start it, and see a marker through to Kafka: Connect says RUNNING of a task that is getting nowhere."""
        self.connect.start()
        topics = cluster.topics(self.topics).values()
        before = cluster.ends(topics)
        beats.fence(self.source)

        def settled() -> bool:
            failed = self.connect.status().state == "FAILED"
            return failed or all(end > before[at] for at, end in cluster.ends(topics).items())

        if not wait_until(settled, _FIRST_MARKER_SECONDS, 0.1):
            raise TieoutError(
                f"The connector is running, but nothing has reached Kafka in {_FIRST_MARKER_SECONDS} s. "
                "See the worker's log, and check that its role has REPLICATION and may write to the topics."
            )
        if (status := self.connect.status()).state == "FAILED":
            raise TieoutError(f"The connector has failed. Connect says: {status.error}")

    def remove_connector(self, report: Report) -> None:
        if self.connect.settings():
            self.connect.forget_offsets()
            self.connect.delete()
            report(f"delete the connector {self.connect.name} and its offsets")


class Relayed(Stream):
    """The first stream, where the consumers publish it themselves."""

    def __init__(self, config: Config, source: Database) -> None:
        super().__init__(config, source)
        self._stopped = contextlib.ExitStack()

    def has_slot(self) -> bool:
        return True  # it needs none

    def stop(self) -> None:
        self._stopped.enter_context(self.source.locked(relay.LOCK))

    def mend(self, report: Report, *, new_slot: bool) -> None:
        self.create_slot()

    def start(self, cluster: Cluster) -> None:
        self._stopped.close()


def create_polled_topic(config: Config, cluster: Cluster, report: Report) -> None:
    for name in set(config.polled_topics) - set(cluster.topics(config.polled_topics)):
        cluster.create(name, config.topics.partitions, LARGEST_RECORD * 2)
        report(f"create the topic {name} with {config.topics.partitions} partitions")


def first_stream(config: Config, source: Database) -> Stream:
    return Relayed(config, source) if config.relays else Stream(config, source)


def streams_of(config: Config, source: Database, tables: Sequence[tuple[Settings, Shape]]) -> list[Stream]:
    logged = [(settings, shape) for settings, shape in tables if settings.kind == "wal"]
    return [first_stream(config, source), *([Stream(config, source, logged)] if logged else [])]
