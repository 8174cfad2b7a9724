"""tieout alone, end to end, on tables that take other paths; and one very large transaction."""

from functools import partial

from benchmarks import measure, variants
from benchmarks.end_to_end import Work, ours, pruned
from benchmarks.workload import COLUMNS, insert
from tests.support.pipeline import eventually

MORE_COLUMNS = ", ".join(
    f"n{n} numeric(14, 2) default random() * 1e5, t{n} text default 'Text ' || (random() * 1e6)::int" for n in range(94)
)
WIDE = f"create table shaped ({COLUMNS}, {MORE_COLUMNS})"
TEXT_KEYS = f"create table shaped ({COLUMNS.replace('primary key', 'unique')}, primary key (doc_type, doc_no))"
SEVENTY = ";".join(f"create table {table} ({COLUMNS})" for table in variants.SEVENTY)
PARTITIONED = f"create table shaped ({COLUMNS}) partition by hash (id);" + ";".join(
    f"create table part{n} partition of shaped for values with (modulus 4, remainder {n})" for n in range(4)
)
# Capture takes its careful path for a statement whose trigger writes the table again. Those writes are not counted.
TRIGGERED = f"""
create table shaped ({COLUMNS});
create function stamp() returns trigger language plpgsql as
    $$ begin update shaped set memo = 'Paid' where id = new.id; return null; end $$;
create trigger stamp after update of status on shaped for each row execute function stamp()"""


def run(bench):
    count = bench.size(280_000)
    works = [
        Work("one plain table", count),
        Work("200 columns", bench.size(40_000), ["shaped"], WIDE),
        Work("text keys", count, ["shaped"], TEXT_KEYS),
        Work("70 tables", count, variants.SEVENTY, SEVENTY),
        Work("mapped", count, docs=variants.MAPPING, check=variants.check_mapped),
        Work("partitioned", count, ["shaped"], PARTITIONED),
        Work("written again by its trigger", count, ["shaped"], TRIGGERED),
    ]

    def once(work):
        with ours(bench, work) as (_, figures):
            return figures

    once(works[0])  # to warm the worker's JIT
    bench.interleave([partial(once, work) for work in works])


class OneTransaction(Work):
    """Inserts all its rows at once, and counts the reads of the replica that have one end of them without the other."""

    partial_reads = 0

    def write(self, p):
        p.source(insert("docs", 1, self.count))

    def look(self, p):
        has = "exists (select from docs where id = %s)"
        self.partial_reads += p.target.one(f"select {has} <> {has}", 1, self.count)


def large_transaction(bench):
    """A single run. The consumer's memory is read once it has audited and pruned the transaction too."""
    rows = bench.size(10_000_000)
    work = OneTransaction(f"{rows:,} rows", rows)
    with ours(bench, work) as (p, figures):
        for label, figure in figures.items():
            bench.figure(label, figure)
        eventually(lambda: pruned(p), seconds=1800)
        (consumer,) = p.processes
        assert consumer.poll() is None
        peak = measure.peak_megabytes(consumer)
    bench.target(f"one transaction of {rows:,} rows: the consumer's MB", peak, at_most=250, headline=True)
    bench.target("reads of the replica that saw a part of it", work.partial_reads, at_most=0)
