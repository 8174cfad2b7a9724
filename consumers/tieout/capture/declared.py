"""What to read from the source, and with which SQL.

The target stores each table's settings, and anyone who can write there could change them. So nothing that it stores
is run in the source: it comes from tieout.toml and from the two catalogs.
"""

from pathlib import Path

import msgspec

from tieout.capture import opening
from tieout.capture.patterns import expand
from tieout.config import Config
from tieout.config import file as configuration
from tieout.guards import own_columns
from tieout.model.errors import ConfigError
from tieout.model.tables import Settings, Table
from tieout.pg import catalog, mapping
from tieout.pg.catalog import Relation
from tieout.pg.db import Database
from tieout.store import installation
from tieout.store.installation import Captured
from tieout.twoway import pair


def table(config: Config, source: Database, target: Database, stored: Table) -> Table:
    """The stored table, if tieout.toml asks for just that. Raises ConfigError or Drift otherwise."""
    in_postgres = config.source is not None and not opening.is_foreign(config, stored.settings)
    known = installation.captured(source) if in_postgres else []
    if not (_declares(config, stored) or _has_its_triggers(stored, known) or _declares(_reread(config), stored)):
        raise ConfigError(
            f"The target's record of [tables.{stored.name}] is not what this process's tieout.toml says, so the source "
            "is not read for it. Give every consumer the same file, and run: tieout setup"
        )
    return replan(target, stored, locate(source, stored, known), stored.shaped_at) if in_postgres else stored


def _declares(config: Config, stored: Table) -> bool:
    takes_all = not (config.tables or config.kafka)
    settings = Settings() if takes_all else expand(config, [stored.name]).get(stored.name)
    # These two hold no SQL, and each consumer that starts stores its own.
    return settings is not None and stored.settings == msgspec.structs.replace(
        settings, enums=stored.settings.enums, reconcile=stored.settings.reconcile
    )


def _has_its_triggers(stored: Table, known: list[Captured]) -> bool:
    """Whether the source itself shows that set-up asked for these columns, and there is no SQL to take on trust."""
    settings, triggers = stored.settings, installation.triggers_of(stored.name, stored.source, known)
    plain = settings.kind == "trigger" and not (settings.where or settings.columns)
    return plain and triggers is not None and triggers.sends(settings, stored.source, stored.key)


def _reread(config: Config) -> Config:
    """Set-up may have run with a newer file since this process started."""
    if config.loaded_from is None:
        return config
    now = configuration.load(Path(config.loaded_from))
    return (pair.back(now) or config) if config.is_back else now


def locate(source: Database, old: Table, known: list[Captured]) -> Relation:
    """The source's table as it is now, as far as it is captured."""
    relation = installation.locate(source, old.name, old.settings, known)
    if old.settings.exclude and not old.settings.topic:  # its capture sends only the columns that set-up named
        named = {*old.source.names, *old.settings.exclude}
        columns = tuple(column for column in relation.shape.columns if column.name in named)
        relation.shape = msgspec.structs.replace(relation.shape, columns=columns)
    return relation


def replan(target: Database, old: Table, relation: Relation, shaped_now: int) -> Table:
    """The same settings on today's columns. Raises Drift if the replica would go wrong."""
    new = mapping.plan(old.name, old.settings, relation, catalog.require(target, str(old.target)))
    new = mapping.succeed(old, new, shaped_now, accept_types=False)
    own_columns.require_untouched(target, old, new)
    return new
