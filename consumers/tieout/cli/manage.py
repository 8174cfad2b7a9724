"""Commands that make, change and remove a pipeline."""

import enum
import os
from typing import Annotated

import typer

from tieout.cli.common import DEFAULT_CONFIG, ConfigFile, DryRun, Json, Yes, confirm, did, finish, load, print_json, say
from tieout.model.errors import ConfigError, counted

commands = typer.Typer()
sql = typer.Typer(help="Print the source's SQL, for a DBA to review and apply.", no_args_is_help=True)
connector = typer.Typer(help="Look at and steer the Debezium connector.", no_args_is_help=True)
commands.add_typer(sql, name="sql")
commands.add_typer(connector, name="connector")


class Part(enum.StrEnum):
    source = "source"
    topics = "topics"
    connector = "connector"


Skip = Annotated[list[Part] | None, typer.Option(help="A part that someone else looks after. May be repeated.")]
Outbox = Annotated[bool, typer.Option("--outbox", help="Remove the outbox and tieout.emit too. Calls to it then fail.")]
Wal = Annotated[bool, typer.Option("--wal", help="The second connector, which reads tables from the log.")]


@commands.command()
def init(
    config: ConfigFile = DEFAULT_CONFIG,
    source: Annotated[str | None, typer.Option(metavar="DSN", help="By default, $TIEOUT_SOURCE_DSN.")] = None,
    name: Annotated[str | None, typer.Option(help="The pipeline's name. By default, the source database's.")] = None,
) -> None:
    """Read a source and write a commented tieout.toml."""
    from tieout.config.rules import check_name
    from tieout.ops.setup.init import configuration
    from tieout.pg.db import Database

    if config.exists():
        raise ConfigError(f"{config} exists already. Move it away, or name another file with --config.")
    if not (dsn := source or os.environ.get("TIEOUT_SOURCE_DSN")):
        raise ConfigError("Which source? Export TIEOUT_SOURCE_DSN, or pass --source postgresql://user@host/name.")
    with Database(dsn, "source", "tieout") as db:
        text, tables = configuration(db, name and check_name(name))
    config.write_text(text, encoding="utf-8")
    say(f"Wrote {config} with {counted(tables, 'table')}. Read it, then run: tieout setup")


@commands.command()
def setup(
    config: ConfigFile = DEFAULT_CONFIG,
    dry_run: DryRun = False,
    skip: Skip = None,
    adopt: Annotated[
        list[str] | None,
        typer.Option(metavar="TABLE", help="Add the columns that this table has gained to its replica."),
    ] = None,
    new_target: Annotated[
        bool, typer.Option("--new-target", help="Fill another database than the pipeline has so far.")
    ] = False,
) -> None:
    """Install triggers, replica tables, topics and the connector."""
    from tieout.ops.setup.install import set_up

    loaded = load(config)
    report = (lambda step: say(f"  would {step}")) if dry_run else did
    set_up(loaded, report, skip or (), adopt or (), dry_run=dry_run, new_target=new_target)
    say("Nothing was changed." if dry_run else f"{loaded.name} is set up. If no consumer is running yet: tieout run")


@commands.command()
def teardown(
    config: ConfigFile = DEFAULT_CONFIG,
    yes: Yes = False,
    skip: Skip = None,
    outbox: Outbox = False,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Go on though there are undelivered events or dead letters.")
    ] = False,
) -> None:
    """Remove all that setup made, except the replica tables and the outbox."""
    from tieout.ops.setup import teardown
    from tieout.twoway import pair

    loaded = load(config)
    lost = teardown.refuse_harm(loaded, skip or (), outbox=outbox, accept_loss=accept_loss)
    confirm(f"Remove {loaded.name}, with its topics, inbox and ledger{lost and f', losing {lost}'}?", yes)
    for direction in reversed(teardown.directions(loaded)):
        with pair.from_behind(direction):
            teardown.remove(direction, did, skip=skip or (), outbox=outbox)
    say(f"{loaded.name} is removed.")
    if loaded.installs and not outbox:
        say("The outbox and tieout.emit stay. If the application does not use them: tieout teardown --outbox")


@commands.command()
def repartition(
    partitions: Annotated[int, typer.Argument(min=1, max=1024)], config: ConfigFile = DEFAULT_CONFIG
) -> None:
    """Add partitions without reordering any key."""
    import threading

    from tieout.ops.setup import topics
    from tieout.runtime.pipeline import Pipeline

    loaded = load(config)
    with Pipeline(loaded, threading.Event()).someone_consuming():
        topics.repartition(loaded, partitions, did)


@commands.command()
def rewind(config: ConfigFile = DEFAULT_CONFIG, yes: Yes = False) -> None:
    """Handle all events again, to rebuild what handlers wrote."""
    from tieout.ops.setup import topics
    from tieout.runtime.handlers import load_app

    loaded = load(config)
    if (app := load_app(loaded)).command_handlers or app.processes:
        raise ConfigError("That would run this pipeline's commands again. Rebuild in a pipeline that only subscribes.")
    confirm(f"Forget which events {loaded.name} has handled, so that its handlers run on all of them again?", yes)
    for step in topics.rewind(loaded):
        did(step)
    say("Empty the tables that the handlers fill, then run: tieout run")


@sql.command("install")
@sql.command("upgrade")
def sql_install(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Print the script that brings the source up to date."""
    from tieout.ops.setup import dba
    from tieout.pg.db import source_of

    loaded = load(config)
    with source_of(loaded) as source:
        print(dba.install(loaded, source), end="")


@sql.command("uninstall")
def sql_uninstall(config: ConfigFile = DEFAULT_CONFIG, outbox: Outbox = False) -> None:
    """Print the script that removes the pipeline from the source."""
    from tieout.ops.setup import dba

    print(dba.uninstall(load(config), outbox=outbox), end="")


@connector.command("print")
def connector_print(wal: Wal = False, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Print its configuration, with secrets masked, for PUT /connectors/NAME/config."""
    from tieout.capture.connector.settings import masked
    from tieout.capture.connector.streams import streams_of
    from tieout.capture.describe import from_source
    from tieout.pg.db import source_of

    loaded = load(config)
    with source_of(loaded) as source:
        streams = streams_of(loaded, source, [(table.settings, table.shape) for table in from_source(loaded, source)])
        if wal and not loaded.has_wal:
            raise ConfigError('No table has capture = "wal", so there is no second connector. Leave out --wal.')
        print_json(masked(streams[wal].settings()))


@connector.command("status")
def connector_status(wal: Wal = False, config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Show its task's state."""
    from tieout.capture.connector.settings import connect_of

    connect = connect_of(load(config), wal=wal)
    status = connect.status()
    if json:
        print_json(status)
    else:
        say(f"{connect.name} is {status.state}. {status.error or ''}".strip())
    finish(status.state == "RUNNING")


@connector.command("pause")
@connector.command("resume")
@connector.command("restart")
def connector_steer(context: typer.Context, wal: Wal = False, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Do that, and wait for it. A paused connector is STOPPED: it leaves the source, whose slot holds WAL for it."""
    from tieout.capture.connector.settings import connect_of
    from tieout.guards import hazards, requirements
    from tieout.pg.db import source_of

    loaded = load(config)
    connect = connect_of(loaded, wal=wal)
    if connect.settings() is None:
        raise ConfigError(f"There is no connector {connect.name}. Run: tieout setup")
    if context.info_name == "pause":
        connect.stop()
    else:
        with source_of(loaded) as source:
            requirements.refuse(hazards.of_streaming(loaded, source))
        if context.info_name == "restart":
            connect.stop()
        connect.start()
    say(f"{connect.name} is {connect.status().state}.")
