"""What to read from the source, and with which SQL.

The target stores each table's settings, and anyone who can write there could change them. So nothing that it stores
is run in the source: it comes from tieout.toml and from the two catalogs.
"""

import msgspec

from tieout.capture.patterns import expand
from tieout.config import Config
from tieout.config.kinds import TriggerSettings
from tieout.guards import own_columns
from tieout.model.errors import ConfigError
from tieout.model.tables import Table
from tieout.pg import catalog, mapping
from tieout.pg.catalog import Relation
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction


class Undeclared(ConfigError):
    """It is this process that cannot read the table. One with the right file can."""


def table(direction: Direction, source: Database, target: Database, stored: Table) -> Table:
    """The stored table, if tieout.toml asks for just that. Raises ConfigError or Drift otherwise."""
    capture = direction.capture_of(stored.settings)
    in_postgres = capture.in_postgres(stored.settings)
    if not (
        _declares(direction.config, stored)
        or (in_postgres and capture.shows_settings(source, stored))
        or _declares(direction.reread(), stored)  # set-up may have run with a newer file since this process started
    ):
        raise Undeclared(
            f"The {target.side}'s record of [tables.{stored.name}] is not what this process's tieout.toml says, "
            f"so the {source.side} is not read for it. Give every consumer the same file, and run: tieout setup"
        )
    return replan(target, stored, capture.relocate(source, stored), stored.shaped_at) if in_postgres else stored


def _declares(config: Config, stored: Table) -> bool:
    takes_all = not (config.tables or config.kafka)
    settings = TriggerSettings() if takes_all else expand(config, [stored.name]).get(stored.name)
    # These two hold no SQL, and each consumer that starts stores its own.
    return settings is not None and stored.settings == msgspec.structs.replace(
        settings, enums=stored.settings.enums, reconcile=stored.settings.reconcile
    )


def replan(target: Database, old: Table, relation: Relation, shaped_now: int) -> Table:
    """The same settings on today's columns. Raises Drift if the replica would go wrong."""
    new = mapping.plan(old.name, old.settings, relation, catalog.require(target, str(old.target)))
    new = mapping.succeed(old, new, shaped_now, accept_types=False)
    own_columns.require_untouched(target, old, new)
    return new
