"""Breaks ties between two spellings of one key, such as 1.0 and 1.00, at one position in a log.

Kafka takes them for two keys, in two partitions, so offsets order only the changes of each spelling. At the end of a
position no more than one spelling is left. So a delete removes only its own spelling, and a row that meets a living
row of another spelling is set aside as its rival, until a delete shows which of them stays.
"""

from collections import defaultdict

from tieout.model.messages import NO_IMAGE, Change, log_position
from tieout.pg.db import Database
from tieout.store import log_order
from tieout.store.ledger import Spelling
from tieout.store.registry import Replica


def break_ties(db: Database, replica: Replica, changes: list[Change]) -> list[Change]:
    """The changes that are left for the ledger to judge by their versions. The caller has the table to itself."""
    if any(len(change.key) != len(replica.key_types) for change in changes):
        return changes
    rivals = log_order.take_rivals(db, replica.id, replica.name)
    everything, set_aside = [*rivals, *changes], set(map(id, rivals))
    by_key: dict[int, list[tuple[Change, Spelling]]] = defaultdict(list)
    for pair in zip(everything, replica.ledger.spellings(db, [change.key for change in everything]), strict=True):
        by_key[pair[1].key].append(pair)
    dropped: set[int] = set()
    aside: list[Change] = []
    replaced: list[tuple[str, ...]] = []
    for pairs in by_key.values():
        first, entry = pairs[0]
        spelled = entry.stored if entry.version is not None else entry.given
        if id(first) not in set_aside and all(spelling.given == spelled for _, spelling in pairs):
            continue
        winner, others = _contest(pairs)
        dropped.update(id(change) for change, _ in pairs if change is not winner)
        aside += others
        if winner and log_position(winner.version) == log_position(entry.version or 0):
            replaced.append(winner.key)
    log_order.leave_rivals(db, replica.id, aside)
    if replaced:
        replica.ledger.give_way(db, replaced)
    return [change for change in everything if id(change) not in dropped]


def _contest(pairs: list[tuple[Change, Spelling]]) -> tuple[Change | None, list[Change]]:
    """Of one key's changes, the one to write, which is None if the ledger's entry stays, and its rivals."""
    entry = pairs[0][1]
    known = entry.version or 0
    position = log_position(max(known, *(change.version for change, _ in pairs)))
    # Each spelling's last word at that position: its version, whether it is a row, and the change.
    last: dict[str, tuple[int, bool, Change | None]] = {}
    if entry.version is not None and log_position(known) == position:
        last[entry.stored] = (known, entry.live, None)
    for change, spelling in pairs:
        if log_position(change.version) == position and change.version >= last.get(spelling.given, (0,))[0]:
            last[spelling.given] = (change.version, change.raw != NO_IMAGE, change)
    living = [change for _, live, change in last.values() if live]
    if read := [change for change in living if change and change.snapshot]:  # it has seen which spelling is left
        return read[-1], []
    winner = living[0] if living else next(iter(last.values()))[2]
    return winner, [change for change in living[1:] if change]
