"""What changes from a database's log need before the ledger can judge them by their versions alone."""

import msgspec

from tieout.apply.images import Image
from tieout.messages import NO_IMAGE, Change, log_version, split_log_version
from tieout.pg.db import Database
from tieout.store import held
from tieout.store.registry import Replica

_RESET_MILLIS = 60_000  # a change sent again has its old time; one this much later is from a log that began anew
_image = msgspec.json.Decoder(Image).decode


def needs_ledger(changes: list[Change]) -> bool:
    return any(change.snapshot or change.partial for change in changes)


def resolve(db: Database, replica: Replica, floor: int, changes: list[Change]) -> list[Change]:
    """Place snapshot rows and complete partial images, in the order given. Returns those that must wait.

    A snapshot's position says nothing of a row: a transaction that was then in flight comes later, with a lower one.
    So its row takes the position that the key has, and is newer than that if it is later in the topic.
    """
    keys = list({change.key for change in changes if change.snapshot or change.partial})
    known: dict[tuple[str, ...], tuple[int, bytes | None]] = {
        key: (version, image.encode() if image else None)
        for key, (version, _, image) in zip(keys, replica.ledger.entries(db, keys), strict=True)
        if version is not None
    }
    partial = [change.key for change in changes if change.partial]
    behind = (
        held.first_held(db, {(c.stream, c.ordering_key) for c in changes if c.partial}, ordered=False)
        if partial
        else {}
    )
    watched, waiting, stopped = set(keys), [], set()
    for change in changes:
        if change.key not in watched:
            continue
        version, image = known.get(change.key, (0, None))
        if change.snapshot:
            change.version = _placed(change.version, version, floor)
        elif change.partial and change.version >= version:
            first = behind.get((change.stream, change.ordering_key))
            in_line = first is not None and first < (getattr(change.record, "held_id", None) or first + 1)
            if in_line or change.key in stopped or (change.key not in known and not replica.loaded):
                waiting.append(change)  # for an earlier change, or for the first load, to bring the rest of the row
                stopped.add(change.key)
                continue
            if image:
                merged = _image(image) | _image(change.raw)
                change.raw = msgspec.Raw(msgspec.json.encode(merged))
                change.partial = not merged.keys() >= set(replica.spec.source.names)
        if change.version >= version:
            known[change.key] = (change.version, None if change.raw == NO_IMAGE else bytes(change.raw))
    return waiting


def _placed(version: int, known: int, floor: int) -> int:
    position, offset, millis = split_log_version(version)
    known_position, known_offset, _ = split_log_version(known)
    truncated_at = split_log_version(floor)[0]
    if offset < known_offset or 0 < position < truncated_at:
        return 0
    return log_version(max(known_position, truncated_at + bool(floor)), offset, millis)


def began_anew(change: Change, known: int) -> bool:
    """Whether a change that lost by its position is plainly the later one, as after a failover or a reset binlog."""
    (_, offset, millis), (_, known_offset, known_millis) = split_log_version(change.version), split_log_version(known)
    return change.version < known and offset > known_offset and millis > known_millis + _RESET_MILLIS
