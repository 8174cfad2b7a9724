"""Reads the topic of a table that was loaded again, where changes under its old key may still be on their way."""

from collections.abc import Callable

import msgspec

from tieout.apply.batch import Batch
from tieout.apply.transaction import Transaction
from tieout.model.messages import Change, Message, Record, split_log_version, table_stream
from tieout.store.registry import Replica

Decoder = Callable[[Record], Message]


def read(replica: Replica, decode: Decoder, under_any_key: Decoder, record: Record) -> Message:
    """The load has what committed before it began. Only a handler still needs such a change, and gets it as stale."""
    message = decode(record)
    if not _is_before_load(replica, message, record):
        return message
    if not replica.handled:
        return Change(1, "marker")
    if isinstance(message := under_any_key(record), Change):
        message.version, message.partial, message.moved = 0, False, False
    return message


def hold_misread(tx: Transaction, replica: Replica, batch: Batch, decoder: Callable[[], Decoder]) -> None:
    """A batch may have been decoded under the old key. What is held with no halt is decoded again at once."""
    name, stream = replica.name, table_stream(replica.name)
    changes = [*batch.changes.get(name, ()), *(truncate for truncate in batch.truncates if truncate.table == name)]
    misread: list[Message] = [
        change for change in changes if change.record is not None and _is_before_load(replica, change, change.record)
    ]
    if unreadable := [one for one in batch.unreadable if one.stream == stream]:
        decode = decoder()
        misread += [one for one in unreadable if isinstance(decode(one.record), Change)]
    if gone := set(map(id, misread)):
        tx.hold(misread, "halted", "It was read while its table got a new key")
        batch.unreadable = [one for one in batch.unreadable if id(one) not in gone]
        batch.truncates = [one for one in batch.truncates if id(one) not in gone]
        batch.prepared.pop(name, None)
        if kept := [one for one in batch.changes.pop(name, ()) if id(one) not in gone]:
            batch.changes[name] = kept


def _is_before_load(replica: Replica, message: Message, record: Record) -> bool:
    return 0 < _committed_at(message, record) < replica.load_version


def _committed_at(message: Message, record: Record) -> int:
    """In the source's milliseconds, or 0 for what is not a change."""
    if isinstance(message, Change):
        return 0 if message.kind == "marker" else split_log_version(message.version)[2]
    try:
        return int(msgspec.json.decode(record.value() or b"")["payload"]["source"]["ts_ms"])
    except (ValueError, LookupError, TypeError):
        return 0
