"""Decides which of the messages that have been read may be applied yet.

A change waits for the end of its transaction. An event waits until the replica has the transaction that emitted it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence

from tieout.apply.batch import Item
from tieout.apply.whole import PART_BYTES, PART_ROWS, Whole
from tieout.config import Config
from tieout.model.messages import Change, Message, Pack, Partition, RawEvent
from tieout.runtime.transactions import Gatherer
from tieout.store.progress import Progress

_MOST_WAITING = 5_000
# A fence that began this long after a commit follows it in the log. That frees an event whose position means nothing
# any more, as after a restore of the source.
_FENCE_MILLIS = 10_000


class Intake:
    def __init__(
        self, config: Config, rows: Sequence[Progress], ends: Callable[[], dict[Partition, int]] = dict
    ) -> None:
        """`rows` are the target's progress, and `ends` gives the end offsets of the changes topic."""
        self._changes, self._events, self._ends = config.changes_topic, config.events_topic, ends
        self._gatherers = {row.partition: Gatherer(row) for row in rows if row.topic == self._changes}
        self._ready: deque[Item] = deque()
        self._waiting: dict[Partition, deque[Item]] = defaultdict(deque)
        self._waiting_bytes: dict[Partition, int] = defaultdict(int)
        self._position, self._fence_millis = 0, 0.0  # where the replica stands, once all that is ready is applied
        # Changes from before an upgrade or from `consistency = "key"` are in other partitions, and must go first.
        self._backlog: dict[Partition, int] | None = None if len(self._gatherers) > 1 else {}
        self._ordered: Partition | None = None  # the one that waits for them
        self.learn(rows)

    def __bool__(self) -> bool:
        return bool(self._ready)

    @property
    def is_waiting(self) -> bool:
        """For something that another consumer may bring about, which `learn` must then be told of."""
        return bool(self._waiting)

    @property
    def crowded(self) -> set[Partition]:
        """The partitions that should not be read for now."""
        sizes = self._waiting_bytes
        return {at for at, line in self._waiting.items() if len(line) > _MOST_WAITING or sizes[at] > PART_BYTES}

    def add(self, messages: Iterable[Message]) -> None:
        for message in messages:
            topic = message.record.topic()
            if topic == self._changes:
                if item := self._gatherers[message.record.partition()].add(message):
                    self._offer(item, topic)
            elif topic == self._events:
                self._offer(message, topic)
            else:
                self._ready.append(message)
        self._release()

    def learn(self, rows: Sequence[Progress]) -> None:
        if changes := [row for row in rows if row.topic == self._changes]:
            self._position = max(self._position, *(row.position for row in changes))
            self._fence_millis = min(row.fence_at.timestamp() * 1000 if row.fence_at else 0 for row in changes)
        if self._backlog:
            reached = {(row.topic, row.partition): row.next_offset for row in changes}
            self._backlog = {at: end for at, end in self._backlog.items() if reached.get(at, end) < end}
        self._release()

    def _offer(self, item: Item, topic: str) -> None:
        at = (topic, item.record.partition())
        if at in self._waiting or not self._admit(item, at):
            self._waiting[at].append(item)
            self._waiting_bytes[at] += _size(item)

    def _admit(self, item: Item, at: Partition) -> bool:
        if type(item) is RawEvent and (commit := item.commit):
            if self._position <= commit.after and self._fence_millis < commit.millis + _FENCE_MILLIS:
                return False
        elif type(item) is Whole:
            if self._backlog is None and item.rows:
                self._backlog = {other: end for other, end in self._ends().items() if other != at}
                self._ordered = at
            if self._backlog and at == self._ordered:
                return False
            self._position = max(self._position, item.position)
        self._ready.append(item)
        return True

    def _release(self) -> None:
        for at in sorted(self._waiting):  # the changes come before the events
            line = self._waiting[at]
            while line and self._admit(line[0], at):
                line.popleft()
            if not line:
                del self._waiting[at], self._waiting_bytes[at]

    def take(self, most_handled: float, handled_tables: Collection[str]) -> tuple[list[Item], int]:
        """As many as the handlers can do in good time, and how many calls that takes. A transaction is never split."""
        items, rows, handled = list[Item](), 0, 0
        while self._ready and handled < most_handled and rows < PART_ROWS:
            items.append(item := self._ready.popleft())
            rows += item.rows if type(item) is Whole else len(item.rows) if type(item) is Pack else 1
            if type(item) is RawEvent:
                handled += 1
            elif handled_tables:
                handled += _calls(item, handled_tables)
        return items, handled


def _size(item: Item) -> int:
    if isinstance(item, Whole):
        return sum(map(_size, item.messages)) + PART_BYTES * bool(item.earlier)
    return len(item.record.value() or b"")


def _calls(item: Item, tables: Collection[str]) -> int:
    if isinstance(item, Whole):
        return item.rows if item.earlier else sum(_calls(message, tables) for message in item.messages)
    if isinstance(item, Change | Pack) and item.table in tables:
        return len(item.rows) if isinstance(item, Pack) else 1
    return 0
