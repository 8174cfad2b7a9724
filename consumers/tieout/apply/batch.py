"""Messages that are applied in one transaction, sorted by what must be done with them."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from tieout.apply.images import Prepared
from tieout.kafka.records import decode
from tieout.model.errors import BadMessage
from tieout.model.messages import Change, Message, Partition, RawEvent, StoredRecord, Unreadable
from tieout.pipeline.direction import Direction
from tieout.store.progress import Step
from tieout.store.registry import Replica

IMAGE_GONE = (
    "This large row's image has been pruned from the changelog. Discard this, and run: tieout reconcile --repair"
)
_TOO_LARGE = "The row is too large to be captured. Discard this, and shrink the row or exclude its large column"
_is_moved = attrgetter("moved")


class Batch:
    def __init__(self, messages: Sequence[Message], starts: Mapping[Partition, int] | None = None) -> None:
        """`starts` is where each partition stood before these messages, if they come from Kafka."""
        self.messages = messages
        self.starts = starts
        self.changes: dict[str, list[Change]] = defaultdict(list)
        self.truncates: list[Change] = []
        self.events: list[RawEvent] = []
        self.markers: list[Change] = []
        self.unreadable: list[Unreadable] = []
        self.prepared: dict[str, Prepared] = {}
        self.pointers: list[Change] = []
        for message in messages:
            if type(message) is Change:
                if message.kind == "change":
                    self.changes[message.table].append(message)
                else:
                    self._sort_other(message)
            elif type(message) is RawEvent:
                self.events.append(message)
            elif type(message) is Unreadable:
                self.unreadable.append(message)
        self.steps = self._steps(starts) if starts is not None else []

    def _sort_other(self, message: Change) -> None:
        if message.kind == "marker":
            self.markers.append(message)
        elif message.kind == "truncate":
            self.truncates.append(message)
        elif message.kind == "oversize":
            self.pointers.append(message)
        else:
            self.unreadable.append(Unreadable(message.record, BadMessage(_TOO_LARGE), message.event_id, message.stream))

    def _steps(self, starts: Mapping[Partition, int]) -> list[Step]:
        last = {(message.record.topic(), message.record.partition()): message for message in self.messages}
        steps = {
            at: Step(*at, starts[at], message.record.offset() + 1, reached_at=getattr(message, "at", None))
            for at, message in last.items()
        }
        for marker in self.markers:
            step = steps[marker.record.topic(), marker.record.partition()]
            if marker.fence > step.fence:
                step.fence, step.fence_at, step.version = marker.fence, marker.at, marker.version
        for at, message in last.items():
            if isinstance(message, Change) and at[0].endswith(".changes") and message.version < 1 << 63:
                steps[at].version = max(steps[at].version, message.version)
        return list(steps.values())

    @property
    def tables(self) -> set[str]:
        unread = (one.stream.removeprefix("table ") for one in self.unreadable if one.stream.startswith("table "))
        return {*self.changes, *(truncate.table for truncate in self.truncates), *unread}

    @property
    def needed_alone(self) -> set[str]:
        """The tables in which it touches keys of other partitions: by a truncate, or by half of a key change."""
        rekeyed = {name for name, changes in self.changes.items() if any(map(_is_moved, changes))}
        return rekeyed | {truncate.table for truncate in self.truncates}

    @functools.cached_property
    def topics(self) -> set[str]:
        return {step.topic for step in self.steps} or {m.record.topic() for m in self.messages if m.record}

    def drop_other_topics(self, table: str, topic: str) -> None:
        """After a table's capture is exchanged, the old one's last changes still come. Their versions mean nothing."""
        if not (others := self.topics - {topic, ""}):
            return
        self.truncates = [t for t in self.truncates if t.table != table or t.record.topic() not in others]
        offered = self.changes.get(table, [])
        kept = [change for change in offered if change.record is None or change.record.topic() not in others]
        if len(kept) < len(offered):
            self.prepared.pop(table, None)
            self.changes[table] = kept
            if not kept:
                del self.changes[table]

    def ends(self) -> dict[Partition, int]:
        return {(step.topic, step.partition): step.end for step in self.steps}

    def prepare(self, direction: Direction, replicas: Mapping[str, Replica], *, in_order: bool = False) -> "Batch":
        """Do ahead of the transaction what needs none. A bad change is left for the transaction to find."""
        for name, changes in self.changes.items():
            if name in replicas and direction.writer_of(replicas[name]).can_prepare(changes):
                with contextlib.suppress(Exception):
                    self.prepared[name] = Prepared(replicas[name], changes, in_order=in_order)
        return self

    def before(self, message: Any) -> "Batch":
        place = next(place for place, other in enumerate(self.messages) if other.record is message.record)
        return Batch(self.messages[:place], self.starts)

    def parts(self, fetch: Callable[[Change], bytes | None]) -> Iterator["Batch"]:
        """This batch, cut after each message that was too large for Kafka, so that one at a time is in memory."""
        if not self.pointers:
            yield self
            return
        starts = dict(self.starts or {})
        pending: list[Message] = []
        for place, message in enumerate(self.messages, 1):
            is_pointer = isinstance(message, Change) and message.kind == "oversize"
            pending.append(_follow(message, fetch) if isinstance(message, Change) and is_pointer else message)
            if is_pointer or place == len(self.messages):
                part = Batch(pending, None if self.starts is None else dict(starts))
                yield part
                starts |= part.ends()
                pending = []


def _follow(pointer: Change, fetch: Callable[[Change], bytes | None]) -> Message:
    at, value = pointer.record, fetch(pointer)
    if value is None:
        return pointer
    return decode([StoredRecord(at.topic(), at.key(), value, at.headers(), at.partition(), at.offset())])[0]
