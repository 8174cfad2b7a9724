"""What becomes of a message that fails: it is parked for its owner, or it halts its table or the pipeline."""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import psycopg

from tieout.config import Config
from tieout.model.errors import Halt, TieoutError, forget_frames
from tieout.model.messages import Message, RawEvent, position, table_stream
from tieout.model.retry import is_outage, summary
from tieout.pg.db import Database
from tieout.store import state
from tieout.store.held import Hold, record_of

log = logging.getLogger(__name__)

_FORGIVEN_PER_SUCCESS = 0.1  # Ten successes cancel one failure. A stream that keeps failing more often is a flood.


class MessageHalt(Halt):
    def __init__(self, text: str, message: Message) -> None:
        super().__init__(text)
        self.message = message


def describe(message: Message) -> str:
    record = record_of(message)
    what = f"{message.stream} {message.type}" if isinstance(message, RawEvent) else message.stream
    where = position(record.topic(), record.partition(), record.offset())
    return f"{what}, key {message.ordering_key[:200]!r} (event_id {message.event_id or 'none'}, {where})"


def _hint(error: str) -> str:
    return " (`tieout setup` adds the source's new labels)" * error.startswith("invalid input value for enum")


def why(letter: Hold) -> str:
    """In one line, with the message's own values."""
    line = (letter.error or letter.cause).splitlines()[0].rstrip(".")
    return line + _hint(line) * bool(letter.error)


def dead_letter(message: Message, error: BaseException, handler: object = None) -> Hold:
    """Its cause leaves out the message's own values, so that letters which failed alike group together."""
    if isinstance(error, psycopg.Error | TieoutError):
        cause = re.sub(r'(?<=: )".*"$|\b\d+\b', "…", summary(error))
        cause += "" if handler else _hint(cause)
    else:
        frames = traceback.extract_tb(error.__traceback__)
        cause = type(error).__name__ + (f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "")
    trace = "".join(traceback.format_exception(error)) if handler else None
    text = str(error) if isinstance(error, psycopg.Error | TieoutError) else f"{type(error).__name__}: {error}"
    forget_frames(error)
    return Hold(message, "dead", f"{handler}: {cause}" if handler else cause, text[:4000], trace and trace[-16000:])


class Policy:
    """Counts each stream's recent failures. A transaction works on a copy, which replaces this one if it commits."""

    def __init__(self, config: Config, pressure: dict[str, float] | None = None) -> None:
        self._config = config
        self._pressure = dict(pressure or {})

    def copy(self) -> "Policy":
        return Policy(self._config, self._pressure)

    def succeeded(self, stream: str, messages: int) -> None:
        """Credit may go below zero: failures are found after their batch's successes have been counted."""
        self._pressure[stream] = self._pressure.get(stream, 0) - messages * _FORGIVEN_PER_SUCCESS

    def settle(self) -> "Policy":
        return Policy(self._config, {stream: level for stream, level in self._pressure.items() if level > 0})

    def admit(self, letter: Hold) -> None:
        """Raise if this failure may not be parked."""
        message, flood = letter.message, self._config.dead_letters.flood
        self._pressure[message.stream] = self._pressure.get(message.stream, 0) + 1 + _FORGIVEN_PER_SUCCESS
        failure = f"{describe(message)} failed: {why(letter)}."
        if not self._config.owner:
            remedy = "Nothing was skipped. Mend the cause and restart, or set `owner` to park such messages."
        elif self._pressure[message.stream] > flood + 0.5:
            remedy = (
                f"That is a flood: over {flood} messages have failed, so no more are parked. "
                f"Mend the cause, restart, and run: {self._config.command} dlq replay --all"
            )
        else:
            return
        halt = MessageHalt(f"{failure} {remedy}", message)
        if letter.traceback:
            halt.add_note(letter.traceback)
        raise halt


def unexpected(what: str, error: Exception) -> str:
    """The cause of a table's halt, for an error that nothing was prepared for."""
    if isinstance(error, psycopg.Error | TieoutError):
        said = summary(error)
    else:
        said = f"{type(error).__name__}: {summary(error)}"
        log.error("%s", what, exc_info=error)
    return f"{what}: {said.rstrip('.')}." + " Mend the cause, and run: tieout setup" * ("tieout setup" not in said)


@contextlib.contextmanager
def containing(target: Database, table: str, what: str) -> Iterator[None]:
    """For a job that goes through the tables: an error in one halts it, and the others have their turn."""
    try:
        yield
    except Exception as error:
        if is_outage(error) or isinstance(error, Halt):
            raise
        stream = table_stream(table)
        if all(halt.stream != stream for halt in state.halts(target)):
            state.halt(target, stream, cause := unexpected(what, error), retried=True)
            log.error("Halted %s: %s", stream, cause)
