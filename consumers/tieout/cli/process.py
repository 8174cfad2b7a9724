"""Commands for processes, and for commands that nobody has answered."""

from typing import TYPE_CHECKING, Annotated
from uuid import UUID

import typer

from tieout.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    Json,
    Limit,
    finish,
    load,
    operations,
    perform,
    print_json,
    print_table,
    say,
    target,
)
from tieout.model.errors import ConfigError
from tieout.model.times import ago

if TYPE_CHECKING:
    from tieout.store.processes import Line

commands = typer.Typer()
process = typer.Typer(help="See where each process is, and resume or cancel it.", no_args_is_help=True)
command = typer.Typer(help="See the commands that nobody has answered in time.", no_args_is_help=True)
commands.add_typer(process, name="process")
commands.add_typer(command, name="commands")

Names = Annotated[list[str] | None, typer.Argument(metavar="ID or KEY")]


def _print_lines(lines: "list[Line]") -> None:
    print_table(
        ["id", "process", "key", "state", "step", "moved", "why"],
        [(p.id, p.name, p.key, p.state, p.step or "", ago(p.moved_at), p.why or "") for p in lines],
    )


@process.command("list")
def list_(
    state: Annotated[
        list[str] | None,
        typer.Option(
            help="running, compensating or stuck (the default is these), completed, compensated or abandoned."
        ),
    ] = None,
    key: Annotated[str | None, typer.Option(help="Only this key.")] = None,
    limit: Limit = 50,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """List processes, with the step that each is in and why."""
    from tieout.store import processes

    with target(load(config)) as db:
        lines = processes.lines(db, state or (), key, limit)
    if json:
        print_json(lines)
    elif lines:
        _print_lines(lines)
    else:
        say("No process matches." if state or key else "No process is under way. For others: --state completed")
    finish(all(line.state != "stuck" for line in lines))


@process.command()
def show(
    name: Annotated[str, typer.Argument(metavar="ID or KEY")], config: ConfigFile = DEFAULT_CONFIG, json: Json = False
) -> None:
    """Show one process: its steps, their results and its history."""
    from tieout.store import processes

    with target(load(config)) as db:
        one = processes.detail(db, name)
    if json:
        print_json(one)
        return
    facts = {"id": one.id, "process": one.name, "key": one.key, "state": one.state, "why": one.why}
    print_table(["", ""], [fact for fact in (*facts.items(), ("input", one.input), ("trace", one.trace_id)) if fact[1]])
    say()
    print_table(["step", "", "result"], [(step, fate, one.results.get(step, "")) for step, fate in one.steps.items()])
    say()
    history = [(one.started_at, "started"), *one.history]
    print_table(["when (UTC)", ""], [(f"{at:%Y-%m-%d %H:%M:%S}", what) for at, what in history])


@process.command("retry", help="Send the step that a process is in once more.")
@process.command("cancel", help="Compensate a running process, or have a stuck one give up what it is stuck on.")
def order(
    context: typer.Context,
    names: Names = None,
    stuck: Annotated[bool, typer.Option("--stuck", help="Every process that is stuck.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    from tieout.ops.processes import Order
    from tieout.store import processes

    direction = load(config)
    if bool(names) == stuck:
        raise ConfigError("Which processes? Give ids or keys, or else --stuck.")
    with target(direction) as db:
        names = names or [str(line.id) for line in processes.lines(db, ["stuck"], limit=10**6)]
    outcome = operations(direction).apply(Order(tuple(names), "retry" if context.info_name == "retry" else "cancel"))
    if json:
        print_json(outcome.report)
    else:
        _print_lines(outcome.report) if outcome.report else say("No process is stuck.")
    finish(outcome.good)


@command.command("list")
def list_commands(limit: Limit = 50, config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """List the commands whose reply is overdue."""
    from tieout.store import commands as store

    with target(load(config)) as db:
        found = store.unanswered(db, limit)
    if json:
        print_json(found)
    elif found:
        rows = [(one.id, one.receiver, one.type, one.key, ago(one.at)) for one in found]
        print_table(["id", "receiver", "type", "key", "sent"], rows)
        say("\nLook at the receiver's dead letters, and check that each pipeline subscribes to the other.")
    else:
        say("No reply is overdue.")
    finish(not found)


@command.command()
def dismiss(
    ids: Annotated[list[UUID] | None, typer.Argument(metavar="ID")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every overdue command.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Stop waiting for a reply. The command is not taken back."""
    from tieout.ops.processes import DismissCommands

    if bool(ids) == everything:
        raise ConfigError("Which commands? Give ids, or else --all.")
    perform(load(config), DismissCommands(tuple(ids or ())))
