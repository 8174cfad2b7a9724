"""Commands for dead letters."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tieout.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    DryRun,
    Json,
    finish,
    load,
    perform,
    print_json,
    print_table,
    say,
    target,
)
from tieout.model.errors import ConfigError
from tieout.model.times import ago

if TYPE_CHECKING:
    from tieout.store.dead_letters import Selection

commands = typer.Typer()
dlq = typer.Typer(help="List, read, edit, replay and discard dead letters.", no_args_is_help=True)
commands.add_typer(dlq, name="dlq")

Ids = Annotated[list[int] | None, typer.Argument(metavar="ID", min=1, max=2**62)]
All = Annotated[bool, typer.Option("--all", help="Every dead letter.")]
Stream = Annotated[
    str | None, typer.Option("--stream", "--table", "--aggregate", metavar="NAME", help="Only this table or aggregate.")
]
Key = Annotated[str | None, typer.Option(help="Only this key.")]
Cause = Annotated[str | None, typer.Option(help="Only causes that contain this.")]

_LARGEST_EDIT = 64_000_000


def _select(
    ids: list[int] | None, stream: str | None, key: str | None, cause: str | None, everything: bool
) -> "Selection":
    from tieout.store.dead_letters import Selection

    if cause == "" or stream == "":
        raise ConfigError("An empty filter would match everything. Use --all for that.")
    selection = Selection(tuple(ids or ()), stream, key, cause)
    if not (selection or everything):
        raise ConfigError("Which dead letters? Give ids, --stream, --key or --cause, or --all.")
    return selection


@dlq.command("list")
def list_(
    stream: Stream = None,
    key: Key = None,
    cause: Cause = None,
    limit: Annotated[int, typer.Option(min=0, max=10**6, help="How many messages to list below the causes.")] = 20,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """List held messages, grouped by cause."""
    from tieout.store import dead_letters

    direction, selection = load(config), _select(None, stream, key, cause, True)
    with target(direction) as db:
        groups, lines = dead_letters.groups(db, selection), dead_letters.lines(db, selection, limit)
    if json:
        print_json({"owner": direction.config.owner, "causes": groups, "messages": lines})
    elif not groups:
        say("No held message matches." if selection else "No message is held.")
    else:
        print_table(
            ["count", "state", "stream", "oldest", "cause"],
            [(g.count, g.state, g.stream, ago(g.oldest), g.cause) for g in groups],
        )
        say()
        rows = [
            (str(one.id), one.state, one.stream, one.key, one.type or "", (one.error or "").partition("\n")[0][:120])
            for one in lines
        ]
        print_table(["id", "state", "stream", "key", "type", "error"], rows)
        total, dlq = sum(group.count for group in groups), f"{direction.config.command} dlq"
        say(f"\n{len(lines):,} of {total:,} shown. Next: {dlq} show ID, or {dlq} replay --all")
    if not json and direction.back:
        say("The way back has a list of its own: tieout --back dlq list")
    finish(not groups)


@dlq.command()
def show(
    ids: Ids = None,
    stream: Stream = None,
    key: Key = None,
    cause: Cause = None,
    everything: All = False,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Show held messages whole, with cause and traceback. A filter shows its first 100."""
    from tieout.store import dead_letters

    direction, selection = load(config), _select(ids, stream, key, cause, everything)
    with target(direction) as db:
        letters = [
            dead_letters.letter(db, one) for one in ids or [line.id for line in dead_letters.lines(db, selection, 100)]
        ]
    if json:
        print_json(letters)
        return
    for letter in letters:
        facts = {
            "id": letter.id,
            "state": f"{letter.state}, since {letter.held_at:%Y-%m-%d %H:%M:%S %Z}",
            "owner": direction.config.owner,
            "stream": f"{letter.stream} {letter.type or ''}",
            "key": letter.key,
            "event_id": letter.event_id,
            "position": letter.position,
            "trace": letter.trace_id,
            "cause": letter.cause,
            "error": letter.error,
            "waiting": " ".join(map(str, letter.waiting)),
            "trail": "\n".join(f"{step.at:%Y-%m-%d %H:%M:%S} {step.action} by {step.actor}" for step in letter.trail),
        }
        print_table(["", ""], [(name, str(value)) for name, value in facts.items() if value])
        for title, text in (
            ("Message", letter.value),
            ("Before it was edited", letter.original),
            ("Traceback", letter.traceback),
        ):
            if text:
                say(f"\n{title}:\n{text.rstrip()}")
        say()


@dlq.command()
def edit(
    ids: Ids = None,
    members: Annotated[
        str | None, typer.Option("--set", metavar="JSON", help="Members of the payload or image to set.")
    ] = None,
    value: Annotated[str | None, typer.Option(metavar="JSON", help="The whole new payload or message.")] = None,
    file: Annotated[Path | None, typer.Option(help="The same, from a file, or - for standard input.")] = None,
    stream: Stream = None,
    key: Key = None,
    cause: Cause = None,
    everything: All = False,
    dry_run: DryRun = False,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Correct dead letters: many with --set, or one as a whole, by default in $EDITOR. The original is kept."""
    from tieout.ops.dlq.actions import Edit
    from tieout.store import dead_letters

    direction, selection = load(config), _select(ids, stream, key, cause, everything)
    if sum(option is not None for option in (members, value, file)) > 1:
        raise ConfigError("Give only one of --set, --value and --file.")
    if members is None and len(selection.ids) != 1:
        raise ConfigError("A whole new value fits one message. Give one id, or change members of many with --set.")
    if (text := value if members is None else members) is None:
        with target(direction) as db:
            text = _read(file) if file else _in_editor(dead_letters.letter(db, selection.ids[0]).value or "")
    perform(direction, Edit(selection=selection, text=text, whole=members is None), dry_run=dry_run)


def _read(file: Path) -> str:
    with contextlib.nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as given:
        content = given.read(_LARGEST_EDIT + 1)
    if len(content) > _LARGEST_EDIT:
        raise ConfigError(f"{file} is larger than 64 MB, the limit for a message. Is it the right file?")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _in_editor(text: str) -> str:
    import os
    import shlex
    import subprocess
    import tempfile

    if not sys.stdin.isatty():
        raise ConfigError("There is no terminal for an editor. Give the new message with --value or --file.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "message.json")
        path.write_text(text, encoding="utf-8")
        if subprocess.run(
            [*shlex.split(os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"), path]
        ).returncode:
            raise ConfigError("The editor failed, so nothing was changed.")
        return _read(path)


@dlq.command()
def replay(
    ids: Ids = None,
    stream: Stream = None,
    key: Key = None,
    cause: Cause = None,
    everything: All = False,
    dry_run: DryRun = False,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Apply dead letters again, and then what waited behind them."""
    from tieout.ops.dlq.actions import Replay

    perform(load(config), Replay(selection=_select(ids, stream, key, cause, everything)), dry_run=dry_run, json=json)


@dlq.command()
def discard(
    reason: Annotated[str, typer.Option(help="Why, for the audit trail.")] = "",
    ids: Ids = None,
    stream: Stream = None,
    key: Key = None,
    cause: Cause = None,
    everything: All = False,
    dry_run: DryRun = False,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Give dead letters up, and apply what waited behind them."""
    from tieout.ops.dlq.actions import Discard

    action = Discard(selection=_select(ids, stream, key, cause, everything), reason=reason)
    if not (dry_run or reason.strip()):
        raise ConfigError("A discard needs a reason, for whoever reads the trail. Give one with --reason.")
    perform(load(config), action, dry_run=dry_run, json=json)


@dlq.command()
def trail(
    limit: Annotated[int, typer.Option(min=1, max=10**6)] = 50, config: ConfigFile = DEFAULT_CONFIG, json: Json = False
) -> None:
    """Show who edited, replayed or discarded what, newest first."""
    from tieout.store import dead_letters

    with target(load(config)) as db:
        steps = dead_letters.trail(db, limit)
    if json:
        print_json(steps)
    else:
        rows = [
            (f"{s.at:%Y-%m-%d %H:%M:%S}", s.action, str(s.held_id), s.stream, s.key, s.actor, s.reason or "")
            for s in steps
        ]
        print_table(["when (UTC)", "action", "id", "stream", "key", "who", "reason"], rows)
