"""Reads the topic of a table that was loaded again, where changes under its old key may still be on their way."""

from collections.abc import Callable

import msgspec

from tieout.model.messages import Change, Message, Record, split_log_version
from tieout.store.registry import Replica

Decoder = Callable[[Record], Message]


def read(replica: Replica, decode: Decoder, under_any_key: Decoder, record: Record) -> Message:
    """The load has what committed before it began. Only a handler still needs such a change, and gets it as stale."""
    message = decode(record)
    if not 0 < _committed_at(message, record) <= replica.load_version:
        return message
    if not replica.handled:
        return Change(1, "marker")
    if isinstance(message := under_any_key(record), Change):
        message.version, message.partial, message.moved = 0, False, False
    return message


def _committed_at(message: Message, record: Record) -> int:
    """In the source's milliseconds, or 0 for what is not a change."""
    if isinstance(message, Change):
        return 0 if message.kind == "marker" else split_log_version(message.version)[2]
    try:
        return int(msgspec.json.decode(record.value() or b"")["payload"]["source"]["ts_ms"])
    except (ValueError, LookupError, TypeError):
        return 0
