"""The heavier forms of a Debezium topic: JSON with schemas, and Avro. `backlog` has schemaless JSON."""

import contextlib

from benchmarks import measure, workload
from benchmarks.peers import debezium
from tests.support.registry import StandIn, as_avro
from tieout.kafka.publish import Publisher
from tieout.model.messages import StoredRecord


def read(p, topic, sections=""):
    """Set up a pipeline that fills `docs` from someone else's topic."""
    p.target(f"create table docs ({workload.COLUMNS}) with (fillfactor = 85)")
    kafka = '[kafka]\n"bootstrap.servers" = "${TIEOUT_KAFKA}"'
    p.configure(f'[tables.docs]\ntopic = "{topic}"\n{sections}', stream=kafka, source=False).setup()


def run(bench):
    count, registry = bench.size(60_000), StandIn()
    with bench.pipeline() as p, bench.pipeline(source=p.source) as avro, contextlib.ExitStack() as stack:
        registry.start()
        stack.callback(registry.stop)
        p.source(f"create table docs ({workload.COLUMNS})")
        connector = debezium.stream(p, debezium.WITH_SCHEMAS)
        workload.write(p, count)
        topic, total = debezium.finish(p, connector, count)
        read(p, topic)

        in_avro = f"{avro.name}.avro"
        p.cluster.create(in_avro, measure.PARTITIONS)
        records = (as_avro(registry, record) for record in connector.records("docs", total))
        Publisher(p.config).publish(StoredRecord(in_avro, r.key(), r.value(), None, r.partition()) for r in records)
        read(avro, in_avro, f'[registry]\nurl = "{registry.url}"')

        def ours(label, pipeline, topic):
            speed, _ = measure.consume(pipeline, topic, total, changes=count)
            workload.check(pipeline)
            return {f"{label}, changes/s": speed}

        bench.interleave([lambda: ours("JSON with schemas", p, topic), lambda: ours("Avro", avro, in_avro)])
