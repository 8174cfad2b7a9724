"""A person's decision on conflicts."""

from tieout.model.errors import counted
from tieout.ops.operations import Action, Operations, Outcome
from tieout.twoway import resolution
from tieout.twoway.resolution import Resolution


class Resolve(Action, frozen=True):
    ids: tuple[int, ...]
    how: Resolution

    @property
    def title(self) -> str:
        what = (
            f"conflict {self.ids[0]}"
            if len(self.ids) == 1
            else f"{len(self.ids):,} conflicts, from {min(self.ids, default=0)}"
        )
        return f"{self.how.title()} {what}"

    def apply(self, operations: Operations) -> Outcome:
        count = resolution.resolve(operations.direction, self.ids, self.how, operations.who)
        return Outcome(f"Resolved {counted(count, 'conflict')}.")
