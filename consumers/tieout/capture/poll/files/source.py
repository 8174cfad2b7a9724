"""Decides which files to take."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tieout.capture.poll.files import infer
from tieout.capture.poll.files.export import Export
from tieout.capture.poll.files.folder import Drop, Folder, Unreadable
from tieout.capture.poll.files.grid import Refused, grid
from tieout.capture.poll.files.history import KEPT, History, Older, Summary, Taken
from tieout.capture.poll.files.reader import Reader
from tieout.config.kinds import PollSettings
from tieout.model.errors import ConfigError, TieoutError, counted
from tieout.model.source import Page, Row, Source
from tieout.model.times import duration

log = logging.getLogger(__name__)
_LONGEST_WAIT_SECONDS = 5  # A file that needs longer to settle is left for another poll.


class FileSource(Source):
    def __init__(self, name: str, settings: PollSettings, folder: Path) -> None:
        if not (settings.file.snapshots or settings.file.increments):
            raise ConfigError(f'[tables.{name}] names no files. Add file = {{ snapshots = "drop/{name}*.csv" }}.')
        self.name, self.settings, self.key = name, settings, settings.key or ("id",)
        self.folder = Folder(folder, settings.file)
        self._verdicts: dict[tuple[Drop, Drop | None], Refused | None] = {}  # by file, and the one that it follows
        self._digests: dict[Drop, str] = {}
        self._first_seen: dict[Drop, float] = {}

    def describe(self) -> tuple[Mapping[str, str | None], Sequence[str]]:
        refusals = []
        for drop in sorted(self.folder.drops(), key=lambda drop: drop.snapshot)[::-1]:
            try:
                with self.folder.reading(drop):
                    export = Export(self.folder.path / drop.name, self.settings, self.key, self.settings.types)
                    return infer.describe(export, self.types), self.key
            except Refused as refusal:
                refusals.append(refusal)
        if refusals:
            raise ConfigError(f"[tables.{self.name}]: {refusals[0]}")
        if self.types:
            return dict(self.types), self.key
        patterns = " or ".join(filter(None, (self.settings.file.snapshots, self.settings.file.increments)))
        raise ConfigError(
            f"No file matches {patterns} in {self.folder.path}. Put an export there, to give the columns."
        )

    def poll(self, cursor: Any) -> Iterator[Page]:
        history, drops = msgspec.convert(cursor or {}, History), self.folder.drops()
        self._forget(set(drops))
        new = self._new(history, drops)
        if cursor and history != msgspec.convert(cursor, History):
            yield Page(cursor=msgspec.to_builtins(history))
        new = self._settled(new)
        problems: list[Refused] = []
        blocked = False
        for drop in new if history.taken else self._start(new):
            if blocked and not drop.snapshot:
                continue
            started = False
            try:
                # Pages cannot be taken back, so a file that fails midway must be the last to yield any.
                if drop is not new[-1] or self._is_judged(history, drop):
                    self._try(history, drop)
                started = True
                yield from self._take(history, drop, drops)
            except Refused as refusal:
                problems.append(refusal)
                if started:
                    break
                blocked = blocked or not (drop.snapshot or isinstance(refusal, Older))
                continue
            if drop.snapshot:
                for problem in problems:
                    log.warning("%s supersedes a file that was not taken. %s", drop.name, problem)
                problems, blocked = [], False
        if problems:
            worst = next((problem for problem in problems if not isinstance(problem, Older)), problems[-1])
            others = f" {counted(len(problems) - 1, 'other file')} could not be taken either." * (len(problems) > 1)
            raise Refused(f"{worst}{others}")

    def scan(self) -> Iterator[Row]:
        cursor = self.cursor
        for page in () if cursor else self.poll(None):  # with no stream, by the files that a first poll would take
            cursor = page.cursor or cursor
        history = msgspec.convert(cursor or {}, History)
        if history.base < 0:
            since = f" within the last {KEPT:,} files" * history.forgot
            raise TieoutError(
                f"A full export is needed to compare {self.name}, and none has been taken{since}. "
                "Put one where file.snapshots points, for `tieout run` to take."
            )
        snapshot, *increments = history.taken[history.base :]
        drop = self._present(snapshot)
        unproven = not (self.cursor or history.base)  # the replica may well have rows that a lone file has lost
        if not self._is_sealed(drop) and (unproven or not history.complete):
            raise TieoutError(
                f"A full export is needed to compare {self.name}, and {drop.name} may be cut short. "
                f"If it is complete, create the file {drop.name}.done."
            )
        for page in self._read(drop, increments, history, Summary()):
            yield from page.rows

    def _forget(self, present: set[Drop]) -> None:
        self._verdicts = {pair: verdict for pair, verdict in self._verdicts.items() if pair[0] in present}
        self._digests = {drop: digest for drop, digest in self._digests.items() if drop in present}
        self._first_seen = {drop: at for drop, at in self._first_seen.items() if drop in present}

    def _new(self, history: History, drops: list[Drop]) -> list[Drop]:
        """The files that are neither taken nor superseded. One that was only touched is noted in `history`."""
        latest, new = {taken.drop.name: taken for taken in history.taken}, []
        snapshot = history.taken[history.base] if history.base >= 0 else None
        for drop in drops:
            if taken := latest.get(drop.name):
                if not taken.is_at(drop) and self._has_content(drop, taken):
                    taken.touched = drop.version
                marked = bool(drop.accept) > bool(taken.drop.accept) or (
                    taken is snapshot and drop.done > taken.drop.done
                )
                if taken.is_at(drop) and not marked:
                    continue
            later = (self.folder.compare(drop, other.drop) < 0 for other in reversed(history.taken))
            fresh = max(drop.arrived, drop.accept) > history.floor  # an old marker has had its effect
            if fresh or taken is snapshot is not None or not any(later):
                new.append(drop)
        return new

    def _settled(self, drops: list[Drop]) -> list[Drop]:
        """Those before the first that may still be being written."""
        settle = duration(self.settings.file.settle).total_seconds()

        def wait(drop: Drop) -> float:  # a file server's clock may be ahead of ours
            since = min(drop.modified / 1e9, self._first_seen.setdefault(drop, time.time()))
            return 0 if drop.done else since + settle - time.time()

        time.sleep(max([0, *(seconds for seconds in map(wait, drops) if seconds <= _LONGEST_WAIT_SECONDS)]))
        for at, drop in enumerate(drops):
            if wait(drop) > 0 or not self.folder.is_unchanged(drop):
                log.info("%s is still being written.", drop.name)
                return drops[:at]
        return drops

    def _start(self, drops: list[Drop]) -> list[Drop]:
        """The first poll needs the newest snapshot and, to tell whether that is cut short, the one before it."""
        good = 0
        for at in reversed(range(1, len(drops))):
            if drops[at].snapshot:
                with contextlib.suppress(Refused):
                    self._try(History(), drops[at])
                    good += 1
                    if good == 2 or self._is_sealed(drops[at]):
                        log.info("Starting from %s, after %s.", drops[at].name, counted(at, "older file"))
                        return drops[at:]
        return drops

    def _is_sealed(self, drop: Drop) -> bool:
        return drop.done or bool(drop.accept) or grid(Path(drop.name), self.settings.file).sealed

    def _circumstances(self, history: History, drop: Drop) -> tuple[Drop, Drop | None]:
        """A snapshot's verdict outlasts the increments that follow it."""
        earlier = (t.drop for t in reversed(history.taken) if t.drop.snapshot or not drop.snapshot)
        return drop, next(earlier, None)

    def _is_judged(self, history: History, drop: Drop) -> bool:
        return self._circumstances(history, drop) in self._verdicts

    def _try(self, history: History, drop: Drop) -> None:
        if not self._is_judged(history, drop):
            deque(self._pages(history, drop, Summary()), maxlen=0)
        if refusal := self._verdicts[self._circumstances(history, drop)]:
            raise refusal.with_traceback(None)

    def _pages(self, history: History, drop: Drop, read: Summary) -> Iterator[Page]:
        circumstances = self._circumstances(history, drop)
        try:
            with self.folder.reading(drop):
                at = history.place(drop, self._digest(drop), self.folder)
                yield from self._read(drop, history.taken[at:], history, read)
                history.check(drop, at, read)
        except Refused as refusal:
            if not isinstance(refusal, Unreadable):
                self._verdicts[circumstances] = refusal
            raise
        self._verdicts[circumstances] = None

    def _take(self, history: History, drop: Drop, drops: list[Drop]) -> Iterator[Page]:
        read, last = Summary(), Page()
        for page in self._pages(history, drop, read):
            if last.rows or last.gone:
                yield last
            last = page
        at = history.place(drop, self._digest(drop), self.folder)
        if at and not drop.snapshot and self._extends(drop, history.taken[at - 1]):
            del history.taken[(at := at - 1)]
        history.add(drop, self._digest(drop), at, read)
        if drop.snapshot:
            history.floor = max(
                [history.floor, *(max(older.arrived, older.accept) for older in drops[: drops.index(drop)])]
            )
        log.info("%s has %s for %s.", drop.name, counted(read.rows, "row"), self.name)
        yield Page(last.rows, msgspec.to_builtins(history), last.gone, whole=drop.snapshot, sealed=read.sealed)

    def _digest(self, drop: Drop) -> str:
        if drop not in self._digests:
            self._digests[drop] = self.folder.digest(drop.name, drop.size)
        return self._digests[drop]

    def _has_content(self, drop: Drop, taken: Taken) -> bool:
        with contextlib.suppress(OSError):
            return drop.size == taken.drop.size and self._digest(drop) == taken.digest
        return False

    def _extends(self, drop: Drop, taken: Taken) -> bool:
        return drop.name == taken.drop.name and self.folder.digest(drop.name, taken.drop.size) == taken.digest

    def _present(self, taken: Taken) -> Drop:
        drop = self.folder.look(taken.drop.name, taken.drop.snapshot)
        if drop is None or not (taken.is_at(drop) or self._has_content(drop, taken)):
            raise Refused(
                f"A new full export is needed for {self.name}, since {taken.drop.name} was "
                f"{'replaced' if drop else 'removed'} after it was taken. Put one where file.snapshots points."
            )
        return drop

    def _read(self, drop: Drop, later: list[Taken], history: History, summary: Summary) -> Iterator[Page]:
        """A file's rows, as the increments that were taken after it have left them."""
        reader = Reader(self.folder, self.settings, self.key, self.types)
        return reader.overlaid(drop, list(map(self._present, later)), history.snapshot_end, summary)
