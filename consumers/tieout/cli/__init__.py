"""The command line. Commands import what they need when they run, so that --help answers at once."""

import os
import sys

import typer

from tieout.cli import check, common, console, cutover, dlq, local, manage, process, run, two_way
from tieout.cli.common import fail
from tieout.model.errors import TieoutError

app = typer.Typer(
    help="Mirror a database through Debezium and Kafka, handle its events once, and prove that the copy is right.",
    epilog="Exit status: 0 fine; 1 something is parked, halted, diverged or unverified; 2 wrong call or configuration.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for commands in (
    local.commands,
    manage.commands,
    run.commands,
    check.commands,
    dlq.commands,
    two_way.commands,
    cutover.commands,
    process.commands,
    console.commands,
):
    app.add_typer(commands)


@app.callback(invoke_without_command=True)
def _options(
    version: bool = typer.Option(False, "--version", help="Print the version."),
    back: bool = typer.Option(
        False, "--back", help="Act on the pipeline that carries two-way tables back to the source."
    ),
) -> None:
    common.backwards.set(back)
    if version:
        from importlib.metadata import version as installed

        print(f"tieout {installed('tieout')}")
        raise typer.Exit


def main() -> None:
    try:
        app(prog_name="tieout")
    except TieoutError as error:
        fail(str(error), error.exit_status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        fail(f"{error.filename or 'The system refuses'}: {error.strerror}. Check the path and its permissions.", 2)
    except Exception as error:
        import psycopg

        from tieout.model.retry import is_outage, summary

        if not isinstance(error, psycopg.Error):
            raise
        remedy = "Try again when it is back." if is_outage(error) else "`tieout doctor` checks rights and settings."
        fail(f"PostgreSQL says: {summary(error)}. {remedy}", 1)
