"""The one service through which the command line and the console change a pipeline.

operations = Operations(direction, who)
preview = operations.plan(Replay(selection))             # what would change
operations.apply(Replay(selection), preview.fingerprint)  # refused if that is no longer what would change
"""

import hashlib
from collections.abc import Callable
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from tieout.model.errors import TieoutError
from tieout.pipeline.direction import Direction
from tieout.store.verdicts import Verdict


class Preview(Struct):
    changes: list[str]  # in words
    basis: object = None  # what the person agrees to. By default, `changes`
    report: Any = None  # for --json, and for a page
    good: bool = True

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.changes if self.basis is None else self.basis)).hexdigest()[:32]


class Outcome(Struct):
    text: str
    good: bool = True
    report: Any = None
    hint: str = ""  # the command to run next, which only the command line shows


class Action(Struct, frozen=True):
    """Something that an operator asks for. It holds only plain values, since the console sends it to a new process."""

    asks: ClassVar[bool] = False  # it loses something. So it is always planned, and its first change is a question

    @property
    def title(self) -> str:
        raise NotImplementedError

    def plan(self, operations: "Operations") -> Preview:
        """It changes nothing. An action that cannot know more beforehand gives its title."""
        return Preview([self.title])

    def apply(self, operations: "Operations") -> Outcome:
        raise NotImplementedError


class Operations:
    def __init__(self, direction: Direction, who: str, report: Callable[[str], None] = lambda _: None) -> None:
        """`who` goes into audit trails, and `report` hears of each step as it is done."""
        self.direction, self.config, self.who, self.report = direction, direction.config, who, report
        self.on_verdict: Callable[[Verdict], None] = lambda _: None

    def plan(self, action: Action) -> Preview:
        return action.plan(self)

    def apply(self, action: Action, fingerprint: str | None = None) -> Outcome:
        if fingerprint or action.asks:
            preview = action.plan(self)
            if fingerprint and fingerprint != preview.fingerprint:
                raise TieoutError(
                    "Nothing was done, because things have changed since the preview. Look again, and repeat it."
                )
        return action.apply(self)
