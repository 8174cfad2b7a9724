"""Mirror a database through Debezium and Kafka, handle its events once, and prove that the copy is right."""

import os

from tieout.handlers.app import App, Run, Step, defer
from tieout.handlers.emit import Avro, emit, send, start, token
from tieout.model.errors import Parked, Refuse, Retry, TieoutError, Timeout
from tieout.model.messages import Call, Change, Command, Event, Reply
from tieout.model.source import Page, Source

__all__ = [
    "App",
    "Avro",
    "Call",
    "Change",
    "Command",
    "Event",
    "Page",
    "Parked",
    "Refuse",
    "Reply",
    "Retry",
    "Run",
    "Source",
    "Step",
    "TieoutError",
    "Timeout",
    "defer",
    "emit",
    "send",
    "start",
    "token",
    "wait_for",
]


def wait_for(token: str, timeout: float = 5, *, config: str | os.PathLike[str] = "tieout.toml") -> None:
    """Return once the target shows the write that `tieout.token` stood for. Raises `Parked` or `Timeout`."""
    from tieout.ops.migration import wait

    wait.wait_for(token, timeout, config)
