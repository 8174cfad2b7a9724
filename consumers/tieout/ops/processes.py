"""An operator's orders to processes, and giving up on commands that nobody has answered."""

from collections import Counter
from typing import Literal
from uuid import UUID

from tieout.handlers import mediator
from tieout.model.errors import ConfigError, counted
from tieout.ops.operations import Action, Operations, Outcome
from tieout.pg.db import source_of, target_of
from tieout.pipeline import fence
from tieout.store import beats, commands, processes, state
from tieout.store.processes import ENDED


class Order(Action, frozen=True):
    """`retry` sends the present step again. `cancel` compensates, or gives up what a process is stuck on."""

    names: tuple[str, ...]  # ids, or keys
    order: Literal["retry", "cancel"]

    @property
    def title(self) -> str:
        names = self.names
        return f"{self.order.title()} " + (
            f"process {names[0]}" if len(names) == 1 else f"{len(names):,} processes, from {names[0]}"
        )

    def apply(self, operations: Operations) -> Outcome:
        """A consumer carries it out. If one is running, this reports the processes as they are once it has."""
        with target_of(operations.config) as target, source_of(operations.config) as source:
            state.read(target)
            ids = [processes.find(target, name) for name in self.names]
            with target.transaction():
                found = processes.lock(target, ids).values()
                for one in found:
                    if one.state in ENDED:
                        raise ConfigError(
                            f"The process {one.id} is {one.state} already. See: tieout process show {one.id}"
                        )
                mediator.tell(target, operations.config.name, found, self.order, operations.who)
            try:
                fence.wait(operations.direction, target, beats.fence(source))
            except fence.NotPassed as error:
                raise fence.NotPassed(f"The order is on its way, and is not carried out yet. {error}") from None
            moved = [processes.detail(target, str(id)) for id in ids]
        states = Counter(one.state for one in moved)
        now = ", ".join(f"{count:,} {name}" for name, count in states.items())
        return Outcome(f"The order was carried out. Now: {now}.", "stuck" not in states, moved)


class DismissCommands(Action, frozen=True):
    title = "Dismiss overdue commands"
    ids: tuple[UUID, ...]  # with none, all that are overdue

    def apply(self, operations: Operations) -> Outcome:
        with target_of(operations.config) as target:
            return Outcome(f"Dismissed {counted(commands.dismiss(target, self.ids), 'command')}.")
