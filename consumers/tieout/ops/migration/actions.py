"""Making the target the master of some tables, and taking that back."""

from contextlib import closing

from tieout.model.errors import ConfigError, counted
from tieout.model.times import duration
from tieout.ops.migration import cutover
from tieout.ops.operations import Action, Operations, Outcome, Preview
from tieout.pg.db import target_of


class CutOver(Action, frozen=True):
    title = "Cut over"
    patterns: tuple[str, ...]
    quiet_for: str
    trust: str
    only_check: bool = False

    def apply(self, operations: Operations) -> Outcome:
        try:
            quiet, trust = duration(self.quiet_for), duration(self.trust)
        except ValueError as error:
            raise ConfigError(f"{error}.") from None
        with closing(cutover.Cutover(operations.direction, self.patterns, operations.report)) as group:
            if not group.names:
                return Outcome("That is cut over already.")
            if self.only_check:
                group.check()
                return Outcome(f"Ready. Stop the writers, and within {self.trust} run this again without --check.")
            group.run(quiet=quiet, trust=trust)
        return Outcome("The target is the master now. Point the writers at it.")


class UndoCutover(Action, frozen=True):
    title = "Undo a cutover"
    asks = True
    patterns: tuple[str, ...]

    def plan(self, operations: Operations) -> Preview:
        with target_of(operations.config) as target:
            names = ", ".join(cutover.undoable(target, self.patterns) or self.patterns)
        return Preview([f"Make the source the master of {names} again, losing whatever only the target has?"])

    def apply(self, operations: Operations) -> Outcome:
        undone = cutover.undo(operations.config, self.patterns)
        return Outcome(
            f"Applying {counted(len(undone), 'table')} again." if undone else "That is not cut over. Nothing changed."
        )
