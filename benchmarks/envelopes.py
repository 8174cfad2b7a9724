"""Ordinary Debezium topics, drained by tieout and by Debezium's JDBC sink."""

import contextlib
import itertools

from confluent_kafka import Consumer, TopicPartition

from benchmarks import measure, workload
from tests.support import debezium
from tests.support.pipeline import eventually
from tests.support.registry import StandIn, as_avro
from tieout.kafka.connect import Connect
from tieout.kafka.publish import publish
from tieout.messages import StoredRecord
from tieout.stack.kafka import Worker
from tieout.stack.local import free_port

PARTITIONS = 4
# Debezium's defaults, which the sink is made for.
USUAL = {"decimal.handling.mode": None, "column.propagate.source.type": None, "tombstones.on.delete": "false"}
TYPES = 'types = { amount = "decimal(2)", vat = "decimal(2)", doc_date = "date" }'
TUNED = {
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
}


class SinkWorker(Worker):
    def __init__(self, p, plugin):
        super().__init__(p.folder, free_port(), p.stack.brokers, "sink")
        self._plugin, self.heap = plugin.resolve(), "3g"
        self.settings |= {"group.id": f"{p.name}-sink", "offset.flush.interval.ms": 100}
        self.settings |= {f"{store}.storage.topic": f"{p.name}.{store}" for store in ("config", "offset", "status")}

    def plugins(self):
        return [self._plugin]


def sink(p, worker, topic, total, tasks, run):
    p.target("truncate docs")
    p.target("checkpoint")
    connect, server = Connect(worker.url, f"{p.name}-{next(run)}"), p.stack.target
    login = {
        "connection.url": f"jdbc:postgresql://127.0.0.1:{server.port}/{p.name}",
        "connection.username": "postgres",
        "connection.password": server._password,
    }
    offsets = Consumer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], "group.id": f"connect-{connect.name}"})
    partitions = [TopicPartition(topic, number) for number in range(PARTITIONS)]
    connect.put(TUNED | login | {"topics": topic, "tasks.max": str(tasks)})

    def done():
        if not (committed := sum(max(0, at.offset) for at in offsets.committed(partitions))):
            assert not (error := connect.status().error), error
        return committed

    try:
        speed = measure.rate(done, total)
    finally:
        connect.delete()
        offsets.close()
    assert workload.digest(p.target) == workload.digest(p.source)
    return speed


def assignments(p):
    cluster = p.cluster
    group = cluster._admin.describe_consumer_groups([p.name])[p.name]
    return [] if group.exception() else [len(member.assignment.topic_partitions) for member in group.result().members]


def ours(p, topic, total, processes, sections="", check=True):
    p.target(f"drop schema if exists {p.state} cascade; truncate docs")
    p.target("checkpoint")
    kafka = '[kafka]\n"bootstrap.servers" = "${TIEOUT_KAFKA}"'
    p.configure(f'[tables.docs]\ntopic = "{topic}"\n{sections}', stream=kafka, source=False).setup()
    p.target(f"insert into {p.state}.halts values ('pipeline', 'until all have joined', true)")
    consumers = [p.start() for _ in range(processes)]
    eventually(lambda: assignments(p), [PARTITIONS // processes] * processes)
    p.target(f"delete from {p.state}.halts")
    speed = measure.rate(lambda: int(p.target.one(f"select sum(next_offset) from {p.state}.progress")), total)
    megabytes = max(map(measure.peak_megabytes, consumers))
    for consumer in consumers:
        consumer.terminate()
        consumer.wait()
    assert not check or workload.digest(p.target) == workload.digest(p.source)
    return speed, megabytes


def envelopes(bench):
    count, plugin = bench.size(300_000), bench.options.jdbc_sink
    with bench.pipeline() as p, contextlib.ExitStack() as stack:
        p.source(f"create table docs ({workload.COLUMNS})")
        p.target(f"create table docs ({workload.COLUMNS}) with (fillfactor = 85)")
        connectors = [
            debezium.postgres(p, ["docs"], USUAL | more, partitions=PARTITIONS) for more in ({}, debezium.SCHEMALESS)
        ]
        eventually(
            lambda: p.source.one(
                "select count(*) from pg_replication_slots where active and database = current_database()"
            ),
            2,
        )
        for statement in workload.history(count):
            p.source(statement)
        topic, bare = (connector.topics["docs"] for connector in connectors)
        total = min(measure.reach_kafka(p, name, count) for name in (topic, bare))
        for connector in connectors:
            connector.connect.delete()

        registry, avro, in_avro = StandIn(), f"{p.name}.avro", count // 5
        registry.start()
        stack.callback(registry.stop)
        p.cluster.create(avro, PARTITIONS)
        publish(p.configure().config, [_as_avro(p, registry, topic, avro, in_avro)])

        def with_schemas(processes):
            speed, megabytes = ours(p, topic, total, processes)
            return {f"tieout, {processes}, changes/s": speed, f"  memory of each of {processes}, MB": megabytes}

        contenders = [
            *(lambda n=n: with_schemas(n) for n in (1, 2)),
            lambda: {"tieout, 1, schemaless JSON": ours(p, bare, total, 1, TYPES)[0]},
            lambda: {
                "tieout, 1, Avro": ours(p, avro, in_avro, 1, f'[registry]\nurl = "{registry.url}"', check=False)[0]
            },
        ]
        if plugin:
            worker, run = SinkWorker(p, plugin), itertools.count()
            stack.callback(worker.kill)
            worker.start()
            sink(p, worker, topic, total, 2, run)  # to warm its JIT
            contenders += [
                lambda n=n: {f"the JDBC sink, {n}, changes/s": sink(p, worker, topic, total, n, run)} for n in (1, 2)
            ]
        found = bench.interleave(contenders)
        if not plugin:
            print("  the JDBC sink was not run: give its plugin folder with --jdbc-sink")
            return
        print(f"  the sink's worker had {measure.peak_megabytes(worker.process()):,.0f} MB")
    for n in (1, 2):
        bench.target(
            f"times the sink, with {n} on each side",
            found[f"tieout, {n}, changes/s"] / found[f"the JDBC sink, {n}, changes/s"],
            at_least=2,
        )


def _as_avro(p, registry, topic, new_topic, count):
    reader = Consumer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], "group.id": "unused"})
    reader.assign([TopicPartition(topic, number, 0) for number in range(PARTITIONS)])
    records = [as_avro(registry, record) for record in reader.consume(count, 60)]
    reader.close()
    return [StoredRecord(new_topic, record.key(), record.value()) for record in records]
