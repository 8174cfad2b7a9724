"""A local PostgreSQL server with logical decoding."""

import os
import pwd
import shutil
import signal
import stat
import tempfile
from pathlib import Path
from typing import Any

import psycopg

from tieout.stack import system
from tieout.stack.service import Service

_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_replication_slots": "20",
    "max_wal_senders": "20",
    "max_slot_wal_keep_size": "20GB",
    "shared_buffers": "512MB",
    "max_wal_size": "4GB",
}


class Postgres(Service):
    stop_signal = signal.SIGINT  # fast shutdown

    def __init__(self, name: str, folder: Path, port: int, password: str) -> None:
        super().__init__(name, folder)
        self.port = port
        self._password = password
        self.data = self.folder / "data"

    def dsn(self, database: str = "postgres") -> str:
        return f"postgresql://postgres:{self._password}@127.0.0.1:{self.port}/{database}"

    def spawn_options(self) -> dict[str, Any]:
        """PostgreSQL refuses to run as root, so root lends it another account."""
        if os.geteuid() != 0:
            return {}
        accounts = {account.pw_name: account for account in pwd.getpwall()}
        account = accounts.get("postgres") or accounts["nobody"]
        return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

    def prepare(self) -> list[str]:
        programs = system.postgres_bin()
        if not (self.data / "PG_VERSION").exists():
            self._make_data_folder()
            with tempfile.NamedTemporaryFile("w") as password:
                print(self._password, file=password, flush=True)
                self._hand_over(Path(password.name))
                options = ["-U", "postgres", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]
                self.run_step(
                    [f"{programs}/initdb", "-D", str(self.data.resolve()), "--pwfile", password.name, *options]
                )
        # We know that no server runs here, but a killed one that nobody has reaped still looks alive to PostgreSQL.
        (self.data / "postmaster.pid").unlink(missing_ok=True)
        file, marker = self.data / "postgresql.conf", "\n# tieout stack; ALTER SYSTEM overrides these\n"
        ours = "".join(f"{name} = '{value}'\n" for name, value in _SETTINGS.items())
        file.write_text(file.read_text().partition(marker)[0] + marker + ours)
        return [f"{programs}/postgres", "-D", str(self.data.resolve()), "-p", str(self.port)]

    def _make_data_folder(self) -> None:
        self.delete()
        reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in self.data.parents)
        if self.spawn_options() and not reachable:  # under /root, say
            self.data.symlink_to(tempfile.mkdtemp(prefix="tieout-postgres-", dir="/var/tmp"))
        else:
            self.data.mkdir(mode=0o700)
        self._hand_over(self.data)

    def _hand_over(self, path: Path) -> None:
        if account := self.spawn_options():
            os.chown(path, account["user"], account["group"])

    def is_ready(self) -> bool:
        try:
            psycopg.connect(self.dsn(), connect_timeout=2).close()
        except psycopg.OperationalError:
            return False
        return True

    def ensure_database(self, name: str) -> None:
        with psycopg.connect(self.dsn(), autocommit=True) as conn:
            if not conn.execute("select from pg_database where datname = %s", [name]).rowcount:
                conn.execute(psycopg.sql.SQL("create database {}").format(psycopg.sql.Identifier(name)))

    def delete(self) -> None:
        shutil.rmtree(self.data.resolve(), ignore_errors=True)
        self.data.unlink(missing_ok=True)
