"""A replicated table's life cycle: its states, and the only moves between them.

    NEW -> LOADING -> LIVE <-> CUT_OVER        and from any of them to REMOVED

Two things cut across these states, and have records of their own. A table can be halted, and it can be unverified.
"""

from enum import Enum, StrEnum


class TableState(StrEnum):
    NEW = "new"  # set-up has registered it, and its changes are not captured yet. Without Kafka it stays so
    LOADING = "loading"  # its changes are applied, and its first load has not ended
    LIVE = "live"
    CUT_OVER = "cut over"  # the target is its master, so a change from the source becomes a dead letter
    REMOVED = "removed"  # changes that are still on their way are dropped. Adding it again makes a NEW table


_NEW, _LOADING, _LIVE, _CUT_OVER, _ = TableState


class Transition(Enum):
    """Each has the states that it may start from, and the one that it leads to. `registry.move` makes one."""

    START_LOAD = (_NEW,), _LOADING
    END_LOAD = (_LOADING,), _LIVE
    SKIP_LOAD = (_NEW,), _LIVE  # it has been loaded before, or it needs no load
    LOSE_CAPTURE = (_LOADING, _LIVE), _NEW  # its kind of capture has changed, or a set-up was taken back
    CUT_OVER = (_LIVE,), _CUT_OVER
    UNDO_CUTOVER = (_CUT_OVER,), _LIVE
    REMOVE = (_NEW, _LOADING, _LIVE, _CUT_OVER), TableState.REMOVED
