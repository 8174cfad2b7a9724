"""Reconciles one table, and stores the verdict."""

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from datetime import UTC, datetime
from decimal import Decimal

import msgspec
import psycopg
from msgspec import Struct

from tieout.apply.applier import Applier
from tieout.capture import declared
from tieout.guards import identity
from tieout.model.errors import TieoutError, counted
from tieout.model.messages import Key, table_stream
from tieout.model.retry import summary
from tieout.model.tables import INTEGERS, NUMBERS, Table
from tieout.model.times import duration
from tieout.pg import catalog
from tieout.pg.db import reader_of, target_of
from tieout.pg.mapping import lookback_column
from tieout.pipeline.direction import Direction
from tieout.reconcile import sides as side_sql
from tieout.reconcile.compare import Comparison, Pace, Stopped
from tieout.reconcile.conclude import Findings, conclude, is_news, settled
from tieout.reconcile.confirm import Confirmer, Diverged, Marks
from tieout.reconcile.limit import Limit
from tieout.reconcile.repair import Repairer
from tieout.reconcile.sides import Side
from tieout.reconcile.stage import Stage
from tieout.store import held, registry, repairs, state, touches, verdicts
from tieout.store.registry import Replica
from tieout.store.verdicts import Difference, Verdict

log = logging.getLogger(__name__)

_MOST_REPORTED = 10_000
_SHOWN_CHARACTERS = 100
_SHOWN_COLUMNS = 20
_LONGEST_AMOUNT = 2000
_READING = {"max_parallel_workers_per_gather": "0", "work_mem": "32MB"}


class Request(Struct, frozen=True):
    repair: bool = False
    full: bool = False
    delete_unknown: bool = True  # extra rows that tieout never wrote
    mass_change: bool = False
    duty: float = 1
    refusal: str | None = None  # why it may not repair after all
    keys: tuple[Key, ...] = ()  # only these rows
    touched: bool = False  # only the rows that someone else has written
    exact: bool = False  # whatever the table's tolerance


class Reconciler:
    def __init__(self, direction: Direction, stop: threading.Event) -> None:
        self.direction = direction
        self.config = config = direction.config
        self.stop = stop
        self._stack = ExitStack()
        self.target = self._stack.enter_context(target_of(config, _READING))
        self._staging = self._stack.enter_context(target_of(config, _READING))
        self.source = self._stack.enter_context(reader_of(config, _READING)) if config.source else self._staging
        self._work = self._stack.enter_context(target_of(config, _READING))
        self._applier = self._stack.enter_context(Applier(direction))
        self._marks: Marks | None = None

    def close(self) -> None:
        self._stack.close()

    def reconcile(self, name: str, run: int, request: Request, obstacle: str | None = None) -> Verdict:
        # A look at touched rows changes nothing, and so need not wait for a long comparison of their table.
        with nullcontext() if request.touched and not request.repair else self._work.locked(f"reconcile {name}"):
            began, started_at = time.monotonic(), self.target.value("select clock_timestamp()")
            replica = registry.require(self.target, name)
            seen, found = touches.see(self.target, replica), Findings()
            verdict = Verdict(run, name, started_at, by=replica.spec.settings.reconcile.by)
            if request.touched and not seen.is_whole:
                verdict.touched, verdict.complete, verdict.covered = True, False, "those that others wrote"
            try:
                if obstacle := obstacle or self._obstacle(replica):
                    verdict.summary = obstacle
                else:
                    found = self._check(replica, verdict, request, seen)
            except Stopped:
                raise
            except Exception as error:
                if not isinstance(error, psycopg.Error | TieoutError):
                    log.exception("%s could not be compared", name)
                verdict.summary = f"It could not be checked: {summary(error).rstrip('.')}."
            verdict.seconds = round(time.monotonic() - began, 3)
            self._record(replica, verdict, request, settled(seen, verdict, found))
            return verdict

    def _record(self, replica: Replica, verdict: Verdict, request: Request, right: list[int]) -> None:
        with self.target.transaction():
            if not verdict.touched or is_news(verdict, verdicts.history(self.target, replica.name, 1)):
                verdicts.save(self.target, verdict)
            touches.forget(self.target, replica.id, right)
            if verdict.touched and verdict.is_good and right:
                registry.compare_again(self.target, replica.name, "rows that others wrote have been put back")
            if verdict.complete and (verdict.is_good or (request.repair and verdict.verdict == "diverged")):
                registry.clear_unverified(self.target, replica, verdict.at)
            if verdict.complete and verdict.is_good and replica.load_run:  # every row is the source's now
                registry.set_load_run(self.target, replica.name, None)

    def mend(self, name: str, keys: Sequence[Key]) -> Verdict:
        """Repair these rows, or all. That says nothing of the table, so no verdict is stored."""
        with self._work.locked(f"reconcile {name}"):
            replica = registry.require(self.target, name)
            verdict = Verdict(verdicts.next_run(self.target), name, datetime.now(UTC), covered="those in question")
            if obstacle := self._obstacle(replica):
                raise TieoutError(obstacle)
            self._check(
                replica,
                verdict,
                Request(True, True, mass_change=True, keys=tuple(keys), exact=True),
                touches.Seen([], {}, False),
            )
            return verdict

    def _obstacle(self, replica: Replica) -> str | None:
        for halt in state.halts(self.target):
            if halt.stream == table_stream(replica.name) or halt.needs_heal:
                return f"The {halt.stream} is halted. {halt.cause}"
        if self.config.kafka and not replica.loaded:
            return "It is not loaded yet. `tieout run` loads it."
        return None

    def _window(self, replica: Replica, verdict: Verdict, request: Request) -> str | None:
        """The first day that is covered. A table in doubt, or last found wanting as a whole, is covered whole."""
        lookback, last = replica.spec.settings.reconcile.lookback, verdicts.last(self.target, replica.name)
        if not lookback or request.full or replica.unverified_because or (last and last.complete and not last.is_good):
            return None
        since = str(self.target.value("select (now() - $1::interval)::date", duration(lookback)))
        verdict.complete, verdict.covered = False, f"{lookback_column(replica.spec)} from {since}"
        return since

    def _check(self, replica: Replica, verdict: Verdict, request: Request, seen: touches.Seen) -> Findings:
        identity.require_source(self.config, self.source, self.target)
        self._marks = self._marks or Marks.take(self.source, self.target)
        replica = msgspec.structs.replace(
            replica, spec=declared.table(self.direction, self.source, self.target, replica.spec)
        )
        capture, found = self.direction.capture_of(replica.spec.settings), Findings()
        with ExitStack() as stack:
            stage = None
            if not capture.compares_in_place(replica.spec):
                if (refusal := capture.before_copying(self.target, replica, self.stop)) and not request.mass_change:
                    request = msgspec.structs.replace(request, refusal=refusal)
                reader = stack.enter_context(closing(capture.open(replica.spec, self.source)))
                stage = Stage(stack.enter_context(closing(self._staging)), replica, capture, reader)
                stage.fill(list(seen.by_key) if verdict.touched else request.keys)
            if not verdict.touched:
                since = None if seen.is_whole else self._window(replica, verdict, request)
                self._compare(replica, verdict, found, request, stage, since)
            if not verdict.complete and (keys := tuple(seen.by_key.keys() - found.keys)):
                # Someone is known to have written each of these, so their number says nothing against the source.
                theirs = msgspec.structs.replace(request, keys=keys, mass_change=True)
                self._compare(replica, verdict, found, theirs, stage, None)
        conclude(verdict, found, replica)
        return found

    def _compare(
        self,
        replica: Replica,
        verdict: Verdict,
        found: Findings,
        request: Request,
        stage: Stage | None,
        since: str | None,
    ) -> None:
        """One pass, which adds to the verdict."""
        table, source = (stage.table, stage.db) if stage else (replica.spec, self.source)
        sides = side_sql.both(table, source, self.target, secrets.randbits(31), since)
        sides[0].refresh = stage.refresh if stage else None
        for side in sides if request.keys else ():
            side.only(request.keys)
        rows = len(request.keys) or catalog.estimate(source, table.source)[0]
        tolerance = 0 if request.exact else table.settings.reconcile.tolerance
        comparison = Comparison(
            self._work, sides, table.settings.reconcile, rows, Pace(table.name, request.duty, self.stop)
        )
        comparison.run(existence=table.compares_rows)
        is_first = verdict.touched or verdict.complete or since is not None
        if is_first:
            verdict.source_rows, verdict.replica_rows = comparison.source_rows, comparison.target_rows
        limit = Limit(
            f"{self.config.command} reconcile {table.name}",
            comparison,
            cause_known=bool(self.config.kafka and replica.unverified_because and replica.cause_known),
        )
        confirmer = Confirmer(self.direction, replica, sides, self.stop, stage, self._marks)
        repairer = Repairer(self._applier, replica, sides, verdict.run, table)
        kinds = Counter(missing=verdict.missing, changed=verdict.changed, extra=verdict.extra)
        diverged, repaired = verdict.diverged, verdict.repaired  # by an earlier pass
        kept_unknown = 0
        sound = ([one for one in page if not one.is_flawed] for page in confirmer.diverged(comparison))
        for page in filter(None, (_beyond(tolerance, table, sides, page) for page in sound)):
            comparison.confirm([one.candidate for one in page])
            kinds.update(one.kind for one in page)
            verdict.missing, verdict.changed, verdict.extra = kinds["missing"], kinds["changed"], kinds["extra"]
            if len(found.keys) <= touches.MOST_KEYS:
                found.keys.update(one.candidate.key for one in page)
            verdict.differences += _differences(sides, page[: _MOST_REPORTED - len(verdict.differences)])
            if request.repair and not request.refusal:
                wanted = [
                    one for one in page if request.delete_unknown or one.kind != "extra" or one.version is not None
                ]
                kept_unknown += len(page) - len(wanted)
                wanted = [one for one in wanted if table.settings.makes_rows or one.kind == "changed"]
                repairer.repair(wanted if request.mass_change else limit.admit(wanted))
                verdict.repaired = repaired + repairer.repaired
        for page in limit.waiting():
            repairer.repair(page)
            verdict.repaired = repaired + repairer.repaired
        if is_first:
            verdict.differing_buckets, verdict.buckets = comparison.confirmed_buckets(_MOST_REPORTED)
        verdict.unconfirmed += confirmer.unconfirmed
        if (refusal := request.refusal or limit.refusal) and verdict.diverged:
            verdict.notes.append(refusal)
            verdict.has_remedy = request.repair
        if kept_unknown:
            verdict.notes.append(
                f"tieout leaves {counted(kept_unknown, 'extra row')} that it never wrote. "
                "To delete such rows: tieout reconcile --repair"
            )
        if replica.load_run and (lost := sum(repairs.counts(self.target, replica.load_run).values())):
            undo = f"{self.config.command} reconcile --undo {replica.load_run}"
            verdict.notes.append(
                f"tieout has replaced {counted(lost, 'row')} of someone else's. To put them back: {undo}"
            )
        if repairer.failure:
            verdict.notes.append(repairer.failure)
        if confirmer.unconfirmed:
            verdict.notes.append(f"{confirmer.unconfirmed:,} keys could not be confirmed. {confirmer.obstacle}")
        unsure = bool(confirmer.unconfirmed)
        if sides[1].has_null_key([name for name in table.target_key if table.target.column(name).nullable]):
            verdict.notes.append(
                "The replica has rows with a NULL in their key, which cannot be compared. Delete them."
            )
            unsure = True
        # The stream's rewriting a key mends it only if that change went in, and only the stream can be trusted to.
        if (confirmer.overtaken or repairer.overtaken) and (
            not self.config.kafka or held.any_of(self.target, [table_stream(table.name)])
        ):
            verdict.notes.append("Some keys changed while they were being checked. Run it again.")
            unsure = True
        if flawed := sides[0].flawed():
            verdict.notes.append(flawed)
            verdict.has_remedy = found.flawed = True
        found.unmended += verdict.diverged - diverged - repairer.repaired - repairer.overtaken
        found.unsure |= unsure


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
