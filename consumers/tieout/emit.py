"""Adds an event to the outbox, in the caller's transaction."""

import os
import sys
import time
from collections.abc import Awaitable
from typing import Any, Protocol, overload
from uuid import UUID, uuid5

import msgspec

from tieout.errors import TieoutError

_LARGEST_PAYLOAD = 900_000  # as the outbox's own constraint has it
_IDEMPOTENCY_NAMESPACE = UUID("6f1d0c0e-54a3-4b7e-9d55-0b8f5c1e7a42")
_INSERT = """insert into tieout.outbox (id, aggregatetype, aggregateid, type, payload, traceparent)
values (cast({} as uuid), {}, {}, {}, {}, coalesce({}, nullif(left(current_setting('tieout.traceparent', true), 255),
  '')))
on conflict (id) do nothing"""
_POSITIONAL = _INSERT.format(*["%s"] * 6)
_NAMES = ("id", "aggregate", "key", "type", "payload", "traceparent")
_NAMED = _INSERT.format(*(f":{name}" for name in _NAMES))

Row = tuple[str, str, str, str, str, str | None]


class _Asynchronous(Protocol):
    async def commit(self) -> None: ...


def _dump_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump(by_alias=True)
    raise TypeError(f"{type(value).__name__} has no JSON form")


_encoder = msgspec.json.Encoder(enc_hook=_dump_model, decimal_format="number")


@overload
def emit(  # type: ignore[overload-overlap]
    conn: _Asynchronous,
    aggregate: str,
    key: object,
    type: str,
    payload: object = None,
    *,
    event_id: UUID | str | None = None,
    idempotency_key: str | None = None,
) -> Awaitable[UUID]: ...
@overload
def emit(
    conn: object,
    aggregate: str,
    key: object,
    type: str,
    payload: object = None,
    *,
    event_id: UUID | str | None = None,
    idempotency_key: str | None = None,
) -> UUID: ...
def emit(
    conn: Any,
    aggregate: str,
    key: object,
    type: str,
    payload: object = None,
    *,
    event_id: UUID | str | None = None,
    idempotency_key: str | None = None,
) -> UUID | Awaitable[UUID]:
    """Publish an event if, and only if, the transaction that `conn` is in commits. Returns its `event_id`.

    `conn` is a psycopg or Django connection, or a SQLAlchemy session or connection. With an async one, await the call.
    A second call with the same `event_id` or `idempotency_key` adds nothing, so a retried request emits once.
    """
    if key is None:
        raise TieoutError("An event needs a key, which orders it among the events of the same thing.")
    identity = _identity(aggregate, type, event_id, idempotency_key)
    row = (str(identity), aggregate, str(key), type, encode(payload), _traceparent())
    if max(map(len, row[1:4])) > 255:
        raise TieoutError("An event's aggregate, key and type have at most 255 characters each. Shorten it.")
    pending = _insert(conn, row)
    return identity if pending is None else _after(pending, identity)


async def _after(pending: Awaitable[object], identity: UUID) -> UUID:
    await pending
    return identity


def _insert(conn: Any, row: Row) -> Awaitable[object] | None:
    """Libraries are told apart by their attributes, so that none of them has to be imported."""
    if hasattr(conn, "pgconn"):  # psycopg
        _require_transaction(not conn.autocommit or conn.pgconn.transaction_status, "with conn.transaction():")
        result = conn.execute(_POSITIONAL, row)
        return result if hasattr(result, "__await__") else None
    if hasattr(conn, "in_atomic_block"):  # Django
        _require_transaction(not conn.get_autocommit(), "with transaction.atomic():")
        with conn.cursor() as cursor:
            cursor.execute(_POSITIONAL, row)
    elif hasattr(conn, "session_factory"):  # SQLAlchemy: a scoped session, an async session or connection, a session
        return _insert(conn(), row)
    elif hasattr(conn, "run_sync"):
        running: Awaitable[object] = conn.run_sync(_insert, row)
        return running
    elif hasattr(conn, "get_bind"):
        return _insert(conn.connection(), row)
    elif hasattr(conn, "exec_driver_sql"):
        _require_transaction(not conn.connection.dbapi_connection.autocommit, "a connection that is not AUTOCOMMIT")
        conn.execute(sys.modules["sqlalchemy"].text(_NAMED), dict(zip(_NAMES, row, strict=True)))
    else:
        raise TieoutError(
            f"tieout.emit cannot join a transaction through a {conn.__class__.__name__}. "
            "Give it a psycopg 3 or Django connection, or a SQLAlchemy session or connection."
        )
    return None


def _require_transaction(joined: object, remedy: str) -> None:
    if not joined:
        raise TieoutError(
            f"This connection would commit the event on its own, apart from the change that it tells of. Use {remedy}"
        )


def encode(payload: object) -> str:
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
    """The caller's current span. An application that has not imported OpenTelemetry pays nothing."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not (span := trace.get_current_span().get_span_context()).is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
