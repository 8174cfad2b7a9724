"""Messages that are applied in one transaction, sorted by what must be done with them."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from tieout.apply.images import Prepared
from tieout.apply.packed import Packed
from tieout.apply.whole import Whole
from tieout.kafka.records import decode, opened
from tieout.model.messages import Change, Message, Pack, Partition, RawEvent, StoredRecord, Unreadable
from tieout.pipeline.direction import Direction
from tieout.store import receipts
from tieout.store.progress import Step
from tieout.store.registry import Replica

Item = Message | Whole
Fetch = Callable[[Change], bytes | None]  # reads a message that was too large for Kafka

_is_moved = attrgetter("moved")


class Batch:
    def __init__(self, items: Sequence[Item], starts: Mapping[Partition, int] | None = None) -> None:
        """`starts` is where each partition stood before these items, if they come from Kafka."""
        self.items = items
        self.starts = starts
        self.messages: list[Message] = []
        self.large: list[Whole] = []  # transactions that are not all in `messages`
        self.changes: dict[str, list[Change]] = defaultdict(list)
        self.packs: dict[str, list[Pack]] = defaultdict(list)  # of the tables that have nothing but plain packs
        self.truncates: list[Change] = []
        self.events: list[RawEvent] = []
        self.markers: list[Change] = []
        self.unreadable: list[Unreadable] = []
        self.uncaptured: list[Change] = []
        self.pointers: list[Change] = []
        self.prepared: dict[str, Prepared] = {}
        self.packed: dict[str, Packed] = {}
        for item in items:
            if isinstance(item, Whole):
                self.messages += item.messages
                self.large += [item] * bool(item.earlier)
            else:
                self.messages.append(item)
        self._sort(self.messages)
        self.receipts = [pack for its in self.packs.values() for pack in its if len(pack.rows) >= receipts.FEWEST_ROWS]
        self.steps = self._steps(starts) if starts is not None else []
        for name, packs in list(self.packs.items()):
            if name in self.changes or not all(pack.is_plain for pack in packs):
                self.open(name)

    def _sort(self, messages: Iterable[Message]) -> None:
        others = {
            "marker": self.markers,
            "truncate": self.truncates,
            "oversize": self.pointers,
            "uncaptured": self.uncaptured,
        }
        for message in messages:
            if type(message) is Change:
                if message.kind == "change":
                    self.changes[message.table].append(message)
                elif message.kind in others:
                    others[message.kind].append(message)
            elif type(message) is Pack:
                self.packs[message.table].append(message)
            elif type(message) is RawEvent:
                self.events.append(message)
            elif type(message) is Unreadable:
                self.unreadable.append(message)

    def open(self, table: str) -> None:
        """Put the changes of a table's packs in their place."""
        self.packed.pop(table, None)
        contents = {id(pack): opened(pack) for pack in self.packs.pop(table)}
        self.messages = [one for message in self.messages for one in contents.get(id(message), (message,))]
        self.changes.pop(table, None)
        self._sort(one for its in contents.values() for one in its if type(one) is not Change or one.kind != "change")
        self._sort(one for one in self.messages if type(one) is Change and one.kind == "change" and one.table == table)

    def _steps(self, starts: Mapping[Partition, int]) -> list[Step]:
        ends = {(item.record.topic(), item.record.partition()): item for item in self.items}
        steps = {at: Step(*at, starts[at], item.record.offset() + 1) for at, item in ends.items()}
        for marker in self.markers:
            step = steps[marker.record.topic(), marker.record.partition()]
            if marker.fence > step.fence:
                step.fence, step.fence_at, step.version = marker.fence, marker.at, marker.version
        for at, last in {(one.record.topic(), one.record.partition()): one for one in self.messages}.items():
            steps[at].reached_at = getattr(last, "at", None)
            if isinstance(last, Change | Pack) and at[0].endswith(".changes") and last.version < 1 << 63:
                steps[at].version = max(steps[at].version, last.version)
        for item in self.items:
            if type(item) is Whole and item.position:
                steps[item.record.topic(), item.record.partition()].position = item.position
        return list(steps.values())

    @property
    def tables(self) -> set[str]:
        unread = (one.stream.removeprefix("table ") for one in self.unreadable if one.stream.startswith("table "))
        others = (one.table for one in (*self.truncates, *self.uncaptured, *self.pointers))
        names = {*self.changes, *self.packs, *others, *unread, *(name for one in self.large for name in one.tables)}
        return {name for name in names if "\0" not in name}

    @property
    def needed_alone(self) -> set[str]:
        """The tables in which it touches keys of other partitions: by a truncate, or by half of a key change."""
        rekeyed = {name for name, changes in self.changes.items() if any(map(_is_moved, changes))}
        return rekeyed.union((truncate.table for truncate in self.truncates), *(one.truncated for one in self.large))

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
        if self.has_parts:
            return self
        self.prepare_packs(direction, replicas)
        for name, changes in self.changes.items():
            if name in replicas and direction.writer_of(replicas[name]).can_prepare(changes):
                with contextlib.suppress(Exception):
                    self.prepared[name] = Prepared(replicas[name], changes, in_order=in_order)
        return self

    def prepare_packs(self, direction: Direction, replicas: Mapping[str, Replica]) -> None:
        """Afterwards, each table's packs are either in `packed` or opened."""
        for name, packs in list(self.packs.items()):
            replica, known = replicas.get(name), self.packed.get(name)
            if replica and known and known.revision == replica.revision:
                continue
            if replica and (packed := direction.writer_of(replica).prepare_packs(replica, packs)):
                self.packed[name] = packed
            else:
                self.open(name)

    def before(self, message: Message) -> "Batch":
        """The items in front of the one that has this message."""
        at, offset = (message.record.topic(), message.record.partition()), message.record.offset()
        records = enumerate(item.record for item in self.items)
        place = next(n for n, one in records if (one.topic(), one.partition()) == at and one.offset() >= offset)
        return Batch(self.items[:place], self.starts)

    @property
    def has_parts(self) -> bool:
        return bool(self.large or self.pointers)

    def parts(self, fetch: Fetch) -> Iterator["Batch"]:
        """All its messages, in batches that fit in memory. Each message that was too large for Kafka ends one."""
        for messages in self._pages():
            pending: list[Message] = []
            for message in messages:
                if type(message) is Change and message.kind == "oversize":
                    yield Batch([*pending, _follow(message, fetch)])
                    pending = []
                else:
                    pending.append(message)
            if pending:
                yield Batch(pending)

    def _pages(self) -> Iterator[list[Message]]:
        page: list[Message] = []
        for item in self.items:
            if isinstance(item, Whole) and item.earlier:
                yield page
                yield from map(decode, item.earlier())
                page = []
            page += item.messages if isinstance(item, Whole) else [item]
        yield page


def _follow(pointer: Change, fetch: Fetch) -> Message:
    at, value = pointer.record, fetch(pointer)
    if value is None:
        return pointer
    return decode([StoredRecord(at.topic(), at.key(), value, at.headers(), at.partition(), at.offset())])[0]
