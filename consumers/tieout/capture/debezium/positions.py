"""A change's place in its database's log, as one integer. Kafka offsets break its ties."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Short = Annotated[str, Meta(max_length=128)]


class SourceBlock(Struct, gc=False):
    """The fields of an envelope's `source` that any connector's position needs."""

    connector: str
    ts_ms: Count
    lsn: Count | None = None
    file: Annotated[str, Meta(max_length=1024)] | None = None
    pos: Count | None = None
    row: Count | None = None
    commit_lsn: Short | None = None
    change_lsn: Short | None = None
    event_serial_no: Count | None = None
    server_id: Count | None = None
    scn: Short | None = None
    commit_scn: Short | None = None
    txSeq: Count | None = None
    lcr_position: Short | None = None


def _field(number: int, bits: int) -> int:
    if not 0 <= number < 1 << bits:
        raise ValueError("its position in the log is out of range")
    return number


def _postgres(source: SourceBlock, snapshot: bool) -> int | None:
    return source.lsn


def _binlog(source: SourceBlock, snapshot: bool) -> int | None:
    """`row` is left out: in a compressed transaction it starts again with each statement, while `pos` stands still."""
    if not source.file or source.pos is None:
        return None
    return _field(int(source.file.rpartition(".")[2]), 32) << 48 | _field(source.pos, 48)


def _lsn(text: str | None) -> int:
    return _field(int(text.replace(":", ""), 16), 80) if text else 0


def _sqlserver(source: SourceBlock, snapshot: bool) -> int | None:
    """`change_lsn` is __$seqval, which is not the order of a transaction's changes. It only tells them apart."""
    if not source.commit_lsn or not (snapshot or source.change_lsn):
        return None
    return _lsn(source.commit_lsn) << 112 | _lsn(source.change_lsn) << 32 | _field(source.event_serial_no or 0, 32)


def _oracle(source: SourceBlock, snapshot: bool) -> int | None:
    """By commit: a transaction in flight during a snapshot has an `scn` below the snapshot's."""
    if source.commit_scn:
        return _field(int(source.commit_scn), 64) << 32 | _field(source.txSeq or 0, 32)
    if source.lcr_position:
        return _field(int(source.lcr_position, 16), 512)
    return _field(int(source.scn), 64) << 32 if snapshot and source.scn else None


POSITIONS: dict[str, Callable[[SourceBlock, bool], int | None]] = {
    "postgresql": _postgres,
    "mysql": _binlog,
    "mariadb": _binlog,
    "sqlserver": _sqlserver,
    "oracle": _oracle,
}
BINLOGS = ("mysql", "mariadb")
# The bits of a position that order nothing. They are set, not cleared, so that a change outranks whatever a ledger of
# format 2 has from earlier in its transaction.
UNORDERED = {"sqlserver": (1 << 112) - 1}
