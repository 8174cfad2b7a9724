"""Commands for trying tieout on one machine."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tieout.cli.common import print_table, say

if TYPE_CHECKING:
    from tieout.stack.local import Stack

commands = typer.Typer()
stack = typer.Typer(help="Run PostgreSQL, Kafka and Connect on this machine.", no_args_is_help=True)
commands.add_typer(stack, name="stack")

Folder = Annotated[
    Path | None, typer.Option("--dir", metavar="D", help="Its data and logs. By default ~/.local/state/tieout/stack.")
]


def _stack(folder: Path | None) -> "Stack":
    from tieout.stack.local import Stack, default_folder

    return Stack(folder or default_folder())


@commands.command()
def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Leave it all running, and say what to try next.")] = False,
    folder: Annotated[Path | None, typer.Option("--dir", metavar="D", help="Use the stack in this folder.")] = None,
) -> None:
    """Run the ERP example end to end, on a local stack."""
    from tieout_erp.demo import demo

    raise typer.Exit(0 if demo(folder, keep=keep) else 1)


@stack.command()
def up(folder: Folder = None) -> None:
    """Start whatever is not running yet, and Jaeger if it is installed."""
    local = _stack(folder)
    local.up()
    local.start_jaeger()
    say(f"The stack is up. Its data and logs are in {local.folder}")
    print_table(["", ""], local.addresses().items())
    option = f" --dir {shlex.quote(str(folder))}" if folder else ""
    say(f'Next: eval "$(tieout stack env{option})"')


@stack.command()
def env(folder: Folder = None) -> None:
    """Print the stack's addresses as export lines."""
    local = _stack(folder)
    for name, value in (local.env() | local.jaeger.env()).items():
        print(f"export {name}={shlex.quote(value)}")


@stack.command()
def down(
    folder: Folder = None, delete: Annotated[bool, typer.Option("--delete", help="Also delete its data.")] = False
) -> None:
    """Stop it. Its data stays for the next `up`."""
    _stack(folder).down(delete=delete)
    say("The stack is down.")
