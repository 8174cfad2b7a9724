"""What is wrong with a pipeline, as data. Status, console, metrics and notifications all read the same list."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from tieout.model.errors import ON_THE_WAY_BACK, ConfigError

# A problem with reaching or using a service has its name as the code.
SERVICES = ("source", "target", "kafka", "connect")

Level = Literal["ok", "warning", "problem"]
Findings = Iterator[tuple[Level, str]]  # what one of `tieout doctor`'s checks yields


class Problem(Struct, frozen=True):
    code: str  # what kind of problem it is, such as "halt" or "dead"
    subject: str  # the table, stream or service that has it. With the code, it tells one problem from another
    cause: str
    remedy: str = ""  # empty if the cause is an error's message, which has its own
    severity: Literal["error", "pending"] = "error"  # what is pending ends by itself, so nobody is notified
    direction: Literal["forward", "back"] = "forward"

    @property
    def key(self) -> str:
        """Stays the same for as long as it is the same problem."""
        return f"{self.code} {self.subject}".strip() + " back" * (self.direction == "back")

    @property
    def text(self) -> str:
        return ON_THE_WAY_BACK * (self.direction == "back") + f"{self.cause} {self.remedy}".strip()


def refuse(reasons: Iterable[str]) -> None:
    if found := list(reasons):
        raise ConfigError("\n".join(found))


def as_problems(texts: Iterable[str]) -> Findings:
    return (("problem", text) for text in texts)
