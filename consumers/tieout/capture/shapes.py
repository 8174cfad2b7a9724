"""Describes a source table that is in no catalog of ours, from what its reader, its messages or its replica show."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from tieout.model.errors import ConfigError, nearest
from tieout.model.settings import Settings
from tieout.model.tables import Shape
from tieout.pg import catalog
from tieout.pg.catalog import Relation
from tieout.pg.db import Database
from tieout.store.registry import Replica

Types = Mapping[str, str | None]


def of_reader(
    target: Database, name: str, settings: Settings, columns: Types, key: Sequence[str], types: Types
) -> Relation:
    """`types` outrank those that the reader gives."""
    for column in {*settings.types, *(key := settings.key or tuple(key))} - set(columns):
        raise ConfigError(
            f"[tables.{name}] names {column!r}, which its source does not have.{nearest(column, columns)}"
        )
    return typed(
        target, name, settings, {column: types.get(column) or type for column, type in columns.items()}, key, "source"
    )


def typed(
    target: Database,
    name: str,
    settings: Settings,
    columns: Types,
    key: tuple[str, ...],
    origin: Literal["source", "messages"],
) -> Relation:
    """A column with no type takes its replica's."""
    replica = catalog.find(target, settings.target or name)
    copies = {settings.columns.get(c.name, c.name): c.sized for c in (replica.shape.columns if replica else ())}
    for column in (column for column, type in columns.items() if type is None and replica is None):
        raise ConfigError(
            f"Nothing gives the type of {name}.{column}{': its messages have no schema' * (origin == 'messages')}. "
            f"Create the table in the target, or name it in `types` of [tables.{name}]."
        )
    types = {column: type or copies.get(column, "text") for column, type in columns.items()}
    return catalog.imagined(Shape(*catalog.split(name), catalog.columns_like(target, types, key), origin=origin), key)


def as_known(target: Database, name: str, settings: Settings, known: Replica | None) -> Relation | None:
    """As it was set up, or else like its replica, if there is one."""
    if known:
        return catalog.imagined(known.spec.source, known.spec.key)
    if (replica := catalog.find(target, settings.target or name)) is None:
        return None
    columns = tuple(
        msgspec.structs.replace(column, name=settings.columns.get(column.name, column.name))
        for column in replica.shape.columns
        if not column.generated and column.name != settings.mark_deleted
    )
    key = tuple(settings.columns.get(column, column) for key in replica.unique_keys[:1] for column in key.columns)
    return catalog.imagined(Shape(*catalog.split(name), columns, origin="replica"), settings.key or key)
