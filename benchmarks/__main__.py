"""`make bench`, or `make bench ARGS="drain latency"`. A missed target is printed, and makes the status 1."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import changes, envelopes, files, handlers, mariadb, reconcile, source
from benchmarks.measure import Bench
from tests.support.stack import running, turn

BENCHMARKS = {
    "drain": changes.drain,
    "shapes": changes.shapes,
    "load": changes.load,
    "latency": changes.latency,
    "envelopes": envelopes.envelopes,
    "handlers": handlers.handlers,
    "dlq": handlers.dead_letters,
    "source": source.costs,
    "mariadb": mariadb.reading,
    "files": files.snapshot,
    "reconcile": reconcile.beside_reladiff,
    "reconcile-memory": reconcile.memory,
}
SLOW = {"reconcile-memory"}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default all but {', '.join(SLOW)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--jdbc-sink", type=Path, help="a plugin folder with Debezium's JDBC sink")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    with running() as stack, tempfile.TemporaryDirectory() as folder:
        bench = Bench(stack, Path(folder), options)
        print(f"{os.cpu_count()} cores; medians of {options.repeats} interleaved runs, with the range")
        for name in options.names or [name for name in BENCHMARKS if name not in SLOW]:
            print(f"\n{name}", flush=True)
            with turn(stack, alone=True):
                BENCHMARKS[name](bench)
    print(f"\nMissed: {'; '.join(bench.missed)}" if bench.missed else "\nEvery target that was measured is met.")
    sys.exit(bool(bench.missed))


main()
