"""Adds an event to the outbox, in the caller's transaction."""

import os
import sys
import time
from typing import TYPE_CHECKING, Any
from uuid import UUID, uuid5

import msgspec

from tieout.errors import TieoutError

if TYPE_CHECKING:
    import psycopg

_LARGEST_PAYLOAD = 900_000  # as the outbox's own constraint has it
_IDEMPOTENCY_NAMESPACE = UUID("6f1d0c0e-54a3-4b7e-9d55-0b8f5c1e7a42")
_INSERT = (
    "insert into tieout.outbox (id, aggregatetype, aggregateid, type, payload, traceparent) values "
    "(%s, %s, %s, %s, %s, coalesce(%s, nullif(left(current_setting('tieout.traceparent', true), 255), ''))) "
    "on conflict (id) do nothing"
)


def _dump_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump(by_alias=True)
    raise TypeError(f"{type(value).__name__} has no JSON form")


_encoder = msgspec.json.Encoder(enc_hook=_dump_model, decimal_format="number")


def emit(
    conn: "psycopg.Connection[Any]",
    aggregate: str,
    key: object,
    type: str,
    payload: object = None,
    *,
    event_id: UUID | str | None = None,
    idempotency_key: str | None = None,
) -> UUID:
    """Publish an event if, and only if, the transaction that `conn` is in commits. Returns its `event_id`.

    A second call with the same `event_id` or `idempotency_key` adds nothing, so a retried request emits once.
    """
    if conn.autocommit and not conn.info.transaction_status:
        raise TieoutError(
            "This connection would commit the event on its own, apart from the change that it tells of. "
            "Call tieout.emit inside `with conn.transaction():`."
        )
    if key is None:
        raise TieoutError("An event needs a key, which orders it among the events of the same thing.")
    identity = _identity(aggregate, type, event_id, idempotency_key)
    conn.execute(_INSERT, (identity, aggregate, str(key), type, _encode(payload), _traceparent()))
    return identity


def _encode(payload: object) -> str:
    try:
        encoded = _encoder.encode(payload)
    except (TypeError, ValueError, RecursionError) as error:
        raise TieoutError(f"The payload cannot be written as JSON: {error}.") from None
    if len(encoded) > _LARGEST_PAYLOAD:
        raise TieoutError(
            f"The payload has {len(encoded)} bytes, and the limit is {_LARGEST_PAYLOAD}. "
            "Store the document in a table, and emit its key."
        )
    return encoded.decode()


def _identity(aggregate: str, type: str, event_id: UUID | str | None, idempotency_key: str | None) -> UUID:
    if event_id is not None:
        try:
            return UUID(str(event_id))
        except ValueError:
            raise TieoutError(f"event_id {event_id!r} is not a UUID. Pass other text as idempotency_key.") from None
    if idempotency_key is not None:
        return uuid5(_IDEMPOTENCY_NAMESPACE, f"{aggregate}\0{type}\0{idempotency_key}")
    noise = int.from_bytes(os.urandom(10)) & ~(0xF << 76 | 0x3 << 62)
    return UUID(int=time.time_ns() // 1_000_000 << 80 | 7 << 76 | 2 << 62 | noise)  # version 7, as tieout.new_id()


def _traceparent() -> str | None:
    """The caller's current span. An application that does not trace has not imported OpenTelemetry, and pays nothing."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not (span := trace.get_current_span().get_span_context()).is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
