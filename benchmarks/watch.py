"""What the replica's watch costs our writes and other people's, and how soon an edit is known."""

import contextlib
import statistics
from itertools import count

from benchmarks import workload
from benchmarks.measure import Command, timed
from tests.support.direct import Direct
from tests.support.pipeline import eventually
from tieout.apply.batch import Batch
from tieout.kafka.records import decode

TABLES = ("docs", "bare")


SMALL, LARGE = "added to our batches of one change, %", "added to our batches of 10,000 changes, %"


def run(bench):
    found = bench.interleave([lambda: our_writes(bench)])
    for label in (SMALL, LARGE):
        bench.target(label, found[label], at_most=3)
    for rows in (bench.size(30_000), bench.size(3_000_000)):
        an_edit(bench, rows)


def our_writes(bench):
    """The same batches go to a table with the triggers and to one without, in turn, since the difference is small."""
    with bench.pipeline() as p, contextlib.closing(Direct(p)) as direct:
        for table in TABLES:
            p.source(f"create table {table} ({workload.COLUMNS})")
        direct.setup("".join(f"[tables.{table}]\n" for table in TABLES))
        p.target(f"drop trigger tieout_{p.name}_watch on bare; drop trigger tieout_{p.name}_emptied on bare")
        direct.applier.refresh()
        turns = count()

        def share(histories):
            ratios = []
            for statements in zip(*histories, strict=True):
                seconds = {}
                for table, statement in list(zip(TABLES, statements, strict=True))[:: 1 if next(turns) % 2 else -1]:
                    p.source(statement)
                    batch = Batch(decode(direct.take())).prepare(direct.direction, direct.applier.replicas)
                    seconds[table] = timed(direct.applier.apply, batch)
                ratios.append(seconds["docs"] / seconds["bare"])
            return (statistics.median(ratios) - 1) * 100

        singles = [[workload.insert(table, -n, -n) for n in range(1, bench.size(2000))] for table in TABLES]
        histories = [workload.history(bench.size(1_000_000), table) for table in TABLES]
        found = {SMALL: share(singles), LARGE: share(histories)}
        rows = min(50_000, bench.size(300_000))
        update = "update {0} set amount = amount + 1 where id in (select id from {0} limit {1})"
        added = timed(p.target, update.format("docs", rows)) - timed(p.target, update.format("bare", rows))
        return found | {"added to someone else's bulk update, µs a row": added / rows * 1e6}


def an_edit(bench, rows):
    with bench.pipeline() as p:
        workload.fill(p.source, rows)
        p.configure("[tables.docs]").setup().drain()
        p.start()
        eventually(p.problems, "")
        compared = f"select count(*) from {p.state}.verdicts where touched and verdict = 'diverged'"

        def edit():
            before = p.target.one(compared)
            p.target("update docs set amount = amount + 1 where id = 42")
            seconds = timed(eventually, lambda: p.target.one(compared) > before)
            status = Command(p, "status").wait(1)
            assert "updated key 42" in status.output
            repair = Command(p, "reconcile", "docs", "--touched", "--repair").wait()
            return {
                f"{rows:,} rows: until an edit has been compared, s": seconds,
                f"{rows:,} rows: status, s": status.seconds,
                f"{rows:,} rows: reconcile --touched --repair, s": repair.seconds,
            }

        found = bench.interleave([edit])
        bench.target(f"{rows:,} rows: an edit is known, s", next(iter(found.values())), at_most=10)
        p.target("truncate docs")
        seconds = timed(eventually, lambda: not p.problems(), True, 900)
        workload.check(p)
        bench.figure(f"{rows:,} rows: from TRUNCATE to green, s", seconds)
