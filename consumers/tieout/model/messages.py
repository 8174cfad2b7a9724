"""What flows through a pipeline: records as Kafka holds them, and the messages decoded from them."""

import functools
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar
from uuid import UUID

import msgspec

from tieout.model.errors import forget_frames

P = TypeVar("P")
Headers = Sequence[tuple[str, Any]]
Partition = tuple[str, int]
Key = tuple[str, ...]  # a row's key, as PostgreSQL text literals

_HEADERS = ("id", "v", "kind", "aggregate", "type", "seq", "at", "traceparent", "route")
ORDERED = b"commits"  # the Kafka key of all that must stay in commit order
NO_IMAGE = msgspec.Raw(b"null")
_encode = msgspec.json.Encoder().encode
_image = msgspec.json.Decoder(dict[str, str | None] | None)


class Record(Protocol):
    """Raw key, value, headers and position. Kafka's own message objects fit, so the hot path copies nothing."""

    def key(self) -> bytes | None: ...
    def value(self) -> bytes | None: ...
    def headers(self) -> Headers | None: ...
    def topic(self) -> str: ...
    def partition(self) -> int: ...
    def offset(self) -> int: ...


class HeldAs(NamedTuple):
    """How a record was held. All is false for one that was not."""

    id: int = 0  # its place among the held messages
    is_owed: bool = False  # to a handler: it was held for one, and not merely behind a halt
    was_ordered: bool = False  # later messages of its key waited for it


NOT_HELD = HeldAs()


def held_as(record: object) -> HeldAs:
    return getattr(record, "held", NOT_HELD)  # Kafka's own records cannot be given the attribute


class StoredRecord:
    """A record that was read from a table and not from Kafka."""

    def __init__(
        self,
        topic: str,
        key: bytes | None,
        value: bytes | None,
        headers: Headers | None = None,
        partition: int = -1,
        offset: int = -1,
        held: HeldAs = NOT_HELD,
    ) -> None:
        self._topic, self._key, self._value, self._headers = topic, key, value, headers
        self._partition, self._offset, self.held = partition, offset, held

    def key(self) -> bytes | None:
        return self._key

    def value(self) -> bytes | None:
        return self._value

    def headers(self) -> Headers | None:
        return self._headers

    def topic(self) -> str:
        return self._topic

    def partition(self) -> int:
        return self._partition

    def offset(self) -> int:
        return self._offset


def event_record(
    topic: str, key: str, payload: bytes | None, headers: Sequence[str | None], flaw: str | None = None
) -> StoredRecord:
    """As the connector makes it. `headers` are the values of `_HEADERS`. Only the relay can find a `flaw`."""
    return StoredRecord(
        topic,
        key.encode(),
        payload,
        [
            *zip(_HEADERS, [(h or "").encode() for h in headers], strict=True),
            *([("flaw", flaw.encode())] if flaw else ()),
        ],
    )


def position(topic: str, partition: int, offset: int) -> str:
    return f"{topic}[{partition}]@{offset}" if offset >= 0 else "read from the source"


class Event(msgspec.Struct, Generic[P]):
    """A business fact from the outbox. `Event[Model]` as a handler's annotation gives a typed payload."""

    event_id: UUID
    aggregate: str
    key: str
    type: str
    payload: P
    at: datetime  # when the source wrote it, by the source's clock


class Command(msgspec.Struct, Generic[P]):
    """A request to one receiver. What its handler returns is the reply."""

    command_id: UUID
    receiver: str
    key: str
    type: str
    payload: P
    at: datetime


class Reply(msgspec.Struct, Generic[P]):
    """What became of a command. It has a `refusal`, or else what the handler returned as its `payload`."""

    command_id: UUID
    receiver: str
    key: str
    type: str
    payload: P | None
    refusal: str | None


class Call(msgspec.Struct, Generic[P]):
    """What a sink is given. Every attempt at one call has the same `idempotency_key`."""

    idempotency_key: str
    key: str
    payload: P
    attempt: int


class Route(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What commands and replies have that events do not."""

    reply_to: str | None = None  # a pipeline; by default, the one whose topic has the command
    correlation: str | None = None  # the same for every attempt at one step of a process
    timeout: float | None = None
    command: UUID | None = None  # what a reply answers
    outcome: Literal["done", "refused", "timeout", "retry", "cancel", "abandon"] = "done"  # the last four: to ourselves


# The first word of a stream's name, by its messages' kind. A call is what a sink failed on.
STREAMS = {"event": "aggregate", "command": "receiver", "reply": "replies", "call": "sink"}


class Commit(NamedTuple):
    """When a transaction of the source committed."""

    after: int  # it is the first commit past this position in the source's log
    millis: int  # by the source's clock


class RawEvent(msgspec.Struct, gc=False):
    """An event, a command or a reply, whose payload is still bytes: only its handler says what type it has."""

    event_id: UUID
    aggregate: str
    key: str
    type: str
    payload: bytes
    at: datetime
    traceparent: str | None
    record: Any
    flaw: str | None = None  # why no handler can be given it
    kind: str = "event"
    route: Route = Route()
    commit: Commit | None = None  # of its transaction, where the replica must have that first

    @property
    def stream(self) -> str:
        return f"{STREAMS[self.kind]} {self.aggregate}"

    @property
    def ordering_key(self) -> str:
        return self.key


class Edit(msgspec.Struct, gc=False):
    """Who changed which columns of a table that both sides write. A new row has changed its key."""

    user: str | None = None
    changed: tuple[str, ...] = ()
    induced: bool = False  # a write from the other side caused it
    update: bool = False  # if the change is a delete all the same, the row may only have moved


class Origin(msgspec.Struct, gc=False):
    """What tells one binlog from the next."""

    server: int
    sent: int  # by the connector's clock, in milliseconds


class Change(msgspec.Struct, gc=False, omit_defaults=True, rename={"event_id": "id", "raw": "image"}):
    """This key now looks like this image, or is gone.

    It has the shape of a message on the changes topic, so that one call decodes it. The other kinds of message on
    that topic use the fields that they need.
    """

    v: Literal[1]
    kind: Literal["change", "truncate", "oversize", "uncaptured", "marker", "commit"]
    table: str = ""
    key: tuple[str, ...] = ()  # PostgreSQL text literals
    version: int = 0
    event_id: UUID | None = None  # none for a row that was read from the table itself, by a load or a repair
    raw: msgspec.Raw = NO_IMAGE
    at: datetime | None = None
    traceparent: str | None = None
    fence: int = 0
    snapshot: bool = False  # read by a connector's snapshot: its offset places it, and its position does not
    partial: bool = False  # a column that the image lacks is unchanged
    edit: Edit | None = None
    record: Any = None
    origin: Origin | None = None  # only a change from a binlog has one
    moved: bool = False  # it is the delete or the create of a key change, and the other has the same position
    position: int = 0  # of a commit, in the source's log
    packed: bool = False  # its record is a pack, which has other changes too

    @property
    def image(self) -> dict[str, str | None] | None:
        """The row as PostgreSQL text literals by column, or None if it was deleted."""
        return _image.decode(self.raw)

    @property
    def stream(self) -> str:
        return table_stream(self.table)

    @property
    def ordering_key(self) -> str:
        return key_text(self.key)


class Pack(msgspec.Struct, gc=False, rename={"event_id": "id"}):
    """Changes that one statement made to one table. `model/packs.py` opens it."""

    v: Literal[2]
    kind: Literal["pack", "truncate", "oversize", "uncaptured"]
    table: str
    version: int  # of its first row. Each next row's is one higher
    event_id: UUID  # of its first row. Each row's ends with its place
    at: datetime
    columns: tuple[str, ...] = ()
    keys: list[tuple[str | None, ...] | None] = []
    rows: list[str | None] = []  # row literals. None is a delete, and an empty one was too large
    traceparent: str | None = None
    edit: Edit | None = None
    record: Any = None
    is_plain: bool = False  # no row needs a closer look

    @property
    def stream(self) -> str:
        return table_stream(self.table)

    @property
    def ordering_key(self) -> str:
        return key_text([part or "" for part in self.keys[0] or ()]) if self.keys else ""


class Unreadable(msgspec.Struct):
    """A record that could not be decoded."""

    record: Any
    error: Exception
    event_id: UUID | None = None
    stream: str = "unreadable"
    ordering_key: str = ""
    traceparent: None = None

    def __post_init__(self) -> None:
        forget_frames(self.error)


Message = RawEvent | Change | Pack | Unreadable


@functools.lru_cache(maxsize=1024)
def image_type(names: tuple[str, ...]) -> Any:
    """Holds these columns of an image, for far less than a dict does. A name with a quote in it is a ValueError."""
    fields = {f"_{number}": name for number, name in enumerate(names)}
    return msgspec.defstruct("Image", [(field, str | None) for field in fields], rename=fields, gc=False)


def image_writer(names: Sequence[str]) -> Callable[..., bytes]:
    """Makes an image of one value for each name."""
    try:
        row = image_type(tuple(names))
    except ValueError:
        return lambda *values: _encode(dict(zip(names, values, strict=True)))
    return lambda *values: _encode(row(*values))


def log_version(position: int, offset: int, millis: int) -> int:
    """The version of a change from a database's log: its position there, then its Kafka offset to break ties.

    Its source time rides in the lowest bits, where it orders nothing, to show up a log whose positions start again.
    """
    return position << 112 | offset << 48 | millis & (1 << 48) - 1


def log_position(version: int) -> int:
    return version >> 112


def split_log_version(version: int) -> tuple[int, int, int]:
    return version >> 112, version >> 48 & (1 << 64) - 1, version & (1 << 48) - 1


def table_stream(table: str) -> str:
    return f"table {table}"


def aggregate_stream(aggregate: str) -> str:
    return f"aggregate {aggregate}"


def kafka_key(table: str, key: Sequence[str]) -> str:
    return f"{table}:{msgspec.json.encode(key).decode()}"


def key_text(key: Sequence[str]) -> str:
    """A key as people type it: the value itself, or a JSON array for a key of several columns."""
    return key[0] if len(key) == 1 else msgspec.json.encode(key).decode()
