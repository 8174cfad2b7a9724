"""The connectors that a pipeline owns, each with its slot and topics.

The first carries the outbox and the changelog. A second, with its own converter, carries `capture = "wal"` tables.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from tieout.capture.connector import settings as connector
from tieout.capture.steps import Report, Step, create_topics
from tieout.capture.trigger import relay
from tieout.config import Config
from tieout.kafka.cluster import Cluster
from tieout.kafka.connect import Connect
from tieout.model.errors import ConfigError, Gap, TieoutError
from tieout.model.retry import wait_until
from tieout.model.settings import Settings
from tieout.model.tables import Shape
from tieout.pg import slots
from tieout.pg.db import Database
from tieout.pipeline import inputs
from tieout.store import beats, ddl, installation

log = logging.getLogger(__name__)

_FIRST_MARKER_SECONDS = 60


def wal_topic(config: Config, table: Shape) -> str:
    """As Debezium names it."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", f"{config.name}.wal.{table}")


def name_in_use(config: Config) -> ConfigError:
    return ConfigError(
        f"Another source has, or had, a pipeline named {config.name!r} on this Kafka. "
        "Choose another `name`. If that one is gone for good, remove what is left of it: tieout teardown"
    )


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
        self.topics = config.own_topics if logged is None else [wal_topic(config, shape) for _, shape in logged]

    @functools.cached_property
    def connect(self) -> Connect:
        return connector.connect_of(self.config, wal=self.wal)

    def check(self, cluster: Cluster, skip: Collection[str]) -> None:
        if "topics" in skip:
            inputs.require_topics(self.config, cluster, self.topics)
        if "connector" not in skip and self.config.has_connector:
            running, ours = self.connect.settings(), self.settings()
            self.connect.require_plugin(ours["connector.class"])
            if running and running.get(connector.SOURCE_ID) not in (None, ours[connector.SOURCE_ID]):
                raise name_in_use(self.config)
            if running and self.source.exists() and not self.has_slot():
                raise Gap(f"The replication slot is gone, and a new one would skip what it held. {inputs.HEAL}")
            if running != ours:  # its first statement calls what is not installed yet
                self.connect.validate(ours | {"database.initial.statements": ""})

    def steps(self, cluster: Cluster | None, skip: Collection[str]) -> Iterator[Step]:
        source, dsn = self.source, self.config.source.dsn if self.config.source else ""
        new_slot = "source" not in skip and not self.has_slot()
        if "source" not in skip:
            yield Step(f"create the slot {self.slot}" if new_slot else None, self.create_slot)
        if cluster:
            yield from self.topic_steps(cluster, create="topics" not in skip)
        if cluster and "connector" not in skip and self.config.has_connector:
            # A slot from before PostgreSQL 17, or from an older tieout.
            if "source" not in skip and slots.lacks_failover(source, self.slot) and slots.may_replicate(source):
                yield Step(None, self.stop)
                yield Step(f"make {self.slot} a failover slot", partial(slots.make_failover, source, dsn, self.slot))
            text = None if self.is_running() else f"start the connector {self.connect.name}"
            yield Step(None, self.configure)
            if new_slot:
                yield Step(None, self.connect.forget_offsets)
            yield Step(text, partial(self.start, cluster))

    def topic_steps(self, cluster: Cluster, *, create: bool = True) -> Iterator[Step]:
        yield from create_topics(self.config, cluster, self.topics * create, connector.LARGEST_RECORD[self.wal])
        yield Step(None, partial(self.aim_markers, cluster))

    def is_stuck(self) -> bool:
        """A row too large for Kafka stops the log's connector for good. A new slot skips it."""
        return self.wal and self.connect.status().state == "FAILED"

    def stop(self) -> None:
        self.connect.stop()

    def mend(self, report: Report, *, new_slot: bool) -> None:
        """While it is stopped: give it settings and a slot from which it can go on."""
        self.configure()
        # A slot that someone made by hand is past the connector's offsets, so those go in any case. From an intact
        # slot, Debezium then resumes where the slot was last confirmed.
        self.connect.forget_offsets()
        if new_slot or not self.has_slot():
            slots.drop_slot(self.source, self.slot)
            self.create_slot()
            report(f"create the slot {self.slot} again")

    def settings(self) -> dict[str, str]:
        health = installation.health(self.source)
        ours = connector.settings(self.config, installation.login(self.source), self.logged)
        return ours | {connector.SOURCE_ID: health.installation if health else ""}

    def has_slot(self) -> bool:
        return slots.slot_status(self.source, self.slot) not in (None, "lost")

    @property
    def slot_script(self) -> str:
        return ddl.slot_script(self.config, wal=self.wal)

    def create_slot(self) -> None:
        if not self.has_slot() and self.source.value("select true from pg_stat_activity where backend_xid is not null"):
            log.info("Creating the slot, which waits for the transactions that are open in the %s", self.source.side)
        ddl.run_each(self.source, self.slot_script)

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
