"""The whole local stack. Its folder holds the data, the logs, and the ports and password that it was given."""

import base64
import contextlib
import fcntl
import logging
import os
import random
import secrets
import shutil
import socket
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from tieout.model.errors import ConfigError, TieoutError
from tieout.stack import jaeger
from tieout.stack.kafka import Broker, Worker
from tieout.stack.postgres import Postgres
from tieout.stack.service import Process, Service

log = logging.getLogger(__name__)

_PORTS = range(20000, 32000)  # below the range that the kernel hands to clients, so none is taken during a restart


class _State(msgspec.Struct):
    password: str
    cluster_id: str
    brokers: int
    ports: dict[str, int]


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "tieout" / "stack"


def is_free(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        return True
    return False


def free_port() -> int:
    return next(port for port in random.SystemRandom().sample(_PORTS, 200) if is_free(port))


def give_ports(service: jaeger.Jaeger, taken: Collection[int] = ()) -> None:
    """It keeps those of its last run that are still free, so that a shell's variables stay right."""
    ports = {name: port for name, port in service.ports.items() if is_free(port) and port not in taken}
    for name in jaeger.PORTS:
        while name not in ports:
            if (port := free_port()) not in (*taken, *ports.values()):
                ports[name] = port
    service.ports = ports


class Stack:
    def __init__(self, folder: Path, brokers: int = 1) -> None:
        self.folder = folder.resolve()
        self._file = self.folder / "stack.json"
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self._state = _State(secrets.token_hex(12), cluster_id, brokers, {})
        self.jaeger = jaeger.Jaeger(self.folder)
        self._load()

    def _load(self) -> None:
        if self._file.exists():
            self._state = msgspec.json.decode(self._file.read_bytes(), type=_State)
        self._wire()

    def _save(self) -> None:
        draft = self._file.with_suffix(".new")  # others read the file without the lock
        draft.touch(mode=0o600)
        draft.write_bytes(msgspec.json.encode(self._state))
        draft.replace(self._file)

    def _port(self, name: str) -> int:
        while name not in self._state.ports:
            if (port := free_port()) not in self._state.ports.values():
                self._state.ports[name] = port
        return self._state.ports[name]

    def _wire(self) -> None:
        state, folder = self._state, self.folder
        self.source = Postgres("source", folder, self._port("source"), state.password)
        self.target = Postgres("target", folder, self._port("target"), state.password)
        self.brokers = [
            Broker(folder, state.cluster_id, self._port(f"kafka{node}"), self._port("controller"), node, state.brokers)
            for node in range(1, state.brokers + 1)
        ]
        self.connect = Worker(folder, self._port("connect"), self.brokers)

    @property
    def services(self) -> list[Service]:
        return [*self.brokers, self.source, self.target, self.connect]

    def up(self) -> None:
        """Start whatever is not running. If a service fails, those that this call started are stopped again."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if not self._file.exists() and any(self.folder.iterdir()):
                raise ConfigError(f"{self.folder} holds other files. Give the stack a new or empty folder.")
            self._load()  # another process may have started it while we waited
            if not (self._file.exists() and any(service.process() for service in self.services)):
                self._state.ports = {name: port for name, port in self._state.ports.items() if is_free(port)}
                self._wire()
                self._save()
            with contextlib.ExitStack() as undo:
                for service in self.services:
                    if not service.process():
                        undo.callback(service.kill)
                        service.launch()
                for service in self.services:
                    service.wait_ready()
                self.source.ensure_database("source")
                self.target.ensure_database("target")
                undo.pop_all()

    def start_jaeger(self) -> None:
        """Add Jaeger to a stack that is up, if it is installed. The stack works without it."""
        with self._locked():
            if self.jaeger.process() or not jaeger.program():
                return
            give_ports(self.jaeger, taken=self._state.ports.values())
            try:
                self.jaeger.start()
            except (TieoutError, OSError) as error:
                self.jaeger.kill()
                log.warning("There will be no traces, which need Jaeger 2: %s", error)

    def down(self, *, delete: bool = False) -> None:
        if not self._file.exists():
            return
        with self._locked():
            self.stop_adopted()
            self.jaeger.kill()  # it has nothing to save
            for service in reversed(self.services):  # Connect first: a blocked task stalls PostgreSQL's shutdown
                if delete:
                    service.kill()
                else:
                    service.stop()
            if delete:
                self.source.delete()
                self.target.delete()
                shutil.rmtree(self.folder)

    def adopt(self, name: str, pid: int) -> None:
        """Have `down` end this process too."""
        Process(f"adopted-{name}", self.folder).remember(pid)

    def stop_adopted(self) -> None:
        for file in self.folder.glob("adopted-*.pid"):
            Process(file.stem, self.folder).stop()

    def addresses(self) -> dict[str, str]:
        servers: list[Postgres | Broker] = [self.source, self.target, *self.brokers]
        pages = {"connect": self.connect.url} | ({"jaeger": self.jaeger.url} if self.jaeger.process() else {})
        return {server.name: f"127.0.0.1:{server.port}" for server in servers} | pages

    def env(self) -> dict[str, str]:
        """What a pipeline needs. `jaeger.env()` has what turns tracing on."""
        if not any(service.process() for service in self.services):
            raise ConfigError(f"No stack is running in {self.folder}. Start it with: tieout stack up")
        return {
            "TIEOUT_SOURCE_DSN": self.source.dsn("source"),
            "TIEOUT_TARGET_DSN": self.target.dsn("target"),
            "TIEOUT_KAFKA": ",".join(f"127.0.0.1:{broker.port}" for broker in self.brokers),
            "TIEOUT_CONNECT_URL": self.connect.url,
        }

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
