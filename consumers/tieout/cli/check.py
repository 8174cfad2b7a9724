"""Commands that say whether the copy is right."""

from typing import Annotated

import typer

from tieout.cli.common import DEFAULT_CONFIG, ConfigFile, Json, finish, load, print_json, print_table, say
from tieout.model.errors import ConfigError, counted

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

    now = inspector.gather(loaded := load(config))
    if metrics:
        from tieout.runtime.gauges import exposition

        print(exposition(loaded, now), end="")
        return
    if json:
        print_json(now)
    else:
        reports.status(now)
    finish(not now.problems)


@commands.command()
def doctor(config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Check everything that can be checked, and change nothing."""
    from tieout.ops.status import doctor
    from tieout.runtime.handlers import load_app

    loaded = load(config)
    load_app(loaded)
    findings = doctor.examine(loaded)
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
    from tieout.ops.recovery import reconciliation
    from tieout.pg.db import source_of, target_of
    from tieout.reconcile.table import Request
    from tieout.reconcile.undo import undo as undo_run

    loaded = load(config)
    if undo:
        if tables or repair or full:
            raise ConfigError("--undo takes a whole run. Leave out tables, --repair and --full.")
        undone = undo_run(loaded, undo)
        if json:
            print_json(undone)
        for table in () if json else undone:
            say(
                f"{table.table}: {counted(table.restored, 'row')} put back"
                + (f"; {table.left:,} have changed since, and stay." if table.left else ".")
            )
        return
    app = None
    if repair and not tables:
        from tieout.runtime.handlers import load_app

        app = load_app(loaded)
    request = Request(repair, full, mass_change=allow_mass_change)
    report = reconciliation.both_ways(loaded, tables or [], request, (lambda _: None) if json else reports.verdict)
    if loaded.installs and not tables:
        with source_of(loaded) as source, target_of(loaded) as target:
            report.outbox = reconciliation.audit_outbox(loaded, source, target, app)
    if json:
        print_json(report)
    else:
        reports.conclusion(report, repair)
    finish(report.is_good)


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

    found = explain.explain(load(config), table, key)
    if json:
        print_json(found)
    else:
        reports.explanation(found)
