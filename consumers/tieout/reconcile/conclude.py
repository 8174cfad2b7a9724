"""From what a reconciliation found to its verdict, and to the touches that it has settled."""

from collections.abc import Iterator

from msgspec import Struct, field

from tieout.model.errors import counted
from tieout.model.messages import Key
from tieout.model.tables import Table
from tieout.store.registry import Replica
from tieout.store.touches import Seen
from tieout.store.verdicts import Verdict


class Findings(Struct):
    """What the passes of one reconciliation have found, beyond what its verdict counts."""

    unmended: int = 0
    unsure: bool = False
    flawed: bool = False  # the source has rows that no replica can hold
    keys: set[Key] = field(default_factory=set)  # that differed. It stops growing past `touches.MOST_KEYS`


def conclude(verdict: Verdict, found: Findings, replica: Replica, unsent: list[str]) -> None:
    counts = (("missing", verdict.missing), ("changed", verdict.changed), ("extra", verdict.extra))
    differences = (
        ", ".join(f"{count:,} {kind}" for kind, count in counts if count)
        or "no difference" + " in the rest" * found.flawed
    )
    mended = f"; {verdict.repaired:,} repaired" if verdict.repaired else ""
    verdict.verdict = (
        "diverged"
        if found.unmended or found.flawed
        else "unverified"
        if found.unsure
        else "repaired"
        if verdict.diverged
        else "agreed"
    )
    verdict.left_out = _left_out(replica) | dict.fromkeys(unsent, "newer than set-up")
    verdict.notes = list(dict.fromkeys([*_limits(verdict, replica.spec), *verdict.notes]))
    compared = f"{counted(verdict.source_rows, 'row')} compared ({verdict.covered})"
    verdict.summary = " ".join([f"{compared}: {differences}{mended}.", *verdict.notes])


def _left_out(replica: Replica) -> dict[str, str]:
    table = replica.spec
    computed = [column.name for column in table.target.columns if column.generated]
    lacking = {
        name: "the replica computes it" if name in computed else "the replica lacks it" for name in replica.lacking
    }
    return lacking | dict.fromkeys(table.settings.exclude, "excluded")


def _limits(verdict: Verdict, table: Table) -> Iterator[str]:
    if verdict.left_out:
        yield f"Not compared: {', '.join(f'{name} ({why})' for name, why in verdict.left_out.items())}."
    if table.settings.where:
        yield "The source's rows that `where` leaves out were not compared."
    if table.settings.owners:
        yield "Only the fields that `owners` lists were compared."
    if tolerance := table.settings.reconcile.tolerance:
        yield f"Amounts may differ by up to {tolerance:g}."


def settled(seen: Seen, verdict: Verdict, found: Findings) -> list[int]:
    """The touches whose rows are now known to be right. The rest still say who made the table diverge."""
    if verdict.is_good:
        return seen.ids
    # A key that is spelled another way among the touches must not pass for one that agreed.
    if verdict.verdict == "unverified" or found.unsure or found.flawed or not found.keys <= seen.by_key.keys():
        return []
    return [id for key, ids in seen.by_key.items() if key not in found.keys for id in ids]


def is_news(verdict: Verdict, earlier: list[Verdict]) -> bool:
    """Touched rows are compared again and again, and the history needs only the runs that changed something."""
    same = any(one.touched and one.summary == verdict.summary for one in earlier)
    if verdict.diverged:
        return bool(verdict.repaired) or not same
    return verdict.is_good and any(one.touched and not one.is_good for one in earlier)
