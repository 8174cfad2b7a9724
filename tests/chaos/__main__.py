"""`make chaos`, or `make chaos ARGS="--brokers 3"`. It has a stack of its own, since it kills every part of it."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

from tests.chaos.run import run
from tests.support.pipeline import Pipeline
from tieout.stack.local import Stack

parser = argparse.ArgumentParser(prog="python -m tests.chaos")
parser.add_argument("--messages", type=int, default=1_000_000)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--brokers", type=int, choices=[1, 3], default=1)
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()

logs = Path(tempfile.mkdtemp(prefix="tieout-chaos-logs-"))
print(f"The consumers' logs are in {logs}")
stack = Stack(Path(tempfile.mkdtemp(prefix="tieout-chaos-")), options.brokers)
stack.up()
p = Pipeline(stack, logs)
try:
    report = functools.partial(print, flush=True)
    violations = run(
        p, seed=options.seed, messages=options.messages, faults=options.faults, pause=0.7, rate=6000, report=report
    )
finally:
    for process in p.processes:
        process.kill()
    stack.down(delete=True)
print(*violations[:50], sep="\n")
sys.exit(bool(violations))
