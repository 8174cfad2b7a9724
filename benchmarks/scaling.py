"""Throughput, memory and disk at the usual size and at ten times that, and with more consumers. Single runs."""

from benchmarks import measure, workload


def run(bench):
    for count, consumer_counts in ((bench.size(500_000), (1, 2, 4)), (bench.size(5_000_000), (1,))):
        with bench.pipeline() as p:
            workload.capture(p)
            workload.write(p, count)
            topic, total = measure.backlog(p, "changes")
            for consumers in consumer_counts:
                speed, megabytes = measure.consume(p, topic, total, consumers)
                workload.check(p)
                bench.figure(f"{count:,} changes, {consumers} consuming: changes/s", speed)
                bench.figure(f"{count:,} changes, {consumers} consuming: MB each", max(megabytes))
            size = "select pg_total_relation_size(%s)"
            segments = (p.stack.brokers[0].folder / "data").glob(f"{topic}-*/*.log")
            disk = {
                "source table": p.source.one(size, "docs"),
                "changelog": p.source.one(size, f"{p.capture}.changelog"),
                "Kafka": sum(segment.stat().st_size for segment in segments),
                "ledger": p.target.one(size, f"{p.state}.ledger_1"),
                "replica": p.target.one(size, "docs"),
            }
            for place, used in disk.items():
                bench.figure(f"{count:,} changes: {place} on disk, MB", used / 1e6)
