"""Decodes the records of a pipeline's two topics. Any bytes give a message, if only an `Unreadable`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

import msgspec

from tieout.errors import BadMessage
from tieout.messages import Change, Message, RawEvent, Record, Unreadable

_change = msgspec.json.Decoder(Change).decode
_MALFORMED = (msgspec.DecodeError, ValueError, TypeError, KeyError, AttributeError, RecursionError)


def decode(records: Sequence[Record]) -> list[Message]:
    messages: list[Message] = []
    for record in records:
        try:
            message: Message = _event(record) if record.topic().endswith(".events") else _change(record.value())  # type: ignore[arg-type]
        except _MALFORMED as error:
            problem = f"it has no {error} header" if isinstance(error, KeyError) else str(error)
            message = Unreadable(record, BadMessage(f"Not a message that this tieout can read: {problem}"))
        message.record = record
        messages.append(message)
    return messages


def _event(record: Record) -> RawEvent | Change:
    headers: dict[str, Any] = dict(record.headers() or ())
    if headers["kind"] == b"marker":
        return _change(record.value() or b"")
    if headers["v"] != b"1" or headers["kind"] != b"event":
        raise ValueError(f"it is a {headers['kind'].decode()!r} of format {headers['v'].decode()}; upgrade tieout")
    aggregate, key, type = headers["aggregate"].decode(), (record.key() or b"").decode(), headers["type"].decode()
    if "\0" in aggregate or "\0" in key or "\0" in type:
        raise ValueError("its aggregate, key or type holds a NUL")
    traceparent = headers.get("traceparent")
    at = msgspec.convert(headers["at"].decode(), datetime)
    if at.tzinfo is None:
        raise ValueError("its time has no zone")
    return RawEvent(
        msgspec.convert(headers["id"].decode(), UUID),
        aggregate,
        key,
        type,
        record.value() or b"null",
        at,
        traceparent and traceparent.decode(),
        record,
    )
