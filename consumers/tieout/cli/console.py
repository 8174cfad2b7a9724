"""The command that serves the web console."""

import os
import secrets
from typing import Annotated

import typer

from tieout.cli.common import DEFAULT_CONFIG, ConfigFile, load, say, stop_on_signal

commands = typer.Typer()


@commands.command()
def console(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to serve it.")] = "127.0.0.1:8470",
    read_only: Annotated[bool, typer.Option("--read-only", help="Show everything, and change nothing.")] = False,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Its address in a browser, if that is not on loopback.")
    ] = None,
    traces: Annotated[
        str, typer.Option(metavar="URL", help="A trace's address, less its id.")
    ] = "http://127.0.0.1:16686/trace/",
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Serve the web console. Its login is $TIEOUT_CONSOLE_TOKEN, or a token that it prints."""
    stop = stop_on_signal()

    from tieout.console.options import Options
    from tieout.console.server import serving
    from tieout.runtime.server import address

    given = os.environ.get("TIEOUT_CONSOLE_TOKEN", "").strip()
    options = Options(config.resolve(), address(listen), given or secrets.token_urlsafe(24), read_only, url, traces)
    with serving(load(config, service=True), options):
        say(f"The console is at {options.address}" + (", read-only" if read_only else ""))
        print("Sign in with $TIEOUT_CONSOLE_TOKEN" if given else f"Sign in with: {options.token}", flush=True)
        stop.wait()
