"""From a write on the source until a listener on the target hears of its commit, beside Debezium with its JDBC sink.

pgbench writes one row a transaction, at random intervals, and the row holds the time of its INSERT. The replica notes
which transaction wrote each row and notifies once a transaction, so nothing in Python runs for each row.
"""

import contextlib
import statistics
import subprocess
import threading
import time
from functools import partial

from benchmarks import workload
from benchmarks.peers import debezium
from tests.support.pipeline import eventually
from tieout.stack import system

RATES = (300, 3000)
SOURCE_TUNING = {"poll.interval.ms": "5", "producer.override.linger.ms": "0"}  # for both
WRITE = """insert into docs values (nextval('ids'), 'DOC-1', 'invoice', 'posted', '2030-01-01', 1, 1, 1.37, 0.21, 'EUR',
                                    'Memo for document 1', clock_timestamp())"""
REPLICA = f"""
create table docs ({workload.COLUMNS}, written_by bigint default txid_current()) with (fillfactor = 85);
create function ring() returns trigger language plpgsql as
    $$ begin perform pg_notify('arrived', txid_current()::text); return null; end $$;
create trigger ring after insert on docs for each statement execute function ring();
alter table docs enable always trigger ring"""
SETTLING = 1  # seconds of writes that are left out, after the connector resumes


def run(bench):
    seconds = max(2, bench.size(10))
    with (
        debezium.sink(bench, for_latency=True) as sink,
        bench.pipeline() as p,
        bench.pipeline() as peer,
        contextlib.ExitStack() as stack,
    ):
        for pipeline in (p, peer):
            pipeline.source(f"create table docs ({workload.COLUMNS}); create sequence ids")
            pipeline.target(REPLICA)
        tuning = "".join(f'"{name}" = "{value}"\n' for name, value in SOURCE_TUNING.items())
        p.configure(f"[connect.config]\n{tuning}[tables.docs]").setup()
        p.start()
        p.sync()
        sides = [("tieout", p, p.connect)]
        if sink:
            connector = debezium.stream(peer, debezium.FLATTENED | SOURCE_TUNING)
            # One task, as tieout has one consumer: a second only doubles the commits.
            stack.enter_context(sink.writing(peer, connector.topics["docs"], flattened=True, tasks=1))
            sides.append(("Debezium", peer, connector.connect))
        for _, _, connect in sides:
            connect.stop()
        for side in sides:
            _measure(*side, max(RATES), seconds)  # to warm the workers' JIT
        found = bench.interleave([partial(_measure, *side, rate, seconds) for rate in RATES for side in sides])
    for rate in RATES:
        p99 = found[f"tieout at {rate:,}/s: p99, ms"]
        reached = min(found[f"{name} at {rate:,}/s: writes/s reached"] for name, _, _ in sides)
        bench.target(f"share of {rate:,} writes/s that the writer reached", reached / rate, at_least=0.9, headline=True)
        bench.target(f"p99 at {rate:,} writes/s, ms", p99, at_most=50)
        if sink:
            theirs = found[f"Debezium at {rate:,}/s: p99, ms"]
            bench.versus(f"p99 at {rate:,} writes/s", "Debezium and its sink", theirs / p99, at_least=1, headline=True)


def _measure(name, p, connect, rate, seconds):
    connect.start()
    before = p.source.one("select nextval('ids')")
    new = f"from docs where id > {before}"
    with _commits(p.target) as heard:
        options = ["-n", "-M", "prepared", "-c", "8", "-R", str(rate), "-T", str(SETTLING + seconds), "-f", "-"]
        began = time.time()
        pgbench = [system.postgres_bin() / "pgbench", *options, p.source.dsn]
        subprocess.run(pgbench, input=WRITE, text=True, check=True, stdout=subprocess.DEVNULL)
        time.sleep(0.2)  # the checks must not delay the last rows
        eventually(lambda: p.target.one(f"select count(*) {new}"), p.source.one(f"select count(*) {new}"), 120)
        rows = p.target(f"select written_by, extract(epoch from updated_at)::float {new}")
        eventually(lambda: all(transaction in heard for transaction, _ in rows))
    connect.stop()
    workload.check(p, f"(select {', '.join(workload.NAMES)} {new})")
    delays = [(heard[transaction] - at) * 1000 for transaction, at in rows if at > began + SETTLING]
    cuts, label = statistics.quantiles(delays, n=100), f"{name} at {rate:,}/s"
    return {
        f"{label}: median, ms": cuts[49],
        f"{label}: p99, ms": cuts[98],
        f"{label}: writes/s reached": len(delays) / seconds,
    }


@contextlib.contextmanager
def _commits(db):
    """Yields {transaction: when its commit was heard}, which a thread fills."""
    heard, stop = {}, threading.Event()
    with db.connect(autocommit=True) as conn:
        conn.execute("listen arrived")

        def listen():
            while not stop.is_set():
                for note in conn.notifies(timeout=0.2):
                    heard[int(note.payload)] = time.time()

        thread = threading.Thread(target=listen)
        thread.start()
        try:
            yield heard
        finally:
            stop.set()
            thread.join()
