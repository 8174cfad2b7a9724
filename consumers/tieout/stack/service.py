"""One background process that outlives the command that started it."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import psutil

from tieout.errors import TieoutError

_START_SECONDS = 120
_STOP_SECONDS = 20


def port_is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Service(ABC):
    stop_signal = signal.SIGTERM

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder / name
        self.log = folder / f"{name}.log"
        self._pid_file = folder / f"{name}.pid"

    @abstractmethod
    def prepare(self) -> list[str]:
        """Write the configuration and first data; return the command to run."""

    @abstractmethod
    def is_ready(self) -> bool: ...

    def spawn_options(self) -> dict[str, Any]:
        return {}

    def process(self) -> psutil.Process | None:
        """The running process. Its start time tells it from a stranger that was given the same id."""
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            pid, born = self._pid_file.read_text().split()
            process = psutil.Process(int(pid))
            if abs(process.create_time() - float(born)) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def launch(self) -> None:
        if self.process():
            return
        self.folder.mkdir(exist_ok=True)
        child = self._spawn(self.prepare())
        self._pid_file.write_text(f"{child.pid} {psutil.Process(child.pid).create_time()}")
        self._child = child  # kept so that this process can reap it

    def run_step(self, command: list[str]) -> None:
        if self._spawn(command).wait():
            raise self._failure("could not be prepared")

    def _spawn(self, command: list[str]) -> "subprocess.Popen[bytes]":
        with self.log.open("ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd="/", start_new_session=True, **streams, **self.spawn_options())

    def wait_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self.is_ready():
            if not self.process():
                raise self._failure("stopped while starting")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {_START_SECONDS} s")
            time.sleep(0.05)

    def start(self) -> None:
        self.launch()
        self.wait_ready()

    def stop(self) -> None:
        if process := self.process():
            process.send_signal(self.stop_signal)
            deadline = time.monotonic() + _STOP_SECONDS
            while self.process() and time.monotonic() < deadline:
                time.sleep(0.05)
        self.kill()

    def kill(self) -> None:
        """End the process and its children at once, as a crash would."""
        if process := self.process():
            family = [process]
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()  # so that it starts no child that we would miss
                family += process.children(recursive=True)
            for member in family:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(member.pid, signal.SIGKILL)
            psutil.wait_procs(family, timeout=5)
        self._pid_file.unlink(missing_ok=True)

    def _failure(self, what: str) -> TieoutError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-20:])
        return TieoutError(f"{self.name} {what}. The end of {self.log}:\n{tail}")
