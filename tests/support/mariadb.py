"""A real MariaDB server with a row binlog."""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pymysql
import pytest

from tieout.stack import system
from tieout.stack.local import free_port
from tieout.stack.service import Service

_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin"


def _program(name):
    def find():
        return (found := shutil.which(name, path=_PATH)) and Path(found)

    return str(system._require("A MariaDB server", find, apt="mariadb-server", brew="mariadb"))


class MariaDB(Service):
    user = "tieout"

    def __init__(self, folder):
        super().__init__("mariadb", folder)
        self.port, self.password = free_port(), secrets.token_hex(12)

    def prepare(self):
        options = ["--no-defaults", f"--datadir={self.folder}/data", "--innodb-log-file-size=8M"]
        options += ["--user=root"] if os.geteuid() == 0 else []
        if not (self.folder / "data").exists():
            self.run_step([_program("mariadb-install-db"), *options, "--skip-test-db"])
        account = f"{self.user}@'127.0.0.1'"
        (self.folder / "init.sql").write_text(
            f"create user if not exists {account} identified by '{self.password}';\n"
            f"grant all on *.* to {account} with grant option;\n"
        )
        return [
            _program("mariadbd"),
            *options,
            f"--init-file={self.folder}/init.sql",
            f"--socket={self.folder}/socket",
            f"--port={self.port}",
            "--bind-address=127.0.0.1",
            "--skip-name-resolve",
            "--server-id=1",
            "--log-bin=binlog",
            "--binlog-format=ROW",
            "--character-set-server=utf8mb4",
            "--default-time-zone=+00:00",
        ]

    def client(self, statements, database=None):
        login = ["--no-defaults", "-h127.0.0.1", f"-P{self.port}", f"-u{self.user}", "--default-character-set=utf8mb4"]
        command = [_program("mariadb"), *login, "--batch", "--skip-column-names", *([database] if database else [])]
        variables = os.environ | {"MYSQL_PWD": self.password}
        return subprocess.run(command, input=statements, env=variables, capture_output=True, text=True)

    def is_ready(self):
        return self.client("select 1").returncode == 0


class Maria:
    """One database. Calling it runs SQL and returns rows of text, as the `mariadb` client prints them."""

    def __init__(self, server):
        self.server, self.name = server, f"t{secrets.token_hex(4)}"
        server.client(f"create database {self.name}").check_returncode()
        self.url = f"mariadb+pymysql://{server.user}:{server.password}@127.0.0.1:{server.port}/{self.name}"

    def connect(self):
        """A session whose transaction stays open until it commits."""
        server = self.server
        return pymysql.connect(
            host="127.0.0.1", port=server.port, user=server.user, password=server.password, database=self.name
        )

    def __call__(self, statements):
        done = self.server.client(statements, self.name)
        assert done.returncode == 0, done.stderr
        return [tuple(line.split("\t")) for line in done.stdout.splitlines()]


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory(prefix="tieout-mariadb-") as folder:
        server = MariaDB(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="session")
def mariadb_server():
    with running() as server:
        yield server


@pytest.fixture
def maria(mariadb_server):
    """An empty database. It goes with the server, so that it outlives any connector that reads it."""
    return Maria(mariadb_server)
