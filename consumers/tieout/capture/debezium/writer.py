"""Writes changes that come from a database's log, whose positions can start again and whose images can be partial."""

import operator
from collections.abc import Sequence

from tieout.apply.failures import dead_letter
from tieout.apply.images import Prepared
from tieout.apply.transaction import HALTED
from tieout.apply.writer import BEGAN_ANEW, ReplicaWriter
from tieout.capture.debezium import key_spellings, ordering, unchanged
from tieout.model.errors import BadMessage
from tieout.model.messages import Change, split_log_version
from tieout.store import registry
from tieout.store.ledger import Entry

_INCOMPLETE = "It leaves a large value unchanged, and waits for the message or the load that has that value"
_NO_BASE = (
    "It leaves a large value unchanged, no earlier image has that value, and there is no source to read it from. "
    "Edit this, or have the connector take a snapshot of the row"
)


class LogWriter(ReplicaWriter):
    _anew: Sequence[Change] = ()  # the changes of this write that are from a log which began anew

    @classmethod
    def can_prepare(cls, changes: list[Change]) -> bool:
        return not ordering.needs_ledger(changes)

    def truncate(self, truncate: Change) -> None:
        if self.stream in self.tx.halts or self._truncates_anew(truncate):
            self._halt_anew([truncate])
        else:
            super().truncate(truncate)

    def _before_write(self, changes: list[Change], prepared: Prepared | None) -> tuple[list[Change], Prepared | None]:
        if self.tx.mode == "repair" or not (changes and changes[0].event_id):  # such a row has no place in the log
            return changes, prepared
        floor = self.tx.floors[self.replica.name]
        if (sound := ordering.before_anew(changes, floor)) < len(changes):
            changes, self._anew = changes[:sound], changes[sound:]
        if ordering.needs_ledger(changes):
            changes, prepared = self._resolve(changes, floor), None
        return self._break_ties(changes, prepared) if self.replica.ledger.loose and changes else (changes, prepared)

    def _after_write(self, stale: list[tuple[Change, Entry]]) -> None:
        self._halt_anew([change for change, entry in stale if ordering.began_anew(change, entry[0] or 0)])
        self._halt_anew(list(self._anew))

    def _truncates_anew(self, truncate: Change) -> bool:
        """Whether its position is below that of a truncate or a row that is older."""
        if truncate.origin:
            return False
        if truncate.version <= (floor := self.tx.floors[self.replica.name]):
            return ordering.defies_truncate(truncate, floor)
        return self.replica.ledger.outlasts(self.tx.db, truncate.version, split_log_version(truncate.version)[2])

    def _halt_anew(self, changes: list[Change]) -> None:
        if changes:
            self.tx.halt(self.stream, BEGAN_ANEW)
            self.tx.hold(changes, "halted", HALTED)

    def _break_ties(self, changes: list[Change], prepared: Prepared | None) -> tuple[list[Change], Prepared | None]:
        left: list[Change] = []
        self._isolate(changes, lambda part: left.extend(key_spellings.break_ties(self.tx.db, self.replica, part)))
        same = len(left) == len(changes) and all(map(operator.is_, left, changes))
        return left, prepared if same else None

    def _resolve(self, changes: list[Change], floor: int) -> list[Change]:
        waiting: list[Change] = []
        fetch = unchanged.reader(self.direction, self.tx.db, self.replica.spec)
        readable = self._isolate(
            changes, lambda part: waiting.extend(ordering.resolve(self.tx.db, self.replica, floor, part, fetch))
        )
        self.tx.hold(waiting, "blocked", _INCOMPLETE)
        dropped = set(map(id, waiting))
        # With no earlier image, a partial one can update a row, but inserting it would invent NULLs.
        if partial := [change for change in readable if change.partial and id(change) not in dropped]:
            lacking = self.projection.lacks(self.tx.db, [change.key for change in partial])
            versions = self.replica.ledger.versions(self.tx.db, [change.key for change in partial])
            for change, lacks, version in zip(partial, lacking, versions, strict=True):
                if lacks and change.version >= max(floor, version or 0):
                    self.tx.fail_change(dead_letter(change, BadMessage(_NO_BASE)))
                    registry.mark_unverified(
                        self.tx.db, self.replica.name, "a change came without one of its large values"
                    )
                    dropped.add(id(change))
        return [change for change in readable if id(change) not in dropped]
