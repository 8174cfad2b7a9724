"""What an application does in its own transaction: emit an event, send a command, take a token."""

import datetime
import functools
import os
import sys
import time
from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Any, Protocol, TypeVar, overload
from uuid import UUID, uuid5

import msgspec

from tieout.model.errors import TieoutError
from tieout.model.messages import Route
from tieout.model.times import duration
from tieout.store.outbox_insert import COLUMNS, insert_statement

T = TypeVar("T")

_LARGEST_PAYLOAD = 900_000  # the outbox's constraint has the same limit
_IDEMPOTENCY_NAMESPACE = UUID("6f1d0c0e-54a3-4b7e-9d55-0b8f5c1e7a42")
DATABASE_ID = "left(md5((pg_control_system()).system_identifier || current_database()), 12)"
START = "Start"  # the command that begins a process

Row = tuple[Any, ...]  # as `COLUMNS`; only a command has a route


class Avro:
    """Writes payloads in the Confluent wire format. The schema is registered on first use, under its own name."""

    def __init__(self, registry_url: str, schema: dict[str, Any], subject: str | None = None) -> None:
        import fastavro

        from tieout.kafka.schema_registry import shared_registry

        try:
            self._parsed = fastavro.parse_schema(schema)
            self._subject: str = subject or ".".join(filter(None, [schema.get("namespace"), schema["name"]]))
        except Exception as error:  # fastavro has no root for its errors
            raise TieoutError(f"This is not an Avro record's schema: {error}. Mend it.") from None
        self._registry, self._text = shared_registry(registry_url), msgspec.json.encode(schema).decode()

    def encode(self, payload: object) -> bytes:
        from tieout.kafka import avro

        native = (bytes, datetime.datetime, datetime.date, datetime.time, Decimal, UUID)
        datum = msgspec.to_builtins(payload, builtin_types=native, enc_hook=_dump_model)
        return _bounded(avro.encode(self._registry.register(self._subject, self._text), self._parsed, datum))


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
    avro: Avro | None = None,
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
    avro: Avro | None = None,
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
    avro: Avro | None = None,
) -> UUID | Awaitable[UUID]:
    """Publish an event if, and only if, the transaction that `conn` is in commits. Returns its `event_id`.

    `conn` is a psycopg or Django connection, or a SQLAlchemy session or connection. With an async one, await the call.
    A second call with the same `event_id` or `idempotency_key` adds nothing, so a retried request emits once.
    """
    identity = _identity(aggregate, type, event_id, idempotency_key)
    return _add(conn, identity, aggregate, key, type, avro.encode(payload) if avro else encode(payload))


def send(
    conn: Any,
    receiver: str,
    key: object,
    type: str,
    payload: object = None,
    *,
    timeout: str = "5m",
    idempotency_key: str | None = None,
    reply_to: str | None = None,
) -> Any:
    """Like `emit`, for a command: one receiver must handle it, and answer within `timeout`. Returns its id.

    `reply_to` names the pipeline that hears the reply, where several stream this outbox.
    """
    try:
        route = Route(reply_to, timeout=duration(timeout).total_seconds())
    except (ValueError, AttributeError):
        raise TieoutError(f'timeout={timeout!r} is not a duration. Write it as "30s", "5m" or "2d".') from None
    identity = _identity(f"\0{receiver}", type, None, idempotency_key)
    return _add(conn, identity, receiver, key, type, encode(payload), encode(route))


def start(
    conn: Any,
    process: str,
    key: object,
    input: object = None,
    *,
    idempotency_key: str | None = None,
    reply_to: str | None = None,
) -> Any:
    """Begin a process, if the transaction that `conn` is in commits. Returns the process's id."""
    return send(conn, process_receiver(process), key, START, input, idempotency_key=idempotency_key, reply_to=reply_to)


def process_receiver(process: str) -> str:
    return f"process:{process}"


def _add(
    conn: Any, identity: UUID, aggregate: str, key: object, type: str, body: str | bytes, *route: str
) -> UUID | Awaitable[UUID]:
    if key is None:
        raise TieoutError("A message needs a key, which orders it among the messages about the same thing.")
    row = (str(identity), aggregate, str(key), type, body, traceparent(aggregate, str(key), type, identity), *route)
    if max(map(len, row[1:4])) > 255:  # type: ignore[arg-type]
        raise TieoutError("An event's aggregate, key and type have at most 255 characters each. Shorten it.")
    pending = _run(conn, functools.partial(insert_statement, isinstance(body, bytes), bool(route)), row)
    return _then(pending, lambda _: identity)


def token(conn: Any) -> Any:
    """Stands for what the transaction that `conn` is in has written, for `tieout.wait_for`. It is a short text."""

    def text(found: str | None) -> str:
        if found is None:
            raise TieoutError(
                "This transaction has written nothing. Take the token after the write, before the commit."
            )
        return found

    select = f"select pg_current_xact_id_if_assigned()::text || '-' || {DATABASE_ID}"
    return _then(_run(conn, lambda named: select, ()), text)


def _then(result: Any, finish: Callable[[Any], T]) -> T | Awaitable[T]:
    async def after() -> T:
        return finish(await result)

    return after() if hasattr(result, "__await__") else finish(result)


def _run(conn: Any, statement: Callable[..., str], row: Row) -> Any:
    """With no `row` it is a query, and gives its one value. Libraries are told apart by attributes, to import none."""
    if hasattr(conn, "pgconn"):  # psycopg
        _require_transaction(not conn.autocommit or conn.pgconn.transaction_status, "with conn.transaction():")
        result = conn.execute(statement(named=False), row)
        return result if row else _then(result, lambda cursor: (v := cursor.pgresult.get_value(0, 0)) and v.decode())
    if hasattr(conn, "in_atomic_block"):  # Django
        _require_transaction(not conn.get_autocommit(), "with transaction.atomic():")
        with conn.cursor() as cursor:
            cursor.execute(statement(named=False), row)
            return None if row else cursor.fetchone()[0]
    if hasattr(conn, "session_factory"):  # SQLAlchemy: a scoped session, an async session or connection, a session
        return _run(conn(), statement, row)
    if hasattr(conn, "run_sync"):
        return conn.run_sync(_run, statement, row)
    if hasattr(conn, "get_bind"):
        if not row:
            conn.flush()  # a token stands for the session's pending writes too
        return _run(conn.connection(), statement, row)
    if hasattr(conn, "exec_driver_sql"):
        _require_transaction(not conn.connection.dbapi_connection.autocommit, "a connection that is not AUTOCOMMIT")
        result = conn.execute(
            sys.modules["sqlalchemy"].text(statement(named=True)), dict(zip(COLUMNS, row, strict=False))
        )
        return None if row else result.scalar()
    raise TieoutError(
        f"tieout cannot join a transaction through a {conn.__class__.__name__}. "
        "Give it a psycopg 3 or Django connection, or a SQLAlchemy session or connection."
    )


def _require_transaction(joined: object, remedy: str) -> None:
    if not joined:
        raise TieoutError(
            "This connection commits each statement on its own, but the call must share the transaction of your "
            f"write. Use {remedy}"
        )


def encode(payload: object) -> str:
    try:
        return _bounded(_encoder.encode(payload)).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise TieoutError(f"The payload cannot be written as JSON: {error}.") from None


def _bounded(encoded: bytes) -> bytes:
    if len(encoded) > _LARGEST_PAYLOAD:
        raise TieoutError(
            f"The payload has {len(encoded)} bytes, and the limit is {_LARGEST_PAYLOAD}. "
            "Store the document in a table, and emit its key."
        )
    return encoded


def new_id() -> UUID:
    noise = int.from_bytes(os.urandom(10)) & ~(0xF << 76 | 0x3 << 62)
    return UUID(int=time.time_ns() // 1_000_000 << 80 | 7 << 76 | 2 << 62 | noise)  # version 7, as tieout.new_id()


def _identity(aggregate: str, type: str, event_id: UUID | str | None, idempotency_key: str | None) -> UUID:
    if event_id is not None:
        try:
            return UUID(str(event_id))
        except ValueError:
            raise TieoutError(f"event_id {event_id!r} is not a UUID. Pass other text as idempotency_key.") from None
    if idempotency_key is not None:
        return uuid5(_IDEMPOTENCY_NAMESPACE, f"{aggregate}\0{type}\0{idempotency_key}")
    return new_id()


def traceparent(aggregate: str, key: str, type: str, identity: UUID) -> str | None:
    """Mark the event's creation in the caller's trace. An application that does not trace pays nothing."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not (context := trace.get_current_span().get_span_context()).is_valid:
        return None
    attributes = {
        "messaging.system": "kafka",
        "messaging.operation.type": "create",
        "messaging.operation.name": "emit",
        "messaging.message.id": str(identity),
        "messaging.kafka.message.key": key,
        "tieout.event_type": type,
    }
    span = trace.get_tracer("tieout").start_span(
        f"emit {aggregate}", kind=trace.SpanKind.PRODUCER, attributes=attributes
    )
    span.end()
    if span.get_span_context().is_valid:  # it is not, unless the global provider is set
        context = span.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
