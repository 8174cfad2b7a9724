"""The table in one file: its header, and the rows under it that hold data."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from tieout.capture.poll.files import spellings
from tieout.capture.poll.files.columns import MOMENTS, BadCell, Column, Literals, base, column
from tieout.capture.poll.files.grid import HEADER_SEARCH_ROWS, Cell, Refused, Rows, Workbook, grid
from tieout.config.kinds import PollSettings
from tieout.model.errors import counted, nearest
from tieout.model.tables import NUMBERS

_SIGNS = str.maketrans({"%": " pct ", "№": " no ", "#": " no "})
_DELETED = (
    {word: truth == "t" for word, truth in spellings.TRUTH.items()}
    | dict.fromkeys(["x", "d", "del", "delete", "deleted"], True)
    | dict.fromkeys(["", "i", "u", "c", "insert", "update", "upsert"], False)
)
Columns = dict[str, Literals]


class Chunk(NamedTuple):
    live: Columns
    numbers: Sequence[int]  # the row numbers of the rows that are not deleted
    gone: Columns  # the keys of deleted rows
    deleted: list[bool]  # for each row, if any is


def column_name(heading: object) -> str:
    text = unicodedata.normalize("NFKC", str(heading).translate(_SIGNS)).lower()
    words = "".join(letter if unicodedata.category(letter)[0] in "LMN" else " " for letter in text[:200]).split()
    return "_".join(words).encode()[:63].decode(errors="ignore")


def folded(heading: object) -> str:
    """The same for "Doc No.", "doc_no" and "DocNo"."""
    return column_name(heading).replace("_", "")


class Export:
    def __init__(self, path: Path, settings: PollSettings, key: Sequence[str], types: Mapping[str, str]) -> None:
        self.name, self.settings, self.key, self.types = path.name, settings, key, types
        self.grid = grid(path, settings.file)
        self.layout, self.skip, self.header = self._find_header()
        self._folded = [folded(cell) for cell in self.header]
        self._keys = [self.position(name) for name in key]
        labels = "|".join(map(re.escape, settings.file.totals)) or "(?!)"
        self._label = re.compile(rf"(?:{labels})\b(?P<more>.*[^:\s])?", re.IGNORECASE).match
        self._suspect = re.compile(rf"\n *(?:\n|{labels.lower()}|{re.escape(str(self.header[self._keys[0]]).lower())})")
        self.last: list[Cell] = []  # the last row of data
        self.footer = False  # whether something follows that

    def _find_header(self) -> tuple[str, int, list[Cell]]:
        key, wanted = {folded(name) for name in self.key}, {folded(name) for name in self.types}
        heads, found = self.grid.heads(), []
        for layout, rows in heads.items():
            scores = [
                (len(names & wanted), -number, len(names))
                for number, row in enumerate(rows)
                if key <= (names := set(map(folded, row)) - {""})
            ]
            if scores:
                found.append((max(scores), layout))
        if not found:
            cells = [str(cell)[:80] for rows in heads.values() for row in rows for cell in row if str(cell).strip()]
            if not cells:
                raise Empty(f"{self.name} is empty. Export it again.")
            raise Refused(
                f"{self.name} has no header with {' and '.join(self.key)} in its first {HEADER_SEARCH_ROWS} rows."
                f"{nearest(self.key[0], cells[:2000])} Check `key`, file.separator and file.encoding."
            )
        (matches, number, _), layout = max(found, key=lambda one: one[0])
        rivals = [title for score, title in found if score[0] == matches]
        if isinstance(self.grid, Workbook) and len(rivals) > 1:
            raise Refused(f"{self.name} has these columns on the sheets {' and '.join(rivals)}. Set file.sheet.")
        header = heads[layout][-number]
        while not str(header[-1]).strip():
            header.pop()
        return layout, 1 - number, header

    def has(self, name: str) -> bool:
        return folded(name) in self._folded

    def position(self, name: str) -> int:
        place, count = f"{self.name}, row {self.skip}", self._folded.count(folded(name))
        if count > 1:
            raise Refused(f"{place}: {count} columns are called {name}. Rename one, or list it in `exclude`.")
        if not count:
            raise Refused(
                f"{place}: there is no column {name}.{nearest(name, map(str, self.header))} Export it too, or list it "
                "in `exclude` and run: tieout setup"
            )
        return self._folded.index(folded(name))

    def cells(self) -> Iterator[tuple[Sequence[int], list[Sequence[Cell]]]]:
        """Chunks of data: the rows' numbers, and the cells by column."""
        width, start = len(self.header), self.skip + 1
        self._unless_last = self._if_open = ""  # what is wrong if data follows, and if the last line has no end
        self._gap = False
        self._counted: bool | None = None  # whether keys of no known type have all begun with a digit
        for rows in self.grid.chunks(self.layout, self.skip, width):
            numbers: Sequence[int] = range(start, start + len(rows))
            start += len(rows)
            columns = _turned(rows) if set(map(len, rows)) == {width} else None
            if columns is None or self._unless_last or self._is_irregular(rows, columns):
                keep = [self._is_data(number, row) for number, row in zip(numbers, rows, strict=True)]
                numbers, rows = list(compress(numbers, keep)), list(compress(rows, keep))
                columns = _turned(row[:width] for row in rows)
            else:
                self._gap = self.footer = False
            if rows:
                self.last = rows[-1]
                yield numbers, columns
        if self.footer and self._if_open and not self.grid.closed:
            raise Refused(self._if_open)

    def _is_irregular(self, rows: Rows, columns: list[Sequence[Cell]]) -> bool:
        keys = ("\n" + "\n".join(map(str, columns[at])).lower() + "\n" for at in self._keys)
        return any(map(self._suspect.search, keys)) or sum(map(bool, rows[-1])) == 1

    def _is_data(self, number: int, row: list[Cell]) -> bool:
        texts = [str(cell).strip() for cell in row]
        keys = [texts[at] if at < len(row) else "" for at in self._keys]
        place, width = f"{self.name}, row {number}", len(self.header)
        units = number == self.skip + 1 and not any(keys) and not any(map(str.isdigit, "".join(texts)))
        if units or not any(texts) or row[:width] == self.header:
            self._gap = True
            return False
        ragged = (
            f"{place} has {counted(len(row), 'cell')}, and the header has {width}. The file is cut short, or a cell "
            f"with {self.layout!r} or a line break is not in quotes. Export it again."
        ) * (len(row) < width or any(texts[width:]))
        if self._is_footer(place, list(filter(None, texts)), keys, bool(ragged)):
            self._if_open = ragged * (not self._gap and sum(map(bool, texts)) == 1)
            self._gap = self.footer = True
            return False
        if ragged:
            raise Refused(ragged)
        if not all(keys):
            raise Refused(
                f"{place}, column {self.key[keys.index('')]}: the key is empty. Correct the file or, "
                "if the row holds totals, list its label in file.totals."
            )
        if self._unless_last:
            raise Refused(self._unless_last)
        self._counted = self._counted is not False and all(key[0].isdigit() for key in keys)
        self._gap = self.footer = False
        return True

    def _is_footer(self, place: str, filled: list[str], keys: list[str], ragged: bool) -> bool:
        """Totals or a note. A row that might also be data counts as one only if no data follows."""
        label, width = self._label(filled[0]), len(self.header)
        if not label and all(keys) and len(filled) > 1:
            return False
        named = self._could_be_key(keys)
        sums = [text == "=" or bool(spellings.number(text)) for text in filled[1:]]
        if label and not named and (all(sums) or filled[0] in keys or not any(keys)):
            return True
        if label and not label["more"] and filled[0] in keys and (all(sums) or (any(sums) and len(filled) < width)):
            problem = "looks like totals, but rows follow it. If it is data, set file.totals."
        else:
            words = len(filled) == 1 < width and " " in filled[0] and any(map(str.isalpha, filled[0]))
            note = words and (not named or (self._gap and (ragged or width > 2)))
            bare = not (any(keys) or ragged) and len(filled) < width - 1 and all(sums) and spellings.number(filled[0])
            if not (note or bare):
                return False
            problem = f"has no {' and '.join(self.key)}, and rows follow it. Correct the file."
        self._unless_last = self._unless_last or f"{place} {problem}"
        return True

    def _could_be_key(self, keys: list[str]) -> bool:
        """Words are no key where that is a number or a date."""
        types = [base(self.types.get(name, "numeric" if self._counted else "text")) for name in self.key]
        return all(
            key and not (type in NUMBERS | MOMENTS and key.lstrip("(")[:1].isalpha())
            for key, type in zip(keys, types, strict=True)
        )

    def _column(self, at: int) -> Iterator[Sequence[Cell]]:
        again = Export(self.grid.path, self.settings, self.key, self.types)
        return (columns[at] for _, columns in again.cells())

    def chunks(self, *, flagged: bool) -> Iterator[Chunk]:
        """`flagged` if the file must have the column that flags deletes."""
        readers = {
            name: (at := self.position(name), column(type, self.settings, partial(self._column, at)))
            for name, type in self.types.items()
        }
        flag = self.settings.file.deleted
        flag_at = self.position(flag) if flag and (flagged or self.has(flag)) else None
        for numbers, columns in self.cells():
            deleted = [] if flag_at is None else self._deleted(numbers, columns[flag_at])
            if any(deleted):
                keys = {name: readers[name] for name in self.key}
                live = [not gone for gone in deleted]
                gone = self._read(keys, numbers, columns, deleted)
                yield Chunk(self._read(readers, numbers, columns, live), list(compress(numbers, live)), gone, deleted)
            else:
                yield Chunk(self._read(readers, numbers, columns, None), numbers, {}, [])

    def _deleted(self, numbers: Sequence[int], cells: Sequence[Cell]) -> list[bool]:
        flags = [_DELETED.get(str(cell).strip().lower()) for cell in cells]
        if None in flags:
            problem = "does not say whether the row is deleted. Write true or false, 1 or 0, or D, I or U"
            raise self._refusal(self.settings.file.deleted or "", numbers, cells, cells[flags.index(None)], problem)
        return list(map(bool, flags))

    def _read(
        self,
        readers: Mapping[str, tuple[int, Column]],
        numbers: Sequence[int],
        columns: list[Sequence[Cell]],
        keep: list[bool] | None,
    ) -> Columns:
        read, numbers = {}, numbers if keep is None else list(compress(numbers, keep))
        for name, (at, reader) in readers.items():
            cells = columns[at] if keep is None else list(compress(columns[at], keep))
            try:
                read[name] = literals = reader(cells)
                if name in self.key and None in literals:
                    raise BadCell(cells[literals.index(None)], "leaves the key empty. Correct the file")
            except BadCell as bad:
                raise self._refusal(name, numbers, cells, bad.cell, bad.problem) from None
        return read

    def _refusal(self, name: str, numbers: Sequence[int], cells: Sequence[Cell], cell: Cell, problem: str) -> Refused:
        return Refused(f"{self.name}, row {numbers[cells.index(cell)]}, column {name}: {str(cell)[:60]!r} {problem}.")


class Empty(Refused):
    """A file with nothing in it."""


def _turned(rows: Iterable[list[Cell]]) -> list[Sequence[Cell]]:
    return list(zip(*rows, strict=True))
