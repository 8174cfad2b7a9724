"""What PostgreSQL can take with no ledger, no Kafka and no decoding: ready-made COPY blocks and a MERGE."""

import json
import time

from benchmarks import workload

BLOCK = 20_000


def copy_blocks(p):
    """The changelog as COPY text, in blocks that hold each key once."""
    with p.source.connect() as conn, conn.cursor("changes") as cursor:
        cursor.execute(f"select payload from {p.capture}.changelog order by version")
        while payloads := cursor.fetchmany(BLOCK):
            latest = {
                int(change["key"][0]): change.get("image") for (text,) in payloads for change in [json.loads(text)]
            }
            lines = [
                "\t".join([*(image[name] for name in workload.NAMES), "f"] if image else [str(key), *["\\N"] * 11, "t"])
                for key, image in sorted(latest.items())
            ]
            yield "\n".join(lines).encode() + b"\n"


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
