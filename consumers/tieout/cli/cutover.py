"""The command that moves a table's master."""

from typing import Annotated

import typer

from tieout.cli.common import DEFAULT_CONFIG, ConfigFile, Yes, load, perform
from tieout.model.errors import ConfigError

commands = typer.Typer()


@commands.command()
def cutover(
    tables: Annotated[list[str], typer.Argument(metavar="TABLE", help="Names, or patterns such as 'sales_*'.")],
    check: Annotated[
        bool, typer.Option("--check", help="Only compare, while writes go on. It shortens the pause.")
    ] = False,
    quiet_for: Annotated[str, typer.Option(metavar="DURATION", help="How long there must be no write.")] = "500ms",
    trust: Annotated[str, typer.Option(metavar="DURATION", help="How old a verdict may be.")] = "15m",
    undo: Annotated[bool, typer.Option("--undo", help="Apply the source's changes again.")] = False,
    yes: Yes = False,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Make the target the master of a group of tables."""
    from tieout.ops.migration.actions import CutOver, UndoCutover

    if undo and check:
        raise ConfigError("--check compares before a cutover, and --undo reverses one. Give only one of them.")
    perform(
        load(config), UndoCutover(tuple(tables)) if undo else CutOver(tuple(tables), quiet_for, trust, check), yes=yes
    )
