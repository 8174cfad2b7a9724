"""Stops a repair that would delete or overwrite so much of a table that the source is more likely to be wrong."""

from collections import Counter

from tieout.model.tables import is_mass_change
from tieout.reconcile.compare import Comparison
from tieout.reconcile.confirm import Diverged

_FEW = 50
_MOST_WAITING = 50_000


class Limit:
    """Most candidates may be changes on their way. So where they are too many, repairs wait until all are confirmed."""

    def __init__(self, command: str, comparison: Comparison, *, cause_known: bool) -> None:
        self._command, self._comparison, self._cause_known = command, comparison, cause_known
        self._may_exceed = self._exceeds(comparison.extra, comparison.changed)
        self._waiting: list[list[Diverged]] = []
        self._kinds: Counter[str] = Counter()
        self._refused = False

    def _exceeds(self, extra: int, changed: int) -> bool:
        rows = self._comparison.target_rows
        if self._cause_known:  # any number may be overwritten, but a source that has been emptied is still suspect
            return extra > rows / 4 and (extra >= _FEW or extra == rows > 1)
        return is_mass_change(extra + changed, rows)

    def admit(self, page: list[Diverged]) -> list[Diverged]:
        """Returns what may be repaired at once."""
        if not self._may_exceed:
            return page
        kinds = self._kinds
        kinds.update(one.kind for one in page)
        self._refused = self._exceeds(kinds["extra"], kinds["changed"]) or kinds.total() > _MOST_WAITING
        self._waiting = [] if self._refused else [*self._waiting, page]
        return []

    def waiting(self) -> list[list[Diverged]]:
        """What may be repaired now that all is confirmed."""
        return self._waiting

    @property
    def refusal(self) -> str | None:
        if not self._refused:
            return None
        counts = (("delete", self._kinds["extra"]), ("overwrite", self._kinds["changed"]))
        harm = " and ".join(f"{verb} {count:,}" for verb, count in counts if count)
        return (
            f"Nothing was repaired, since that would {harm or 'change many'} of {self._comparison.target_rows:,} rows. "
            f"Check both DSNs. If the source is right, run: {self._command} --repair --allow-mass-change"
        )
