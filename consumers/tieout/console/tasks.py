"""Runs each action in a process of its own, as a command would: with the handlers as they are now."""

import itertools
import logging
import multiprocessing
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import psycopg

from tieout import plan
from tieout.config import Config
from tieout.model.errors import ConfigError, TieoutError
from tieout.model.retry import summary
from tieout.ops.operations import Action, Operations, Outcome
from tieout.telemetry import logs

log = logging.getLogger(__name__)

_MOST_RUNNING = 4
_KEPT = 50


@dataclass
class Task:
    id: int
    pipeline: str
    title: str
    who: str
    then: str  # the page that shows its effect
    began: datetime = field(default_factory=lambda: datetime.now(UTC))
    outcome: Outcome | None = None
    done: threading.Event = field(default_factory=threading.Event)


class Tasks:
    def __init__(self, config_file: Path, config: Config) -> None:
        self._started_with = (config_file, config)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self.all: list[Task] = []  # newest first

    def running(self) -> list[Task]:
        return [task for task in self.all if task.outcome is None]

    def start(
        self, pipeline: str, action: Action, fingerprint: str | None, who: str, then: str, ended: Callable[[], None]
    ) -> Task:
        title, work = action.title, partial(_perform, *self._started_with, pipeline, who, action, fingerprint)
        with self._lock:
            running = self.running()
            if any((task.pipeline, task.title) == (pipeline, title) for task in running):
                raise ConfigError(f"“{title}” is running already. Wait for it to end.")
            if len(running) >= _MOST_RUNNING:
                raise ConfigError(f"{_MOST_RUNNING} actions are running, which is the limit. Wait for one to end.")
            task = Task(next(self._numbers), pipeline, title, who, then)
            self.all = [task, *(old for place, old in enumerate(self.all) if place < _KEPT or old in running)]
        log.info("%s: %s, by %s", pipeline, title, who)
        threading.Thread(target=self._see_through, args=[task, work, ended], name="task", daemon=True).start()
        return task

    def _see_through(self, task: Task, work: Callable[[Connection], None], ended: Callable[[], None]) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=work, args=[theirs], daemon=True)
        try:
            with theirs:
                process.start()
            outcome = ours.recv()
        except (EOFError, OSError):
            outcome = Outcome("Its process ended early. See the console's log, and try again.", good=False)
        ours.close()
        ended()
        task.outcome = outcome
        task.done.set()
        if process.pid:
            process.join()


def _perform(
    config_file: Path,
    config: Config,
    pipeline: str,
    who: str,
    action: Action,
    fingerprint: str | None,
    result: Connection,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console ends it
    logs.configure(service=True)
    try:
        if (forward := plan.load(config_file)).config != config:  # which also tells this process what secrets to hide
            raise ConfigError(f"{config_file.name} has changed, so nothing was done. Restart the console.")
        direction = next(one for one in forward.both if one.config.name == pipeline)
        outcome = msgspec.structs.replace(Operations(direction, who).apply(action, fingerprint), report=None)
    except TieoutError as error:
        outcome = Outcome(str(error), good=False)
    except psycopg.Error as error:
        outcome = Outcome(f"PostgreSQL says: {summary(error)}. Check it with: tieout doctor", good=False)
    except Exception as error:
        log.exception("An action failed")
        outcome = Outcome(f"It failed with {type(error).__name__}. See the console's log.", good=False)
    result.send(outcome)
