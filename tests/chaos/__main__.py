"""`make chaos`, or `make chaos ARGS="--brokers 3"`. It has a stack of its own, since it kills every part of it."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

from tests.chaos import promise
from tests.chaos.run import run
from tests.support.pipeline import Pipeline
from tieout.stack.local import Stack

parser = argparse.ArgumentParser(prog="python -m tests.chaos")
parser.add_argument("--messages", type=int, default=1_000_000)
parser.add_argument("--faults", type=int, default=200, help="for the fault test; 0 leaves it out")
parser.add_argument("--rounds", type=int, default=100, help="for the test of status; 0 leaves it out")
parser.add_argument("--brokers", type=int, choices=[1, 3], default=1)
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()

logs = Path(tempfile.mkdtemp(prefix="tieout-chaos-logs-"))
print(f"The consumers' logs are in {logs}")
stack = Stack(Path(tempfile.mkdtemp(prefix="tieout-chaos-")), options.brokers)
stack.up()
report, violations = functools.partial(print, flush=True), []
faults = functools.partial(run, messages=options.messages, faults=options.faults, pause=0.7, rate=6000)
status = functools.partial(promise.run, rounds=options.rounds)
try:
    for test in [status] * bool(options.rounds) + [faults] * bool(options.faults):
        p = Pipeline(stack, logs)
        try:
            violations += test(p, seed=options.seed, report=report)
        finally:
            p.close()
finally:
    stack.down(delete=True)
print(*violations[:50], sep="\n")
sys.exit(bool(violations))
