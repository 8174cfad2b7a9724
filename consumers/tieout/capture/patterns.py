"""Patterns among the names of `[tables]`."""

import fnmatch
from collections.abc import Collection

import msgspec

from tieout.config import Config
from tieout.model.errors import ConfigError
from tieout.model.settings import Settings
from tieout.pg import catalog


def expand(config: Config, names: Collection[str]) -> dict[str, Settings]:
    """The configuration's tables, with each pattern replaced by those of `names` that it matches."""
    named = {name: settings for name, settings in config.tables.items() if "*" not in name}
    taken = set(map(catalog.split, named))
    matched: dict[str, Settings] = {}
    for name in names:
        patterns = [pattern for pattern in config.tables if "*" in pattern and matches(pattern, name)]
        if patterns and catalog.split(name) not in taken:
            settings = config.tables[patterns[0]]
            if others := [pattern for pattern in patterns if config.tables[pattern] != settings]:
                raise ConfigError(
                    f"Both {patterns[0]!r} and {others[0]!r} match {name}. Narrow one, or list the table itself."
                )
            target = settings.target and settings.target.replace("*", catalog.split(name)[1])
            matched[name] = msgspec.structs.replace(settings, target=target)
    return matched | named


def matches(pattern: str, name: str) -> bool:
    return all(map(fnmatch.fnmatchcase, catalog.split(name), catalog.split(pattern)))
