"""Finds the user's `App`."""

import importlib
import sys
import traceback

from tieout.app import App
from tieout.config import Config
from tieout.errors import ConfigError, TieoutError, nearest


def load_app(config: Config) -> App:
    if config.handlers is None:
        return App()
    module_name, _, attribute = config.handlers.partition(":")
    if config.folder not in sys.path:
        sys.path.insert(0, config.folder)
    try:
        module = importlib.import_module(module_name.removesuffix(".py"))
    except TieoutError:
        raise
    except Exception as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(config.folder)
        ]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise ConfigError(
            f"The handlers cannot be imported: {type(error).__name__}{place}: {error}. "
            f'`handlers = "module:app"` names a module in {config.folder}, or one that is installed.'
        ) from None
    app = getattr(module, attribute or "app", None)
    if not isinstance(app, App):
        apps = [name for name, value in vars(module).items() if isinstance(value, App)]
        remedy = nearest(attribute, apps) or " Add: app = tieout.App()"
        raise ConfigError(f"{module_name} has no tieout.App named {attribute or 'app'!r}.{remedy}")
    for handler in app.event_handlers.values():
        handler.decoder()
    return app
