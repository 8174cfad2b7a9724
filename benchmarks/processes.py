"""A process of three steps that write one row each, beside a DBOS workflow of three transactions."""

import contextlib
import itertools
import subprocess
import time

from benchmarks import peers
from benchmarks.measure import Command
from tests.support.pipeline import eventually

STEPS = "create table steps (id int, step text)"
CONCURRENCY = list(itertools.product((1, 2), (1, 2, 4, 8)))  # DBOS's processes, and the threads of each
MEDIATOR = """
steps = [tieout.Step(name, "shop", name, timeout="10m") for name in ("reserve", "charge", "ship")]
app.process("fulfil", steps, on=("order", "Placed"))
"""
RECEIVER = """
def step(command, tx):
    tx.execute("insert into steps values (%s, %s)", (command.key, command.type))

for name in ("reserve", "charge", "ship"):
    app.command("shop", name)(step)
"""
OURS, THEIRS = "tieout, processes/s", "DBOS, processes/s"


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


@contextlib.contextmanager
def tieout(bench):
    """The same for a mediator and a receiver, with a database each, from the order's event to the process's end."""
    with bench.pipeline() as mediator, bench.pipeline() as receiver:
        both = (mediator, receiver)
        for p in both:
            p.env["TIEOUT_TARGET_DSN"] = p.source.dsn
            p.configure().setup()  # a topic must exist before it has a subscriber
        receiver.source(STEPS)
        for p, other, handlers in ((mediator, receiver, MEDIATOR), (receiver, mediator, RECEIVER)):
            p.configure(top=f'subscribe = ["{other.name}"]', handlers=handlers).setup().start()
        completed, orders = f"select count(*) from {mediator.state}.processes where state = 'completed'", 0

        def rate(count):
            nonlocal orders
            for p in both:
                p.connect.start()
            began = time.perf_counter()
            emit = (
                "select count(tieout.emit('order', g::text, 'Placed', '{}'::json)) from generate_series(%s, %s::int) g"
            )
            mediator.source(emit, orders + 1, orders := orders + count)
            eventually(lambda: mediator.source.one(completed), orders, seconds=60 + count / 50)
            seconds = time.perf_counter() - began
            for p in both:
                p.connect.stop()  # an idle one takes a tenth of a core
            check(receiver.source, count)
            return count / seconds

        yield rate
        for arguments in (("process", "list", "--state", "completed"), ("process", "show", "7"), ("commands", "list")):
            done = Command(mediator, *arguments).wait()
            bench.cost(f"{' '.join(arguments)}, after {orders:,} processes", done.seconds, done.megabytes)


def run(bench):
    count, folder = max(300, bench.size(10_000)), peers.install(bench, "DBOS")
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(tieout(bench))
        ours(count // 5)  # to warm the worker's JIT
        contenders = [lambda: {OURS: ours(count)}]
        if folder:
            theirs, trial = stack.enter_context(dbos(bench, folder)), count // 30
            theirs(trial, *max(CONCURRENCY))  # to fill its pools
            tried = {how: theirs(trial, *how) for how in CONCURRENCY}
            for (processes, threads), speed in tried.items():
                bench.figure(f"trial of DBOS, {processes} x {threads} threads, processes/s", speed)
            contenders.append(lambda: {THEIRS: theirs(count // 5, *max(tried, key=tried.get))})
        found = bench.interleave(contenders)
    bench.target("processes/s", found[OURS], at_least=300)
    if folder:
        bench.versus("Three-step process", "DBOS", found[OURS] / found[THEIRS], at_least=2)
