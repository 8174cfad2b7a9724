"""70 tables move in seven phases, under 300 writes/s and 3,000 reads/s. And what `tieout.wait_for` adds."""

import contextlib
import random
import statistics
import subprocess
import threading
import time

import tieout
from benchmarks.measure import Command
from tieout.stack import system

PHASES, GROUP = 7, 10
TABLES = [f"t{10 + number}" for number in range(PHASES * GROUP)]
READ = "\\set n random(10, 79)\n\\set id random(1, {rows})\nselect * from t:n where id = :id;\n"


class Application(threading.Thread):
    """Writes each group to its present master. A write to a group that is paused waits, as a request would."""

    def __init__(self, p, rows):
        super().__init__()
        self.p, self.rows, self.done, self.turn = p, rows, threading.Event(), threading.Lock()
        self.paused, self.moved, self.written = None, 0, 0

    def run(self):
        chance, waiting, began = random.Random(1), [], time.perf_counter()
        with self.p.source.connect(autocommit=True) as old, self.p.target.connect(autocommit=True) as new:
            while waiting or not self.done.is_set():
                if not self.done.is_set():
                    time.sleep(max(0, began + (self.written + len(waiting)) / 300 - time.perf_counter()))
                    waiting.append(chance.randrange(len(TABLES)))
                with self.turn:
                    for table in [table for table in waiting if table // GROUP != self.paused]:
                        insert = f"insert into {TABLES[table]} (n) values (1)"
                        update = f"update {TABLES[table]} set n = n + 1 where id = {chance.randint(1, self.rows)}"
                        (new if table // GROUP < self.moved else old).execute(chance.choice([insert, update]))
                        self.written += 1
                    waiting = [table for table in waiting if table // GROUP == self.paused]
        self.rate = self.written / (time.perf_counter() - began)


def run(bench):
    rows = bench.size(10_000)
    with bench.pipeline() as p, contextlib.ExitStack() as stack:
        for table in TABLES:
            for db in (p.source, p.target):
                db(f"create table {table} (id serial primary key, n int, memo text)")
            p.source(f"insert into {table} (n, memo) select 0, md5(g::text) from generate_series(1, {rows}) g")
        p.configure('[tables."t*"]').setup().start()
        p.sync()
        waited = bench.interleave([lambda: _waiting(p)])

        options = ["-n", "-c", "4", "-R", "3000", "-T", "900", "-P", "1", "-f", "-"]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
        reader = stack.enter_context(
            subprocess.Popen([system.postgres_bin() / "pgbench", *options, p.target.dsn], **pipes)
        )
        stack.callback(reader.kill)
        reader.stdin.write(READ.format(rows=rows))
        reader.stdin.close()
        application, pauses = Application(p, rows), []
        application.start()
        try:
            for phase in range(PHASES):
                Command(p, "cutover", f"t{phase + 1}?", "--check").wait()
                with application.turn:
                    application.paused = phase
                pauses.append(Command(p, "cutover", f"t{phase + 1}?").wait().seconds)
                with application.turn:
                    application.paused, application.moved = None, phase + 1
        finally:
            application.paused = None
            application.done.set()
            application.join()
        reader.kill()
        reads = [float(line.split()[3]) for line in reader.stderr if line.startswith("progress")]
        assert sum(p.target.one(f"select sum(n) from {table}") for table in TABLES) == application.written
        assert p.held() == []
    bench.target("writes/s", application.rate, at_least=290)
    bench.target("reads/s", statistics.mean(reads), at_least=2900)
    bench.figure("a phase's write pause, s", *pauses)
    bench.target("the longest pause, s", max(pauses), at_most=2)
    for cut in ("median", "p95"):
        bench.target(
            f"wait_for adds, {cut}, ms", waited[f"wait_for, {cut}, ms"] - waited[f"the pipeline, {cut}, ms"], at_most=20
        )


def _waiting(p):
    """From a commit until the write is read: by asking the target every millisecond, and by `wait_for`."""
    times = {"the pipeline": [], "wait_for": []}
    with p.exported(), p.source.connect() as conn:
        for number in range(200):
            conn.execute("update t10 set memo = %s where id = 1", [memo := str(random.random())])
            token = tieout.token(conn)
            conn.commit()
            began = time.perf_counter()
            if number % 2:
                tieout.wait_for(token, config=p.folder / "tieout.toml")
            while p.target.one("select memo from t10 where id = 1") != memo:
                assert not number % 2, "wait_for returned too early"
                time.sleep(0.001)
            times["wait_for" if number % 2 else "the pipeline"].append((time.perf_counter() - began) * 1000)
            time.sleep(random.uniform(0, 0.01))  # so as not to fall into step with the connector's polls
    cuts = {label: statistics.quantiles(values, n=20) for label, values in times.items()}
    return {
        f"{label}, {name}, ms": each[place]
        for label, each in cuts.items()
        for name, place in (("median", 9), ("p95", 18))
    }
