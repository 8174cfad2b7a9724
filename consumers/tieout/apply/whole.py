"""A source transaction, which is applied whole or not at all."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from msgspec import Struct

from tieout.model.messages import Message, Record

# A transaction that is larger than either is written in parts of about this size.
PART_BYTES = 4_000_000
PART_ROWS = 20_000


class Whole(Struct, gc=False):
    """After a restart of the connector, and from the relay, it can be several transactions."""

    messages: list[Message]
    record: Any = None  # the one that ends it
    position: int = 0  # of its commit in the source's log, if that is known
    rows: int = 0
    # Of one that is too large for memory: reads the parts that come before `messages`, and the tables in those.
    earlier: Callable[[], Iterable[Sequence[Record]]] | None = None
    tables: Collection[str] = ()
    truncated: Collection[str] = ()
