"""A backlog of inserts, updates and deletes: tieout, Debezium's JDBC sink and the limit, on one history."""

from functools import partial

from benchmarks import formats, limit, measure, workload
from benchmarks.peers import debezium

LIMIT = "the limit: ready-made COPY blocks and a MERGE, changes/s"
SAME, FLAT = "the JDBC sink, 2 tasks, envelopes, changes/s", "the JDBC sink, 2 tasks, flattened rows, changes/s"
WORKER = "the sink's worker, MB"
ONE, TWO = "tieout, 1, changelog", "tieout, 2, changelog by key"
ENVELOPES = {count: f"tieout, {count}, envelopes" for count in (1, 2)}


def run(bench):
    count = bench.size(500_000)
    with (
        debezium.sink(bench, counted=True) as sink,
        bench.pipeline() as p,
        bench.pipeline() as keyed,
        bench.pipeline(source=p.source) as reader,
    ):
        workload.capture(keyed, top=workload.BY_KEY)
        workload.write(keyed, count, sizes=workload.BULK)
        spread = measure.backlog(keyed, "changes")
        workload.capture(p)
        connectors = [debezium.stream(p, form) for form in (debezium.ENVELOPES, debezium.FLATTENED)[: 1 + bool(sink)]]
        workload.write(p, count, sizes=workload.BULK)
        envelopes, *flattened = (debezium.finish(p, connector, count) for connector in connectors)
        changes = measure.backlog(p, "changes")
        blocks = list(limit.copy_blocks(p.target, count))
        formats.read(reader, envelopes[0], 'types = { doc_date = "date" }')

        def ours(label, pipeline, backlog, consumers):
            speed, megabytes = measure.consume(pipeline, *backlog, consumers, changes=count)
            workload.check(pipeline)
            return {f"{label}, changes/s": speed, f"{label}, MB each": max(megabytes)}

        def theirs(label, topic, total):
            measure.rewind(reader)
            paused = sink.paused()
            with (
                measure.gate(reader.target, count) as rate,
                sink.writing(reader, topic, flattened=label == FLAT) as done,
            ):
                speed = rate(done, total)
            workload.check(reader)
            share = (sink.paused() - paused) * speed / count
            return {label: speed, WORKER: sink.megabytes(), "the sink's share of time in garbage collection": share}

        contenders = [
            lambda: {LIMIT: limit.rate(p, blocks, count)},
            partial(ours, ONE, p, changes, 1),
            partial(ours, TWO, keyed, spread, 2),
            *(partial(ours, label, reader, envelopes, consumers) for consumers, label in ENVELOPES.items()),
        ]
        if sink:
            contenders += [partial(theirs, SAME, *envelopes), partial(theirs, FLAT, *flattened[0])]
            theirs(SAME, *envelopes)  # to warm its JIT
        found = bench.interleave(contenders)

    one, two, *same = (found[f"{label}, changes/s"] for label in (ONE, TWO, *ENVELOPES.values()))
    memory = max(figure for label, figure in found.items() if label.endswith("MB each"))
    bench.target("share of the limit", max(one, two) / found[LIMIT], at_least=0.5)
    bench.target("a consumer's memory, MB", memory, at_most=250)
    if sink:
        best = max(found[SAME], found[FLAT])
        bench.versus("Backlog, one consumer", "the JDBC sink", one / best, at_least=1.5, headline=True)
        bench.versus("Backlog, two by key", "the JDBC sink", two / best, at_least=2.5, headline=True)
        bench.versus("Backlog, envelopes", "the JDBC sink", max(same) / found[SAME], at_least=2)
        bench.versus("Consumer memory", "the sink's worker", found[WORKER] / memory, at_least=4)
