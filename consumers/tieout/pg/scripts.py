"""Runs SQL files as psql would, and refuses a database that a newer tieout has written."""

import re
from importlib import resources

from tieout.model.errors import ConfigError
from tieout.pg.db import literal, quote


def render(package: str, file: str, **variables: str) -> str:
    """The file and those that it includes, with psql's :"name" and :'name' filled in, and no backslash commands."""

    def read(name: str) -> str:
        text = resources.files(package).joinpath(name).read_text(encoding="utf-8")
        return re.sub(r"^\\(?:ir (.*)|.*)\n", lambda found: read(found[1]) if found[1] else "", text, flags=re.M)

    script = read(file)
    variable = rf""":(["'])({"|".join(variables)})\1"""
    return re.sub(variable, lambda found: (quote if found[1] == '"' else literal)(variables[found[2]]), script)


def check_version(side: str, found: int | None, known: int) -> None:
    if found is not None and found > known:
        raise ConfigError(
            f"Our tables in the {side} have format {found}, and this tieout knows {known}. Upgrade tieout to use them."
        )
