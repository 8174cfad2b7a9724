"""Events on a topic that someone else's EventRouter writes in its default shape."""

import contextlib
from datetime import UTC, datetime
from uuid import NAMESPACE_URL, UUID, uuid5

import msgspec

from tieout.model.messages import RawEvent, Record


class _WithSchema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, object] | None
    payload: msgspec.Raw


_with_schema = msgspec.json.Decoder(_WithSchema).decode
_string = msgspec.json.Decoder(str).decode


def unwrap(data: bytes) -> bytes:
    """Undo JsonConverter, which quotes a text column and may put a schema round it."""
    with contextlib.suppress(msgspec.DecodeError):
        if data.startswith(b'{"schema":'):
            data = bytes(_with_schema(data).payload)
        if data.startswith(b'"'):
            data = _string(data).encode()
    return data


def event(record: Record) -> RawEvent:
    """The aggregate is the end of the topic's name. The type is there only if the connector places it in a header."""
    headers = {name: unwrap(value) for name, value in record.headers() or () if value is not None}
    identity = headers["id"].decode()
    try:
        event_id = UUID(identity)
    except ValueError:
        event_id = uuid5(NAMESPACE_URL, f"{record.topic()}/{identity}")
    millis = record.timestamp()[1] if hasattr(record, "timestamp") else -1  # a held record has none
    return RawEvent(
        event_id,
        record.topic().rpartition(".")[2],
        unwrap(record.key() or b"").decode(),
        headers.get("type", headers.get("eventType", b"")).decode(),
        unwrap(record.value() or b"null"),
        datetime.fromtimestamp(millis / 1000, UTC) if millis > 0 else datetime.now(UTC),
        headers.get("traceparent", b"").decode() or None,
        record,
    )
