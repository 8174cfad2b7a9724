"""A column's cells as canonical literals, a chunk at a time. Usual spellings are matched for a whole chunk at once."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from tieout.capture.poll.files import spellings
from tieout.capture.poll.files.grid import Cell, Damaged
from tieout.capture.poll.files.spellings import Readings
from tieout.config.kinds import PollSettings
from tieout.model.tables import INTEGERS, NUMBERS
from tieout.model.times import zone

Literals = Sequence[str | None]
ZONED, ZONELESS = "timestamp with time zone", "timestamp without time zone"
MOMENTS = {"date", ZONED, ZONELESS}
_ALIASES = {
    **dict.fromkeys(["int", "int4"], "integer"),
    **dict.fromkeys(["float", "float8"], "double precision"),
    "int2": "smallint",
    "int8": "bigint",
    "decimal": "numeric",
    "float4": "real",
    "bool": "boolean",
    "timestamp": ZONELESS,
    "timestamptz": ZONED,
    "time": "time without time zone",
}
NULLS = {"", "NULL", "null", "\\N"}


def base(type: str) -> str:
    name = " ".join(re.sub(r"\(.*?\)", " ", type.lower()).split())
    return _ALIASES.get(name, name)


def each(pattern: str) -> Callable[[str], object]:
    """Whether each line of a text is empty or matches."""
    return re.compile(rf"(?:(?:{pattern})?\n)*+", re.ASCII).fullmatch


class BadCell(Exception):
    def __init__(self, cell: Cell, problem: str) -> None:
        super().__init__(problem)
        self.cell, self.problem = cell, problem


class Column:
    """Text. `everything` reads the column again from the top, for a spelling that only other rows can settle."""

    def __init__(self, type: str, settings: PollSettings, everything: Callable[[], Iterable[Sequence[Cell]]]) -> None:
        self.type, self.settings, self.everything = type, settings, everything
        self.nulls = {"", *settings.file.nulls}

    def __call__(self, cells: Sequence[Cell]) -> Literals:
        texts: Sequence[Any] = cells
        try:
            joined = "".join(texts)
        except TypeError:
            joined = "".join(texts := [_text(cell) for cell in cells])
        if "\0" in joined:
            raise BadCell(next(c for c in texts if "\0" in c), "has a zero byte. Export the file again")
        if self.settings.file.trim:
            texts = list(map(str.strip, texts))
        if len(self.nulls) > 1:
            return [None if text in self.nulls else text for text in texts]
        return texts if all(texts) else [text or None for text in texts]


def _text(cell: Cell) -> str:
    if isinstance(cell, Damaged):
        raise BadCell(cell, cell.problem)
    return cell if isinstance(cell, str) else spellings.plain(cell)


class Typed(Column):
    """Each spelling narrows the conventions that the column can be following."""

    remedy = hint = ""
    conventions: frozenset[str] = frozenset()

    def read(self, text: str) -> Readings:
        if self.type == "boolean":
            return spellings.TRUTH.get(text.lower(), {})
        return str(UUID(text)) if self.type == "uuid" else spellings.clock(text).isoformat()

    def quick(self, cells: Sequence[str], lines: str) -> Literals | None:
        return None

    def __call__(self, cells: Sequence[Cell]) -> Literals:
        texts: Sequence[Any] = cells
        with contextlib.suppress(TypeError, ValueError, OverflowError):  # cell by cell, it is read or explained
            lines = "\n".join(texts) + "\n"
            if len(self.nulls) == 1 and lines.count("\n") == len(cells) and (done := self.quick(texts, lines)):
                return done
        found = {cell: self.readings(cell) for cell in dict.fromkeys(cells)}
        open = {cell: readings for cell, readings in found.items() if isinstance(readings, dict)}
        if any(map(self._ambiguous, open.values())):
            self._settle()
        literals: dict[Cell, Any] = found
        for cell, readings in open.items():
            if self._ambiguous(readings):
                meanings = " or ".join(readings[c] for c in sorted(self.conventions))
                raise BadCell(cell, f"can be {meanings}, and no other row settles it. {self.remedy}")
            literals[cell] = readings[min(self.conventions)]
        return list(map(literals.__getitem__, cells))

    def readings(self, cell: Cell) -> Readings | None:
        text = _text(cell).strip()
        if text in self.nulls or text in NULLS:
            return None
        try:
            readings = text if isinstance(cell, Decimal) and self.type in NUMBERS else self.read(text[:200])
        except (ValueError, OverflowError) as error:
            if isinstance(error, Unfit):
                raise BadCell(cell, str(error)) from None
            readings = {}
        if not readings or len(text) > 200:
            raise BadCell(
                cell,
                f"cannot be read as {self.type}. Correct the file, or change the column's entry in `types`; "
                f"if it means no value, list it in file.nulls{self.hint}",
            )
        if isinstance(readings, dict):
            if self.conventions.isdisjoint(readings):
                raise BadCell(
                    cell,
                    f"is not written as the settings or the column's other rows are. Correct the file. {self.remedy}",
                )
            self.conventions = self.conventions.intersection(readings)
        return readings

    def _ambiguous(self, readings: dict[str, str]) -> bool:
        return len({readings[convention] for convention in self.conventions}) > 1

    def _settle(self) -> None:
        for cells in self.everything():
            for cell in dict.fromkeys(cells):
                with contextlib.suppress(BadCell):  # it is reported when its turn comes
                    self.readings(cell)
                if len(self.conventions) == 1:
                    return


class Unfit(ValueError):
    """A value that is well spelled, and that its column cannot hold."""


class Number(Typed):
    remedy = 'Set file.decimal to "." or ","'
    _whole = staticmethod(each(r"0|-?[1-9]\d*+"))
    _grouped = staticmethod(each(r"(?:-?[1-9](?:\d{0,2}(?: \d{3})++|\d*+)|0|-0(?=\.0*+[1-9]))(?:\.\d++)?"))
    _rounded = re.compile(r"[eE]\+?(1[1-9]|[2-9]\d|\d{3})$").search

    def __init__(self, type: str, settings: PollSettings, everything: Callable[[], Iterable[Sequence[Cell]]]) -> None:
        super().__init__(type, settings, everything)
        self.conventions = frozenset(settings.file.decimal or ".,")
        self.currencies: set[str] = set()

    def read(self, text: str) -> Readings:
        readings = spellings.number(text)
        if readings:
            self.currencies.update(spellings.CURRENCY.findall(text))
        if len(self.currencies) > 1:
            raise Unfit('is in another currency than earlier rows. Give the column the type "text" in `types`')
        if readings and self._rounded(text) and self.type not in ("real", "double precision"):
            raise Unfit("is a long number that a spreadsheet has rounded. Export the column as text")
        return readings

    def quick(self, cells: Sequence[str], lines: str) -> Literals | None:
        if self._whole(lines):
            return [cell or None for cell in cells]
        if len(self.conventions) > 1:
            return None
        mark, other = ".," if "." in self.conventions else ",."
        for separator in (other, "\u00a0", "\u202f"):
            lines = lines.replace(separator, " ")
        lines = lines.replace(mark, ".")
        if not self._grouped(lines):
            return None
        numbers = lines[:-1].replace(" ", "").split("\n")
        return [n.rstrip("0").rstrip(".") if "." in n else n or None for n in numbers]

    def __call__(self, cells: Sequence[Cell]) -> Literals:
        literals = super().__call__(cells)
        if self.type in INTEGERS and "." in "".join(filter(None, literals)):
            cell = next(cell for cell, literal in zip(cells, literals, strict=True) if "." in (literal or ""))
            raise BadCell(cell, f"has a fraction, and the column is {self.type}. Make it numeric, also in the replica")
        return literals


class Moment(Typed):
    remedy = 'Set file.dates to "dmy", "mdy" or "ymd"'
    hint = "; if the month comes first, set file.dates"
    _iso = staticmethod(each(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d(?::\d\d)?)?"))
    _timed = staticmethod(each(r"[\d./-]{8,10} [012]\d:\d\d:\d\d"))

    def __init__(self, type: str, settings: PollSettings, everything: Callable[[], Iterable[Sequence[Cell]]]) -> None:
        super().__init__(type, settings, everything)
        self.conventions = frozenset([settings.file.dates] if settings.file.dates else ["dmy", "mdy", "ymd"])
        self.zone = zone(settings.timezone) if settings.timezone else None
        self._days: dict[str, str] = {}

    def read(self, text: str) -> Readings:
        if re.fullmatch(r"\d{5}([.,]\d+)?", text):
            raise Unfit("is a spreadsheet's count of days, from 1900 or from 1904. Format the column as dates")
        found = spellings.moments(text, self.settings.file.dates)
        readings = {order: self._literals([moment])[0] for order, moment in found.items()}
        return readings.get("") or readings

    def _literals(self, moments: list[datetime]) -> list[str]:
        if self.type == "date":
            if any(moment.time() != time() for moment in moments):
                raise Unfit("has a time, and the column is date. Make it a timestamp, also in the replica")
            return [moment.date().isoformat() for moment in moments]
        zoned, local = self.type == ZONED, self.zone
        if local is None and any((moment.tzinfo is None) == zoned for moment in moments):
            raise Unfit(f'does not fit {self.type} unless the table has a zone, such as timezone = "Europe/Riga"')
        if zoned:
            place = datetime.combine  # several times as fast as `replace`
            moments = [(m if m.tzinfo else place(m, m.time(), local)).astimezone(UTC) for m in moments]
        elif local:
            moments = [m.astimezone(local).replace(tzinfo=None) if m.tzinfo else m for m in moments]
        # And msgspec writes them ten times as fast as `isoformat`.
        return msgspec.json.encode(moments).decode()[2:-2].replace("T", " ").replace("Z", "+00:00").split('","')

    def quick(self, cells: Sequence[str], lines: str) -> Literals | None:
        if self.type == "date":
            return list(map({cell: self._day(cell) if cell else None for cell in set(cells)}.__getitem__, cells))
        present = list(filter(None, cells))
        if not self._iso(lines):
            if not self._timed(lines):
                return None
            present = [self._day(cell[:-9]) + cell[-9:] for cell in present]
        literals = iter(self._literals(list(map(datetime.fromisoformat, present))))
        return [next(literals) if cell else None for cell in cells]

    def _day(self, text: str) -> str:
        """A day that has one meaning by now. Days repeat, so each is read once."""
        if (day := self._days.get(text)) is None:
            found = spellings.moments(text, self.settings.file.dates)
            moment = found.get("" if "" in found or len(self.conventions) > 1 else min(self.conventions))
            if moment is None or ":" in text:
                raise ValueError
            day = self._days[text] = moment.date().isoformat()
        return day


def column(type: str, settings: PollSettings, everything: Callable[[], Iterable[Sequence[Cell]]] = tuple) -> Column:
    type = base(type)
    kind = Number if type in NUMBERS else Moment if type in MOMENTS else Column
    return (Typed if type in ("boolean", "uuid", "time without time zone") else kind)(type, settings, everything)
