"""A CSV file or a workbook as rows of cells."""

import contextlib
import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from msgspec import Struct

from tieout.config.kinds import Files
from tieout.model.errors import TieoutError, nearest

HEADER_SEARCH_ROWS = 50
_CHUNK, _CHUNK_BYTES = 2_000, 4_000_000
_LONGEST_CELL = 900_000
_MOST_COLUMNS, _MOST_ROWS = 1600, 1_048_576
# These limit a workbook's unpacked bytes. All but its sheets is kept in memory.
_LARGEST_SHEETS, _LARGEST_REST = 1_000_000_000, 100_000_000
_SHEETS = "xl/worksheets/"
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")
_NO_RESULT = re.compile(rb"</f>(?:<v ?/>|<v></v>|</c>)")


class Refused(TieoutError):
    """A file that is not taken."""


class Damaged(Struct, frozen=True):
    """A cell whose value is lost. It matters only in a column that is wanted."""

    text: str
    problem: str

    def __str__(self) -> str:
        return self.text


Cell = str | Decimal | Damaged  # a workbook's fractions are no text, so their decimal mark is never in doubt
Rows = list[list[Cell]]


class Grid:
    """A file can be laid out in several ways, by separator or by sheet. The header shows which is meant."""

    sealed = False  # whether the format shows that a file is complete
    closed = True  # whether its last cell has an end

    def __init__(self, path: Path, options: Files) -> None:
        self.path, self.options = path, options

    def heads(self) -> dict[str, Rows]:
        raise NotImplementedError

    def chunks(self, layout: str, skip: int, width: int) -> Iterator[Rows]:
        raise NotImplementedError


class Text(Grid):
    @contextlib.contextmanager
    def _open(self) -> Iterator[TextIO]:
        encoding = self.options.encoding
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        try:
            with self.path.open(encoding=encoding) as file:
                yield file
        except UnicodeError:
            raise Refused(
                f"{self.path.name} is not {encoding.removesuffix('-sig')} text, or is cut in the middle of a letter. "
                'Declare its encoding, such as file.encoding = "cp1251".'
            ) from None

    def _lines(self, file: TextIO) -> Iterator[str]:
        line, longest = "\n", 4 * _LONGEST_CELL
        for line in iter(partial(file.readline, longest), ""):
            if len(line) == longest:
                raise Refused(f"{self.path.name} has a line of over {longest:,} characters. Is it the right file?")
            yield line
        self.closed = line.endswith(("\n", '"'))

    def heads(self) -> dict[str, Rows]:
        with self._open() as file:
            lines = list(itertools.islice(self._lines(file), HEADER_SEARCH_ROWS))
        heads: dict[str, Rows] = {}
        for separator in self.options.separator or ",;\t|":
            rows = heads[separator] = []
            with contextlib.suppress(csv.Error):
                rows.extend(map(list, csv.reader(lines, delimiter=separator, skipinitialspace=self.options.trim)))
        return heads

    def chunks(self, layout: str, skip: int, width: int) -> Iterator[Rows]:
        with self._open() as file:
            lines = self._lines(file)
            reader = partial(csv.reader, lines, delimiter=layout, skipinitialspace=self.options.trim)
            done = len(list(itertools.islice(reader(), skip)))  # a title may have stray quotes
            records: Iterator[Any] = reader(strict=True)
            while True:
                rows: Rows = []
                limit = file.buffer.tell() + _CHUNK_BYTES
                try:
                    while (
                        len(rows) < _CHUNK and file.buffer.tell() < limit and (row := next(records, None)) is not None
                    ):
                        rows.append(row)
                        rows.extend(itertools.islice(records, 49))
                except csv.Error as error:
                    raise Refused(
                        f"{self.path.name}, row {done + len(rows) + 1}: {error}. The file is cut short, or a quote "
                        "is not closed or not doubled. Export it again."
                    ) from None
                if not rows:
                    return
                done += len(rows)
                yield rows


class Workbook(Grid):
    sealed = True  # a zip file's index comes last

    @contextlib.contextmanager
    def _open(self, *, formulas: bool = False) -> Iterator[Any]:
        import openpyxl

        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        with self.path.open("rb") as file:
            try:
                parts = zipfile.ZipFile(file).infolist()
                sheets = sum(part.file_size for part in parts if part.filename.startswith(_SHEETS))
                if sheets > _LARGEST_SHEETS or sum(part.file_size for part in parts) - sheets > _LARGEST_REST:
                    raise Refused(
                        f"{self.path.name} unpacks to over 1 GB of sheets or 100 MB of other parts. Export it as CSV."
                    )
                yield openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
            except Refused:
                raise
            except Exception as error:  # zip, zlib, XML and openpyxl each have several of their own
                raise Refused(
                    f"{self.path.name} is cut short, has a password, or is no xlsx workbook ({error}). Export it again."
                ) from None

    def _rows(self, sheet: Any, width: int | None) -> Iterator[Sequence[Any]]:
        sheet.reset_dimensions()  # many writers state them wrongly
        for number, row in enumerate(sheet.iter_rows(max_col=width)):
            if number == _MOST_ROWS:
                raise Refused(f"{self.path.name} has more rows than a sheet can. Export it as CSV.")
            yield row[:_MOST_COLUMNS]

    def heads(self) -> dict[str, Rows]:
        with self._open() as book:
            name, sheets = self.options.sheet, {sheet.title: sheet for sheet in book.worksheets}
            if name is not None and name not in sheets:
                raise Refused(f"{self.path.name} has no sheet {name!r}, which file.sheet names.{nearest(name, sheets)}")
            wanted = [name] if name else [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
            heads = {title: itertools.islice(self._rows(sheets[title], None), HEADER_SEARCH_ROWS) for title in wanted}
            return {title: [list(map(_cell, row)) for row in rows] for title, rows in heads.items()}

    def _has_uncalculated(self) -> bool:
        """Programs other than spreadsheets write formulas with no result, which would read as empty cells."""
        with zipfile.ZipFile(self.path) as archive:
            for name in filter(lambda name: name.startswith(_SHEETS), archive.namelist()):
                with archive.open(name) as part:
                    tail = b""
                    while block := part.read(1 << 20):
                        if _NO_RESULT.search(tail + block):
                            return True
                        tail = block[-20:]
        return False

    def chunks(self, layout: str, skip: int, width: int) -> Iterator[Rows]:
        with contextlib.ExitStack() as books:
            cells = self._rows(books.enter_context(self._open())[layout], width)
            rows: Iterator[list[Cell]] = (list(map(_cell, row)) for row in cells)
            if self._has_uncalculated():
                written = self._rows(books.enter_context(self._open(formulas=True))[layout], width)
                rows = (list(map(_calculated, *pair)) for pair in zip(cells, written, strict=True))
            rows = itertools.islice(rows, skip, None)
            while chunk := list(itertools.islice(rows, _CHUNK)):
                yield chunk


def _calculated(cell: Any, written: Any) -> Cell:
    if written.data_type == "f" and cell.value is None and cell.data_type == "n":
        return Damaged("=", "is a formula that was never calculated. Open the workbook in a spreadsheet and save it")
    return _cell(cell)


def _cell(cell: Any) -> Cell:
    if (value := cell.value) is None:
        return ""
    if cell.data_type == "e":
        return Damaged(value, "is a formula's error. Correct the workbook")
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime):
        timed = value.time() != time() or "h" in cell.number_format.lower()
        return value.isoformat(" ") if timed else value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if not abs(value) < 1e15:
        return Damaged(str(value), "has more digits than a workbook keeps of a number. Export the column as text")
    if value != int(value):
        return Decimal(f"{value:.15g}")  # as a spreadsheet shows it: 0.1 + 0.2 is 0.3
    shown = cell.number_format
    return str(int(value)).zfill(0 if shown.strip("0") else len(shown))


def grid(path: Path, options: Files) -> Grid:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".zip", ".gz"):
        raise Refused(f"{path.name} is not a kind of file that tieout reads. Save it as xlsx or CSV.")
    return (Workbook if suffix in (".xlsx", ".xlsm") else Text)(path, options)
