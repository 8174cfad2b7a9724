"""One pass over a table, or over some of its keys: compare, confirm and repair. It adds to a verdict."""

import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from tieout.apply.applier import Applier
from tieout.model.errors import counted
from tieout.model.messages import table_stream
from tieout.model.tables import INTEGERS, NUMBERS, Table
from tieout.pg import catalog
from tieout.pg.db import Database
from tieout.reconcile import sides as side_sql
from tieout.reconcile.compare import Comparison, Pace
from tieout.reconcile.conclude import Findings
from tieout.reconcile.confirm import Confirmer, Diverged, Marks
from tieout.reconcile.limit import Limit
from tieout.reconcile.repair import Repairer
from tieout.reconcile.request import Request
from tieout.reconcile.sides import Side
from tieout.reconcile.stage import Stage
from tieout.store import held, repairs, touches
from tieout.store.registry import Replica
from tieout.store.verdicts import Difference, Verdict

_MOST_REPORTED = 10_000
_SHOWN_CHARACTERS = 100
_SHOWN_COLUMNS = 20
_LONGEST_AMOUNT = 2000


@dataclass
class Passes:
    applier: Applier
    source: Database
    target: Database
    work: Database  # for temporary tables
    stop: threading.Event
    marks: Marks
    replica: Replica
    stage: Stage | None
    verdict: Verdict
    found: Findings = field(default_factory=Findings)
    _is_first: bool = True  # only that one's rows and buckets are reported, since a later one may overlap it

    def run(self, request: Request, since: str | None = None) -> None:
        verdict, replica, stage, direction = self.verdict, self.replica, self.stage, self.applier.direction
        table, source = (stage.table, stage.db) if stage else (replica.spec, self.source)
        sides = side_sql.both(table, source, self.target, secrets.randbits(31), since)
        sides[0].refresh = stage.refresh if stage else None
        for side in sides if request.keys else ():
            side.only(request.keys)
        rows = len(request.keys) or catalog.estimate(source, table.source)[0]
        pace = Pace(table.name, request.duty, self.stop)
        comparison = Comparison(self.work, sides, table.settings.reconcile, rows, pace)
        comparison.run(existence=table.compares_rows)
        if self._is_first:
            verdict.source_rows, verdict.replica_rows = comparison.source_rows, comparison.target_rows
        confirmer = Confirmer(direction, replica, sides, self.stop, stage, self.marks)
        repairer = Repairer(self.applier, replica, sides, verdict.run, table)
        diverged = verdict.diverged
        try:
            self._mend(request, comparison, self._confirmed(request, sides, comparison, confirmer), repairer)
        finally:
            verdict.repaired += repairer.repaired
        self.found.unmended += verdict.diverged - diverged - repairer.repaired - repairer.overtaken
        if self._is_first:
            verdict.differing_buckets, verdict.buckets = comparison.confirmed_buckets(_MOST_REPORTED)
        self._note_doubts(sides, confirmer, repairer)
        self._is_first = False

    def _confirmed(
        self, request: Request, sides: tuple[Side, Side], comparison: Comparison, confirmer: Confirmer
    ) -> Iterator[list[Diverged]]:
        """Each page of differences, once the verdict has counted it."""
        verdict, table = self.verdict, self.replica.spec
        tolerance = 0 if request.exact else table.settings.reconcile.tolerance
        sound = ([one for one in page if not one.is_flawed] for page in confirmer.diverged(comparison))
        for page in filter(None, (_beyond(tolerance, table, sides, page) for page in sound)):
            comparison.confirm([one.candidate for one in page])
            kinds = Counter(one.kind for one in page)
            verdict.missing += kinds["missing"]
            verdict.changed += kinds["changed"]
            verdict.extra += kinds["extra"]
            if len(self.found.keys) <= touches.MOST_KEYS:
                self.found.keys.update(one.candidate.key for one in page)
            verdict.differences += _differences(sides, page[: _MOST_REPORTED - len(verdict.differences)])
            yield page

    def _mend(
        self, request: Request, comparison: Comparison, pages: Iterator[list[Diverged]], repairer: Repairer
    ) -> None:
        verdict, replica, config = self.verdict, self.replica, self.applier.config
        cause_known = bool(config.kafka and replica.unverified_because and replica.cause_known)
        limit = Limit(f"{config.command} reconcile {replica.name}", comparison, cause_known=cause_known)
        kept_unknown = 0
        for page in pages:
            if request.repair and not request.refusal:
                wanted = [
                    one for one in page if request.delete_unknown or one.kind != "extra" or one.version is not None
                ]
                kept_unknown += len(page) - len(wanted)
                wanted = [one for one in wanted if replica.spec.settings.makes_rows or one.kind == "changed"]
                repairer.repair(wanted if request.mass_change else limit.admit(wanted))
        for page in limit.waiting():
            repairer.repair(page)
        if (refusal := request.refusal or limit.refusal) and verdict.diverged:
            verdict.notes.append(refusal)
            verdict.has_remedy = request.repair
        if kept_unknown:
            verdict.has_remedy = True
            verdict.notes.append(
                f"tieout leaves {counted(kept_unknown, 'extra row')} that it never wrote. "
                "To delete such rows: tieout reconcile --repair"
            )
        if replica.load_run and (lost := sum(repairs.counts(self.target, replica.load_run).values())):
            undo = f"{config.command} reconcile --undo {replica.load_run}"
            verdict.notes.append(
                f"tieout has replaced {counted(lost, 'row')} of someone else's. To put them back: {undo}"
            )
        if repairer.failure:
            verdict.notes.append(repairer.failure)

    def _note_doubts(self, sides: tuple[Side, Side], confirmer: Confirmer, repairer: Repairer) -> None:
        verdict, table, doubts = self.verdict, self.replica.spec, []
        verdict.unconfirmed += confirmer.unconfirmed
        if confirmer.unconfirmed:
            doubts.append(f"{confirmer.unconfirmed:,} keys could not be confirmed. {confirmer.obstacle}")
        if sides[1].has_null_key([name for name in table.target_key if table.target.column(name).nullable]):
            doubts.append("The replica has rows with a NULL in their key, which cannot be compared. Delete them.")
        # The stream's rewriting a key mends it only if that change went in, and only the stream can be trusted to.
        if (confirmer.overtaken or repairer.overtaken) and (
            not self.applier.config.kafka or held.any_of(self.target, [table_stream(table.name)])
        ):
            doubts.append("Some keys changed while they were being checked. Run it again.")
        verdict.notes += doubts
        self.found.unsure |= bool(doubts)
        if flawed := sides[0].flawed():
            verdict.notes.append(flawed)
            verdict.has_remedy = self.found.flawed = True


def _beyond(tolerance: float, table: Table, sides: tuple[Side, Side], page: list[Diverged]) -> list[Diverged]:
    """Leave out the rows that differ only in amounts, each by no more than the tolerance."""
    if not (tolerance and (changed := [one.candidate.key for one in page if one.kind == "changed"])):
        return page
    amounts = [table.target.column(name).base in NUMBERS - INTEGERS for name in sides[0].values]

    def near(amount: bool, left: tuple[str, str | None], right: tuple[str, str | None]) -> bool:
        if left[0] == right[0] or not (amount and left[1] and right[1]):
            return left[0] == right[0]
        one, other = Decimal(left[1]), Decimal(right[1])
        return one.is_finite() and other.is_finite() and abs(one - other) <= Decimal(str(tolerance))

    glimpses = zip(changed, *(side.glimpse(changed, _LONGEST_AMOUNT) for side in sides), strict=True)
    close = {key for key, left, right in glimpses if left and right and all(map(near, amounts, left, right))}
    return [one for one in page if one.candidate.key not in close]


def _differences(sides: tuple[Side, Side], page: list[Diverged]) -> list[Difference]:
    changed = [one.candidate.key for one in page if one.kind == "changed"]
    glimpses = zip(*(side.glimpse(changed, _SHOWN_CHARACTERS) for side in sides), strict=True) if changed else iter(())
    found = []
    for one in page:
        cells = zip(sides[0].values, *next(glimpses), strict=False) if one.kind == "changed" else ()
        columns = [(name, (left[1], right[1])) for name, left, right in cells if left[0] != right[0]]
        found.append(Difference(list(one.candidate.key), one.kind, dict(columns[:_SHOWN_COLUMNS])))
    return found
