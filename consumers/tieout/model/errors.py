"""Errors that tieout raises on purpose. Each message names the cause and the remedy, and holds no secret."""

import difflib
from collections.abc import Iterable

ON_THE_WAY_BACK = "On the way back: "
_secrets: set[str] = set()
_SHORTEST_SECRET = 4  # masking anything shorter would garble ordinary words


def hide(secret: str | None) -> None:
    """Keep `secret` out of everything that passes through `redact`."""
    if secret and len(secret) >= _SHORTEST_SECRET:
        _secrets.add(secret)


def redact(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to `name`, or nothing."""
    by_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_case, n=1)
    return f" Did you mean {by_case[close[0]]!r}?" if close else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class TieoutError(Exception):
    exit_status = 1
    is_back = False  # it arose on the way back of a two-way pipeline

    def __str__(self) -> str:
        return ON_THE_WAY_BACK * self.is_back + redact(super().__str__())


class ConfigError(TieoutError):
    """The call, the configuration or a service's settings are wrong."""

    exit_status = 2


class Outage(TieoutError):
    """A service is away. The work is tried again later, and no message is blamed."""


class Retry(Outage):
    """Raise this in a handler when something that it needs is down: the event is delivered again, never parked."""


class Refuse(TieoutError):
    """Raise this in a command's handler to say no. Its writes are undone, and the reason is the reply."""


class Parked(TieoutError):
    """The write that was waited for is a dead letter, or is held behind one or behind a halt."""


class Timeout(TieoutError, TimeoutError):
    """The write that was waited for has not arrived yet."""


class BadMessage(TieoutError):
    """One message cannot be applied."""


class Referenced(BadMessage):
    """Deleting a row would take other rows or values with it, which nobody asked for."""


class Drift(TieoutError):
    """A table or aggregate no longer looks as declared. It halts, and its messages are held."""


class Halt(TieoutError):
    """The whole pipeline must stop until a person has acted."""


class StandingHalt(Halt):
    """A halt that is on record in the target already."""


class Gap(Halt):
    """The stream's history is broken. Unlike other halts it outlasts a restart: only `tieout heal` lifts it."""


def forget_frames(error: BaseException | None) -> None:
    """Call this once a failure is on record. Its traceback would keep the whole batch in memory, in a cycle."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        forget_frames(error.__cause__)
        error = error.__context__
