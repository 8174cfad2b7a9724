"""What has had handlers. A consumer with an old file or old code would pass over those messages for good."""

from tieout.config import Config
from tieout.handlers.app import App
from tieout.model.errors import ConfigError
from tieout.model.messages import aggregate_stream, table_stream
from tieout.pg.arrays import array
from tieout.pg.db import Database
from tieout.store import state


def reset(config: Config, target: Database) -> None:
    """Set-up is where handlers are dropped on purpose. The next consumer says which are left."""
    state.update(target, handled="{}" if config.handlers else None)


def require(config: Config, app: App, target: Database) -> None:
    """Refuse an app that lacks what an earlier one handled, and remember what this one handles."""
    aggregates = {name for name, _ in app.event_handlers}
    streams = {*map(aggregate_stream, aggregates), *map(table_stream, app.change_handlers)}
    streams |= {f"commands to {receiver}" for receiver, _ in app.command_handlers}
    with target.transaction():
        known = state.lock_handled(target)
        if known is None and not config.handlers:
            return
        lacking = sorted(set(known or ()) - streams - set(map(aggregate_stream, app.declared)))
        if lacking or not config.handlers:
            raise ConfigError(
                f"{config.name!r} has had handlers{' for ' + ', '.join(lacking) if lacking else ''}, and this consumer "
                "has none, so it would pass over their messages. Check `handlers` and the version of your code. "
                "If you have removed them on purpose, run: tieout setup"
            )
        state.update(target, handled=array(sorted(streams)))
