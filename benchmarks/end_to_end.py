"""From the source's first write to the target's last commit: tieout, native replication, and Debezium with its sink.

Each run has new databases, and its contender is the only one that captures or streams.
"""

import contextlib
import subprocess
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import tieout
from benchmarks import measure, workload
from benchmarks.peers import debezium, native
from tests.support.pipeline import eventually
from tieout.runtime.jobs import AUDIT_LOCK, Jobs
from tieout.stack import system
from tieout.telemetry.traces import Tracer

OURS, NATIVE, DEBEZIUM = "tieout", "native replication", "Debezium and its sink"
CLIENTS = 4
# Rows of `docs` that are deleted last. They are enough to be in every partition, and the sink writes deletes last too.
SENTINEL, SENTINELS = 1_000_000_000, 64


@dataclass
class Work:
    """The bulk history of `tables`, in statements of 100 to 500 rows. There is always a `docs`, for the sentinels."""

    name: str
    count: int
    tables: Sequence[str] = ("docs",)
    schema: str = ""  # makes the other tables
    docs: str = "[tables.docs]"
    check: Callable = workload.check  # of `docs`
    unit = "changes/s"

    @property
    def others(self):
        return [table for table in self.tables if table != "docs"]

    def create(self, db):
        db(f"create table docs ({workload.COLUMNS}); {self.schema}")

    def fill(self, db):
        pass

    def write(self, p):
        workload.write(p, self.count, self.tables, workload.BULK)

    def look(self, p):
        """Called again and again, while the target catches up."""

    def label(self, contender):
        return f"{self.name}: {contender}, {self.unit}"


class Pgbench(Work):
    """Its standard transaction: three updates and an insert."""

    unit = "transactions/s"

    def __init__(self, count, branches):
        tables = [f"pgbench_{name}" for name in ("accounts", "branches", "tellers", "history")]
        super().__init__("pgbench", max(1, count // CLIENTS) * CLIENTS, tables)
        self.branches = branches

    def create(self, db):
        super().create(db)
        _pgbench(db, "-i", "-I", "tp")
        db("alter table pgbench_history add id bigserial primary key")

    def fill(self, db):
        _pgbench(db, "-i", "-I", "Gv", "-s", self.branches)

    def write(self, p):
        _pgbench(p.source, "-n", "-M", "prepared", "-c", CLIENTS, "-t", self.count // CLIENTS)


def _pgbench(db, *options):
    command = [system.postgres_bin() / "pgbench", *map(str, options), db.dsn]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr


def run(bench):
    bulk, pgbench = Work("bulk", bench.size(500_000)), Pgbench(bench.size(40_000), bench.size(10))
    with debezium.sink(bench) as sink:
        streamed = [audited, *[partial(with_sink, sink)] * bool(sink)]
        for contender in streamed:
            contender(bench, bulk)  # to warm the workers' JIT
        found = bench.interleave([partial(contender, bench, bulk) for contender in (*streamed, natively)])
    audited(bench, pgbench)  # bulk sends too few records to warm the worker for these
    found |= bench.interleave([partial(contender, bench, pgbench) for contender in (audited, natively)])
    for title, work, peer, at_least in (
        ("Bulk, end to end", bulk, DEBEZIUM, 2.5),
        ("Bulk, end to end", bulk, NATIVE, 0.7),
        ("pgbench, end to end", pgbench, NATIVE, 0.6),
    ):
        if theirs := found.get(work.label(peer)):
            bench.versus(title, peer, found[work.label(OURS)] / theirs, at_least=at_least, headline=True)


@contextlib.contextmanager
def prepared(bench, work):
    with bench.pipeline() as p:
        work.create(p.source)
        work.fill(p.source)
        yield p


@contextlib.contextmanager
def ours(bench, work):
    """Yields the pipeline, whose `tieout run` is still going, and the figures of its run."""
    with prepared(bench, work) as p:
        sections = [work.docs, *(f"[tables.{table}]" for table in work.others), '[keep]\nchangelog = "0s"']
        p.configure("\n".join(sections), top='owner = "bench"').setup().start()
        try:
            p.sync()
            p.first_verdicts()
            yield p, race(p, work, OURS)
        except AssertionError as error:
            error.add_note(p.logs())
            raise


def audited(bench, work):
    """The audit rests for longer than a run may take, so what it has left to do is timed afterwards."""
    with ours(bench, work) as (p, figures), (direction := p.direction).connected() as (source, target):
        jobs = Jobs(direction, tieout.App(), Tracer(), threading.Event())

        def audit():
            jobs.audit_and_prune(source, target)
            return pruned(p)  # not yet, if any older transaction was open in the server

        with target.locked(AUDIT_LOCK):
            seconds = measure.timed(eventually, audit)
        in_all = work.count / figures[work.label(OURS)] + seconds
        return figures | {
            f"{work.name}: {OURS}, the audit and pruning that were left, s": seconds,
            work.label(f"{OURS}, counting those too"): work.count / in_all,
        }


def pruned(p):
    return p.source.one(f"select not exists (select from {p.capture}.changelog)")


def natively(bench, work):
    with prepared(bench, work) as p, native.subscribed(p, _replicas(p, work)):
        return race(p, work, NATIVE)


def with_sink(sink, bench, work):
    with prepared(bench, work) as p:
        _replicas(p, work)
        connector = debezium.stream(p, debezium.FLATTENED | debezium.LINGERING)
        with sink.writing(p, connector.topics["docs"], flattened=True, joined=True):
            return race(p, work, DEBEZIUM)


def _replicas(p, work):
    """Make a peer's tables, with the room for updates that tieout gives its own. Returns their names."""
    work.create(p.target)
    for table in (tables := ["docs", *work.others]):
        p.target(f"alter table {table} set (fillfactor = 85)")
    return tables


def race(p, work, contender):
    """Time the work through a stream that is already running, and check the copy as soon as the clock stops."""
    p.source(workload.insert("docs", SENTINEL + 1, SENTINEL + SENTINELS))
    measure.watch(lambda: p.target.one("select count(*) from docs") == SENTINELS)
    for table in work.others:
        if p.target.one(f"select exists (select from {table})"):
            p.target(f"vacuum analyze {table}")  # or autovacuum would, during the run
    for db in (p.source, p.target):
        db("checkpoint")

    def has_arrived():
        work.look(p)
        return p.target.one("select coalesce(max(id), 0) from docs") < SENTINEL

    def arrive():
        p.source(f"delete from docs where id > {SENTINEL}")
        measure.watch(has_arrived, 1800)

    writing = measure.timed(work.write, p)
    behind = measure.timed(arrive)
    work.check(p)
    for table in work.others:
        workload.check(p, table)
    return {
        work.label(contender): work.count / (writing + behind),
        f"{work.name}: {contender}, the source's writes, s": writing,
        f"{work.name}: {contender}, from then to the last commit, s": behind,
    }
