"""What capture and `emit` cost the source's writers."""

import json
import uuid

import tieout
from benchmarks import workload
from benchmarks.measure import timed


def costs(bench):
    rows, calls = bench.size(100_000), bench.size(3000)
    with bench.pipeline() as p, p.source.connect() as conn:
        p.source(f"create table docs ({workload.COLUMNS}); create table bare ({workload.COLUMNS})")
        p.configure("[tables.docs]").setup(skip=["connector"])

        def single_rows(table):
            for number in range(calls):
                conn.execute(f"update {table} set amount = amount + 1 where id = %s", [number + 1])
                conn.commit()

        def capture():
            p.source(f"truncate docs, bare, {p.capture}.changelog")
            p.source("checkpoint")
            writes = {
                "capture adds to a bulk insert, µs a row": (
                    lambda table: p.source(workload.insert(table, 1, rows)),
                    rows,
                ),
                "to a bulk update": (lambda table: p.source(f"update {table} set status = 'paid'"), rows),
                "to a transaction of one update": (single_rows, calls),
            }
            return {
                label: (timed(write, "docs") - timed(write, "bare")) / count * 1e6
                for label, (write, count) in writes.items()
            }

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

        found = bench.interleave([capture, emitting])
    bench.target("capture in a bulk insert, µs a row", found["capture adds to a bulk insert, µs a row"], at_most=20)
    bench.target("capture in a bulk update, µs a row", found["to a bulk update"], at_most=20)
    bench.target(
        "emit, times a bare INSERT", found["tieout.emit, µs"] / found["a bare INSERT into the outbox, µs"], at_most=1.3
    )
