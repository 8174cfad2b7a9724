"""The first load, beside Debezium's snapshot into its JDBC sink and a bare COPY pipe. Start-up is counted."""

import subprocess
import time

from benchmarks import measure, workload
from benchmarks.measure import Command, timed
from benchmarks.peers import debezium
from tests.support.debezium import postgres

OURS, THEIRS, PIPE = "tieout, rows/s", "Debezium's snapshot into its JDBC sink, rows/s", "a bare COPY pipe, rows/s"
SNAPSHOT = debezium.FLATTENED | debezium.LINGERING | {"snapshot.mode": "initial_only", "snapshot.max.threads": "2"}


def run(bench):
    rows = bench.size(3_000_000)
    with debezium.sink(bench, counted=True) as sink, bench.pipeline() as p:
        workload.fill(p.source, rows)
        p.configure('[tables.docs]\nreconcile = { every = "never" }').setup()  # the peers compare nothing either
        p.connect.stop()
        original = workload.digest(p.source)

        def checked(load):
            def contender():
                p.target(f"truncate docs, {p.state}.ledger_1")
                measure.overlook(p)
                p.target("checkpoint")
                figures = load()
                assert workload.digest(p.target) == original
                return figures

            return contender

        def ours():
            p.target(f"update {p.state}.tables set loaded = false, load_cursor = null, loaded_rows = 0")
            p.connect.start()
            command = Command(p, "run", "--until-idle").wait()
            p.connect.stop()
            return {OURS: rows / command.seconds, "tieout, MB": command.megabytes}

        def theirs(p=p, count=rows):
            connector = postgres(p, ["docs"], SNAPSHOT, partitions=measure.PARTITIONS)
            began = time.perf_counter()  # its task is running, and both workers were up before
            with sink.writing(p, connector.topics["docs"], flattened=True) as done:
                measure.rate(done, count)
                seconds = time.perf_counter() - began
            debezium.remove(p, connector)
            p.cluster.delete(connector.topics["docs"])
            return {THEIRS: count / seconds}

        def pipe():
            script = 'psql "$0" -c "copy docs to stdout" | psql -q "$1" -c "copy docs from stdin"'
            return {PIPE: rows / timed(subprocess.check_call, ["sh", "-c", script, p.source.dsn, p.target.dsn])}

        if sink:
            with bench.pipeline() as small:  # to warm both workers' JIT
                workload.fill(small.source, rows // 20)
                small.target(f"create table docs ({workload.COLUMNS})")
                theirs(small, rows // 20)
        found = bench.interleave([checked(load) for load in (ours, pipe, *[theirs] * bool(sink))])
    bench.figure("share of the bare pipe", found[OURS] / found[PIPE])
    bench.target("first load, rows/s", found[OURS], at_least=80_000)
    if sink:
        bench.versus("First load", "Debezium and its sink", found[OURS] / found[THEIRS], at_least=3)
