"""One pipeline as the console sees it. Its status is gathered in the background, since that is slow in an outage."""

import contextlib
import logging
import threading
import time
from typing import cast

import psycopg
from flask import g
from msgspec import Struct

from tieout.admin import overview
from tieout.admin.status import Inspector, Status
from tieout.config import Config
from tieout.console.tasks import Tasks
from tieout.errors import Outage, TieoutError
from tieout.pg.db import Database, target_of

log = logging.getLogger(__name__)

_EVERY_SECONDS = 5
_STALE_SECONDS = 30
_PATIENCE_SECONDS = 0.15
_PAGES = {"statement_timeout": "15s", "plan_cache_mode": "force_custom_plan", "work_mem": "32MB"}


class Look(Struct):
    status: Status
    lags: dict[str, overview.Lag]
    began: float

    @property
    def age(self) -> float:
        return time.monotonic() - self.began

    @property
    def is_stale(self) -> bool:
        return self.age > _STALE_SECONDS


class View:
    def __init__(self, config: Config, tasks: Tasks) -> None:
        self.config = config
        self.tasks = tasks
        self.look: Look | None = None
        self._inspector = Inspector(config)
        self._wake, self._current = threading.Event(), threading.Event()
        self._closed = False

    def start(self) -> None:
        threading.Thread(target=self._watch, name=f"status {self.config.name}", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def changed(self) -> None:
        self._current.clear()
        self._wake.set()

    def latest(self) -> Look | None:
        """After a change, a page waits a moment for the look that shows it."""
        self._current.wait(_PATIENCE_SECONDS)
        return self.look

    def require(self, service: str) -> None:
        """Fail at once, where a connection might take ten seconds to."""
        if self.look and not self.look.status.reachable.get(service, True):
            causes = (problem.text for problem in self.look.status.problems if problem.key == service)
            raise Outage(next(causes, f"The {service} does not answer. Check it with: tieout doctor"))

    def _watch(self) -> None:
        with contextlib.closing(self._inspector):
            while not self._closed:
                self._wake.clear()
                try:
                    self.look = self._gather()
                except Exception:  # the last look goes stale, and the pages say so
                    log.exception("The status could not be gathered")
                if not self._wake.is_set():
                    self._current.set()
                self._wake.wait(_EVERY_SECONDS)

    def _gather(self) -> Look:
        began = time.monotonic()
        look = Look(self._inspector.status(), {}, began)
        if look.status.tables and look.status.partitions:
            with contextlib.suppress(TieoutError, psycopg.Error), target_of(self.config) as db:
                look.lags = overview.table_lags(self.config, db, look.status)
        return look


def view() -> View:
    """The pipeline that this request is about."""
    return cast(View, g.view)


def target() -> Database:
    """Its target, on a connection that ends with the request."""
    if "target" not in g:
        view().require("target")
        g.target = target_of(view().config, _PAGES)
    return cast(Database, g.target)
