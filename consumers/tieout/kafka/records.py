"""Decodes records by their topic. Any bytes give a message, if only an `Unreadable`."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

import msgspec

from tieout.model import flaws, packs
from tieout.model.errors import BadMessage
from tieout.model.messages import (
    ORDERED,
    STREAMS,
    Change,
    Commit,
    Message,
    Pack,
    RawEvent,
    Record,
    Route,
    StoredRecord,
    Unreadable,
)

Decoders = Mapping[str, Callable[[Record], Message]]

decode_change = msgspec.json.Decoder(Change).decode
_id_and_time = msgspec.json.Decoder(tuple[UUID, datetime]).decode
_route = msgspec.json.Decoder(Route).decode
_NO_ROUTE = Route()
_SOURCE = re.compile(rb'ts_ms=(\d+).*?,sequence=\[(?:null|"(\d+)"),"(\d+)"]')
_MALFORMED = (msgspec.DecodeError, ValueError, TypeError, KeyError, AttributeError, RecursionError)


def decode(records: Sequence[Record], others: Decoders | None = None) -> list[Message]:
    """`others` decode the topics that are not in our own format. They raise Outage if the schema registry is away."""
    messages: list[Message] = []
    for record in records:
        topic = record.topic()
        try:
            if others and topic in others:
                message = others[topic](record)
            else:
                message = _event(record) if topic.endswith(".events") else _change(record)
            if type(message) is RawEvent and "\0" in message.aggregate + message.key + message.type:
                raise ValueError("its aggregate, key or type holds a NUL")
        except _MALFORMED as error:
            problem = f"it has no {error} header" if isinstance(error, KeyError) else str(error)
            message = Unreadable(record, BadMessage(f"Not a message that this tieout can read: {problem}"))
        if type(message) is Change and "\0" in "".join(message.key):  # no table of ours can be asked for that key
            key = flaws.spelled(message.ordering_key)
            message = Unreadable(
                record, flaws.refusal("key", "".join(message.key)), message.event_id, message.stream, key
            )
        if message.record is None:
            message.record = record
        messages.append(message)
    return messages


def opened(pack: Pack) -> Sequence[Message]:
    changes = packs.changes_of(pack)
    return changes if pack.is_plain else decode(list(map(packs.own_record, changes)))


def _change(record: Record) -> Change | Pack:
    value = record.value() or b""
    if value.startswith(packs.START):
        return packs.read(value)
    if value.isdigit() and record.key() == ORDERED:
        return Change(1, "commit", position=int(dict(record.headers() or ())["commit"].partition(b":")[2]))
    return decode_change(value)


def commit_record(topic: str, position: int, changes: int) -> StoredRecord:
    """As the connector writes it after a transaction."""
    return StoredRecord(topic, ORDERED, b"%d" % changes, [("commit", b"0:%d" % position)])


def with_commit(event: Record, commit: Commit) -> StoredRecord:
    """With as much of the connector's `source` header as we read."""
    source = b'Struct{ts_ms=%d,sequence=[null,"%d"]}' % (commit.millis, commit.after)
    return StoredRecord(event.topic(), event.key(), event.value(), [*(event.headers() or ()), ("source", source)])


def _commit(source: bytes | None) -> Commit | None:
    """`sequence` has the positions of the last commit before the event's transaction, and of the event itself."""
    if not (source and (found := _SOURCE.search(source))):
        return None
    return Commit(max(int(found[2] or 0), int(found[3])), int(found[1]))


def _event(record: Record) -> RawEvent | Change:
    headers: dict[str, Any] = dict(record.headers() or ())
    if headers["kind"] == b"marker":
        return decode_change(record.value() or b"")
    aggregate, type, kind, flaw = _sort_of(headers["aggregate"], headers["type"], headers["kind"], headers["v"])
    event_id, at = _id_and_time(b'["%b","%b"]' % (headers["id"], headers["at"]))
    if at.tzinfo is None:
        raise ValueError("its time has no zone")
    traceparent, route = headers.get("traceparent"), headers.get("route")
    parent = traceparent.decode() if traceparent else None
    key, payload = (record.key() or b"").decode(), record.value() or b"null"
    if "flaw" in headers and ("\0" in aggregate + key + type or b"\0" in payload + (route or b"")):
        flaw = f"Its {headers['flaw'].decode()}. Emit it again as it should be, and discard this"
        aggregate, key, type = map(flaws.spelled, (aggregate, key, type))
        route = route and flaws.in_json(route.decode()).encode()
    routed, commit = _route(route) if route else _NO_ROUTE, _commit(headers.get("source"))
    return RawEvent(event_id, aggregate, key, type, payload, at, parent, record, flaw, kind, routed, commit)


@functools.lru_cache(maxsize=4096)
def _sort_of(aggregate: bytes, type: bytes, kind: bytes, format: bytes) -> tuple[str, str, str, str | None]:
    if format == b"1" and kind.decode() in STREAMS:
        return aggregate.decode(), type.decode(), kind.decode(), None
    flaw = f"This tieout cannot read a {kind.decode()!r} of format {format.decode()!r}. Upgrade it"
    return aggregate.decode(), type.decode(), "event", flaw
