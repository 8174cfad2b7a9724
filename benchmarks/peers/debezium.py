"""Debezium's PostgreSQL connector and its JDBC sink, each at its best."""

import contextlib
import json
import re
import secrets

from confluent_kafka import Consumer, TopicPartition

from benchmarks import measure, workload
from benchmarks.measure import PARTITIONS
from tests.support import debezium
from tests.support.pipeline import eventually
from tieout.kafka.connect import Connect
from tieout.model.errors import TieoutError
from tieout.stack import jars
from tieout.stack.kafka import Worker
from tieout.stack.local import free_port

# Debezium's own types, which the sink is made for, and larger batches.
WITH_SCHEMAS = {
    "decimal.handling.mode": None,
    "column.propagate.source.type": None,
    "tombstones.on.delete": "false",
    "max.batch.size": "8192",
    "max.queue.size": "32768",
}
# Exact decimals are bytes, and one such column has the sink write row by row, without UNNEST. A double holds the
# workload's 14 digits.
FOR_SINK = WITH_SCHEMAS | {"decimal.handling.mode": "double"}
ENVELOPES = FOR_SINK | debezium.SCHEMALESS
# The least that the sink can be given to parse: the new row alone, or a tombstone.
FLATTENED = ENVELOPES | {
    "transforms": "flatten",
    "transforms.flatten.type": "io.debezium.transforms.ExtractNewRecordState",
    "transforms.flatten.delete.tombstone.handling.mode": "tombstone",
}
LINGERING = {"producer.override.linger.ms": "20"}  # fuller requests, for throughput
SINK = {
    "connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector",
    "key.converter": "org.apache.kafka.connect.json.JsonConverter",
    "value.converter": "org.apache.kafka.connect.json.JsonConverter",
    "collection.name.format": "docs",
    "insert.mode": "upsert",
    "primary.key.mode": "record_key",
    "delete.enabled": "true",
    "use.reduction.buffer": "true",
    "dialect.postgres.unnest.insert.enabled": "true",
    "batch.size": "5000",
    "consumer.override.max.poll.records": "5000",
    "consumer.override.heartbeat.interval.ms": "100",  # so that the second task gets its share at once
}

THROUGHPUT_COLLECTOR = ["-XX:-UseG1GC", "-XX:+UseParallelGC", "-XX:MaxGCPauseMillis=10000", "-XX:NewRatio=1"]


def stream(p, settings):
    """A connector on `docs` whose slot is open."""
    connector = debezium.postgres(p, ["docs"], settings, partitions=PARTITIONS)
    active = "select active from pg_replication_slots where slot_name = %s"
    eventually(lambda: p.source.one(active, connector.connect.name))
    return connector


def finish(p, connector, count):
    """Its topic and that topic's length, once it has written this many records. The connector is removed."""
    topic = connector.topics["docs"]
    total = measure.reach_kafka(p, topic, count)
    remove(p, connector)
    return topic, total


def remove(p, connector):
    connector.connect.delete()
    slot = "from pg_replication_slots where slot_name = %s"
    eventually(lambda: not p.source.one(f"select active {slot}", connector.connect.name))
    p.source(f"select pg_drop_replication_slot(slot_name) {slot}", connector.connect.name)


@contextlib.contextmanager
def sink(bench, *, for_latency=False, counted=False):
    """A worker that has only the sink, or None if that cannot be had.

    One that is `counted` commits its offsets often, since they are how we see its progress.
    """
    try:
        plugin = bench.options.jdbc_sink or jars._fetch(
            f"jdbc-sink-{jars.DEBEZIUM_VERSION}",
            [f"io.debezium:debezium-connector-jdbc:{jars.DEBEZIUM_VERSION}"],
            "-DexcludeGroupIds=org.apache.kafka,org.slf4j,com.fasterxml.jackson",
        )
    except TieoutError:
        bench.not_run("the JDBC sink", "Maven could not fetch it: give its plugin folder with --jdbc-sink.")
        yield None
        return
    with bench.pipeline() as p:
        worker = Sink(p, plugin, bench.options.sink_heap, for_latency, counted)
        try:
            worker.launch()
            worker.learn_schemas(p)
            worker.wait_ready()
            yield worker
        finally:
            worker.kill()


class Sink(Worker):
    def __init__(self, p, plugin, heap, for_latency, counted):
        super().__init__(p.folder, free_port(), p.stack.brokers, "sink")
        self._plugin, self.heap, self._for_latency = plugin.resolve(), heap, for_latency
        self.settings |= {"group.id": f"{p.name}-sink", "offset.flush.interval.ms": 100 if counted else 60_000}
        self.settings |= {f"{store}.storage.topic": f"{p.name}.{store}" for store in ("config", "offset", "status")}

    def plugins(self):
        return [self._plugin]

    def java(self, heap, *arguments):
        """Kafka's usual collector keeps pauses short, and on a backlog takes a third of the sink's time for it."""
        options = [] if self._for_latency else [f"-Xms{heap}", *THROUGHPUT_COLLECTOR]
        return super().java(heap, *options, f"-Xlog:gc:file={self.folder / 'gc.log'}", *arguments)

    def paused(self):
        """Seconds of garbage collection so far, which show whether its heap is too small."""
        pauses = re.findall(r"Pause.* ([0-9.]+)ms", (self.folder / "gc.log").read_text())
        return sum(map(float, pauses)) / 1000

    def learn_schemas(self, p):
        """Take them from one real record, for `schema.content`, which spares the sink a schema in every message."""
        p.source(f"create table docs ({workload.COLUMNS}); {workload.insert('docs', 1, 1)}")
        connector = debezium.postgres(p, ["docs"], FOR_SINK)
        record = connector.records("docs", 1)[0]
        remove(p, connector)
        self._key, self._envelope = (json.loads(side)["schema"] for side in (record.key(), record.value()))

    @contextlib.contextmanager
    def writing(self, p, topic, *, flattened, tasks=2, joined=False):
        """Write a schemaless topic into `docs` in the target. Yields a function that counts the records done.

        It first waits until every task has started, and with `joined` until each has its partitions too. They cannot
        share those out while one of them waits for a locked table.
        """
        connect, server = Connect(self.url, f"{p.name}-{secrets.token_hex(2)}"), p.stack.target
        row = next(field for field in self._envelope["fields"] if field["field"] == "after")
        settings = {
            "connection.url": f"jdbc:postgresql://127.0.0.1:{server.port}/{p.target.name}",
            "connection.username": "postgres",
            "connection.password": server._password,
            "topics": topic,
            "tasks.max": str(tasks),
            "key.converter.schema.content": json.dumps(self._key),
            "value.converter.schema.content": json.dumps(row if flattened else self._envelope),
        }
        cluster, group = p.cluster, f"connect-{connect.name}"
        offsets = Consumer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], "group.id": group})
        partitions = [TopicPartition(topic, number) for number in range(PARTITIONS)]

        def done():
            if not (committed := sum(max(0, at.offset) for at in offsets.committed(partitions))):
                assert not (error := connect.status().error), error
            return committed

        connect.put(SINK | settings)
        try:
            measure.watch(lambda: len(measure.members(cluster, group)) == tasks)
            if joined:
                measure.joined(cluster, group, topic, tasks)
            yield done
        finally:
            connect.delete()
            offsets.close()

    def megabytes(self):
        return measure.peak_megabytes(self.process())
