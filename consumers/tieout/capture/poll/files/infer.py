"""The type that a column's cells suggest. In doubt it is text, which loses nothing."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from tieout.capture.poll.files import spellings
from tieout.capture.poll.files.columns import NULLS, ZONED, ZONELESS, each
from tieout.capture.poll.files.export import Export, column_name, folded
from tieout.capture.poll.files.grid import Cell, Refused
from tieout.config.kinds import PollSettings
from tieout.model.errors import ConfigError, nearest

_COUNTS = each(r"0|-?[1-9]\d{0,14}")
_SHAPE = str.maketrans("23456789", "1" * 8)
# Leading zeros, a telephone number's plus, too many digits for an amount, or a code such as 12E3.
_CODE = re.compile(r"^-?0\d|^\+[\d ]+$|(?<![\d.,])\d{16}|^\d+[eE]\d|^(?:\d{4} ){2}|^\d+-$").search


class Guess:
    def __init__(self, settings: PollSettings, *, key: bool) -> None:
        self.settings, self.key = settings, key
        self.kinds: set[str] = set()
        self.currencies: set[str] = set()
        self.seen: set[str] = set()

    def see(self, cells: Sequence[Cell]) -> None:
        if "text" in self.kinds:
            return
        texts = {cell.strip() for cell in set(cells) if isinstance(cell, str)} - NULLS - {*self.settings.file.nulls}
        if Decimal in set(map(type, cells)):
            self.kinds.add("number")
        lines = "\n".join(texts)
        if lines.count("\n") >= len(texts):
            self.kinds.update(["text"] if texts else [])
        elif _COUNTS(lines + "\n"):
            self.kinds.add("whole")
        else:
            self._classify(set(lines.translate(_SHAPE).split("\n")))  # amounts and times come in few shapes
            if "date" in self.kinds:  # and so do codes, which only their digits tell from days
                self._classify(texts)

    def _classify(self, texts: set[str]) -> None:
        if len(self.seen) > 100_000:
            self.seen.clear()
        for text in texts - self.seen:
            if "text" not in self.kinds:
                self.kinds.add(self._kind(text))
                self.seen.add(text)

    def _kind(self, text: str) -> str:
        if len(text) > 100:
            return "text"
        if text.lower() in ("true", "false"):
            return "boolean"
        if spellings.number(text):
            self.currencies.update(spellings.CURRENCY.findall(text))
            return "text" if _CODE(text) or len(self.currencies) > 1 else "whole" if text.isdecimal() else "number"
        try:
            moments = spellings.moments(text, self.settings.file.dates).values()
        except ValueError:
            return "text"
        if not moments or re.fullmatch(r"\d\d?([.-])\d\d?\1\d\d?", text):  # a version or an account, perhaps
            return "text"
        return ZONED if any(moment.tzinfo for moment in moments) else ZONELESS if ":" in text else "date"

    @property
    def type(self) -> str:
        kinds = self.kinds
        if kinds and kinds <= {"whole", "number"}:
            return "numeric" if not self.key else "bigint" if kinds == {"whole"} else "text"
        if kinds in ({"boolean"}, {"date"}, {ZONED}):
            return min(kinds)
        if kinds and kinds <= {"date", ZONELESS, ZONED} and self.settings.timezone:
            return ZONED
        return ZONELESS if kinds and kinds <= {"date", ZONELESS} else "text"


def describe(export: Export, known: Mapping[str, str]) -> dict[str, str | None]:
    """A column goes by the name that the settings or the replica have for it, and else by its heading in snake_case."""
    settings = export.settings
    spelled = [*known, *settings.columns.values(), *settings.exclude, settings.cursor, *settings.types, *export.key]
    names = {folded(name): name for name in spelled if name}
    columns = [names.get(folded(heading), column_name(heading)) for heading in export.header]
    columns = [name for name in columns if folded(name) not in ("", folded(settings.file.deleted or ""))]
    for name in filter(None, [*settings.types, settings.cursor]):
        if not export.has(name):
            raise ConfigError(f"The settings name {name}, which is no column of {export.name}.{nearest(name, columns)}")
    given = {**dict.fromkeys(settings.exclude, "text"), **known, **settings.types}
    guesses = {name: Guess(settings, key=name in export.key) for name in columns if name not in given}
    places = {name: export.position(name) for name in columns if name not in settings.exclude}
    empty = True
    for _, cells in export.cells() if guesses else ():
        empty = False
        for name, guess in guesses.items():
            guess.see(cells[places[name]])
    if guesses and empty:
        raise Refused(f"{export.name} has no rows to show its columns' types. Give them in `types`.")
    return {name: given.get(name) or guesses[name].type for name in columns}
