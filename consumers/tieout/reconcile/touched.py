"""Follows up on touches: compares their keys, loads an emptied replica again, and says who did what."""

import logging
import threading
import time
from contextlib import closing
from datetime import UTC, datetime

from tieout.apply import reproject
from tieout.apply.applier import Applier
from tieout.apply.failures import containing
from tieout.model.errors import counted
from tieout.model.messages import key_text, table_stream
from tieout.pg.catalog import qualified
from tieout.pg.db import Database
from tieout.pg.row_sql import live
from tieout.pipeline.direction import Direction
from tieout.reconcile.request import Request
from tieout.reconcile.table import Reconciler
from tieout.store import registry, state, touches, verdicts
from tieout.store.registry import Replica
from tieout.store.touches import Action, Touched
from tieout.store.verdicts import Verdict

log = logging.getLogger(__name__)

_EMPTIED: set[Action] = {"TRUNCATE", "files"}
_REST_SECONDS = 10  # before rows that still differ are compared again
_REST_FACTOR = 10  # A comparison is followed by at least so many times its length of rest.

WHAT_HAPPENED: dict[Action, str] = {
    "files": "its replica was emptied, made again or rewritten",
    "definition": "its replica's columns, types, partitions or triggers changed",
    "statistics": "the server has counted writes to its replica that were not tieout's",
    "doubted": "its replica was changed as a whole, and only its missing rows have been written again",
}


def account(found: Touched) -> str:
    """What is known of a table's touches, as a clause."""
    last = found.last
    if last.action in WHAT_HAPPENED:
        return WHAT_HAPPENED[last.action]
    key = f"key {key_text(last.key)[:100]}" if last.key else "many rows"
    if last.action == "intercepted":
        what = f"a trigger or rule on its replica changed or dropped tieout's write to {key}"
    else:
        verb = {"INSERT": "inserted", "UPDATE": "updated", "DELETE": "deleted"}.get(last.action)
        who = f"the role {last.role}" + (f" ({last.application})" if last.application else "")
        if (last.application or "").startswith("tieout_state_"):
            who = "a handler, or a trigger that fired for tieout,"
        what = f"{who} {verb} {key} in its replica" if verb else f"{who} truncated its replica"
    more = f", the last of {found.rows:,} rows" if found.rows > 1 else ""
    return f"{what} at {last.at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC{more}"


class FollowUp:
    def __init__(self, direction: Direction, stop: threading.Event) -> None:
        self._direction, self._stop = direction, stop
        self._logged: dict[str, tuple[object, float]] = {}
        self._compared: dict[str, tuple[object, float, float]] = {}  # up to which touch, when, and for how long

    def run(self, _: Database, target: Database, *, eager: bool = False) -> None:
        """With `eager`, no table rests."""
        if not (everything := touches.summarise(target)):
            return
        halted, replicas = {halt.stream for halt in state.halts(target)}, registry.read(target)
        for name, found in everything.items():
            self._log(name, found)
            if (replica := replicas.get(name)) and not halted & {table_stream(name), state.PIPELINE}:
                with containing(target, name, f"{name} cannot be followed up after a write to its replica"):
                    self._follow(target, replica, found, eager=eager)

    def _log(self, name: str, found: Touched) -> None:
        last, at = self._logged.get(name, (None, -_REST_SECONDS))
        if found.last != last and time.monotonic() - at > _REST_SECONDS:
            self._logged[name] = found.last, time.monotonic()
            log.warning("%s may differ from its source: %s", name, account(found))

    def _follow(self, target: Database, replica: Replica, found: Touched, *, eager: bool) -> None:
        name = replica.name
        if "INSERT" in found.actions and replica.is_comparable and not replica.load_run:  # the stream may replace it
            registry.set_load_run(target, name, verdicts.next_run(target))
        if set(found.whole) - {"doubted"} or _is_mostly_deleted(target, replica, found):
            if eager or set(found.whole) != {"statistics"} or _has_rested(verdicts.last(target, name)):
                self._doubt_all(target, replica, found)
        elif replica.is_comparable and replica.loaded and (eager or self._is_due(name, found)):
            with closing(Reconciler(self._direction, self._stop)) as reconciler:
                verdict = reconciler.reconcile(name, verdicts.next_run(target), Request(touched=True))
            self._compared[name] = found.last, time.monotonic(), verdict.seconds

    def _is_due(self, name: str, found: Touched) -> bool:
        last, at, seconds = self._compared.get(name, (None, 0, 0))
        return time.monotonic() - at > (max(_REST_SECONDS, _REST_FACTOR * seconds) if last == found.last else seconds)

    def _doubt_all(self, target: Database, replica: Replica, found: Touched) -> None:
        """Missing rows come back from the ledger. Those that are there are left to a repair, which has an undo."""
        name, seen = replica.name, touches.see(target, replica, keys=False)
        if (_EMPTIED & set(found.whole) or "DELETE" in found.actions) and not replica.spec.settings.owners:
            rows = 0
            with Applier(self._direction) as applier:
                for written, failed in reproject.pages(applier, name, only_missing=True):
                    rows += written - len(failed)
                    if self._stop.is_set():
                        return
            if rows:
                log.warning("Loaded %s of %s again", counted(rows, "row"), name)
        with target.transaction():
            touches.forget(target, replica.id, seen.ids)
            if replica.spec.has_source:
                registry.mark_unverified(target, name, account(found))
            else:
                touches.add(target, replica.id, "doubted")


def _is_mostly_deleted(target: Database, replica: Replica, found: Touched) -> bool:
    """A DELETE with no WHERE. The stream may have written some rows since."""
    if found.actions != ["DELETE"] or found.rows < 2:
        return False
    few = found.rows // 10
    rows = f"select from {qualified(replica.spec.target)} t where {live(replica.spec)} limit {few + 1}"
    return bool(target.value(f"select count(*) from ({rows}) as rows") <= few)


def _has_rested(last: Verdict | None) -> bool:
    return last is None or (datetime.now(UTC) - last.at).total_seconds() > _REST_FACTOR * last.seconds
