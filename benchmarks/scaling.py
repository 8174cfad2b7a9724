"""Throughput, memory and disk at the usual size and at ten times that, and with more consumers. Single runs."""

from benchmarks import measure, workload


def run(bench):
    for usual, top, consumer_counts in ((500_000, "", (1,)), (500_000, workload.BY_KEY, (2, 4)), (5_000_000, "", (1,))):
        count = bench.size(usual)
        label = f"{count:,} changes" + " by key" * bool(top)
        with bench.pipeline() as p:
            workload.capture(p, top=top)
            workload.write(p, count)
            topic, total = measure.backlog(p, "changes")
            for consumers in consumer_counts:
                speed, megabytes = measure.consume(p, topic, total, consumers, changes=count)
                workload.check(p)
                bench.figure(f"{label}, {consumers} consuming: changes/s", speed)
                bench.figure(f"{label}, {consumers} consuming: MB each", max(megabytes))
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
                bench.figure(f"{label}: {place} on disk, MB", used / 1e6)
