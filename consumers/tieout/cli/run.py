"""Commands that apply messages."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from tieout.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    DryRun,
    Json,
    did,
    fail,
    finish,
    load,
    print_json,
    say,
    stop_on_signal,
)
from tieout.model.errors import ConfigError, counted

if TYPE_CHECKING:
    from tieout.ops.recovery.rederive import Redone

commands = typer.Typer()


@commands.command()
def run(
    config: ConfigFile = DEFAULT_CONFIG,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Exit once all that the source has now is applied.")
    ] = False,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz.")
    ] = None,
) -> None:
    """Load, consume, and reconcile on schedule."""
    stop = stop_on_signal()

    from tieout.runtime import server
    from tieout.runtime.pipeline import Pipeline

    address = server.address(listen) if listen else None
    pipeline = Pipeline(load(config, service=not until_idle), stop)
    if not until_idle:
        pipeline.run(address)
    elif problems := pipeline.run_until_idle(address):
        fail("\n".join(problem.text for problem in problems), 1)
    else:
        say(f"{pipeline.config.name} has caught up.")


@commands.command()
def heal(
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Go on past messages that cannot be recovered.")
    ] = False,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Recover from a lost slot, expired offsets or a restore."""
    from tieout.guards import hazards, requirements
    from tieout.ops.recovery.heal import heal
    from tieout.runtime.handlers import load_app
    from tieout.runtime.pipeline import Pipeline
    from tieout.twoway import pair

    loaded = load(config)
    requirements.refuse(hazards.of_healing(loaded))
    for direction in pair.both(loaded):
        with pair.from_behind(direction):
            heal(direction, load_app(direction), did, accept_loss=accept_loss)
    if loaded.target and (problems := Pipeline(loaded, stop_on_signal()).run_until_idle()):
        fail("\n".join(problem.text for problem in problems), 1)
    say(f"{loaded.name} is healed.")


@commands.command()
def rederive(table: str, config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Rebuild a replica table from the ledger's raw images."""
    from tieout.ops.recovery import rederive
    from tieout.ops.setup import replicas
    from tieout.pg.db import target_of

    loaded = load(config)
    with target_of(loaded) as target:
        replicas.remap(loaded, target, table)
    _report(rederive.rederive(loaded, table), "key", f"of {table} rederived", json)


@commands.command()
def rerun(
    aggregate: str,
    since: Annotated[
        str,
        typer.Option(
            metavar="TIME", help="From this source time: 2027-01-31 or 2027-01-31T09:00+02:00. UTC unless it says."
        ),
    ],
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Up to, and not including, this time.")] = None,
    type: Annotated[str | None, typer.Option(help="Only this event type.")] = None,
    dry_run: DryRun = False,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Run a corrected handler again on kept events."""
    from tieout.ops.recovery import rederive
    from tieout.runtime.handlers import load_app

    loaded, last = load(config), _moment(until or "9999-01-01")
    result = rederive.rerun(loaded, load_app(loaded), aggregate, type, _moment(since), last, dry_run=dry_run)
    _report(result, "event", f"{'would be ' if dry_run else ''}handled again", json)


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"{text!r} is not a time. Write it as 2027-01-31 or 2027-01-31T09:00+02:00.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _report(result: "Redone", noun: str, what: str, json: bool) -> None:
    if json:
        print_json(result)
    else:
        say(f"{counted(result.done, noun)} {what}" + (f"; {result.failed:,} failed:" if result.failed else "."))
        for failure in result.failures:
            say(f"  {failure}")
    finish(not result.failed)
