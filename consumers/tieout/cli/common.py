"""Options and output that all commands share."""

import getpass
import signal
import socket
import sys
import threading
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import msgspec
import typer

from tieout.model.errors import ConfigError, redact
from tieout.telemetry import logs

if TYPE_CHECKING:
    from tieout.ops.operations import Action, Operations
    from tieout.pg.db import Database
    from tieout.pipeline.direction import Direction

DEFAULT_CONFIG = Path("tieout.toml")
ConfigFile = Annotated[
    Path, typer.Option("--config", "-c", metavar="FILE", envvar="TIEOUT_CONFIG", help="The pipeline's configuration.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and do nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Limit = Annotated[int, typer.Option(min=0, max=10**6, help="The most to list.")]

backwards = ContextVar("backwards", default=False)

_COLOURS = {
    **dict.fromkeys(("ok", "agreed", "RUNNING", "completed"), "green"),
    **dict.fromkeys(("warning", "repaired", "unverified", "waiting", "blocked"), "yellow"),
    **dict.fromkeys(("problem", "diverged", "dead", "halted", "FAILED", "stuck"), "red"),
}


def load(path: Path, *, service: bool = False) -> "Direction":
    from tieout import plan

    logs.configure(service=service)
    forward = plan.load(path)
    if not backwards.get():
        return forward
    if forward.back is None:
        raise ConfigError("No table has `owners`, so there is no way back. Leave out --back.")
    return forward.back


def target(direction: "Direction") -> "Database":
    from tieout.pg.db import target_of

    return target_of(direction.config)


def operations(direction: "Direction") -> "Operations":
    from tieout.ops.operations import Operations

    try:
        who = f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user often has no name
        who = socket.gethostname()
    return Operations(direction, who, did)


def perform(
    direction: "Direction", action: "Action", *, dry_run: bool = False, json: bool = False, yes: bool = False
) -> NoReturn:
    """Show what an action would do, or do it and show how it went."""
    service, fingerprint = operations(direction), None
    if dry_run or (action.asks and not yes):
        preview = service.plan(action)
        if dry_run:
            print_json(preview.report) if json else say("\n".join(preview.changes))
            finish(preview.good)
        if not sys.stdin.isatty():
            raise ConfigError(
                f"{preview.changes[0]} Nothing was done: there is no terminal to ask. Confirm with --yes."
            )
        typer.confirm(preview.changes[0], abort=True)
        fingerprint = preview.fingerprint
    outcome = service.apply(action, fingerprint)
    if json:
        print_json(outcome.report)
    elif outcome.text:
        say(f"{outcome.text} {outcome.hint}".rstrip(), None if outcome.good else "red")
    finish(outcome.good)


def say(text: str = "", colour: str | None = None) -> None:
    typer.secho(logs.printable(redact(text)), fg=colour)


def did(step: str) -> None:
    say(f"  ✓ {step}")


def fail(text: str, status: int) -> NoReturn:
    typer.secho(f"error: {logs.printable(redact(text))}", fg="red", err=True)
    sys.exit(status)


def finish(good: object) -> NoReturn:
    raise typer.Exit(0 if good else 1)


def print_json(report: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(logs.printable(name)), overflow="fold") for name in header),
        box=None,
        pad_edge=False,
        header_style="dim",
        show_header=any(header),
    )
    for row in rows:
        cells = [f"{cell:,}" if type(cell) is int else logs.printable(redact(str(cell))) for cell in row]
        table.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in cells))
    console = Console(width=None if sys.stdout.isatty() else 200)
    with console.capture() as capture:
        console.print(Padding.indent(table, 2))
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def stop_on_signal() -> threading.Event:
    """SIGTERM or Ctrl-C asks for a clean stop. A second one ends the process at once, which is safe too."""
    stop = threading.Event()

    def request(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stop.set).start()  # this thread may be inside the event's own lock

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, request)
    return stop
