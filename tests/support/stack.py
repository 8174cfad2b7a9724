"""The one stack that tests and benchmarks run on."""

import contextlib
import fcntl
import json
import os
import tempfile
from pathlib import Path

from tieout.stack import jars
from tieout.stack.local import Stack, free_port
from tieout.stack.postgres import Postgres

_SERVERS = "TIEOUT_TEST_SERVERS"


def _other_servers():
    folder, ports = json.loads(os.environ[_SERVERS])
    return [Postgres(name, Path(folder), port, "other-secret") for name, port in ports.items()]


class _OnOtherPostgres(Stack):
    """The stack's Kafka and Connect, with the servers of `other_postgres` as source and target."""

    def _wire(self):
        super()._wire()
        self.source, self.target = _other_servers()


class _Throwaway(Postgres):
    """No test in `make test-fast` crashes a server, reads its log or tries a password, so those are made cheap."""

    def prepare(self):
        command = super().prepare()
        (self.data / "pg_hba.conf").write_text("host all all 127.0.0.1/32 trust\n")
        settings = (
            "fsync=off",
            "full_page_writes=off",
            "wal_level=minimal",
            "max_wal_senders=0",
            "shared_buffers=64MB",
        )
        return [*command, *(f"--{setting}" for setting in settings)]


class _PostgresAlone(Stack):
    def _wire(self):
        super()._wire()
        self.source, self.target = (
            _Throwaway(s.name, self.folder, s.port, "unused") for s in (self.source, self.target)
        )

    @property
    def services(self):
        return [self.source, self.target]


@contextlib.contextmanager
def other_postgres(major):
    """Runs a source and a target from the programs on PATH, for this process and those that it starts."""
    with tempfile.TemporaryDirectory(prefix="tieout-test-") as folder, contextlib.ExitStack() as started:
        Path(folder).chmod(0o755)
        ports = {}
        for name in ("source", "target"):
            ports[name] = free_port()
            os.environ[_SERVERS] = json.dumps([folder, ports])
            server = _other_servers()[-1]
            started.callback(server.delete)
            started.callback(server.kill)
            server.start()
            found = int((server.data / "PG_VERSION").read_text())
            assert found == major, f"The first initdb on PATH is PostgreSQL {found}. Run: make test-pg{major}"
        yield


@contextlib.contextmanager
def running(*, kafka=True):
    """A new stack, or the one in $TIEOUT_TEST_STACK, which is left running for the next run."""
    kept = os.environ.get("TIEOUT_TEST_STACK")
    kind = _OnOtherPostgres if os.environ.get(_SERVERS) else Stack if kafka else _PostgresAlone
    stack = kind(Path(kept or tempfile.mkdtemp(prefix="tieout-test-")))
    try:
        with turn(stack, alone=False):
            if kafka:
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
