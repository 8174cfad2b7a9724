"""`tieout.wait_for`: looks up what one source transaction wrote, and watches for just that in the target."""

import contextlib
import functools
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from uuid import UUID

import psycopg

from tieout import plan
from tieout.handlers.emit import DATABASE_ID
from tieout.model.errors import ConfigError, Parked, TieoutError, Timeout
from tieout.model.messages import key_text, table_stream
from tieout.model.retry import is_outage, summary
from tieout.pg.db import Database, source_of, target_of
from tieout.pipeline import fence
from tieout.pipeline.direction import Direction
from tieout.store import changelog, conflicts, held, inbox, outbox, registry, state
from tieout.store.registry import Replica

_MOST_IDLE = 8  # This many pairs of connections are kept for later calls.


class _Link:
    """Connections to one direction's two databases."""

    def __init__(self, direction: Direction) -> None:
        self.direction, self.source, self.target = direction, source_of(direction.config), target_of(direction.config)
        self._replicas: tuple[object, dict[str, Replica]] = (None, {})

    @functools.cached_property
    def database_id(self) -> str:
        return str(self.source.value(f"select {DATABASE_ID}"))

    def replicas(self) -> dict[str, Replica]:
        if (revision := registry.revision(self.target)) != self._replicas[0]:
            state.read(self.target)
            self._replicas = (revision, registry.read(self.target))
        return self._replicas[1]

    def close(self) -> None:
        self.source.close()
        self.target.close()


@functools.cache
def _directions(path: Path, pid: int) -> list[tuple[Direction, list[_Link]]]:
    """Each with its idle links. A forked child must not share its parent's."""
    return [(direction, []) for direction in plan.load(path).both]


@contextlib.contextmanager
def _borrowed(direction: Direction, idle: list[_Link]) -> Iterator[_Link]:
    try:
        link = idle.pop()
    except IndexError:
        link = _Link(direction)
    try:
        yield link
    except (psycopg.Error, KeyboardInterrupt):
        link.close()
        raise
    finally:
        idle.append(link) if len(idle) < _MOST_IDLE else link.close()


def _wait_everywhere(path: Path, database_id: str, xid: int, deadline: float) -> None:
    """One database can be the source of both directions."""
    found = False
    for direction, idle in _directions(path, os.getpid()):
        if direction.config.source:
            with _borrowed(direction, idle) as link:
                if link.database_id == database_id:
                    found = True
                    _wait(link, xid, deadline)
    if not found:
        raise ConfigError(f"The token is from a database that is no source in {path}. Pass the right `config`.")


def wait_for(token: str, timeout: float, path: str | os.PathLike[str]) -> None:
    if not (parts := re.fullmatch(r"(\d{1,18})-([0-9a-f]{12})", str(token))):
        raise TieoutError("That is not a token. Take one with tieout.token(conn), in the transaction that writes.")
    if isinstance(timeout, str):
        raise TieoutError("The timeout is a number of seconds, such as timeout=5.")
    deadline, trouble = time.monotonic() + timeout, ""
    while True:
        try:
            return _wait_everywhere(Path(path).absolute(), parts[2], int(parts[1]), deadline)
        except (psycopg.Error, TieoutError) as error:
            if not is_outage(error):
                raise
            trouble = summary(error)
        if time.monotonic() > deadline:
            raise Timeout(f"The write could not be looked for in time: {trouble}")
        time.sleep(0.05)


def _wait(link: _Link, xid: int, deadline: float) -> None:
    def until(done: Callable[[], bool], otherwise: str) -> None:
        began = time.monotonic()
        while not done():
            if (now := time.monotonic()) > deadline:
                state.require_running(link.target)
                raise Timeout(otherwise)
            time.sleep(min(0.002 + (now - began) / 20, 0.05))

    until(lambda: _committed(link.source, xid), "The token's transaction is still open. Commit it before you wait.")
    late = "The write has not reached the target in time. It is still on its way; see: tieout status"
    replicas = link.replicas()
    if link.direction.config.installs:
        changes, events, edits = _written(link.source, xid, replicas)
        until(lambda: _arrived(link, changes, events), late)
        if edits and conflicts.any_from(link.target, edits):
            raise Parked("This side does not own what it wrote, so that is not passed on. See: tieout conflicts list")
    if others := [
        r for r in replicas.values() if not (link.direction.capture_of(r.spec.settings).has_changelog or r.cut_at)
    ]:
        _pass_fence(link, others, deadline, late)


def _committed(source: Database, xid: int) -> bool:
    known = "$1::text::xid8 < pg_snapshot_xmax(now) and pg_visible_in_snapshot($1::text::xid8, now)"
    status = source.value(
        f"select case when {known} then coalesce(pg_xact_status($1::text::xid8), 'committed') end "
        "from pg_current_snapshot() as now",
        str(xid),
    )
    if status == "aborted":
        raise TieoutError("The token's transaction was rolled back, so its write will never arrive.")
    return status is not None


Changes = dict[str, dict[tuple[str, ...], int]]  # by table and key, the last version


def _written(source: Database, xid: int, replicas: dict[str, Replica]) -> tuple[Changes, list[UUID], list[UUID]]:
    """Its rows, the ids that must reach the inbox, and those that may be conflicts."""
    edits: list[UUID] = []
    changes: Changes = defaultdict(dict)
    events = outbox.written_by(source, xid)
    for name, key, version, id in changelog.written_by(source, xid):
        if name in replicas:
            if (row := changelog.row_key(name, key)) is None:
                raise Parked(f"The write to {name} is too large to be captured by its key. See: tieout dlq list")
            edits += [id] * bool(replicas[name].spec.settings.owners)
            changes[name][row] = version
            events += [id] * (replicas[name].handled and bool(row))
    return changes, events, edits


def _arrived(link: _Link, changes: Changes, events: list[UUID]) -> bool:
    """Drops what has arrived from `changes` and `events`. A message that is held is in the ledger or inbox too."""
    target, replicas = link.target, link.replicas()
    for name, latest in changes.items():
        if not latest:
            continue
        keys, floor = [key for key in latest if key], registry.floor(target, name)
        versions = dict(zip(keys, replicas[name].ledger.versions(target, keys), strict=True))
        holds = held.newest(target, table_stream(name), list(latest))
        for key, version in list(latest.items()):
            fate, held_version = holds.get(held.line_key(key_text(key)), ("", -1))
            if held_version >= version and fate != "blocked":
                raise Parked(f"The write to {name}, key {key_text(key)}, is {fate}. See: tieout dlq list")
            if held_version < version <= max(floor, versions.get(key) or 0):
                del latest[key]
    if events:
        lacking = inbox.lacks(target, events)
        if held.known_ids(target, events):
            raise Parked("An event of that transaction is held, or was discarded. See: tieout dlq list")
        events[:] = lacking
    return not (events or any(changes.values()))


def _pass_fence(link: _Link, replicas: list[Replica], deadline: float, late: str) -> None:
    """Nothing says what the transaction wrote to tables without triggers, so all that came before must be applied."""
    stop = threading.Event()
    timer = threading.Timer(max(0, deadline - time.monotonic()), stop.set)
    timer.start()
    try:
        fence.catch_up(
            link.direction, link.source, link.target, [r for r in replicas if r.spec.source.origin == "catalog"], stop
        )
    except fence.NotPassed as error:
        raise Timeout(late if stop.is_set() else str(error)) from None
    finally:
        timer.cancel()
    if stream := held.any_of(link.target, [table_stream(replica.name) for replica in replicas]):
        raise Parked(f"The {stream} has held messages, and the write may be one. See: tieout dlq list")
