"""Tables that both sides write take two pipelines. The second is the first with the databases swapped."""

import re

from tieout.apply.writer import ReplicaWriter
from tieout.config import Config, ConnectSection, Sides, SourceSection, TargetSection
from tieout.config.kinds import TriggerSettings
from tieout.model.errors import ConfigError
from tieout.model.settings import Buckets, Owners, Settings
from tieout.model.tables import PLACEHOLDER_PREFIX, Shape
from tieout.pg import mapping
from tieout.pg.catalog import Relation
from tieout.twoway.polled_side import PolledSideWriter, PushWriter
from tieout.twoway.writers import TwoWayWriter


def back(config: Config) -> Config | None:
    """A polled side cannot hold our tables. So the way back to one keeps them in the target, and ends in a sink."""
    shared = {name: settings for name, settings in config.tables.items() if settings.owners}
    if not shared or config.is_back or config.target is None:
        return None
    pushes = any(settings.sink for settings in shared.values())
    connect = config.connect and ConnectSection(config.connect.url, config.connect.back)
    schema = config.partner.state_schema
    return Config(
        config.partner.name,
        config.owner,
        consistency=config.consistency,
        source=SourceSection(
            config.target.dsn, relay=connect is None, filtered_publications=config.target.filtered_publications
        ),
        target=TargetSection(config.source.dsn) if config.source and not pushes else config.target,
        kafka=config.kafka,
        connect=connect,
        topics=config.topics,
        dead_letters=config.dead_letters,
        reconcile=config.reconcile,
        keep=config.keep,
        tables={table.target or name: _mirror(name, table, schema) for name, table in shared.items()},
        folder=config.folder,
        loaded_from=config.loaded_from,
        is_back=True,
        sides=Sides(source="target", target="target" if pushes else "source"),
    )


def _mirror(name: str, table: Settings, schema: str) -> Settings:
    assert table.owners is not None
    rename = table.target_name
    return TriggerSettings(
        target=f"{schema}.{PLACEHOLDER_PREFIX}{name}" if table.sink else name,
        key=tuple(map(rename, table.key)),
        columns={origin: copy for copy, origin in table.columns.items()},
        exclude=tuple(map(rename, table.exclude)),
        reconcile=Buckets(
            tolerance=table.reconcile.tolerance, every=table.reconcile.every, repair=table.reconcile.repair
        ),
        owners=Owners(
            "target" if table.makes_rows else "source",
            tuple(map(rename, table.owned("target"))),
            tuple(table.owned("source")),
        ),
        round={rename(field): digits for field, digits in table.digits.items()},
        sink=table.sink,
    )


def writer_of(settings: Settings) -> type[ReplicaWriter] | None:
    """None for a table that only one side writes."""
    if settings.sink:
        return PushWriter if settings.pushes else PolledSideWriter
    return TwoWayWriter if settings.owners else None


def require_owners(name: str, settings: Settings, source: Relation, target: Shape) -> None:
    """Refuse a field that both sides have and nobody owns, and one that the target cannot take."""
    place, shared = f"[tables.{name}]", mapping.source_side(name, settings, source)[0].names
    common = [column for column in source.shape.names if settings.target_name(column) in target.names]
    if unowned := [column for column in common if column not in (*shared, *settings.exclude)]:
        raise ConfigError(
            f"Both sides of {place} have {', '.join(unowned)}, and `owners` gives no owner. "
            "List each under `source` or `target`, or in `exclude` if each side keeps its own."
        )
    for column in shared:
        if (copy := settings.target_name(column)) not in target.names or target.column(copy).generated:
            raise ConfigError(f"{target} has no column {copy} that can be written. Mend `columns` in {place}.")
        scale = re.fullmatch(r"numeric\(\d+,(\d+)\)", target.column(copy).sized)
        if scale and column in settings.owned("source") and settings.digits.get(column, 0) > int(scale[1]):
            raise ConfigError(f"{target}.{copy} takes {scale[1]} decimals. Lower `round` in {place} to that.")
