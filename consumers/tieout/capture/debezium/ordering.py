"""What changes from a database's log need before the ledger can judge them by their versions alone."""

from collections.abc import Mapping

import msgspec

from tieout.apply.images import Image
from tieout.capture.debezium.unchanged import Fetch
from tieout.model.messages import NO_IMAGE, Change, Key, held_as, log_position, log_version, split_log_version
from tieout.pg.db import Database
from tieout.store import held, log_order
from tieout.store.registry import Replica

_image = msgspec.json.Decoder(Image).decode


def needs_ledger(changes: list[Change]) -> bool:
    return any(change.snapshot or change.partial or change.moved for change in changes)


def resolve(db: Database, replica: Replica, floor: int, changes: list[Change], fetch: Fetch | None) -> list[Change]:
    """Place snapshot rows and complete partial images. Returns those that must wait."""
    keys = list({change.key for change in changes if change.snapshot or change.partial or change.moved})
    entries = {
        key: (version, image.encode() if image else None)
        for key, (version, _, image) in zip(keys, replica.ledger.entries(db, keys), strict=True)
        if version is not None
    }
    watched = set(keys)
    changes = [change for change in changes if change.key in watched]
    lines = {(change.stream, change.ordering_key) for change in changes if change.partial or change.moved}
    behind = held.first_held(db, lines, ordered=False) if lines else {}
    positions = [log_position(change.version) for change in changes if change.moved]
    moves = log_order.take_moves(db, replica.id, positions) if positions else {}
    if positions and not any(change.snapshot for change in changes):  # so that a delete comes before its create
        changes.sort(key=lambda change: (log_position(change.version), change.raw != NO_IMAGE))

    walk = _Walk(replica, floor, entries, behind, moves, None if fetch is None else {})
    if walk.through(changes).baseless and fetch:
        walk = _Walk(replica, floor, entries, behind, moves, fetch(list(walk.baseless))).through(changes)
    if walk.moves:
        log_order.leave_moves(db, replica.id, walk.moves)
    for change, version, raw, partial in walk.resolved:
        change.version, change.raw, change.partial = version, raw, partial
    return walk.waiting


class _Walk:
    """Follows some keys through a batch's changes, and alters nothing that it is given."""

    def __init__(
        self,
        replica: Replica,
        floor: int,
        entries: Mapping[Key, tuple[int, bytes | None]],
        behind: Mapping[tuple[str, str], int],
        moves: Mapping[int, bytes | None],
        fetched: Mapping[Key, bytes] | None,
    ) -> None:
        """`fetched` is what the source has been asked for, or None if there is no source."""
        self._replica, self._floor, self._behind, self._fetched = replica, floor, behind, fetched
        self._known, self.moves = dict(entries), dict(moves)
        self._stopped: set[Key] = set()
        self.baseless: set[Key] = set()  # keys whose large values only the source can give
        self.waiting: list[Change] = []
        self.resolved: list[tuple[Change, int, msgspec.Raw, bool]] = []  # with its version, image and `partial`

    def through(self, changes: list[Change]) -> "_Walk":
        for change in changes:
            known, image = self._known.get(change.key, (0, None))
            version, raw, partial = change.version, change.raw, change.partial
            if change.snapshot:
                version = _placed(version, known, self._floor)
            # The halves of a key change may be two spellings of one key, whose offsets cannot be compared.
            news = log_position(version) >= log_position(known) if change.moved else version >= known
            news = news and version >= self._floor
            if news and self._is_in_line(change):
                self._wait(change)
                continue
            if news and partial:
                base = self._base(change, known, image)
                if base is None and (change.moved or self._fetched is not None or self._awaits_load(change)):
                    self._wait(change)
                    continue
                if base:
                    merged = _image(base) | _image(raw)
                    raw = msgspec.Raw(msgspec.json.encode(merged))
                    partial = not merged.keys() >= set(self._replica.spec.source.names)
            if change.moved:
                self._meet(change, known, image)
            self.resolved.append((change, version, raw, partial))
            if news:
                self._known[change.key] = (version, None if raw == NO_IMAGE else bytes(raw))
        return self

    def _wait(self, change: Change) -> None:
        self.waiting.append(change)
        self._stopped.add(change.key)

    def _is_in_line(self, change: Change) -> bool:
        """Whether it needs the image of an earlier change that is held. With a source, a moved row needs none."""
        needs = change.raw == NO_IMAGE and self._fetched is None if change.moved else change.partial
        return needs and self._is_behind(change)

    def _is_behind(self, change: Change) -> bool:
        if change.key in self._stopped:
            return True
        first = self._behind.get((change.stream, change.ordering_key))
        return first is not None and first < (held_as(change.record).id or first + 1)

    def _awaits_load(self, change: Change) -> bool:
        return not (change.moved or change.key in self._known or self._replica.loaded)

    def _base(self, change: Change, known: int, image: bytes | None) -> bytes | None:
        """The image that has the values which this change leaves out."""
        if change.moved:  # the new key's own entry is another row's, unless it is this very change
            position = log_position(change.version)
            image = self.moves.get(position) or (image if log_position(known) == position else None)
        if image or self._awaits_load(change):
            return image
        self.baseless.add(change.key)
        return (self._fetched or {}).get(change.key)

    def _meet(self, change: Change, known: int, image: bytes | None) -> None:
        """The second half of a key change clears away what the first has left."""
        position = log_position(change.version)
        if change.raw != NO_IMAGE:
            if self.moves.get(position):
                del self.moves[position]
            elif position > log_position(known):
                self.moves[position] = None
        elif self.moves.get(position, b"") is None:
            del self.moves[position]
        elif image and position > log_position(known) and not self._is_behind(change):
            self.moves[position] = image


def _placed(version: int, known: int, floor: int) -> int:
    """A snapshot's position says nothing of a row: a transaction that was then in flight comes later, with a lower one.

    So its row takes the position that the key has, and is newer than that if it is later in the topic.
    """
    position, offset, millis = split_log_version(version)
    known_position, known_offset, _ = split_log_version(known)
    truncated_at = log_position(floor)
    if offset < known_offset or 0 < position < truncated_at:
        return 0
    return log_version(max(known_position, truncated_at + bool(floor)), offset, millis)


def began_anew(change: Change, known: int) -> bool:
    """Whether a change that loses by its position is the later one, as after a restore. A binlog has epochs for that.

    A change that is sent again has its old time, and the times of one key's changes do not fall.
    """
    if change.version >= known or change.origin or change.snapshot:
        return False
    (_, offset, millis), (_, known_offset, known_millis) = split_log_version(change.version), split_log_version(known)
    return offset > known_offset and millis > known_millis


def defies_truncate(change: Change, floor: int) -> bool:
    """Whether a change is on one side of a truncate by its position, and on the other by its time."""
    if change.origin or change.snapshot or not floor:
        return False
    millis, truncated_at = split_log_version(change.version)[2], split_log_version(floor)[2]
    return millis > truncated_at if change.version < floor else millis < truncated_at


def before_anew(changes: list[Change], floor: int) -> int:
    """How many of these come before the first that a truncate, or one of the others, shows to be from a new log."""
    if changes[0].origin:
        return len(changes)
    highest: dict[Key, int] = {}
    for place, change in enumerate(changes):
        if floor and defies_truncate(change, floor):
            return place
        if change.version < highest.get(change.key, 0):
            if began_anew(change, highest[change.key]):
                return place
        elif not change.snapshot:
            highest[change.key] = change.version
    return len(changes)
