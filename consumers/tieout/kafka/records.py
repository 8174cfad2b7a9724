"""Decodes records by their topic. Any bytes give a message, if only an `Unreadable`."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any
from uuid import UUID

import msgspec

from tieout.capture.debezium import router
from tieout.config import Config
from tieout.kafka.schema_registry import shared_registry
from tieout.model.errors import BadMessage, Drift
from tieout.model.messages import (
    STREAMS,
    Change,
    Message,
    RawEvent,
    Record,
    Route,
    StoredRecord,
    Unreadable,
    table_stream,
)
from tieout.model.tables import Settings, Table

if TYPE_CHECKING:
    from tieout.capture.debezium.envelopes import EnvelopeDecoder

Decoders = Mapping[str, Callable[[Record], Message]]

_change = msgspec.json.Decoder(Change).decode
_id_and_time = msgspec.json.Decoder(tuple[UUID, datetime]).decode
_route = msgspec.json.Decoder(Route).decode
_NO_ROUTE = Route()
_MALFORMED = (msgspec.DecodeError, ValueError, TypeError, KeyError, AttributeError, RecursionError)
_WAL_MARKER = b'{"schema":{"type":"string"'


def decode(records: Sequence[Record], others: Decoders | None = None) -> list[Message]:
    """`others` decode the topics that are not in our own format. They raise Outage if the schema registry is away."""
    messages: list[Message] = []
    for record in records:
        topic = record.topic()
        try:
            if others and topic in others:
                message = others[topic](record)
            else:
                message = _event(record) if topic.endswith(".events") else _change(record.value())  # type: ignore[arg-type]
            if type(message) is RawEvent and "\0" in message.aggregate + message.key + message.type:
                raise ValueError("its aggregate, key or type holds a NUL")
        except _MALFORMED as error:
            problem = f"it has no {error} header" if isinstance(error, KeyError) else str(error)
            message = Unreadable(record, BadMessage(f"Not a message that this tieout can read: {problem}"))
        if message.record is None:
            message.record = record
        messages.append(message)
    return messages


def _event(record: Record) -> RawEvent | Change:
    headers: dict[str, Any] = dict(record.headers() or ())
    if headers["kind"] == b"marker":
        return _change(record.value() or b"")
    aggregate, type, kind, flaw = _sort_of(headers["aggregate"], headers["type"], headers["kind"], headers["v"])
    event_id, at = _id_and_time(b'["%b","%b"]' % (headers["id"], headers["at"]))
    if at.tzinfo is None:
        raise ValueError("its time has no zone")
    traceparent, route = headers.get("traceparent"), headers.get("route")
    parent = traceparent.decode() if traceparent else None
    key, payload = (record.key() or b"").decode(), record.value() or b"null"
    return RawEvent(
        event_id, aggregate, key, type, payload, at, parent, record, flaw, kind, _route(route) if route else _NO_ROUTE
    )


@functools.lru_cache(maxsize=4096)
def _sort_of(aggregate: bytes, type: bytes, kind: bytes, format: bytes) -> tuple[str, str, str, str | None]:
    if format == b"1" and kind.decode() in STREAMS:
        return aggregate.decode(), type.decode(), kind.decode(), None
    flaw = f"This tieout cannot read a {kind.decode()!r} of format {format.decode()!r}. Upgrade it"
    return aggregate.decode(), type.decode(), "event", flaw


def decoders(config: Config, tables: Iterable[Table], removed: Iterable[Table] = ()) -> Decoders:
    """For the topics in Debezium's own formats. They keep state, so each thread needs its own."""
    found: dict[str, Callable[[Record], Message]] = dict.fromkeys(config.outbox_topics, router.event)
    found |= {topic: _nothing for table in removed if (topic := config.topic_of(table))}
    return found | {topic: _changes_of(config, table) for table in tables if (topic := config.topic_of(table))}


def _nothing(_: Record) -> Change:
    """What stands for a record that only moves the offset on."""
    return Change(1, "marker")


def _changes_of(config: Config, table: Table) -> Callable[[Record], Message]:
    from tieout.capture.debezium import excluded

    envelopes, ours = envelope_decoder(config, table.name, table.settings, table), table.settings.kind == "wal"
    exclude, schemas = table.settings.exclude, _schemas(config)

    @functools.cache
    def without(withheld: tuple[str, ...]) -> "EnvelopeDecoder":
        """For a stored record that has lost columns which are no longer excluded."""
        settings = msgspec.structs.replace(table.settings, exclude=(*exclude, *withheld))
        return envelope_decoder(config, table.name, settings, table)

    def read(record: Record) -> Message:
        if ours and (value := record.value()) and value.startswith(_WAL_MARKER):
            return _change(router.unwrap(value))
        decoder = envelopes
        if type(record) is StoredRecord and (withheld := excluded.withheld_from(record)):
            decoder = without(withheld)
        message: Message
        try:
            message = decoder.decode(record) or _nothing(record)
        except (BadMessage, Drift) as error:
            message = Unreadable(record, error, stream=table_stream(table.name))
        if exclude:
            message.record = excluded.Censored(record, exclude, schemas)
        return message

    return read


def censored(config: Config, table: Table, record: Record) -> Record:
    """A record of the table's topic, as it may be stored."""
    from tieout.capture.debezium import excluded

    return excluded.Censored(record, table.settings.exclude, _schemas(config))


def _schemas(config: Config) -> Callable[[int], str] | None:
    return shared_registry(config.registry.url).schema if config.registry else None


def envelope_decoder(config: Config, name: str, settings: Settings, table: Table | None = None) -> "EnvelopeDecoder":
    from tieout.capture.debezium import (
        envelopes,
        postgres,  # most pipelines have no use for these, or for Avro
    )

    types, copies, key = settings.types, {}, settings.key
    if table:
        key = table.key
        copies = {origin: table.target.column(copy).base for copy, origin in table.mapping.items()}
        if table.source.origin == "catalog":
            types = postgres.hinted_types(table.source.columns) | types
    hints = envelopes.Hints(name, key, types, copies, settings.exclude)
    return envelopes.EnvelopeDecoder(hints, _schemas(config))
