"""The one stack that tests and benchmarks run on."""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path

from tieout.stack import jars
from tieout.stack.local import Stack


@contextlib.contextmanager
def running():
    """A new stack, or the one in $TIEOUT_TEST_STACK, which is left running for the next run."""
    kept = os.environ.get("TIEOUT_TEST_STACK")
    stack = Stack(Path(kept or tempfile.mkdtemp(prefix="tieout-test-")))
    try:
        with turn(stack, alone=False):
            jars.debezium("mariadb")
            stack.up()
        yield stack
    finally:
        if not kept:
            stack.down(delete=True)


@contextlib.contextmanager
def turn(stack, *, alone):
    """Runs that share a kept stack take turns. The gate keeps one that needs it alone from waiting for ever."""
    if not os.environ.get("TIEOUT_TEST_STACK"):
        yield
        return
    with Path(f"{stack.folder}.gate").open("w") as gate, Path(f"{stack.folder}.turn").open("w") as lock:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield
