"""Finds the user's own code, by the "module:name" that tieout.toml gives."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import psycopg

from tieout.config import Config
from tieout.model.errors import ConfigError, TieoutError, nearest


def load_object(config: Config, path: str, setting: str, default: str = "") -> Any:
    module_name, _, attribute = path.partition(":")
    if config.folder not in sys.path:
        sys.path.insert(0, config.folder)
    try:
        module = importlib.import_module(module_name.removesuffix(".py"))
    except TieoutError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The {setting} cannot be imported: {describe_failure(error, config.folder)}. "
            f'`{setting} = "module:name"` names a module in {config.folder}, or one that is installed.'
        ) from None
    if not hasattr(module, name := attribute or default):
        remedy = nearest(name, vars(module)) or (" Add: app = tieout.App()" if default else f" Check `{setting}`.")
        raise ConfigError(f"{module_name} has nothing named {name!r}.{remedy}")
    return getattr(module, name)


def describe_failure(error: BaseException, folder: str = "") -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(folder)]
    return f"{type(error).__name__}{f' at {frames[-1].filename}:{frames[-1].lineno}' if frames else ''}: {error}"


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """A source of the user's can raise anything."""
    try:
        yield
    except (TieoutError, psycopg.Error):
        raise
    except Exception as error:
        raise TieoutError(f"The source of {name} failed: {describe_failure(error)}.") from error
