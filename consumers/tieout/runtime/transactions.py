"""Gathers the records of one partition of the changes topic into whole transactions.

After a restart the connector sends again from anywhere earlier, even while it is half way through a transaction. So
only a commit record, or a marker, that has not been seen before shows that nothing is half sent.
"""

import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence

from tieout.apply.whole import PART_BYTES, PART_ROWS, Whole
from tieout.model.errors import Outage
from tieout.model.messages import ORDERED, Change, Message, Pack, Record
from tieout.store.held import raw_columns, stored_record
from tieout.store.progress import Progress


class _Spool:
    """The earlier parts of a large transaction, in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lasts as long as this object)
        weakref.finalize(self, self._file.close)
        self._sizes: list[int] = []
        self.tables: set[str] = set()
        self.truncated: set[str] = set()

    def add(self, messages: Sequence[Message]) -> None:
        part = pickle.dumps([raw_columns(message.record) for message in messages])
        if self._file.write(part) < len(part):
            raise OSError("the disk is full")
        self._sizes.append(len(part))
        changes = [message for message in messages if isinstance(message, Change | Pack) and message.table]
        self.tables.update(change.table for change in changes)
        self.truncated.update(change.table for change in changes if change.kind == "truncate")

    def read(self) -> Iterator[list[Record]]:
        self._file.seek(0)
        for size in self._sizes:
            yield list(map(stored_record, pickle.loads(self._file.read(size))))


class Gatherer:
    def __init__(self, start: Progress) -> None:
        self._position, self._fence = start.position, start.fence  # the highest seen
        self._messages: list[Message] = []
        self._rows = self._part_rows = self._part_bytes = 0
        self._spool: _Spool | None = None

    def add(self, message: Message) -> Message | Whole | None:
        """Returns what can now be applied."""
        record = message.record
        if type(message) is Change:
            if message.kind == "commit":
                if message.position > self._position:
                    self._position = message.position
                    return self._close(record, message.position)
                return None if self._messages else Whole([], record)
            if message.kind == "marker" and message.fence > self._fence:
                self._fence = message.fence
                self._messages.append(message)
                return self._close(record, 0)
        if not (self._messages or record.key() == ORDERED):
            return message
        if self._part_bytes > PART_BYTES or self._part_rows > PART_ROWS:
            self._put_aside()
        rows = len(message.rows) if type(message) is Pack else 1
        self._messages.append(message)
        self._rows += rows
        self._part_rows += rows
        self._part_bytes += len(record.value() or b"")
        return None

    def _put_aside(self) -> None:
        try:
            self._spool = self._spool or _Spool()
            self._spool.add(self._messages)
        except OSError as error:
            raise Outage(
                f"A large transaction cannot be put aside in {tempfile.gettempdir()}: {error.strerror or error}. "
                "Make room there, or set TMPDIR."
            ) from None
        self._messages, self._part_rows, self._part_bytes = [], 0, 0

    def _close(self, record: Record, position: int) -> Whole:
        whole = Whole(self._messages, record, position, self._rows)
        if spool := self._spool:
            whole.earlier, whole.tables, whole.truncated = spool.read, spool.tables, spool.truncated
        self._messages, self._spool = [], None
        self._rows = self._part_rows = self._part_bytes = 0
        return whole
