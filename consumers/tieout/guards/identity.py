"""Which two databases a pipeline belongs to. A DSN that leads to any other is refused."""

import re

from tieout.config import Config
from tieout.model.errors import ConfigError
from tieout.pg.db import Database
from tieout.store import accounts, state

# A copy from a dump has another cluster or another OID. One from the files has fewer transactions.
_DATABASE = """
select concat((pg_control_system()).system_identifier, '/', oid), pg_snapshot_xmax(pg_current_snapshot())::text::bigint
from pg_database where datname = current_database()
"""
_HEAL = "Check {0}.dsn. If the {0} has moved or been restored, run: tieout heal"


class WrongSource(ConfigError):
    """Nothing may be read from it until `tieout heal` has accepted it."""


def _identify(config: Config, source: Database) -> tuple[str | None, int]:
    """The source, and its next transaction's number. Of any but PostgreSQL, only the address is known."""
    if config.source:
        found: tuple[str, int] = source.rows(_DATABASE)[0]
        return found
    if url := config.other_source or (config.odata and config.odata.url):
        return re.sub(r"^[^/]*//(.*@)?|/*(\?.*)?$", "", url).lower(), 0  # without the driver, login and options
    return None, 0


def of(db: Database) -> str:
    return str(db.value(_DATABASE))


def is_replaced(config: Config, source: Database, target: Database) -> bool:
    """Whether the source is another database than before, and not the same one at another point of its history."""
    known, (now, _) = state.read(target).source_database, _identify(config, source)
    return bool(known and now and known != now)


def require_source(config: Config, source: Database, target: Database) -> None:
    if is_replaced(config, source, target):
        raise WrongSource(
            f"The {source.side} is not the database that {config.name!r} has been reading. {_HEAL.format(source.side)}"
        )
    # The target is read first, since the source only moves ahead. With capture, `history` knows better.
    if config.source and not config.installs and (state.read(target).source_xid or 0) > _identify(config, source)[1]:
        raise WrongSource(
            f"The {source.side} is behind where {config.name!r} last saw it, as an old copy would be. "
            f"{_HEAL.format(source.side)}"
        )


def remember_source(config: Config, source: Database, target: Database) -> None:
    """For a caller that has checked the source, or has been told to accept it."""
    database, xid = _identify(config, source)
    state.update(target, source_database=database, source_xid=xid)


def require_unswapped(config: Config, source: Database, target: Database) -> None:
    if config.source and not target.exists() and source.beside(target.schema).exists():
        raise ConfigError(
            f"The database in source.dsn is the target of {config.name!r}, and the one in target.dsn is not. "
            "If they are swapped, swap them back. To copy a table back after its cutover, choose another `name`."
        )


def is_other_target(config: Config, source: Database, target: Database) -> bool:
    """A source with capture prunes what its target has, so it can serve only one."""
    if not (config.installs and source.exists()):
        return False
    known = accounts.read(source, config).target
    return bool(known and known != (str(state.read(target).id) if target.exists() else None))


def require_target(config: Config, source: Database, target: Database) -> None:
    if is_other_target(config, source, target):
        raise ConfigError(
            f"The {target.side} is not the database that {config.name!r} has been filling. Check {target.side}.dsn. "
            "To fill this one instead, run: tieout setup --new-target"
        )


def remember_target(config: Config, source: Database, target: Database) -> None:
    accounts.update(source, config, target=state.read(target).id)


def require(config: Config, source: Database, target: Database, *, new_target: bool = False) -> None:
    """Both, for a pipeline that may not be set up yet."""
    require_unswapped(config, source, target)
    if not new_target:
        require_target(config, source, target)
    if target.exists():
        require_source(config, source, target)
