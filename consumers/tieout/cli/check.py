"""Commands that say whether the copy is right."""

from typing import Annotated

import typer

from tieout.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    Json,
    finish,
    load,
    operations,
    perform,
    print_json,
    print_table,
)
from tieout.model.errors import ConfigError

commands = typer.Typer()


@commands.command()
def status(
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="Print Prometheus gauges, and exit with 0.")] = False,
) -> None:
    """Show lag, slot, connector, dead letters and verdicts."""
    from tieout.cli import reports
    from tieout.ops.status import inspector

    now = inspector.gather(direction := load(config))
    if metrics:
        from tieout.runtime.gauges import exposition

        print(exposition(direction.config, now), end="")
        return
    print_json(reports.status_json(now)) if json else reports.status(now)
    finish(not now.problems)


@commands.command()
def doctor(config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Check everything that can be checked, and change nothing."""
    from tieout.ops.status import doctor

    findings = doctor.examine(load(config))
    if json:
        print_json(findings)
    else:
        print_table(["", "", ""], [(finding.level, finding.check, finding.text) for finding in findings])
    finish(all(finding.level != "problem" for finding in findings))


@commands.command()
def reconcile(
    tables: Annotated[list[str] | None, typer.Argument(metavar="TABLE", help="By default all, and the outbox.")] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Also mend what differs.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Ignore the lookback.")] = False,
    touched: Annotated[
        bool, typer.Option("--touched", help="Compare only the rows that someone else has written in the replica.")
    ] = False,
    allow_mass_change: Annotated[
        bool,
        typer.Option(
            "--allow-mass-change",
            "--allow-mass-delete",
            help="Repair even if that deletes or overwrites much of a table.",
        ),
    ] = False,
    undo: Annotated[
        int | None, typer.Option(metavar="RUN", min=1, max=2**62, help="Put back the rows that this run replaced.")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Compare source and replica, and repair the replica."""
    from tieout.cli import reports
    from tieout.ops.recovery.actions import Reconcile, UndoRepair
    from tieout.reconcile.request import Request

    if undo:
        if tables or repair or full or touched:
            raise ConfigError("--undo takes a whole run. Leave out tables, --repair, --full and --touched.")
        perform(load(config), UndoRepair(undo), json=json)
    service = operations(load(config))
    if not json:
        service.on_verdict = reports.verdict
    outcome = service.apply(
        Reconcile(tuple(tables or ()), Request(repair, full, mass_change=allow_mass_change, touched=touched))
    )
    print_json(outcome.report) if json else reports.conclusion(outcome.report, repair, service.config.command)
    finish(outcome.good)


@commands.command()
def explain(
    table: str,
    key: Annotated[list[str], typer.Argument(metavar="KEY", help="A value for each column of the key.")],
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Show one row in the source, changelog, ledger and replica."""
    from tieout.cli import reports
    from tieout.ops.status import explain

    found = explain.explain(direction := load(config), table, key)
    print_json(found) if json else reports.explanation(found, direction.config)
