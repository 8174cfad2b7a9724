"""Reads messages of format 2, and opens a pack into its changes. docs/architecture.md describes the format."""

import itertools
import re
from collections.abc import Iterator, Sequence
from uuid import UUID

import msgspec

from tieout.model.messages import NO_IMAGE, Change, Pack, Record, StoredRecord, image_writer, kafka_key

START = b'{"v":2,'
SEPARATOR = "\x1e"  # between the literals of plain packs, on their way to PostgreSQL
MOST_ROWS = 4096
_PLACES = [f"{place:04x}" for place in range(MOST_ROWS)]
_decode = msgspec.json.Decoder(Pack).decode
_uuids = msgspec.json.Decoder(list[UUID]).decode
_fields = re.compile(r'("[^"]*+(?:""[^"]*+)*+"|[^,]*+),').findall


def read(value: bytes) -> Pack | Change:
    pack = _decode(value)
    if pack.kind != "pack":
        known = (pack.table, (), pack.version, pack.event_id, NO_IMAGE, pack.at, pack.traceparent)
        return Change(1, pack.kind, *known, edit=pack.edit)
    if not 0 < len(pack.keys) == len(pack.rows) <= MOST_ROWS:
        raise ValueError(f"a pack needs one key for each row, and 1 to {MOST_ROWS} rows")
    pack.is_plain = not (
        (b"\\u00" in value and (b"\\u0000" in value or b"\\u001e" in value))
        or "" in pack.rows
        or None in pack.keys
        or None in itertools.chain.from_iterable(pack.keys)  # type: ignore[arg-type]
    )
    return pack


def event_ids(pack: Pack) -> Iterator[str]:
    return map(str(pack.event_id)[:32].__add__, itertools.islice(_PLACES, len(pack.rows)))


def values_of(literal: str) -> list[str | None]:
    """The text literals in a row literal, such as (1,"a b",) ."""
    if '"' not in literal:
        return [field or None for field in literal[1:-1].split(",")]
    return [
        (field[1:-1].replace('""', '"').replace("\\\\", "\\") if field[0] == '"' else field) if field else None
        for field in _fields(literal[1:-1] + ",")
    ]


def images_of(columns: Sequence[str], literals: Sequence[str | None]) -> Iterator[msgspec.Raw]:
    """A literal that does not fit the columns gives a JSON string, which no replica takes for an image."""
    write = image_writer(columns)
    for literal in literals:
        if not literal:
            yield NO_IMAGE
        elif len(values := values_of(literal)) == len(columns):
            yield msgspec.Raw(write(*values))
        else:
            yield msgspec.Raw(msgspec.json.encode(literal))


def changes_of(pack: Pack) -> list[Change]:
    table, at, parent, edit, record = pack.table, pack.at, pack.traceparent, pack.edit, pack.record
    ids = _uuids(msgspec.json.encode(list(event_ids(pack))))
    each = zip(pack.keys, itertools.count(pack.version), ids, images_of(pack.columns, pack.rows))
    changes = [
        Change(1, "change", table, key, version, id, image, at, parent, edit=edit, record=record, packed=True)  # type: ignore[arg-type]
        for key, version, id, image in each
    ]
    for change, key, literal in () if pack.is_plain else zip(changes, pack.keys, pack.rows, strict=True):
        if key is None or None in key:
            change.kind, change.key, change.raw = "uncaptured", (), NO_IMAGE
        elif literal == "":
            change.kind = "uncaptured"
    return changes


def own_record(change: Change) -> Record:
    """A record of format 1 that decodes to just this change, at the place of the pack that it came in, if any."""
    value = msgspec.json.encode(msgspec.structs.replace(change, record=None, packed=False))
    if (pack := change.record) is None:
        return StoredRecord("", None, value)
    headers = [("id", str(change.event_id).encode()), ("table", change.table.encode())]
    key = kafka_key(change.table, change.key).encode()
    return StoredRecord(pack.topic(), key, value, headers, pack.partition(), pack.offset())
