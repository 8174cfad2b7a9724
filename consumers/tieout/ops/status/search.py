"""Finds what the target knows of a key or an `event_id`."""

import contextlib
from datetime import datetime
from uuid import UUID

import msgspec
import psycopg
from msgspec import Struct, field

from tieout.pg.db import Database
from tieout.store import dead_letters, inbox, processes, registry, state
from tieout.store.registry import Replica

MOST = 50
_SCAN_MILLISECONDS = 150


class Row(Struct):
    table: str
    key: list[str]
    deleted: bool
    explainable: bool = True


class Found(Struct):
    held: list[dead_letters.Line]
    trail: list[dead_letters.TrailLine]
    event_id: UUID | None
    claimed_at: datetime | None  # the event's own time, if the inbox has it
    processes: list[processes.Line]
    rows: list[Row] = field(default_factory=list)
    unsearched: list[str] = field(default_factory=list)  # tables too large to look through for an event_id


def search(db: Database, text: str) -> Found:
    state.read(db)
    try:
        event_id = UUID(text)
    except ValueError:
        event_id = None
    letters, trail = dead_letters.search(db, text, event_id, MOST)
    found = Found(letters, trail, event_id, inbox.claimed_at(db, event_id), processes.lines(db, key=text, limit=MOST))
    replicas = registry.read(db).values()
    for replica in replicas:
        found.rows += _by_key(db, replica, text)
    for replica in replicas if event_id and not (found.rows or found.held or found.claimed_at) else ():
        try:
            found.rows += _by_event(db, replica, event_id, _SCAN_MILLISECONDS // len(replicas) + 1)
        except psycopg.errors.QueryCanceled:
            found.unsearched.append(replica.name)
    return found


def key_of(text: str, width: int) -> list[str]:
    """The reverse of `key_text`. A key of several columns may also be typed with commas."""
    if width == 1:
        return [text]
    try:
        return [str(part) for part in msgspec.json.decode(text, type=list[str | int])]
    except msgspec.DecodeError:
        return [part.strip() for part in text.split(",")]


def _by_key(db: Database, replica: Replica, text: str) -> list[Row]:
    key = key_of(text, len(replica.key_types))
    if len(key) == len(replica.key_types):
        with contextlib.suppress(psycopg.DataError, psycopg.IntegrityError):  # it is not of this key's type
            ((version, _, image),) = replica.ledger.entries(db, [key])
            if version is not None:
                return [Row(replica.name, key, image in (None, "null"), replica.spec.is_plain_table)]
    return []


def _by_event(db: Database, replica: Replica, event_id: UUID | None, milliseconds: int) -> list[Row]:
    found = replica.ledger.written_by(db, event_id, milliseconds)
    return [Row(replica.name, key, deleted, replica.spec.is_plain_table) for key, deleted in found]
