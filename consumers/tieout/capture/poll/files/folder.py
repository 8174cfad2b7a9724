"""The files that are there, and which came after which."""

import contextlib
import glob
import hashlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator
from datetime import date
from functools import cmp_to_key, lru_cache
from pathlib import Path

from msgspec import Struct

from tieout.capture.poll.files.grid import Refused
from tieout.capture.poll.files.spellings import MONTHS
from tieout.config.kinds import Files
from tieout.model.errors import Retry

_NO_EXPORT = re.compile(
    r"^[.~]|~$|\.(?:done|accept|lock|swp|bak|crdownload)$|\.(?:tmp|temp|part|partial|filepart)(?:\.|$)", re.IGNORECASE
)
_YEAR = r"((?:19|20)\d\d)"
_YEAR_FIRST = re.compile(rf"(?<!\d){_YEAR}(?:([01]\d)([0-3]\d)|[-_./](\d\d?)[-_./](\d\d?)(?!\d))")
_YEAR_LAST = re.compile(rf"(?<!\d)(?:(\d\d?)([-_. ])(\d\d?)\2|([0-3]\d)([0-3]\d)){_YEAR}(?!\d)")
_SHORT_YEAR = re.compile(r"(?<![\d.])(\d\d\.\d\d\.)(\d\d)(?!\.?\d)")
_MONTH_YEAR = re.compile(rf"(?<!\d)(\d\d?)[-_. ]{_YEAR}(?!\d)")
_NAMED = re.compile(rf"(?<!\d)(?:(\d\d?)[-_ ]?)?({'|'.join(MONTHS)})(?:[-_ ]?(\d\d?),?)?[-_ ]?{_YEAR}(?!\d)")
Day = tuple[int, ...]


class Unreadable(Refused):
    """A refusal that can end while the file stays as it is."""


class Drop(Struct, frozen=True, array_like=True):
    """One file, as it was when it was listed."""

    name: str
    snapshot: bool
    size: int
    modified: int
    arrived: int  # ctime, which no copy keeps
    done: bool  # it has a `.done` marker
    accept: int  # when its `.accept` marker was made, or 0

    @property
    def version(self) -> tuple[str, int, int, int]:
        return self.name, self.size, self.modified, self.arrived


def _number(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


@lru_cache(maxsize=100_000)
def _stamp(name: str) -> tuple[dict[str, Day], tuple[int, ...]]:
    """The day in a name, by order of day and month ("" if there is only one), and the numbers that go with it."""
    name = _SHORT_YEAR.sub(r"\g<1>20\2", name.lower())
    # In 31.01.2024_10.15 the year and the time look like a date too, so the first that is one counts.
    dates = [(found, _valid(read(found))) for pattern, read in _DATES if (found := pattern.search(name))]
    if dates := [(found, days) for found, days in dates if days]:
        found, days = min(dates, key=lambda pair: pair[0].start())
        return days, _number(name[found.end() :])
    if found := _MONTH_YEAR.search(name):
        return {}, (int(found[2]), int(found[1]), *_number(name[found.end() :]))
    return {}, _number(name)


def _year_last(found: re.Match[str]) -> dict[str, Day]:
    a, b, year = int(found[1] or found[4]), int(found[3] or found[5]), int(found[6])
    return {"": (year, b, a)} if found[2] == "." else {"dmy": (year, b, a), "mdy": (year, a, b)}


def _valid(days: dict[str, Day]) -> dict[str, Day]:
    valid = {}
    for order, day in days.items():
        with contextlib.suppress(ValueError):
            date(*day)
            valid[order] = day
    return valid


_DATES: list[tuple[re.Pattern[str], Callable[[re.Match[str]], dict[str, Day]]]] = [
    (_YEAR_FIRST, lambda found: {"": tuple(int(part) for part in found.groups() if part)}),
    (_NAMED, lambda found: {"": (int(found[4]), MONTHS[found[2]], int(found[3] or found[1] or 1))}),
    (_YEAR_LAST, _year_last),
]


class Folder:
    def __init__(self, path: Path, options: Files) -> None:
        self.path, self.options = path, options

    def look(self, name: str, snapshot: bool) -> Drop | None:
        try:
            found = (self.path / name).stat()
        except FileNotFoundError:
            return None
        if not stat.S_ISREG(found.st_mode):
            return None
        done, accept = (self._marked(name, marker, found.st_mtime_ns) for marker in (".done", ".accept"))
        return Drop(name, snapshot, found.st_size, found.st_mtime_ns, found.st_ctime_ns, bool(done), accept)

    def _marked(self, name: str, marker: str, modified: int) -> int:
        """A marker that is older than its file was left by an earlier file of that name."""
        for path in (self.path / (name + marker), (self.path / name).with_suffix(marker)):
            with contextlib.suppress(FileNotFoundError):
                if (made := path.stat().st_mtime_ns) >= modified:
                    return made
        return 0

    def _names(self, pattern: str | None) -> set[str]:
        if pattern is None:
            return set()
        fixed = self.path.joinpath(
            *itertools.takewhile(lambda part: not glob.has_magic(part), Path(pattern).parent.parts)
        )
        try:
            os.scandir(fixed).close()  # to `glob`, a share that is not mounted is just a folder with no news
        except OSError as error:
            raise Unreadable(f"The folder {fixed} cannot be read: {error.strerror}. Create or mount it.") from None
        pattern = re.sub(r"(?<=\.)[a-zA-Z]+$", lambda end: "".join(f"[{c}{c.swapcase()}]" for c in end[0]), pattern)
        names = glob.glob(pattern, root_dir=self.path, recursive=True)  # noqa: PTH207 (a pattern may be absolute)
        return {name for name in names if not _NO_EXPORT.search(Path(name).name)}

    def drops(self) -> list[Drop]:
        """Oldest first."""
        snapshots, increments = self._names(self.options.snapshots), self._names(self.options.increments)
        if both := snapshots & increments:
            raise Refused(f"{min(both)} matches both file.snapshots and file.increments. Narrow the patterns.")
        full, partial = (
            sorted(filter(None, (self.look(name, kind) for name in sorted(names))), key=cmp_to_key(self.compare))
            for names, kind in ((snapshots, True), (increments, False))
        )
        merged = []  # each kind keeps its own order, since their numbers may not be of one series
        while full and partial:
            merged.append((full if self.compare(full[-1], partial[-1]) > 0 else partial).pop())
        return [*full, *partial, *reversed(merged)]

    def by_name(self, a: Drop, b: Drop) -> int:
        """1 if the names show that `a` is later, -1 if earlier, or else 0."""
        if self.options.order == "modified" or a.name == b.name:
            return 0
        (a_days, a_numbers), (b_days, b_numbers) = _stamp(a.name), _stamp(b.name)
        if a_days and b_days:
            orders = [self.options.dates] if self.options.dates in ("dmy", "mdy") else ["dmy", "mdy"]
            pairs = [(a_days.get(order) or a_days.get(""), b_days.get(order) or b_days.get("")) for order in orders]
            signs = {(x > y) - (x < y) for x, y in pairs if x and y}
            if len(signs) != 1:
                raise Refused(f'{a.name} may be older or newer than {b.name}. Set file.dates to "dmy" or "mdy".')
            if signs != {0}:
                return signs.pop()
        elif a_days or b_days:
            return 0
        if a.snapshot != b.snapshot and not (a_days and len(a_numbers) == len(b_numbers)):
            return 0
        return next(((x > y) - (x < y) for x, y in zip(a_numbers, b_numbers, strict=False) if x != y), 0)

    def compare(self, a: Drop, b: Drop) -> int:
        return self.by_name(a, b) or (a.modified > b.modified) - (a.modified < b.modified)

    def digest(self, name: str, size: int) -> str:
        """Of a file's first bytes."""
        digest = hashlib.sha256()
        with (self.path / name).open("rb") as file:
            while block := file.read(min(size - file.tell(), 1 << 20)):
                digest.update(block)
        return digest.hexdigest()[:20]

    def is_unchanged(self, drop: Drop) -> bool:
        now = self.look(drop.name, drop.snapshot)
        return now is not None and now.version == drop.version

    @contextlib.contextmanager
    def reading(self, drop: Drop) -> Iterator[None]:
        """Nothing that was found in a file counts, good or bad, if it changed meanwhile."""
        try:
            yield
        except OSError as error:
            raise Unreadable(f"{drop.name} cannot be read: {error.strerror}. Check its owner and mode.") from None
        except Refused:
            if self.is_unchanged(drop):
                raise
        if not self.is_unchanged(drop):
            raise Retry(f"{drop.name} changed while it was read. It is read again once it stands still.")
