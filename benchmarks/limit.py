"""What PostgreSQL can take with no ledger, no Kafka and no decoding: ready-made COPY blocks and a MERGE."""

import time
from itertools import islice

from benchmarks import workload

BLOCK = 20_000


def copy_blocks(db, count):
    """The bulk history as COPY text, in blocks that hold each key once."""
    lines = _lines(db, count)
    while latest := {int(line.partition(b"\t")[0]): line for line in islice(lines, BLOCK)}:
        yield b"".join(line for _, line in sorted(latest.items()))


def _lines(db, count):
    with db.connect(autocommit=True) as conn:
        conn.execute(f"create temp table scratch ({workload.COLUMNS})")
        for statement in workload.history(count, "scratch", workload.BULK):
            row = f"id, {'null, ' * 11}true" if statement.startswith("delete") else "*, false"
            with conn.cursor().copy(f"copy ({statement} returning {row}) to stdout") as copy:
                yield from map(bytes, copy)


def rate(p, blocks, count):
    p.target(f"drop table if exists bare; create table bare ({workload.COLUMNS}) with (fillfactor = 85)")
    p.target("checkpoint")
    merge = f"""merge into bare t using staging s on t.id = s.id when matched and gone then delete
                when matched then update set {", ".join(f"{name} = s.{name}" for name in workload.NAMES[1:])}
                when not matched and not gone then insert
                  values ({", ".join(f"s.{name}" for name in workload.NAMES)})"""
    with p.target.connect() as conn:
        conn.execute("set jit = off; set enable_hashjoin = off; set enable_mergejoin = off")
        conn.execute("create temp table staging (like bare, gone bool) on commit delete rows")
        began = time.perf_counter()
        for block in blocks:
            with conn.cursor().copy("copy staging from stdin") as copy:
                copy.write(block)
            conn.execute(merge)
            conn.commit()
        seconds = time.perf_counter() - began
    workload.check(p, "bare", "docs")
    return count / seconds
