"""Commands for tables that both sides write."""

from typing import TYPE_CHECKING, Annotated

import typer

from tieout.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    Json,
    Limit,
    finish,
    load,
    perform,
    print_json,
    print_table,
    say,
)
from tieout.model.errors import ConfigError
from tieout.model.times import ago

if TYPE_CHECKING:
    from tieout.store.conflicts import Conflict

commands = typer.Typer()
conflicts = typer.Typer(help="See and resolve writes by a side that does not own the field.", no_args_is_help=True)
commands.add_typer(conflicts, name="conflicts")

Table = Annotated[str | None, typer.Option(help="Only this table, on both sides. Either side's name will do.")]
_WIDEST = 40


def _values(one: "Conflict", width: int | None = None) -> tuple[str, str]:
    if one.action != "update":
        return (one.value or "")[:width], ""
    return ("NULL" if one.value is None else one.value[:width]), (
        "NULL" if one.owner_value is None else one.owner_value[:width]
    )


@conflicts.command("list")
def list_(
    table: Table = None,
    resolved: Annotated[bool, typer.Option("--resolved", help="Those that have been decided.")] = False,
    limit: Limit = 50,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """List open conflicts, latest first."""
    from tieout.model.messages import key_text
    from tieout.twoway import resolution

    found = resolution.lines(load(config), table, resolved=resolved, limit=limit)
    if json:
        print_json(found)
    elif found:
        rows = [
            (
                str(c.id),
                c.side,
                c.table,
                key_text(c.key),
                c.field or c.action,
                *_values(c, _WIDEST),
                c.actor or "",
                ago(c.at),
                c.resolution or "",
            )
            for c in found
        ]
        print_table(["id", "side", "table", "key", "field", "it wrote", "the owner had", "user", "when", ""], rows)
        if not resolved:
            say("\nNext: tieout conflicts resolve ID --restore, or --accept")
    else:
        say("No conflict has been resolved." if resolved else "No conflict is open.")
    finish(resolved or not found)


@conflicts.command()
def show(
    id: Annotated[int, typer.Argument(min=1, max=2**62)], config: ConfigFile = DEFAULT_CONFIG, json: Json = False
) -> None:
    """Show one conflict, with both values whole."""
    from tieout.model.messages import key_text
    from tieout.twoway import resolution

    one = resolution.conflict(load(config), id)
    if json:
        print_json(one)
        return
    facts = {
        "id": str(one.id),
        "what": f"{one.action} in the {one.side}, which does not own {one.field or 'the rows'}",
        "table": one.table,
        "key": key_text(one.key),
        **dict(zip(("it wrote", "the owner had"), _values(one), strict=True)),
        "user": one.actor,
        "when": f"{one.at:%Y-%m-%d %H:%M:%S %Z}",
        "resolved": one.resolved_at and f"{one.resolution}, by {one.resolved_by}, {ago(one.resolved_at)}",
    }
    print_table(["", ""], [fact for fact in facts.items() if fact[1]])


@conflicts.command()
def resolve(
    ids: Annotated[list[int] | None, typer.Argument(metavar="ID", min=1, max=2**62)] = None,
    restore: Annotated[bool, typer.Option("--restore", help="Put the owner's value back on the other side.")] = False,
    accept: Annotated[bool, typer.Option("--accept", help="Write the logged value on the owner's side.")] = False,
    dismiss: Annotated[bool, typer.Option("--dismiss", help="Close it, and change nothing.")] = False,
    table: Table = None,
    everything: Annotated[bool, typer.Option("--all", help="Every open conflict.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Restore the owner's value, or accept the other."""
    from tieout.ops.conflicts import Resolve
    from tieout.twoway import resolution

    direction = load(config)
    if restore + accept + dismiss != 1:
        raise ConfigError("Which value should stand? Give one of --restore, --accept and --dismiss.")
    if bool(ids) == bool(table or everything):
        raise ConfigError("Which conflicts? Give ids, or else --table or --all.")
    ids = ids or [one.id for one in resolution.lines(direction, table, limit=10**6)]
    perform(direction, Resolve(tuple(ids), "restore" if restore else "accept" if accept else "dismiss"))
