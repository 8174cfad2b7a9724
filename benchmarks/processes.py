"""A process of three steps that write one row each, beside a DBOS workflow of three transactions."""

import contextlib
import itertools
import subprocess
import time

from benchmarks import peers

STEPS = "create table steps (id int, step text)"
CONCURRENCY = list(itertools.product((1, 2), (1, 2, 4, 8)))  # DBOS's processes, and the threads of each


def check(db, count):
    """Each order has each of its steps once."""
    assert db("select count(*), count(distinct (id, step)), count(distinct id) from steps") == [
        (3 * count, 3 * count, count)
    ]
    db("truncate steps")


@contextlib.contextmanager
def dbos(bench, folder):
    """Yields a function that runs workflows and returns their rate. Its workers stay up between runs."""
    with bench.pipeline() as p, contextlib.ExitStack() as stack:
        p.target(STEPS)
        workers = []
        for _ in range(max(CONCURRENCY)[0]):  # one after another, since each migrates
            command = [folder / "python", peers.HERE / "dbos_workflow.py", p.target.dsn]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            workers.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            stack.callback(workers[-1].kill)
            assert workers[-1].stdout.readline() == "ready\n"

        def rate(count, processes, threads):
            each, began = count // processes, time.perf_counter()
            for place, worker in enumerate(workers[:processes]):
                print(place * each, each, threads, file=worker.stdin)
            assert all(worker.stdout.readline() == "done\n" for worker in workers[:processes])
            seconds = time.perf_counter() - began
            check(p.target, each * processes)
            return each * processes / seconds

        yield rate


def run(bench):
    count, folder = max(100, bench.size(10_000)), peers.install(bench, "DBOS")
    with contextlib.ExitStack() as stack:
        contenders = []
        if folder:
            rate, trial = stack.enter_context(dbos(bench, folder)), count // 30
            rate(trial, *max(CONCURRENCY))  # to fill its pools
            best = max(
                CONCURRENCY,
                key=lambda how: bench.figure(f"trial of DBOS, processes x threads {how}", rate(trial, *how)),
            )
            contenders.append(lambda: {"DBOS, processes/s": rate(count // 5, *best)})
        bench.interleave(contenders)
