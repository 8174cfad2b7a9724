"""Corrects held messages. What identifies and orders a message cannot be changed, and its original is kept."""

from collections.abc import Callable, Iterator

import msgspec

from tieout.kafka.records import Decoders, decode
from tieout.model.errors import ConfigError
from tieout.model.messages import Change, Message, Unreadable
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.store import dead_letters, held, registry
from tieout.store.dead_letters import Selection

Rewrite = Callable[[Message, bytes], bytes]

_IDENTITY = ("kind", "table", "key", "version")
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # Raw keeps every digit of the other members


class Edited(msgspec.Struct):
    id: int
    before: bytes
    after: bytes


def replace_with(value: bytes) -> Rewrite:
    try:
        msgspec.json.decode(value, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"Nothing was changed: {error}. Give valid JSON.") from None
    return lambda *_: value


def set_members(members: bytes) -> Rewrite:
    """Set members of an event's payload, or columns of a change's image."""
    try:
        given = _members(members)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f'Nothing was changed: {error}. Give a JSON object, such as {{"amount": 10}}.') from None

    def rewrite(message: Message, value: bytes) -> bytes:
        whole = _members(value)
        if isinstance(message, Change):
            return msgspec.json.encode(whole | {"image": _members(whole["image"]) | given})
        return msgspec.json.encode(whole | given)

    return rewrite


def edit(direction: Direction, db: Database, selection: Selection, rewrite: Rewrite, who: str) -> int:
    """Edit all of them, or none."""
    with db.transaction():
        dead_letters.leave_trail(db, "edit", ids := dead_letters.selected(db, selection), who)
        for edited in rewritten(direction, db, Selection(tuple(ids)), rewrite) if ids else ():
            dead_letters.rewrite(db, edited.id, edited.after)
    return len(ids)


def rewritten(
    direction: Direction, db: Database, selection: Selection, rewrite: Rewrite, limit: int | None = None
) -> Iterator[Edited]:
    """What an edit would make of them, or of the first few."""
    ids, others = dead_letters.selected(db, selection, limit)[:limit], direction.decoders(registry.read(db).values())
    return (_rewritten(db, others, held_id, rewrite) for held_id in ids)


def _rewritten(db: Database, others: Decoders, held_id: int, rewrite: Rewrite) -> Edited:
    if not (stored := dead_letters.records(db, [held_id])):
        raise ConfigError(f"Nothing was changed: message {held_id} has just been released. Try again.")
    row = list(held.raw_columns(stored[0]))
    (before,), value = decode([held.stored_record(row)], others), row[4] or b""
    try:
        row[4] = rewrite(before, value)
    except (msgspec.DecodeError, KeyError, RecursionError):
        raise ConfigError(f"Nothing was changed: message {held_id} has no members to set. Use --value.") from None
    (after,) = decode([held.stored_record(row)], others)
    _require_same(held_id, before, after)
    return Edited(held_id, value, after.record.value())  # which has no excluded column, whatever was given


def _require_same(held_id: int, before: Message, after: Message) -> None:
    if isinstance(after, Unreadable):
        raise ConfigError(f"Nothing was changed: message {held_id} could not be read. {after.error}.")
    if isinstance(before, Change) and any(getattr(before, name) != getattr(after, name) for name in _IDENTITY):
        raise ConfigError("Nothing was changed: only a change's image can be edited, or it could overtake a newer one.")
