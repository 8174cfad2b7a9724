"""The configuration's tables, as the source's catalog or their topics' messages describe them."""

import contextlib
from collections.abc import Mapping
from typing import Literal

import msgspec

from tieout.capture import opening
from tieout.capture.debezium.envelopes import Description
from tieout.capture.patterns import expand, matches
from tieout.capture.sql.postgres import PostgresSource
from tieout.config import Config, is_apart
from tieout.kafka.records import envelope_decoder
from tieout.kafka.sample import latest_records
from tieout.model.errors import BadMessage, ConfigError, Drift, TieoutError, nearest
from tieout.model.tables import Settings, Shape
from tieout.pg import catalog, mapping
from tieout.pg.catalog import Relation
from tieout.pg.db import Database
from tieout.store import installation, registry
from tieout.store.registry import Replica


class SourceTable(msgspec.Struct):
    name: str
    settings: Settings
    relation: Relation

    @property
    def shape(self) -> Shape:
        """Without the excluded columns."""
        return mapping.source_side(self.name, self.settings, self.relation)[0]


def from_source(config: Config, source: Database) -> list[SourceTable]:
    names, known = catalog.table_names(source), installation.captured(source)
    names = [
        name
        for name in names
        if config.source is None or catalog.split(name) != catalog.split(config.source.outbox or "")
    ]
    for pattern in config.tables:
        if "*" in pattern and not any(matches(pattern, name) for name in names):
            raise ConfigError(f"No table in the source matches {pattern!r}. Check the pattern and its schema.")
    tables = [
        SourceTable(name, settings, installation.locate(source, name, settings, known))
        for name, settings in expand(config, names).items()
        if not is_apart(settings)
    ]
    for table in tables:
        if table.settings.kind == "poll":
            polled = PostgresSource(table.name, table.settings, source, table.shape)
            polled.key = mapping.source_side(table.name, table.settings, table.relation)[1]
            polled.describe()  # which checks its cursor
    _require_distinct("are one table in the source", tables, [table.relation.oid for table in tables])
    return _distinct_targets(tables)


def everything(config: Config, source: Database | None, target: Database) -> list[SourceTable]:
    """With no source to ask, a table is what its latest message shows; with no message yet, what its replica is."""
    known = registry.read(target) if target.exists() else {}
    tables = from_source(config, source) if source and config.source else []
    for name, settings in config.tables.items():
        if config.source and not is_apart(settings):
            continue
        replica = catalog.find(target, settings.target or name)
        if opening.is_foreign(config, settings):
            relation = _ask(config, target, name, settings, replica, known.get(name))
        elif description := _describe(config, name, settings):
            relation = _described(target, name, settings, description, replica)
        elif name in known:
            spec = known[name].spec
            relation = catalog.imagined(spec.source, spec.key)
        elif replica:
            relation = _like_replica(name, settings, replica)
        else:
            raise ConfigError(
                f"The topic {settings.topic} has no row to show the columns of {name}. "
                "Wait for its first message, or create the table in the target."
            )
        tables.append(SourceTable(name, settings, relation))
    return _distinct_targets(tables)


def _ask(
    config: Config, target: Database, name: str, settings: Settings, replica: Relation | None, known: Replica | None
) -> Relation:
    with opening.blaming(name), contextlib.closing(opening.foreign(config, name, settings)) as source:
        if settings.capture == "file":  # a file has no types of its own
            like = known.spec.source if known else replica and _like_replica(name, settings, replica).shape
            source.types = {column.name: column.portable for column in like.columns} if like else {}
        try:
            columns, key = source.describe()
        except TieoutError:
            if known and settings.capture == "file" and settings.types == known.spec.settings.types:
                return catalog.imagined(known.spec.source, known.spec.key)  # its files may have been cleared away
            raise
    for column in {*settings.types, *(key := settings.key or tuple(key))} - set(columns):
        raise ConfigError(
            f"[tables.{name}] names {column!r}, which its source does not have.{nearest(column, columns)}"
        )
    types: Mapping[str, str | None] = settings.types
    if settings.topic:  # its `types` name encodings, and its messages know what the connector has made of a column
        types = dict(found.columns) if (found := _describe(config, name, settings)) else {}
    typed = tuple((column, types.get(column) or type) for column, type in columns.items())
    return _described(target, name, settings, Description(typed, key), replica, "source")


def _describe(config: Config, name: str, settings: Settings) -> Description | None:
    decoder, failure = envelope_decoder(config, name, settings), None
    for record in latest_records(config, settings.topic or ""):
        try:
            if description := decoder.describe(record):
                return description
        except (BadMessage, Drift) as error:
            failure = failure or error
    if failure:
        raise ConfigError(f"The topic {settings.topic} cannot be read. {failure}")
    return None


def _described(
    target: Database,
    name: str,
    settings: Settings,
    description: Description,
    replica: Relation | None,
    origin: Literal["source", "messages"] = "messages",
) -> Relation:
    copies = {
        settings.columns.get(column.name, column.name): column.sized
        for column in (replica.shape.columns if replica else ())
    }
    types = {}
    for column, type in description.columns:
        if type is None and replica is None:
            raise ConfigError(
                f"Nothing gives the type of {name}.{column}{': its messages have no schema' * (origin == 'messages')}. "
                f"Create the table in the target, or name it in `types` of [tables.{name}]."
            )
        types[column] = type or copies.get(column, "text")
    shape = Shape(*catalog.split(name), catalog.columns_like(target, types, description.key), origin=origin)
    return catalog.imagined(shape, description.key)


def _like_replica(name: str, settings: Settings, replica: Relation) -> Relation:
    columns = tuple(
        msgspec.structs.replace(column, name=settings.columns.get(column.name, column.name))
        for column in replica.shape.columns
        if not column.generated and column.name != settings.mark_deleted
    )
    key = tuple(settings.columns.get(column, column) for key in replica.unique_keys[:1] for column in key.columns)
    return catalog.imagined(Shape(*catalog.split(name), columns, origin="replica"), settings.key or key)


def _distinct_targets(tables: list[SourceTable]) -> list[SourceTable]:
    _require_distinct("have one replica", tables, [catalog.split(t.settings.target or t.name) for t in tables])
    _require_distinct("read one topic", tables, [table.settings.topic or (table.name,) for table in tables])
    return tables


def _require_distinct(clash: str, tables: list[SourceTable], identities: list[object]) -> None:
    seen: dict[object, str] = {}
    for table, identity in zip(tables, identities, strict=True):
        if seen.setdefault(identity, table.name) != table.name:
            raise ConfigError(f"[tables.{seen[identity]}] and [tables.{table.name}] {clash}. Change or remove one.")
