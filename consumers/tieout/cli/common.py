"""Options and output that all commands share."""

import signal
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
    from tieout.config import Config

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


def load(path: Path, *, service: bool = False) -> "Config":
    from tieout.config import file
    from tieout.twoway import pair

    logs.configure(service=service)
    loaded = file.load(path)
    if not backwards.get():
        return loaded
    if (back := pair.back(loaded)) is None:
        raise ConfigError("No table has `owners`, so there is no way back. Leave out --back.")
    return back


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


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise ConfigError(f"{question} Nothing was done: there is no terminal to ask. Confirm with --yes.")
    typer.confirm(question, abort=True)


def stop_on_signal() -> threading.Event:
    """SIGTERM or Ctrl-C asks for a clean stop. A second one ends the process at once, which is safe too."""
    stop = threading.Event()

    def request(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stop.set).start()  # this thread may be inside the event's own lock

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, request)
    return stop
