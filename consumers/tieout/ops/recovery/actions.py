"""Comparing and repairing, healing, and doing again what was done wrongly."""

from collections import Counter
from datetime import datetime

from tieout.handlers.loading import load_app
from tieout.model.errors import counted
from tieout.ops.operations import Action, Operations, Outcome, Preview
from tieout.ops.recovery import heal, reconciliation, rederive
from tieout.ops.recovery.rederive import Redone
from tieout.ops.setup import replicas
from tieout.pg.db import target_of
from tieout.reconcile import undo
from tieout.reconcile.request import Request
from tieout.store import verdicts


class Reconcile(Action, frozen=True):
    tables: tuple[str, ...]  # with none, all and the outbox
    request: Request

    @property
    def title(self) -> str:
        return f"{'Repair' if self.request.repair else 'Reconcile'} {', '.join(self.tables) or 'every table'}"

    def plan(self, operations: Operations) -> Preview:
        """What differs is known only once both sides are compared afresh. So this gives what the last run found."""
        with target_of(operations.config) as target:
            latest = verdicts.latest(target) if target.exists() else {}
        return Preview([self.title], report=[last for name, last in latest.items() if name in (self.tables or [name])])

    def apply(self, operations: Operations) -> Outcome:
        report = reconciliation.both_ways(operations.direction, self.tables, self.request, operations.on_verdict)
        outcomes = Counter(table.verdict for table in report.tables)
        found = ", ".join(f"{counted(count, 'table')} {verdict}" for verdict, count in outcomes.items())
        text = f"Run {report.run}: {found or 'no table to compare'}."
        if (audit := report.outbox) and audit.missing:
            text += f" Of the outbox's events, {audit.missing:,} had not arrived; {audit.delivered:,} delivered."
        return Outcome(text, report.is_good, report)


class UndoRepair(Action, frozen=True):
    run: int

    @property
    def title(self) -> str:
        return f"Undo run {self.run}"

    def plan(self, operations: Operations) -> Preview:
        with target_of(operations.config) as target:
            counts = undo.undoable(target, self.run)
        return Preview([f"{name}: up to {counted(count, 'row')} will be put back." for name, count in counts.items()])

    def apply(self, operations: Operations) -> Outcome:
        tables = undo.undo(operations.direction, self.run)
        lines = (
            f"{t.table}: {counted(t.restored, 'row')} put back"
            + (f"; {t.left:,} have changed since, and stay." if t.left else ".")
            for t in tables
        )
        return Outcome("\n".join(lines), report=tables)


class Heal(Action, frozen=True):
    title = "Heal"
    accept_loss: bool = False

    def apply(self, operations: Operations) -> Outcome:
        heal.heal(operations.direction, operations.report, accept_loss=self.accept_loss)
        return Outcome(f"{operations.config.name} is healed.")


class Rederive(Action, frozen=True):
    title = "Rederive"
    table: str

    def apply(self, operations: Operations) -> Outcome:
        with target_of(operations.config) as target:
            replicas.remap(operations.direction, target, self.table)
        return _redone(rederive.rederive(operations.direction, self.table), "key", f"of {self.table} rederived")


class Rerun(Action, frozen=True):
    title = "Run handlers again"
    aggregate: str
    type: str | None
    since: datetime
    until: datetime

    def _rerun(self, operations: Operations, *, dry_run: bool) -> Redone:
        app = load_app(operations.config)
        return rederive.rerun(
            operations.direction, app, self.aggregate, self.type, self.since, self.until, dry_run=dry_run
        )

    def plan(self, operations: Operations) -> Preview:
        found = self._rerun(operations, dry_run=True)
        return Preview([_redone(found, "event", "would be handled again").text], report=found)

    def apply(self, operations: Operations) -> Outcome:
        return _redone(self._rerun(operations, dry_run=False), "event", "handled again")


def _redone(result: Redone, noun: str, what: str) -> Outcome:
    text = f"{counted(result.done, noun)} {what}" + (f"; {result.failed:,} failed:" if result.failed else ".")
    lines = [text, *result.failures]
    if unknown := result.unknown:
        keys = ", ".join(unknown[:10]) + "…" * (len(unknown) > 10)
        lines.append(
            f"Check by hand {counted(len(unknown), 'row')} that someone else wrote and the ledger lacks: {keys}"
        )
    return Outcome("\n  ".join(lines), not result.failed, result)
