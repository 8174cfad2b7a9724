"""Commands that apply messages."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from tieout.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    DryRun,
    Json,
    fail,
    load,
    operations,
    perform,
    say,
    stop_on_signal,
)
from tieout.model.errors import ConfigError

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
    from tieout.runtime.running import Pipeline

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
    from tieout.ops.recovery.actions import Heal
    from tieout.runtime.running import Pipeline

    outcome = operations(direction := load(config)).apply(Heal(accept_loss))
    if direction.config.target and (problems := Pipeline(direction, stop_on_signal()).run_until_idle()):
        fail("\n".join(problem.text for problem in problems), 1)
    say(outcome.text)


@commands.command()
def rederive(table: str, config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Rebuild a replica table from the ledger's raw images."""
    from tieout.ops.recovery.actions import Rederive

    perform(load(config), Rederive(table), json=json)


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
    from tieout.ops.recovery.actions import Rerun

    perform(
        load(config), Rerun(aggregate, type, _moment(since), _moment(until or "9999-01-01")), dry_run=dry_run, json=json
    )


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"{text!r} is not a time. Write it as 2027-01-31 or 2027-01-31T09:00+02:00.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
