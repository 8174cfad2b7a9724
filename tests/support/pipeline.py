"""A pipeline with databases, topics and a connector of its own, driven as a user drives it. Benchmarks use it too."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psycopg

from tieout import plan
from tieout.capture import load
from tieout.config import file as configuration
from tieout.kafka.cluster import Cluster
from tieout.kafka.connect import Connect
from tieout.ops.operations import Operations
from tieout.ops.setup.install import Setup, set_up
from tieout.ops.status import inspector
from tieout.pg import slots
from tieout.pg.db import Database, quote
from tieout.pipeline import fence
from tieout.store import beats

for variable in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[variable]  # a shell that has run `tieout stack env` would have every consumer traced

STREAM = """
[kafka]
"bootstrap.servers" = "${TIEOUT_KAFKA}"
"session.timeout.ms" = 6000
[connect]
url = "${TIEOUT_CONNECT_URL}"
"""
KAFKA = STREAM.partition("[connect]")[0]


def eventually(probe, expected=True, seconds=60):
    """Wait until `probe()` gives what is expected, and fail with what it gave last."""
    deadline = time.monotonic() + seconds
    while True:
        found = probe()
        if (bool(found) if expected is True else found) == expected:
            return found
        assert time.monotonic() < deadline, f"after {seconds} s it was {found!r}, not {expected!r}"
        time.sleep(min(0.05 + (seconds - (deadline - time.monotonic())) / 10, 0.5))  # some probes are not cheap


class Sql:
    """One database. Calling it runs SQL and returns the last statement's rows."""

    def __init__(self, server, name, options=""):
        self.server, self.name, self.dsn = server, name, server.dsn(name)
        with psycopg.connect(server.dsn(), autocommit=True) as conn:
            conn.execute(f"create database {quote(name)} {options}")
        self._conn = None

    def __call__(self, statement, *parameters):
        if self._conn is None or self._conn.closed:
            self._conn = self.connect(autocommit=True)
        cursor = self._conn.execute(statement, parameters or None, prepare=False)
        while cursor.nextset():
            pass
        return [] if cursor.description is None else cursor.fetchall()

    def one(self, statement, *parameters):
        rows = self(statement, *parameters)
        return rows[0][0] if rows else None

    def connect(self, **options):
        return psycopg.connect(self.dsn, **options)

    @contextlib.contextmanager
    def writing(self, statement):
        """Run a statement about fifty times a second while the block runs."""
        stop = threading.Event()

        def write():
            while not stop.wait(0.02):
                conn.execute(statement)

        with self.connect(autocommit=True) as conn, ThreadPoolExecutor(1) as pool:
            writer = pool.submit(write)
            try:
                yield
            finally:
                stop.set()
                writer.result()

    def texts(self, table):
        """Every row as PostgreSQL prints it, under settings that lose nothing."""
        with Database(self.dsn, "test", "none") as db:
            return sorted(db.column(f"select row(t.*)::text from {table} t"))

    def disconnect(self):
        if self._conn:
            self._conn.close()

    def drop(self):
        self.disconnect()
        with psycopg.connect(self.server.dsn(), autocommit=True) as conn:
            conn.execute(f"drop database if exists {quote(self.name)} with (force)")


class Pipeline:
    def __init__(self, stack, folder, *, source=None, target=None, source_options="", target_options="", kafka=True):
        """`source` and `target` are another pipeline's databases, to share. `kafka` includes Connect."""
        self.stack, self.has_kafka = stack, kafka
        self.name = f"t{secrets.token_hex(4)}"
        self.folder = folder / self.name
        self.folder.mkdir()
        self.source = source or Sql(stack.source, self.name, source_options)
        self.target = target or Sql(stack.target, self.name, target_options)
        self._own = [db for db in (self.source, self.target) if db not in (source, target)]
        self.env = stack.env() | {"TIEOUT_SOURCE_DSN": self.source.dsn, "TIEOUT_TARGET_DSN": self.target.dsn}
        self.state, self.capture = f"tieout_state_{self.name}", f"tieout_capture_{self.name}"
        self.processes = []
        self.relay = not kafka  # which needs no slot
        if not kafka:
            self.env["TIEOUT_KAFKA"] = "127.0.0.1:1"  # so that a test which needs it after all fails in every run
        self.connectors = [f"tieout-{self.name}", f"tieout-{self.name}.wal", f"tieout-{self.name}-back"]
        self.topics = [f"{self.name}.changes", f"{self.name}.events"]

    def configure(self, sections="", *, top="", handlers=None, stream=STREAM, source=True, target=True, relay=False):
        """Write tieout.toml: `top` goes above the first section, and `sections` below the services'."""
        relay = (relay or self.relay) and bool(stream)
        if handlers is not None:
            (self.folder / "handlers.py").write_text("import tieout\napp = tieout.App()\n" + textwrap.dedent(handlers))
        parts = [
            f'name = "{self.name}"',
            textwrap.dedent(top),
            'handlers = "handlers:app"' if (self.folder / "handlers.py").exists() else "",
            '[source]\ndsn = "${TIEOUT_SOURCE_DSN}"' + "\nrelay = true" * relay if source else "",
            '[target]\ndsn = "${TIEOUT_TARGET_DSN}"' if target else "",
            stream.partition("[connect]")[0] if relay else stream,
            textwrap.dedent(sections),
        ]
        (self.folder / "tieout.toml").write_text("\n".join(parts))
        return self

    def exported(self):
        """Gives this process the pipeline's variables, for the block. A thread that connects meanwhile can crash."""
        return mock.patch.dict(os.environ, self.env)

    @property
    def config(self):
        with self.exported():
            return configuration.load(self.folder / "tieout.toml")

    @property
    def direction(self):
        return plan.decide(self.config)

    @property
    def operations(self):
        return Operations(self.direction, "a test")

    def setup(self, skip=(), adopt=()):
        """What `tieout setup` does, without the cost of a process."""
        if self.has_kafka:
            set_up(self.direction, lambda _: None, skip, adopt)
        else:
            databases = Setup(self.direction, skip, adopt)
            databases.given.cluster = None
            databases.run(lambda _: None)
        return self

    def advance_slot(self):
        """Skip all that the slot holds. Connect says STOPPED a moment before the task lets go of it."""
        slot = self.config.slot
        eventually(lambda: self.source.one("select not active from pg_replication_slots where slot_name = %s", slot))
        self.source("select pg_replication_slot_advance(%s, pg_current_wal_lsn())", slot)

    def cli(self, *arguments, status=0, env=None, input=""):
        """Run a command, check its exit status, and return all that it printed."""
        done = self._run(arguments, status, env, input)
        return done.stdout + done.stderr

    def json(self, *arguments, status=0):
        return json.loads(self._run([*arguments, "--json"], status, None, "").stdout)

    def _run(self, arguments, status, env, input):
        command = [sys.executable, "-m", "tieout", *map(str, arguments)]
        variables = os.environ | self.env | (env or {})
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True, input=input)
        assert status in (None, done.returncode), f"status {done.returncode}:\n{done.stdout}{done.stderr}"
        assert '/tieout/cli/__init__.py", line' not in done.stderr, done.stderr
        return done

    def drain(self, status=0, **options):
        return self.cli("run", "--until-idle", status=status, **options)

    def start(self, *arguments, env=None):
        """Start `tieout run` in the background. Its output is in `process.log`."""
        log = self.folder / f"consumer{len(self.processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "tieout", "run", *arguments],
                cwd=self.folder,
                env=os.environ | self.env | (env or {}),
                stdout=output,
                stderr=output,
            )
        process.log = log
        self.processes.append(process)
        return process

    def sync(self):
        """Wait until a running consumer has loaded and applied all that the source has committed."""
        for direction in self.direction.both:
            with direction.connected() as (source, target):
                eventually(lambda: not load.pending(direction, target))  # noqa: B023
                fence.wait(direction, target, beats.fence(source), expect_consumer=True)

    def first_verdicts(self):
        """A polled table is compared as soon as it is loaded, and that run would mend any damage that a test does."""
        eventually(lambda: all(table.last and table.last.is_good for table in self.status().tables))

    def emit(self, *events):
        """Each event is (aggregate, key, type, payload). They share one transaction."""
        rows = json.dumps(
            [[aggregate, str(key), type, json.dumps(payload)] for aggregate, key, type, payload in events]
        )
        return [
            row[0]
            for row in self.source(
                "select tieout.emit(e->>0, e->>1, e->>2, e->>3) from json_array_elements(%s) e", rows
            )
        ]

    def status(self):
        return inspector.gather(self.direction)

    def problems(self):
        return " ".join(problem.text for problem in self.status().problems)

    def held(self):
        return self.target(f"select state, key from {self.state}.held order by id")

    def agrees(self, *tables):
        return all(self.source.texts(table) == self.target.texts(table) for table in tables)

    def assert_agrees(self, *tables):
        for table in tables:
            assert self.target.texts(table) == self.source.texts(table)

    @property
    def connect(self):
        return Connect(self.env["TIEOUT_CONNECT_URL"], self.connectors[0])

    @property
    def cluster(self):
        bare = {"name": self.name, "subscribe": ["none"], "target": {"dsn": ""}}
        return Cluster(
            configuration.parse(bare | {"kafka": {"bootstrap.servers": self.env["TIEOUT_KAFKA"]}}, self.folder)
        )

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        if not self.has_kafka:
            for db in self._own:
                db.drop()
            return
        for name in self.connectors:
            Connect(self.env["TIEOUT_CONNECT_URL"], name).delete()
        for own in self._own:
            with Database(own.dsn, "source", self.capture) as db:
                for slot in db.column(
                    "select slot_name::text from pg_replication_slots where database = current_database()"
                ):
                    slots.drop_slot(db, slot)
        for db in self._own:
            db.drop()
        cluster = self.cluster
        for topic in {*cluster.topics(self.topics), *cluster.names(self.name)}:
            cluster.delete(topic)

    def logs(self):
        return "\n".join(f"--- {process.log.name}\n{process.log.read_text()[-3000:]}" for process in self.processes)


@contextlib.contextmanager
def pipeline(stack, folder, **options):
    made = Pipeline(stack, folder, **options)
    try:
        yield made
    finally:
        print(made.logs())
        made.close()
