"""Time, rates and memory."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.pipeline import eventually
from tieout.pg.db import target_of
from tieout.reconcile import replica_watch

PARTITIONS = 4  # of Debezium's own topics


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def peak_megabytes(process):
    """Linux keeps a process's highest resident size."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    return 0


class Command:
    """A tieout command, with the time that it took and the most memory that it had."""

    def __init__(self, p, *arguments, env=None):
        self._began = time.perf_counter()
        self._log = p.folder / "command.log"
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "tieout", *arguments]
            self.process = subprocess.Popen(
                command, cwd=p.folder, env=os.environ | p.env | (env or {}), stdout=log, stderr=log
            )

    def wait(self, status=0):
        peak = 0
        while self.process.poll() is None:
            peak = peak_megabytes(self.process) or peak
            time.sleep(0.01)
        self.seconds, self.megabytes = time.perf_counter() - self._began, peak
        self.output = self._log.read_text()
        assert status in (None, self.process.returncode), self.output
        return self


def rate(done, total):
    """How fast `done()` gets from 0 to `total`. The clock starts at its first step, so that start-up is left out."""
    called = time.perf_counter()
    first = last = began = moved = 0
    while last < total:
        time.sleep(0.02)
        count, now = done(), time.perf_counter()
        if count > last:
            first, began, last, moved = first or count, began or now, count, now
        assert now - (moved or called) < 60, f"it has stopped at {last:,} of {total:,}"
    return (last - first) / (moved - began) if last > first else last / (moved - called)


@contextlib.contextmanager
def gate(db, changes, writers=1):
    """Yields a `rate` in changes a second, for topics whose records need not be one change each.

    Replicas and ledgers are locked until each writer waits with its first batch. The clock starts then, which leaves
    out start-up and no write.
    """
    tables = db.one(
        """select string_agg(schemaname || '.' || tablename, ', ') from pg_tables
           where schemaname = 'public' or tablename ~ '^ledger_'"""
    )
    waiting = """select count(*) from pg_locks
                 where not granted and mode = 'RowExclusiveLock' and %s = any (pg_blocking_pids(pid))"""
    with db.connect() as conn:
        conn.execute(f"lock table {tables} in share mode")

        def from_first_write(done, total):
            watch(lambda: db.one(waiting, conn.info.backend_pid) >= writers)
            conn.rollback()
            return changes / timed(rate, done, total)

        yield from_first_write


def watch(probe, seconds=60):
    """Wait for a cheap probe, and return within 10 ms of its turning true."""
    deadline = time.perf_counter() + seconds
    while not probe():
        assert time.perf_counter() < deadline, f"nothing came in {seconds} s"
        time.sleep(0.01)


def reach_kafka(p, topic, count):
    """Wait until the topic has this many records, and return how many it has."""
    cluster = p.cluster
    topics = cluster.topics([topic]).values()
    return eventually(lambda: (ends := sum(cluster.ends(topics).values())) >= count and ends, seconds=900)


def flush(p):
    """Wait until Kafka has all that the source has committed."""
    written = p.source.one("select pg_current_wal_insert_lsn()::text")
    p.source(f"select {p.capture}.fence()")
    passed = "select confirmed_flush_lsn > %s::pg_lsn from pg_replication_slots where slot_name = %s"
    eventually(lambda: p.source.one(passed, written, f"tieout_{p.name}"), seconds=900)


def backlog(p, kind):
    """The topic of "changes" or "events" and its number of records, once it has all. The connector is stopped."""
    topic, cluster = f"{p.name}.{kind}", p.cluster
    found = cluster.topics([topic]).values()
    flush(p)
    if in_commit_order := len(ends := cluster.ends(found)) == 1:
        flush(p)  # the stop may cut a heartbeat's transaction short, so what is counted must end before that one
    p.connect.stop()  # an idle one takes a tenth of a core
    return topic, sum((ends if in_commit_order else cluster.ends(found)).values())


def rewind(p):
    """Empty the replicas, and forget all that was consumed."""
    tables = p.target(
        f"select format('%I, {p.state}.ledger_%s', spec -> 'target' ->> 'name', id) from {p.state}.tables"
    )
    p.target(f"truncate {', '.join([f'{p.state}.inbox, {p.state}.held', *(names for (names,) in tables)])}")
    p.target(f"update {p.state}.progress set next_offset = 0, fence = 0; update {p.state}.pipeline set audited = 0")
    overlook(p)
    p.target("checkpoint")


def overlook(p):
    """Have the watch forget what a benchmark has done to the replicas, or it would load and compare them meanwhile."""
    with target_of(p.config) as target:
        replica_watch.look(target)
    p.target(f"delete from {p.state}.touches")


def consume(p, topic, total, consumers=1, env=None, changes=None):
    """Apply a topic from its start, until `total` records are done. Returns the rate, and each consumer's peak MB.

    The rate is in records, unless `changes` says how many changes those hold.
    """
    rewind(p)
    p.target(f"insert into {p.state}.halts values ('pipeline', 'until all have joined', true)")
    processes = [p.start(env=env) for _ in range(consumers)]
    progress = f"select coalesce(sum(next_offset), 0)::bigint from {p.state}.progress where topic = %s"
    try:
        joined(p.cluster, p.name, topic, consumers)
        with gate(p.target, changes, consumers) if changes else contextlib.nullcontext(rate) as clock:
            p.target(f"delete from {p.state}.halts")
            speed = clock(lambda: p.target.one(progress, topic), total)
        return speed, [peak_megabytes(process) for process in processes]
    except AssertionError as error:
        error.add_note(p.logs())
        raise
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()


def members(cluster, group):
    described = cluster._admin.describe_consumer_groups([group])[group]
    return [] if described.exception() else described.result().members


def joined(cluster, group, topic, consumers):
    """Wait until this many consumers have shared out the topic's partitions."""
    partitions = cluster.topics([topic])[topic].partitions

    def settled():
        held = [member.assignment.topic_partitions for member in members(cluster, group)]
        shares = [sum(partition.topic == topic for partition in each) for each in held]
        return len(held) == consumers and all(held) and sum(shares) == partitions and shares

    if max(shares := eventually(settled, seconds=30)) > partitions / consumers:
        print(f"  the {consumers} consumers were given {shares} of the topic's partitions", flush=True)


@contextlib.contextmanager
def collector():
    """Takes OTLP and drops it, so that what is measured is our side. Yields the variables that point at it."""

    class Sink(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()
