"""The user's `App`, with what tieout adds to it."""

import copy

from tieout.config import Config
from tieout.config.user_code import load_object
from tieout.handlers import sinks, wiring
from tieout.handlers.app import App
from tieout.model.errors import ConfigError, nearest


def load_app(config: Config) -> App:
    app = load_object(config, config.handlers, "handlers", "app") if config.handlers else App()
    if not isinstance(app, App):
        raise ConfigError(f"{config.handlers} is no tieout.App. Make it one: app = tieout.App()")
    for handler in (
        *app.event_handlers.values(),
        *app.command_handlers.values(),
        *(s.handler for s in app.sinks.values()),
    ):
        handler.decoder()
    for name, table in config.tables.items():
        if table.sink and table.sink not in app.sinks and not config.is_back:
            remedy = nearest(table.sink, app.sinks) or " Declare it with @app.sink."
            raise ConfigError(f"[tables.{name}] names the sink {table.sink!r}, which the handlers lack.{remedy}")
    return wired(app, config)


def wired(app: App, config: Config) -> App:
    app = copy.copy(app)
    app.event_handlers, app.routers, app.observers = dict(app.event_handlers), {}, []
    wiring.wire(app, config)
    sinks.wire(app)
    return app
