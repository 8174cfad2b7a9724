"""Tells the owner of each problem once, and again when it is over."""

import logging
from typing import TYPE_CHECKING

from tieout.config import Config
from tieout.model.errors import ConfigError
from tieout.model.problems import SERVICES
from tieout.ops.status.report import Status
from tieout.pg.db import Database
from tieout.store import notices

if TYPE_CHECKING:
    import apprise

log = logging.getLogger(__name__)

_MOST_LINES = 10


def channels(config: Config) -> "list[apprise.Apprise]":
    import apprise  # it takes half a second, and most commands never need it

    made = [apprise.Apprise() for _ in config.notify]
    for number, (channel, url) in enumerate(zip(made, config.notify, strict=True), 1):
        if not channel.add(url):
            raise ConfigError(
                f"Address {number} in `notify` is not one that Apprise knows. Try tgram://, slack://, mailto:// or json://."
            )
    return made


def tell(config: Config, now: Status, told: set[str]) -> set[str]:
    """Returns the problems that have been told of. One whose notification failed is tried again."""
    blips = SERVICES if config.target else ()  # if these last, they show as a silent source
    current = {p.key[:600]: p.text for p in now.problems if p.severity == "error" and p.code not in blips}
    if new := [key for key in current if key not in told]:
        more = [f"…and {len(new) - _MOST_LINES} more. See: tieout status"] if len(new) > _MOST_LINES else []
        if _send(config, "needs attention", [current[key] for key in new[:_MOST_LINES]] + more):
            told = told.union(new)
    # While a service is away, a problem that is not listed may merely be out of sight.
    some_are_over = all(now.reachable.values()) and told - current.keys()
    if some_are_over and (current or _send(config, "is well again", ["No problem remains."])):
        told = told & current.keys()
    return told


def tell_once(config: Config, target: Database, now: Status) -> None:
    """Once across all consumers and their restarts."""
    with target.locked("notify", wait=False) as ours:
        before = notices.read(target)
        if ours and (after := tell(config, now, before)) != before:
            notices.replace(target, after)


def _send(config: Config, subject: str, lines: list[str]) -> bool:
    title = f"tieout {config.name} {subject}" + (f" ({config.owner})" if config.owner else "")
    sent = [
        bool(channel.notify(title=title, body="\n".join(lines), body_format="text")) for channel in channels(config)
    ]
    for number, worked in enumerate(sent, 1):
        if not worked:
            log.warning("Address %s in `notify` did not take the notification", number)
    return any(sent)
