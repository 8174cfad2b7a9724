"""One background process that outlives the command that started it."""

import contextlib
import os
import signal
import socket
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import psutil

from tieout.model.errors import TieoutError
from tieout.model.retry import wait_until

_START_SECONDS = 120
_STOP_SECONDS = 20


def port_is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _is_alive(process: psutil.Process) -> bool:
    """A process is a zombie once its first thread has ended, and keeps its ports until its last has."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


class Process:
    """A process that is known by a file in the stack's folder."""

    stop_signal = signal.SIGTERM

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self._pid_file = folder / f"{name}.pid"

    def remember(self, pid: int) -> None:
        self._pid_file.write_text(f"{pid} {psutil.Process(pid).create_time()}")

    def process(self) -> psutil.Process | None:
        """The running process. Its start time tells it from a stranger that was given the same id."""
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            pid, born = self._pid_file.read_text().split()
            process = psutil.Process(int(pid))
            if abs(process.create_time() - float(born)) < 2 and _is_alive(process):
                return process
        return None

    def stop(self) -> None:
        if process := self.process():
            process.send_signal(self.stop_signal)
            wait_until(lambda: not self.process(), _STOP_SECONDS)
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
            wait_until(lambda: not any(map(_is_alive, family)), 5, 0.01)
        self._pid_file.unlink(missing_ok=True)


class Service(Process, ABC):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name, folder)
        self.folder = folder / name
        self.log = folder / f"{name}.log"

    @abstractmethod
    def prepare(self) -> list[str]:
        """Write the configuration and first data; return the command to run."""

    @abstractmethod
    def is_ready(self) -> bool: ...

    def spawn_options(self) -> dict[str, Any]:
        return {}

    def launch(self) -> None:
        if self.process():
            return
        self.folder.mkdir(exist_ok=True)
        self._child = self._spawn(self.prepare())  # kept, so that this process can reap it
        self.remember(self._child.pid)

    def run_step(self, command: list[str]) -> None:
        if self._spawn(command).wait():
            raise self._failure("could not be prepared")

    def _spawn(self, command: list[str]) -> "subprocess.Popen[bytes]":
        with self.log.open("ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd="/", start_new_session=True, **streams, **self.spawn_options())

    def wait_ready(self) -> None:
        if not wait_until(lambda: not self.process() or self.is_ready(), _START_SECONDS):
            raise self._failure(f"was not ready after {_START_SECONDS} s")
        if not self.process():
            raise self._failure("stopped while starting")

    def start(self) -> None:
        self.launch()
        self.wait_ready()

    def _failure(self, what: str) -> TieoutError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-20:])
        return TieoutError(f"{self.name} {what}. The end of {self.log}:\n{tail}")
