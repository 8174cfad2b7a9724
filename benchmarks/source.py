"""What capture and `emit` cost the source's writers."""

import json
import uuid
from functools import partial

import tieout
from benchmarks import workload
from benchmarks.measure import timed

ONE_ROW = {
    "insert": f"insert into {{}} values ({workload.ROW})",
    "update": f"update {{}} {workload.EDIT} where id = g",
    "delete": "delete from {} where id = g",
}
TIME, WAL = "bulk writes, time with capture over without", "bulk writes, WAL with capture over without"
ADDED = "capture adds to one row's {}, µs"


def costs(bench):
    changes, statements, calls = bench.size(500_000), bench.size(20_000), bench.size(3000)
    with bench.pipeline() as p, p.source.connect() as conn:
        p.source(f"create table docs ({workload.COLUMNS}); create table bare ({workload.COLUMNS})")
        p.configure("[tables.docs]").setup(skip=["connector"])

        def empty():
            p.source(f"truncate docs, bare, {p.capture}.changelog")
            p.source("checkpoint")

        def history(table):
            empty()
            before = p.source.one("select pg_current_wal_insert_lsn()::text")
            seconds = timed(workload.write, p, changes, [table], workload.BULK)
            return seconds, p.source.one("select (pg_current_wal_insert_lsn() - %s::pg_lsn)::float", before)

        def bulk():
            (seconds, wal), (bare_seconds, bare_wal) = history("docs"), history("bare")
            return {
                TIME: seconds / bare_seconds,
                WAL: wal / bare_wal,
                "capture adds to a bulk change, µs": (seconds - bare_seconds) / changes * 1e6,
                "capture adds to a bulk change, bytes of WAL": (wal - bare_wal) / changes,
            }

        def added(write, count):
            return (timed(write, "docs") - timed(write, "bare")) / count * 1e6

        def loop(statement, table):
            """In the server and in one transaction, so that no round trip and no fsync is timed with each."""
            p.source(f"do $$ begin for g in 1..{statements} loop {statement.format(table)}; end loop; end $$")

        def single_statements():
            empty()
            return {ADDED.format(name): added(partial(loop, sql), statements) for name, sql in ONE_ROW.items()}

        def commit_each(table):
            for number in range(calls):
                conn.execute(f"update {table} set amount = amount + 1 where id = %s", [number + 1])
                conn.commit()

        def single_transactions():
            empty()
            for table in ("docs", "bare"):
                p.source(workload.insert(table, 1, statements))
            return {"capture adds to a client's transaction of one update, µs": added(commit_each, calls)}

        def bare_insert():
            insert = (
                "insert into tieout.outbox (id, aggregatetype, aggregateid, type, payload) values (%s, %s, %s, %s, %s)"
            )
            for number in range(calls):
                conn.execute(insert, (uuid.uuid4(), "order", str(number), "Paid", json.dumps({"amount": number})))

        def emit():
            for number in range(calls):
                tieout.emit(conn, "order", number, "Paid", {"amount": number})

        def emitting():
            seconds = {"a bare INSERT into the outbox, µs": timed(bare_insert), "tieout.emit, µs": timed(emit)}
            conn.commit()
            return {label: total / calls * 1e6 for label, total in seconds.items()}

        found = bench.interleave([bulk, single_statements, single_transactions, emitting])
    bench.target(TIME, found[TIME], at_most=1.7, headline=True)
    bench.target(WAL, found[WAL], at_most=1.4, headline=True)
    for label in map(ADDED.format, ONE_ROW):
        bench.target(label, found[label], at_most=25, headline=True)
    bench.target(
        "emit, times a bare INSERT", found["tieout.emit, µs"] / found["a bare INSERT into the outbox, µs"], at_most=1.3
    )
