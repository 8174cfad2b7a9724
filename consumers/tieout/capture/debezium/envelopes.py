"""Debezium's change envelopes, as changes."""

from datetime import UTC, datetime
from functools import partial
from hashlib import sha256
from typing import Any
from uuid import UUID

import msgspec

from tieout.capture.debezium.formats import Reader, Schemas
from tieout.capture.debezium.logical import Schema
from tieout.capture.debezium.positions import BINLOGS, POSITIONS, UNORDERED, SourceBlock
from tieout.capture.debezium.rows import MALFORMED, UNCHANGED, Columns, Described, Hints, Row, Undescribed
from tieout.kafka import avro
from tieout.model.errors import BadMessage, Drift
from tieout.model.messages import NO_IMAGE, Change, Origin, Record, log_version

__all__ = ["Description", "EnvelopeDecoder", "Hints"]

_encode = msgspec.json.Encoder().encode
_uuid = msgspec.msgpack.Decoder(UUID).decode  # given 16 bytes with their header, several times faster than UUID()
_MILLIS = (1 << 48) - 1
_BACKSLASH = ord("\\")
_WITH_IMAGE = ("c", "u", "r")
_OTHER_KEY = {"c": "__debezium.oldkey", "d": "__debezium.newkey"}  # the headers of a key change's two halves


class Description(msgspec.Struct, frozen=True):
    columns: tuple[tuple[str, str | None], ...]  # name and PostgreSQL type, which a message with no schema may not give
    key: tuple[str, ...]


class _Heartbeat(msgspec.Struct, forbid_unknown_fields=True):
    ts_ms: int


def _value_layout(hints: Hints, schema: Schema | None) -> tuple[Any, Columns]:
    columns: Columns = Undescribed(hints, hints.exclude)
    if schema and (after := schema.child("after")):
        source = schema.child("source")
        connector = ((source and source.name) or "").removeprefix("io.debezium.connector.").partition(".")[0]
        columns = Described(hints, after, connector, hints.exclude)
    fields = {"op": str, "source": SourceBlock, "after": columns.type, "ts_ms": int}  # `before` is skipped unread
    optional = [(name, type | None, None) for name, type in fields.items()]
    return msgspec.defstruct("Envelope", optional, gc=False), columns


def _key_layout(hints: Hints, connector: str, schema: Schema | None) -> tuple[Any, Columns]:
    columns = Described(hints, schema, connector, ()) if schema else Undescribed(hints, ())
    return columns.type, columns


class EnvelopeDecoder:
    """Decodes one table's topic. It raises only BadMessage, Drift and, when the registry is away, Outage."""

    def __init__(self, hints: Hints, schemas: Schemas | None) -> None:
        self._hints, self._table, self._order = hints, hints.table, list(hints.key)
        self._values = Reader(partial(_value_layout, hints), schemas, avro.VALUE_HEADER)
        self._heartbeats = Reader(lambda _: (_Heartbeat, Undescribed(hints, ())), schemas, avro.VALUE_HEADER)
        self._keys = {name: Reader(partial(_key_layout, hints, name), schemas, avro.KEY_HEADER) for name in POSITIONS}
        self._last_time = (0, datetime.fromtimestamp(0, UTC))

    def decode(self, record: Record) -> Change | None:
        """None for a record that carries no change: a tombstone, a heartbeat or a logical message."""
        try:
            envelope, columns = self._open(record)
            return None if envelope is None else self._change(record, envelope, columns)
        except MALFORMED as error:
            raise self._malformed(error) from None

    def describe(self, record: Record) -> Description | None:
        """None for a record that does not show both the columns and the key."""
        try:
            envelope, columns = self._open(record)
            if envelope is None or envelope.op == "t" or not (types := columns.types(envelope.after)):
                return None
            key, _ = self._key(record, envelope.source.connector)
            return Description(tuple(types.items()), self._key_names(key))
        except MALFORMED as error:
            raise self._malformed(error) from None

    def _malformed(self, error: Exception) -> BadMessage:
        return BadMessage(f"Not a Debezium change to {self._table}: {str(error)[:300]}. Edit or discard the record.")

    def _open(self, record: Record) -> tuple[Any, Any]:
        value = record.value()
        if value is None:
            return None, None
        envelope, columns = self._values.read(value, record)
        if envelope is None or envelope.op == "m":
            return None, None
        if envelope.op is None or envelope.source is None:
            try:
                self._heartbeats.read(value, record)
            except msgspec.ValidationError:
                raise ValueError(
                    "it has no `op` or no `source`, as after the ExtractNewRecordState transform"
                ) from None
            return None, None
        if envelope.source.connector not in POSITIONS:
            raise ValueError(f"its connector is not one of {', '.join(POSITIONS)}")
        return envelope, columns

    def _change(self, record: Record, envelope: Any, columns: Columns) -> Change:
        op, source = envelope.op, envelope.source
        snapshot, millis, connector = op == "r", source.ts_ms, source.connector
        position = POSITIONS[connector](source, snapshot)
        if position is None and not snapshot:
            raise ValueError("its `source` has no position in the log")

        key = () if op == "t" else self._key_literals(record, connector)
        raw, incomplete, moved = NO_IMAGE, False, False
        if connector == "postgresql" and op in _OTHER_KEY and (headers := record.headers()):
            moved = any(name == _OTHER_KEY[op] for name, _ in headers)
        if op in _WITH_IMAGE:
            if envelope.after is None:
                raise ValueError("it has no `after`")
            row = columns.literals(envelope.after)
            # PostgreSQL logs all of an inserted row. The create that is half of a key change is an update to it.
            may_omit = op == "u" or moved or (op == "c" and connector != "postgresql")
            if may_omit and not UNCHANGED.isdisjoint(row.values()):
                row, incomplete = {name: value for name, value in row.items() if value not in UNCHANGED}, True
            image = _encode(row)
            if _BACKSLASH in image:
                self._refuse_nul(row)
            raw = msgspec.Raw(image)
        elif op != "d" and op != "t":
            raise ValueError("its `op` is not known")

        # The envelope's own time differs when a change is sent again, but it alone tells one snapshot from the next.
        identity = _encode((self._table, op, position, source.row, millis, snapshot and envelope.ts_ms, key, raw))
        last_millis, at = self._last_time
        if millis != last_millis:
            at = datetime.fromtimestamp(millis / 1000, UTC)
            self._last_time = millis, at
        offset = record.offset()
        if position and connector in UNORDERED:
            position |= UNORDERED[connector]
        return Change(
            1,
            "truncate" if op == "t" else "change",
            self._table,
            key,
            log_version(position or 0, offset if offset > 0 else 0, millis),
            _uuid(b"\xc4\x10" + sha256(identity).digest()[:16]),
            raw,
            at,
            snapshot=snapshot,
            partial=incomplete,
            origin=Origin(source.server_id or 0, (envelope.ts_ms or millis) & _MILLIS)
            if connector in BINLOGS
            else None,
            moved=moved,
        )

    def _key(self, record: Record, connector: str) -> tuple[Row, Columns]:
        data = record.key()
        try:
            if data and (found := self._keys[connector].read(data, record))[0]:
                return found
        except msgspec.DecodeError as error:
            raise ValueError(f"its key is not a row as key.converter writes it in JSON or Avro ({error})") from None
        raise Drift(
            f"The records of {self._table} have no key. Give the table a primary key, or set message.key.columns "
            "on the connector."
        )

    def _key_names(self, key: Row) -> tuple[str, ...]:
        """Under any key but Kafka's, a row's changes could be in several partitions, and its delete not name it."""
        wanted = self._hints.key
        if wanted and key.keys() != set(wanted):
            raise Drift(
                f"The records of {self._table} have the key ({', '.join(key)[:300]}), not ({', '.join(wanted)}). "
                "Mend `key`, or set message.key.columns on the connector."
            )
        return wanted or tuple(key)

    def _key_literals(self, record: Record, connector: str) -> tuple[str, ...]:
        key, columns = self._key(record, connector)
        columns.literals(key)
        ordered = not self._order or [*key] == self._order
        values = (*key.values(),) if ordered else tuple(key[name] for name in self._key_names(key))
        for value in values:
            if value is None or value in UNCHANGED or "\0" in value:
                raise ValueError("a column of its key is NULL, is missing or holds a NUL")
        return values

    def _refuse_nul(self, row: Row) -> None:
        for name, value in row.items():
            if "\0" in name or (value and "\0" in value):
                problem = ValueError("it holds a NUL, which PostgreSQL's text cannot. Remove that in the source")
                raise self._hints.blame(name.replace("\0", ""), problem)
