"""`make bench`, or `make bench ARGS="headline load"`. A missed target or a wrong result makes the status 1."""

import argparse
import json
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.report import Bench, verdict
from tests.support.stack import running, turn

HEADLINE = {
    "end-to-end": "end_to_end:run",
    "source": "source:costs",
    "backlog": "backlog:run",
    "latency": "latency:run",
}
USUAL = HEADLINE | {
    "shapes": "shapes:run",
    "handlers": "handlers:run",
    "processes": "processes:run",
    "load": "load:run",
    "reconcile": "reconcile:beside_reladiff",
    "watch": "watch:run",
    "variants": "variants:run",
    "formats": "formats:run",
    "dlq": "handlers:dead_letters",
    "console": "console:pages",
    "migration": "migration:run",
    "two-way": "two_way:run",
    "polling": "polling:run",
    "mariadb": "mariadb:reading",
    "files": "files:snapshot",
}
SLOW = {
    "wide": "wide:run",
    "scaling": "scaling:run",
    "large-transaction": "shapes:large_transaction",
    "reconcile-memory": "reconcile:memory",
}
BENCHMARKS = USUAL | SLOW


def arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    choice = f"of {', '.join(BENCHMARKS)}; `headline` is the first {len(HEADLINE)}"
    parser.add_argument("names", nargs="*", help=f"{choice}; by default all but {', '.join(SLOW)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--jdbc-sink", type=Path, help="a plugin folder with Debezium's JDBC sink, and no Jackson jars")
    parser.add_argument("--sink-heap", default="1536m", help="the heap of the sink's worker")
    parser.add_argument("--case", action="append", help="run only this input of `wide`; may be repeated")
    parser.add_argument("--json", type=Path, help="save all figures here, beside those of benchmarks that are not run")
    options = parser.parse_args()
    options.names = [each for name in options.names for each in (HEADLINE if name == "headline" else [name])]
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    if options.repeats < 1 or options.scale <= 0:
        parser.error("--repeats and --scale must be above zero")
    if options.jdbc_sink and not any(options.jdbc_sink.glob("debezium-connector-jdbc*.jar")):
        parser.error(f"{options.jdbc_sink} holds no debezium-connector-jdbc jar")
    return options


def main():
    options, headline, faults, absent = arguments(), [], [], []
    saved = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    with running() as stack, tempfile.TemporaryDirectory() as folder:
        print(f"{os.cpu_count()} cores; medians of {options.repeats} interleaved runs, with the range")
        for name in options.names or USUAL:
            print(f"\n{name}", flush=True)
            bench = Bench(stack, Path(folder), options)
            with turn(stack, alone=True):
                began = time.perf_counter()
                try:
                    pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")(bench)
                except Exception:  # the others' figures are still wanted
                    traceback.print_exc()
                    faults.append(f"Failed: {name}")
                    continue
            print(f"  took {time.perf_counter() - began:.0f} s")
            headline += [verdict(target) for target in bench.results["targets"] if target.get("headline")]
            faults += [f"Missed: {name}, {target['label']}" for target in bench.results["targets"] if not target["met"]]
            absent += [f"Not run: {name}, {peer}" for peer in bench.results["not_run"]]
            saved[name] = bench.results
            if options.json:
                options.json.write_text(json.dumps(saved, indent=1) + "\n")
    if headline:
        print("\nheadline", *headline, sep="\n")
    print("", *absent, *faults or ["Every target that was measured is met."], sep="\n")
    sys.exit(bool(faults))


main()
