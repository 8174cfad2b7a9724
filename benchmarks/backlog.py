"""A backlog of inserts, updates and deletes: tieout, Debezium's JDBC sink and the limit, on one history."""

from functools import partial

from benchmarks import formats, limit, measure, workload
from benchmarks.peers import debezium

LIMIT = "the limit: ready-made COPY blocks and a MERGE, changes/s"
SAME, FLAT = "the JDBC sink, 2 tasks, envelopes, changes/s", "the JDBC sink, 2 tasks, flattened rows, changes/s"
WORKER = "the sink's worker, MB"
COUNTS = (1, 2)


def run(bench):
    count = bench.size(500_000)
    with debezium.sink(bench) as sink, bench.pipeline() as p, bench.pipeline(source=p.source) as reader:
        workload.capture(p)
        connectors = [debezium.stream(p, form) for form in (debezium.ENVELOPES, debezium.FLATTENED)[: 1 + bool(sink)]]
        workload.write(p, count)
        envelopes, *flattened = (debezium.finish(p, connector, count) for connector in connectors)
        changes = measure.backlog(p, "changes")
        blocks = list(limit.copy_blocks(p))
        formats.read(reader, envelopes[0], formats.TYPES)

        def ours(name, pipeline, backlog, consumers):
            speed, megabytes = measure.consume(pipeline, *backlog, consumers)
            workload.check(pipeline)
            label = f"tieout, {consumers}, {name}"
            return {f"{label}, changes/s": speed, f"{label}, MB each": max(megabytes)}

        def theirs(label, topic, total):
            measure.rewind(reader)
            paused = sink.paused()
            with sink.writing(reader, topic, flattened=label == FLAT) as done:
                speed = measure.rate(done, total)
            workload.check(reader)
            share = (sink.paused() - paused) * speed / total
            return {label: speed, WORKER: sink.megabytes(), "the sink's share of time in garbage collection": share}

        contenders = [
            lambda: {LIMIT: limit.rate(p, blocks, count)},
            *(partial(ours, "changelog", p, changes, consumers) for consumers in COUNTS),
            *(partial(ours, "envelopes", reader, envelopes, consumers) for consumers in COUNTS),
        ]
        if sink:
            contenders += [partial(theirs, SAME, *envelopes), partial(theirs, FLAT, *flattened[0])]
            theirs(SAME, *envelopes)  # to warm its JIT
        found = bench.interleave(contenders)

    changelog, same = (
        max(found[f"tieout, {n}, {name}, changes/s"] for n in COUNTS) for name in ("changelog", "envelopes")
    )
    memory = max(figure for label, figure in found.items() if label.endswith("MB each"))
    bench.target("share of the limit", changelog / found[LIMIT], at_least=0.5)
    bench.target("a consumer's memory, MB", memory, at_most=250)
    if sink:
        bench.figure("from the changelog, times the sink on envelopes", changelog / found[SAME])
        bench.versus("Backlog, changelog", "the JDBC sink", changelog / max(found[SAME], found[FLAT]), at_least=2.5)
        bench.versus("Backlog, envelopes", "the JDBC sink", same / found[SAME], at_least=2)
        bench.versus("Consumer memory", "the sink's worker", found[WORKER] / memory, at_least=4)
