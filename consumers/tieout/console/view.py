"""One pipeline as the console sees it. Its status is gathered in the background, since that is slow in an outage."""

import contextlib
import logging
import threading
import time
from typing import cast

import psycopg
from flask import g
from msgspec import Struct

from tieout.config import Config
from tieout.console.tasks import Tasks
from tieout.model.errors import Outage, TieoutError
from tieout.ops.status import overview
from tieout.ops.status.inspector import Inspector
from tieout.ops.status.report import Status
from tieout.pg.db import Database, target_of
from tieout.pipeline.direction import Direction

log = logging.getLogger(__name__)

_EVERY_SECONDS = 5
_STALE_SECONDS = 30
_PATIENCE_SECONDS = 0.15
_PAGES = {"statement_timeout": "15s", "plan_cache_mode": "force_custom_plan", "work_mem": "32MB"}


class Reading(Struct):
    status: Status
    lags: dict[str, overview.Lag]
    began: float

    @property
    def age(self) -> float:
        return time.monotonic() - self.began

    @property
    def is_stale(self) -> bool:
        return self.age > _STALE_SECONDS


class Watcher:
    """Gathers the status of a pipeline, which includes that of its way back."""

    def __init__(self, direction: Direction) -> None:
        self.looks: dict[str, Reading] = {}
        self._inspector = Inspector(direction)
        self._wake, self._current = threading.Event(), threading.Event()
        self._closed = False

    def start(self) -> None:
        threading.Thread(target=self._watch, name="status", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def changed(self) -> None:
        self._current.clear()
        self._wake.set()

    def catch_up(self) -> None:
        """After a change, a page waits a moment for the look that shows it."""
        self._current.wait(_PATIENCE_SECONDS)

    def _watch(self) -> None:
        with contextlib.closing(self._inspector):
            while not self._closed:
                self._wake.clear()
                try:
                    self._gather()
                except Exception:  # the last look goes stale, and the pages say so
                    log.exception("The status could not be gathered")
                if not self._wake.is_set():
                    self._current.set()
                self._wake.wait(_EVERY_SECONDS)

    def _gather(self) -> None:
        began, now = time.monotonic(), self._inspector.status()
        for direction, status in zip(self._inspector.direction.both, filter(None, (now, now.back)), strict=True):
            look = Reading(status, {}, began)
            if status.tables and status.partitions:
                with contextlib.suppress(TieoutError, psycopg.Error), target_of(direction.config) as db:
                    look.lags = overview.table_lags(direction, db, status)
            self.looks[direction.config.name] = look


class View(Struct):
    direction: Direction
    watcher: Watcher
    tasks: Tasks

    @property
    def config(self) -> Config:
        return self.direction.config

    @property
    def look(self) -> Reading | None:
        return self.watcher.looks.get(self.config.name)

    def require(self, *services: str) -> None:
        """Fail at once, where a connection might take ten seconds to."""
        for service in services:
            if (look := self.look) and not look.status.reachable.get(service, True):
                causes = (problem.text for problem in look.status.problems if problem.code == service)
                raise Outage(next(causes, f"The {service} does not answer. Check it with: tieout doctor"))


def view() -> View:
    """The pipeline that this request is about."""
    return cast(View, g.view)


def target() -> Database:
    """Its target, on a connection that ends with the request."""
    if "target" not in g:
        view().require("target")
        g.target = target_of(view().config, _PAGES)
    return cast(Database, g.target)
