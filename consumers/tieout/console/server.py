"""Puts the pages together, and serves them."""

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from typing import Any

import psycopg
from flask import Blueprint, Flask, abort, g, redirect, render_template, url_for
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from tieout.console import conflicts, guard, home, letters, processes, reconciliation, text
from tieout.console.options import Options
from tieout.console.tasks import Tasks
from tieout.console.view import View, Watcher
from tieout.model.errors import ConfigError, TieoutError
from tieout.model.retry import is_outage, summary
from tieout.pipeline.direction import Direction

_THREADS = 8


@contextlib.contextmanager
def serving(forward: Direction, options: Options) -> Iterator[None]:
    if forward.config.is_back:
        raise ConfigError("The console shows both directions. Leave out --back.")
    host, port = options.listen
    watcher, tasks = Watcher(forward), Tasks(options.config_file, forward.config)
    views = {direction.config.name: View(direction, watcher, tasks) for direction in forward.both}
    try:
        listener = socket.create_server(options.listen, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with --listen.") from None
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server = create_server(
        application(views, options),
        sockets=[listener],
        threads=_THREADS,
        ident="tieout",
        url_prefix=options.prefix,
        max_request_body_size=guard.LARGEST_FORM * 2,
    )
    watcher.start()
    threading.Thread(target=server.run, name="console", daemon=True).start()
    with contextlib.closing(watcher):
        yield


def application(views: dict[str, View], options: Options) -> Flask:
    app = Flask(__package__, static_url_path="/-")
    first = next(iter(views.values()))
    guard.guard(app, first.config.name, options)
    text.install(app)
    app.jinja_env.globals.update(options=options, views=views)

    pages = Blueprint("pages", __name__, url_prefix="/<pipeline>")
    for module in (home, letters, reconciliation, conflicts, processes):
        for rule, page, methods in module.ROUTES:
            pages.add_url_rule(rule, view_func=page, methods=methods.split())
    app.register_blueprint(pages)

    @app.url_value_preprocessor
    def choose_pipeline(_: str | None, values: dict[str, Any] | None) -> None:
        name = (values or {}).pop("pipeline", first.config.name)
        g.view, g.forward, g.unknown = views.get(name, first), first, name not in views

    @app.before_request
    def require_pipeline() -> None:
        if g.unknown:
            abort(404)

    @app.url_defaults
    def stay_in_pipeline(endpoint: str, values: dict[str, Any]) -> None:
        if endpoint.startswith("pages."):
            values.setdefault("pipeline", g.view.config.name)

    @app.teardown_request
    def disconnect(_: BaseException | None) -> None:
        if "target" in g:
            g.target.close()

    app.add_url_rule("/", "root", lambda: redirect(url_for("pages.overview")))
    app.add_url_rule("/healthz", "healthz", lambda: ("ok\n", {"Content-Type": "text/plain"}))
    for kind in (HTTPException, TieoutError, psycopg.Error):
        app.register_error_handler(kind, _explain)
    return app


def _explain(error: Exception) -> ResponseReturnValue:
    if isinstance(error, HTTPException):
        status, title = error.code or 500, error.name.capitalize()
        words = {
            404: "There is no such page. Start again from the overview.",
            413: f"A form holds at most {guard.LARGEST_FORM // 10**6} MB. For a larger message: tieout dlq edit --file",
            500: "This is a fault in tieout. The console's log has the details.",
        }.get(status, error.description)
        if isinstance(error, CSRFError):
            words = "That form is out of date, or came from another site, so nothing was done. Open its page again."
    else:
        status, title = (503, "A service does not answer") if is_outage(error) else (400, "That cannot be done")
        ours = isinstance(error, TieoutError)
        words = str(error) if ours else f"PostgreSQL says: {summary(error)}. Check it with: tieout doctor"
    return render_template("error.html", title=title, words=words), status
