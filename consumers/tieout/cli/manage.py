"""Commands that make, change and remove a pipeline."""

import enum
import os
import threading
from typing import Annotated

import typer

from tieout.cli.common import DEFAULT_CONFIG, ConfigFile, DryRun, Json, Yes, finish, load, perform, print_json, say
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
    from tieout.ops.setup.actions import SetUpPipeline

    perform(load(config), SetUpPipeline(tuple(skip or ()), tuple(adopt or ()), new_target), dry_run=dry_run)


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
    from tieout.ops.setup.actions import TearDown

    perform(load(config), TearDown(tuple(skip or ()), outbox, accept_loss), yes=yes)


@commands.command()
def repartition(
    partitions: Annotated[int, typer.Argument(min=1, max=1024)], config: ConfigFile = DEFAULT_CONFIG
) -> None:
    """Add partitions without reordering any key."""
    from tieout.ops.setup.actions import Repartition
    from tieout.runtime.running import Pipeline

    with Pipeline(direction := load(config), threading.Event()).someone_consuming():
        perform(direction, Repartition(partitions))


@commands.command()
def rewind(config: ConfigFile = DEFAULT_CONFIG, yes: Yes = False) -> None:
    """Handle all events again, to rebuild what handlers wrote."""
    from tieout.ops.setup.actions import Rewind

    perform(load(config), Rewind(), yes=yes)


@sql.command("install")
@sql.command("upgrade")
def sql_install(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Print the script that brings the source up to date."""
    from tieout.ops.setup import dba

    print(dba.install(load(config)), end="")


@sql.command("uninstall")
def sql_uninstall(config: ConfigFile = DEFAULT_CONFIG, outbox: Outbox = False) -> None:
    """Print the script that removes the pipeline from the source."""
    from tieout.ops.setup import dba

    print(dba.uninstall(load(config).config, outbox=outbox), end="")


@connector.command("print")
def connector_print(wal: Wal = False, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Print its configuration, with secrets masked, for PUT /connectors/NAME/config."""
    from tieout.capture import describe
    from tieout.capture.connector.settings import masked
    from tieout.pg.db import source_of

    with source_of((direction := load(config)).config) as source:
        if len(streams := describe.streams(direction, source, describe.from_source(direction, source))) <= wal:
            raise ConfigError('There is no such connector. One needs [connect], and a second one capture = "wal".')
        print_json(masked(streams[wal].settings()))


@connector.command("status")
def connector_status(wal: Wal = False, config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Show its task's state."""
    from tieout.capture.connector.settings import connect_of

    connect = connect_of(load(config).config, wal=wal)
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
    from tieout.ops.setup.actions import SteerConnector

    perform(load(config), SteerConnector(str(context.info_name), wal))
