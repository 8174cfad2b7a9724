"""Processes and unanswered commands: where each stands, and an operator's orders."""

from collections.abc import Sequence
from typing import Literal

from tieout.config import Config
from tieout.handlers import mediator
from tieout.model.errors import ConfigError
from tieout.pg.db import source_of, target_of
from tieout.pipeline import fence
from tieout.store import beats, processes, state
from tieout.store.processes import ENDED, Detail


def retry(config: Config, names: Sequence[str], who: str) -> list[Detail]:
    """Send the present step again, with all its retries."""
    return _order(config, names, "retry", who)


def cancel(config: Config, names: Sequence[str], who: str) -> list[Detail]:
    """Compensate a process that is running. One that is stuck gives up what it is stuck on."""
    return _order(config, names, "cancel", who)


def _order(config: Config, names: Sequence[str], order: Literal["retry", "cancel"], who: str) -> list[Detail]:
    """A consumer carries it out. If one is running, this returns the processes as they are once it has."""
    with target_of(config) as target, source_of(config) as source:
        state.read(target)
        ids = [processes.find(target, name) for name in names]
        with target.transaction():
            found = processes.lock(target, ids).values()
            for one in found:
                if one.state in ENDED:
                    raise ConfigError(f"The process {one.id} is {one.state} already. See: tieout process show {one.id}")
            mediator.tell(target, config.name, found, order, who)
        try:
            fence.wait(config, target, beats.fence(source))
        except fence.NotPassed as error:
            raise fence.NotPassed(f"The order is on its way, and is not carried out yet. {error}") from None
        return [processes.detail(target, str(id)) for id in ids]
