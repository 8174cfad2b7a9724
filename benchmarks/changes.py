"""Table changes: draining a backlog, the first load, and latency."""

import json
import statistics
import subprocess
import sys
import threading
import time

from benchmarks import measure, workload
from benchmarks.measure import Command, timed

LIMIT = "the limit: ready-made COPY blocks and a MERGE, changes/s"
PLAIN = "tieout, changes/s"
BLOCK = 20_000


def backlog(p, count, tables=("docs",), sections="[tables.docs]"):
    for table in tables:
        p.source(f"create table {table} ({workload.COLUMNS})")
    p.configure(sections, top='owner = "bench"').setup().drain()
    for statements in zip(*(workload.history(count // len(tables), table) for table in tables), strict=True):
        for statement in statements:
            p.source(statement)
    written = p.source.one(f"select count(*) from {p.capture}.changelog")
    return measure.reach_kafka(p, f"{p.name}.changes", written)


def drain_again(p, total, **options):
    emptied = (
        f"select string_agg(format('%I, {p.state}.ledger_%s', spec -> 'target' ->> 'name', id), ', ') "
        f"from {p.state}.tables"
    )
    p.target(f"truncate {p.target.one(emptied)}")
    return measure.drain(p, f"{p.name}.changes", total, **options)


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


def limit(p, blocks, count):
    """What PostgreSQL can take with no ledger, no Kafka and no decoding."""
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
    assert workload.digest(p.target, "bare") == workload.digest(p.source)
    return {LIMIT: count / seconds}


def drain(bench):
    count = bench.size(500_000)
    with bench.pipeline() as p, measure.collector() as traced:
        total = backlog(p, count)
        blocks = list(copy_blocks(p))

        def plain():
            speed, command = drain_again(p, total)
            assert workload.digest(p.target) == workload.digest(p.source)
            return {
                PLAIN: speed,
                "  with start-up, fence and audit, changes/s": count / command.seconds,
                "  memory, MB": command.megabytes,
            }

        def with_traces():
            return {"traced": drain_again(p, total, env=traced)[0]}

        def with_poison():
            p.target("alter table docs add constraint poison check (id % 900 <> 0) not valid")
            speed, _ = drain_again(p, total, status=1)
            assert count / 1100 < len(p.held()) < count / 900
            p.target("alter table docs drop constraint poison")
            return {"one poison change in 1,000": speed}

        found = bench.interleave([lambda: limit(p, blocks, count), plain, with_traces, with_poison])
    bench.target("share of the limit", found[PLAIN] / found[LIMIT], at_least=0.3)
    bench.target("memory, MB", found["  memory, MB"], at_most=250)
    bench.target("share kept when traced", found["traced"] / found[PLAIN], at_least=0.9)
    bench.target("share kept with poison", found["one poison change in 1,000"] / found[PLAIN], at_least=0.5)


def shapes(bench):
    count = bench.size(280_000)
    mapping = '[tables.docs]\ncolumns = { number = "doc_no", total = "amount + vat" }\nwhere = "account_id >= 0"'
    seventy = [f"docs{number}" for number in range(70)]
    with bench.pipeline() as plain, bench.pipeline() as mapped, bench.pipeline() as many:
        totals = (
            backlog(plain, count),
            backlog(mapped, count, sections=mapping),
            backlog(many, count, seventy, '[tables."docs*"]'),
        )
        contenders = zip(("one plain table", "mapped", "70 tables"), (plain, mapped, many), totals, strict=True)
        found = bench.interleave(
            [lambda label=label, p=p, total=total: {label: drain_again(p, total)[0]} for label, p, total in contenders]
        )
        assert all(workload.digest(many.target, table) == workload.digest(many.source, table) for table in seventy)
        assert mapped.target("select sum(total) from docs") == mapped.source("select sum(amount + vat) from docs")
    for label in ("mapped", "70 tables"):
        bench.target(f"{label}: share of the plain table's rate", found[label] / found["one plain table"], at_least=0.8)


def load(bench):
    rows = bench.size(3_000_000)
    with bench.pipeline() as p:
        p.source(f"create table docs ({workload.COLUMNS}); {workload.insert('docs', 1, rows)}")
        p.source("vacuum analyze docs")
        p.configure("[tables.docs]").setup()

        def ours():
            p.target(
                f"truncate docs, {p.state}.ledger_1; update {p.state}.tables set loaded = false, load_cursor = null, "
                "loaded_rows = 0"
            )
            p.target("checkpoint")
            command = Command(p, "run", "--until-idle").wait()
            assert workload.digest(p.target) == workload.digest(p.source)
            return {"tieout, with start-up, rows/s": rows / command.seconds, "  memory, MB": command.megabytes}

        def pipe():
            p.target("truncate docs")
            script = 'psql "$0" -c "copy docs to stdout" | psql -q "$1" -c "copy docs from stdin"'
            return {
                "a bare COPY pipe, rows/s": rows
                / timed(subprocess.check_call, ["sh", "-c", script, p.source.dsn, p.target.dsn])
            }

        found = bench.interleave([ours, pipe])
    bench.target("first load, rows/s", found["tieout, with start-up, rows/s"], at_least=80_000)


def latency(bench):
    """From just before the source's COMMIT until a listener on the target hears of its commit."""
    with bench.pipeline() as p:
        p.source(f"create table docs ({workload.COLUMNS})")
        p.configure("[tables.docs]").setup()
        p.target(
            """create function ring() returns trigger language plpgsql as
                   $$ begin perform pg_notify('arrived', new.id::text); return null; end $$;
               create trigger ring after insert on docs for each row execute function ring()"""
        )
        p.start()
        p.sync()
        written = 0

        def run(seconds=15):
            nonlocal written
            ids, sent, heard = range(written + 1, written + 1 + 300 * seconds), {}, {}
            written = ids[-1]
            with p.target.connect(autocommit=True) as listener, p.source.connect() as conn:
                listener.execute("listen arrived")
                notes = listener.notifies(timeout=seconds + 30, stop_after=len(ids))
                thread = threading.Thread(
                    target=lambda: heard.update((int(note.payload), time.perf_counter()) for note in notes)
                )
                thread.start()
                began = time.perf_counter()
                for step, number in enumerate(ids):
                    time.sleep(max(0, began + step / 300 - time.perf_counter()))
                    conn.execute(workload.insert("docs", number, number))
                    sent[number] = time.perf_counter()
                    conn.commit()
                thread.join()
            cuts = statistics.quantiles([(heard[number] - sent[number]) * 1000 for number in ids], n=100)
            return {"median at 300 writes/s, ms": cuts[49], "p99, ms": cuts[98]}

        run(5)  # the worker's JIT has not seen this path yet
        found = bench.interleave([run])
    bench.target("p99, ms", found["p99, ms"], at_most=50)
    help_command = [sys.executable, "-m", "tieout", "--help"]
    found = bench.interleave([lambda: {"tieout --help, s": timed(subprocess.check_output, help_command)}])
    bench.target("tieout --help, s", found["tieout --help, s"], at_most=0.3)
