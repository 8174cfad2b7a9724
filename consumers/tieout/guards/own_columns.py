"""A column that only the replica has is its owner's, even once the source gets one of the same name."""

from tieout.model.errors import ConfigError
from tieout.model.tables import Table
from tieout.pg.catalog import qualified
from tieout.pg.db import Database, quote


def require_untouched(target: Database, old: Table, new: Table) -> None:
    """Refuse a mapping that, unasked, takes over a column with values in it."""
    if new.source.origin != old.source.origin or str(old.target) != str(new.target) or new.settings.owners:
        return
    filled = {old.target.column(name).number for name in old.mapping}  # numbers outlast a rename
    asked = {*old.mapping, *new.settings.columns, *old.settings.exclude}
    for column in map(new.target.column, new.mapping.keys() - asked):
        if column.number in filled:
            continue
        value, table = f"{quote(column.name)}::text", qualified(new.target)
        unset = f"(select {value} from {table} limit 1)" if column.has_default else "null"
        if target.value(f"select exists (select from {table} where {value} is distinct from {unset})"):
            raise ConfigError(
                f"{new.name} has a new column {column.name}, which would overwrite the values in "
                f"{new.target}.{column.name}. Rename that column, or `exclude` the new one, and run `tieout setup`. "
                f"To give those values up: tieout setup --adopt {new.name}"
            )
