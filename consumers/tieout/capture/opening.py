"""Finds the `Source` that a table's settings ask for."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psycopg

from tieout.capture.sql.postgres import PostgresSource
from tieout.config import Config, is_apart
from tieout.config.user_code import describe_failure, load_object
from tieout.model.errors import ConfigError, TieoutError
from tieout.model.source import Source
from tieout.model.tables import Settings, Table
from tieout.pg import catalog
from tieout.pg.db import Database


def is_foreign(config: Config, settings: Settings) -> bool:
    """Whether the table is anywhere but in a PostgreSQL source, whose catalog could describe it."""
    return is_apart(settings) or config.other_source is not None


def foreign(config: Config, name: str, settings: Settings) -> Source:
    """Each kind is imported only when it is used: some need an extra."""
    if settings.source:
        make = load_object(config, settings.source, "source")
        with blaming(name):
            made = make() if isinstance(make, type) else make
        if not (isinstance(made, Source) and made.has("scan")):
            raise ConfigError(
                f"{settings.source} is no tieout.Source with a `scan`. Check `source` in [tables.{name}]."
            )
        return made
    if settings.capture == "file":
        from tieout.capture.poll.files import FileSource

        return FileSource(name, settings, Path(config.folder))
    if settings.capture == "odata" and config.odata:
        from tieout.capture.poll.odata.source import ODataSource

        return ODataSource(name, settings, config.odata)
    from tieout.capture.sql.alchemy import SqlSource

    return SqlSource(name, settings, config.other_source or "")


def table_names(config: Config, source: Database) -> list[str]:
    if config.other_source is None:
        return catalog.table_names(source)
    from tieout.capture.sql import alchemy

    return alchemy.table_names(config.other_source)


def of(config: Config, table: Table, db: Database) -> Source:
    """For a table that is set up. `db` is the source, if that is PostgreSQL."""
    name, settings = table.name, table.settings
    made = (
        foreign(config, name, settings)
        if is_foreign(config, settings)
        else PostgresSource(name, settings, db, table.source)
    )
    made.key, made.types = table.key, {column.name: column.base for column in table.source.columns}
    return made


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """A source of the user's can raise anything."""
    try:
        yield
    except (TieoutError, psycopg.Error):
        raise
    except Exception as error:
        raise TieoutError(f"The source of {name} failed: {describe_failure(error)}.") from error
