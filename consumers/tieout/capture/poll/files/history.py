"""The cursor: which files were taken, and what they show about the next one."""

from decimal import Decimal

from msgspec import Struct, field

from tieout.capture.poll.files.folder import Drop, Folder
from tieout.capture.poll.files.grid import Refused

KEPT = 1000


class Older(Refused):
    """A file that would take rows back. Unlike a broken increment, it does not hold up those after it."""

    def __init__(self, drop: Drop, reason: str) -> None:
        super().__init__(
            f"{drop.name} is skipped: {reason}. Remove it or, if it does hold the newest data, "
            f"create the file {drop.name}.accept."
        )


class End(Struct, frozen=True):
    """How a file ended."""

    key: tuple[str | None, ...]
    width: int  # the length of its last cell
    closed: bool  # a line break or a quote ends that cell


class Taken(Struct, array_like=True):
    drop: Drop
    digest: str
    high: str | None  # the greatest value of the `cursor` column so far
    touched: tuple[str, int, int, int] | None = None  # a later version with the same content

    def is_at(self, drop: Drop) -> bool:
        return drop.version in (self.drop.version, self.touched)


class Summary(Struct):
    """What reading a file has shown."""

    rows: int = 0
    high: str | None = None
    end: End | None = None
    sealed: bool = False
    passes: bool = False  # whether it has the row that the previous snapshot ended with


def rank(stamp: str) -> tuple[Decimal, str]:
    return (Decimal(0), stamp) if stamp[4:5] == "-" else (Decimal(stamp), "")


class History(Struct):
    taken: list[Taken] = field(default_factory=list)  # in the order in which they apply
    forgot: bool = False
    floor: int = 0  # an older file that had arrived by then is superseded, and no news
    snapshot_end: End | None = None
    increment_end: End | None = None
    rows: int = 0  # in the last snapshot that was complete, or reached the end of a complete one
    complete: bool = False  # whether the latest snapshot is

    @property
    def base(self) -> int:
        """Where the latest snapshot is in `taken`, or -1."""
        return next((at for at in reversed(range(len(self.taken))) if self.taken[at].drop.snapshot), -1)

    def place(self, drop: Drop, digest: str, folder: Folder) -> int:
        """Where a file belongs in `taken`. A snapshot may arrive after increments that follow it."""
        at, base = len(self.taken), self.base
        if drop.accept:
            return at
        if base >= 0 and self.taken[base].is_at(drop):  # its marker has come
            return base + 1
        while drop.snapshot and at > base + 1 and folder.compare(drop, self.taken[at - 1].drop) < 0:
            at -= 1
        if at == 0 and self.forgot:
            raise Older(drop, f"it is older than the last {KEPT:,} increments")
        for taken in [*self.taken[:at][-1:], *self.taken[base:at][: base >= 0]]:
            if folder.compare(drop, taken.drop) < 0:
                how = "its name" if folder.by_name(drop, taken.drop) else "its time of change"
                raise Older(drop, f"by {how} it is older than the {taken.drop.name} that was taken")
        before = self.taken[:at]
        copied = next((taken.drop for taken in reversed(before) if taken.digest == digest), None)
        if copied and before[-1].digest != digest and folder.by_name(drop, copied) <= 0:
            raise Older(drop, f"it is a copy of an earlier {copied.name}")
        return at

    def check(self, drop: Drop, at: int, read: Summary) -> None:
        """Refuse a file that turns out to be empty, older or cut."""
        if drop.accept:
            return
        if drop.snapshot and not read.rows:
            raise Refused(f"{drop.name} has a header and no rows. Export it again.")
        high = self.taken[at - 1].high if at else None
        if high and read.high and rank(read.high) < rank(high):
            raise Older(drop, f"its newest row is of {read.high}, and an earlier file had one of {high}")
        end, usual = read.end, self.snapshot_end if drop.snapshot else self.increment_end or self.snapshot_end
        if read.sealed or end is None or end.closed or usual is None:
            return
        if drop.snapshot and end.key == usual.key:
            cut = end.width != usual.width if usual.closed else end.width < usual.width
        else:
            cut = usual.closed or (drop.snapshot and not read.passes)
        if cut:
            raise Refused(
                f"{drop.name} has no line break after its last row, and does not end as the previous file did, so it "
                f"may be cut short. Export it again or, if it is complete, create the file {drop.name}.done."
            )

    def add(self, drop: Drop, digest: str, at: int, read: Summary) -> None:
        high = read.high or (self.taken[at - 1].high if at else None)
        if drop.snapshot:
            same_end = bool(read.end and self.snapshot_end and read.end.key == self.snapshot_end.key)
            grown = read.passes and read.rows >= self.rows and self.base == len(self.taken) - 1
            reaches = read.passes and self.complete
            self.complete = read.sealed or (same_end and self.complete) or grown or not self.taken
            self.rows = read.rows if self.complete or reaches else self.rows
            self.snapshot_end = read.end
        else:
            self.increment_end = read.end or self.increment_end
        self.taken.insert(at, Taken(drop, digest, high))
        if len(self.taken) > KEPT:
            oldest = self.taken.pop(0).drop
            self.floor, self.forgot = max(self.floor, oldest.arrived, oldest.accept), True
