"""Checks that the client delivers each partition from where it was told to, and skips nothing.

While leaders change, a seek can be overtaken inside the client, which then carries on from a later offset and reports
no error. But compaction and transactions leave honest gaps too.
  A gap that a second reading shows again is one of those.
"""

from collections.abc import Mapping, Sequence

from tieout.model.messages import Partition, Record

_MOST_GAPS = 100_000


class Continuity:
    def __init__(self) -> None:
        self._next: dict[Partition, int] = {}
        self._started: dict[Partition, int] = {}
        self._gaps: set[tuple[Partition, int, int]] = set()
        self._sparse: set[Partition] = set()  # known to have honest gaps, too many to read each twice

    def restart(self, offsets: Mapping[Partition, int]) -> None:
        self._next, self._started = dict(offsets), dict(offsets)

    def holds(self, records: Sequence[Record]) -> bool:
        """Whether these follow the last ones. If not, they must be dropped and read again."""
        expected, sound = self._next, True
        for record in records:
            at, offset = (record.topic(), record.partition()), record.offset()
            if offset != expected.get(at) and not self._is_honest(at, offset):
                sound = False
            expected[at] = offset + 1
        return sound

    def _is_honest(self, at: Partition, offset: int) -> bool:
        wanted = self._next.get(at)
        if wanted is None or offset < wanted:
            return False
        if (at, wanted, offset) in self._gaps or (at in self._sparse and wanted != self._started[at]):
            self._sparse.add(at)
            return True
        if len(self._gaps) > _MOST_GAPS:
            self._gaps.clear()
        self._gaps.add((at, wanted, offset))
        return False
