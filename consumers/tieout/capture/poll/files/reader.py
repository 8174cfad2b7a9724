"""Files as pages of rows."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from itertools import repeat

from tieout.capture.poll.files.columns import MOMENTS, Literals, base
from tieout.capture.poll.files.export import Columns, Empty, Export
from tieout.capture.poll.files.folder import Drop, Folder
from tieout.capture.poll.files.grid import Refused
from tieout.capture.poll.files.history import End, Summary, rank
from tieout.config.kinds import PollSettings
from tieout.model.errors import ConfigError
from tieout.model.source import Page, Row
from tieout.model.tables import NUMBERS

log = logging.getLogger(__name__)
_PAGE = 10_000
States = dict[tuple[str | None, ...], Row | None]  # None for a deleted row


class Reader:
    def __init__(self, folder: Folder, settings: PollSettings, key: Sequence[str], types: Mapping[str, str]) -> None:
        self.folder, self.settings, self.key, self.types = folder, settings, key, types
        if settings.cursor and base(types.get(settings.cursor, "text")) not in NUMBERS | MOMENTS:
            raise ConfigError(
                f"`cursor` names {settings.cursor}, which must be a date, a timestamp or a number, and not excluded. "
                "Give its type in `types`."
            )

    def overlaid(self, drop: Drop, increments: list[Drop], previous: End | None, summary: Summary) -> Iterator[Page]:
        """The file's own rows come last, so that the pages end as it does."""
        states: States = {}
        for increment in increments:
            for page in self._pages(increment, None, Summary()):
                states |= {self._key(row): row for row in page.rows} | dict.fromkeys(map(self._key, page.gone))
        changed = [row for row in states.values() if row is not None]
        for start in range(0, len(changed), _PAGE):
            yield Page(changed[start : start + _PAGE])
        for page in self._pages(drop, previous, summary):
            yield Page([row for row in page.rows if self._key(row) not in states]) if states else page

    def _key(self, row: Row) -> tuple[str | None, ...]:
        return tuple(map(row.__getitem__, self.key))

    def _pages(self, drop: Drop, previous: End | None, summary: Summary) -> Iterator[Page]:
        with self.folder.reading(drop):
            try:
                export = Export(self.folder.path / drop.name, self.settings, self.key, self.types)
            except Empty:
                if drop.snapshot:
                    raise
                log.warning("%s is empty, and counts as no changes.", drop.name)
                return
            key: tuple[str | None, ...] = ()
            hashes = [array("q") for _ in range(256)]  # a tenth of the memory that one set would take
            for live, _, gone, deleted in export.chunks(flagged=not drop.snapshot):
                rows, keys = _rows(live), self._keys(live)
                summary.rows += len(rows) if drop.snapshot else len(deleted or rows)
                summary.passes = summary.passes or (previous is not None and previous.key in keys)
                if self.settings.cursor:
                    summary.high = _highest([summary.high, *live[self.settings.cursor]])
                if drop.snapshot:
                    key = keys[-1] if keys else key
                    for hashed in map(hash, keys):
                        hashes[hashed & 255].append(hashed)
                    yield Page(rows)
                else:
                    yield self._last_states(rows, _rows(gone), deleted)
            summary.sealed = drop.done or bool(drop.accept) or export.grid.sealed
            if export.last:
                summary.end = End(key, len(str(export.last[-1])), export.grid.closed or export.footer)

            for bucket in hashes:
                if len(set(bucket)) < len(bucket):
                    self._refuse_twins(export, {hashed for hashed, count in Counter(bucket).items() if count > 1})

    def _keys(self, columns: Columns) -> list[tuple[str | None, ...]]:
        return list(zip(*(columns[name] for name in self.key), strict=True))

    def _refuse_twins(self, export: Export, hashes: set[int]) -> None:
        """The poller would refuse them too, but with no row to name, and anew at each poll."""
        first: dict[object, int] = {}
        for chunk in export.chunks(flagged=False):
            for key, number in zip(self._keys(chunk.live), chunk.numbers, strict=True):
                if hash(key) in hashes and first.setdefault(key, number) != number:
                    raise Refused(
                        f"{export.name}, rows {first[key]} and {number}, column {' and '.join(self.key)}: the key "
                        f"{', '.join(map(str, key))[:100]} is there twice. Correct the file, or check `key`."
                    )

    def _last_states(self, rows: list[Row], gone: list[Row], deleted: list[bool]) -> Page:
        kinds = (iter(rows), iter(gone))
        ordered = ((next(kinds[flag]), flag) for flag in deleted or [False] * len(rows))
        last = {self._key(row): (row, flag) for row, flag in ordered}.values()
        return Page([row for row, flag in last if not flag], gone=[row for row, flag in last if flag])


def _rows(columns: Columns) -> list[Row]:
    return list(map(dict, map(zip, repeat(tuple(columns)), zip(*columns.values(), strict=True))))


def _highest(stamps: Literals) -> str | None:
    """A row that is dated in the future must not make every later file look old."""
    present = list(filter(None, stamps))
    if present and not rank(present[0])[1]:
        return max(present, key=rank)
    limit = str(date.today() + timedelta(days=2))
    return max(filter(limit.__gt__, present), default=None)
