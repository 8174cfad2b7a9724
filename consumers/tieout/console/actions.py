"""What the buttons do: a call to a service, and a sentence about its result."""

from collections import Counter
from typing import NamedTuple
from uuid import UUID

from tieout.config import Config
from tieout.model.errors import counted
from tieout.ops import processes
from tieout.ops.dlq import edits, replays
from tieout.ops.recovery import reconciliation
from tieout.pg.db import source_of, target_of
from tieout.reconcile.table import Request
from tieout.reconcile.undo import undo as undo_run
from tieout.runtime.handlers import load_app
from tieout.store import commands, dead_letters
from tieout.twoway import resolution


class Outcome(NamedTuple):
    good: bool
    text: str


class Edit(NamedTuple):
    text: str
    whole: bool  # a new message, and not members to set

    def rewrite(self) -> edits.Rewrite:
        return (edits.replace_with if self.whole else edits.set_members)(self.text.encode())


def _released(done: str, result: replays.Released) -> Outcome:
    rest = f", but {result.still_held:,} failed or must still wait" if result.still_held else ""
    return Outcome(not result.still_held, f"{done} {counted(result.letters, 'message')}{rest}.")


def replay(config: Config, selection: dead_letters.Selection, who: str) -> Outcome:
    return _released("Replayed", replays.replay(config, load_app(config), selection, who))


def discard(config: Config, selection: dead_letters.Selection, who: str, reason: str) -> Outcome:
    return _released("Discarded", replays.discard(config, load_app(config), selection, who, reason))


def edit(config: Config, selection: dead_letters.Selection, who: str, change: Edit, and_replay: bool) -> Outcome:
    with target_of(config) as target:
        count = edits.edit(config, target, selection, change.rewrite(), who, dry_run=False)
    edited = f"Edited {counted(count, 'message')}."
    if not and_replay:
        return Outcome(True, edited)
    good, text = replay(config, selection, who)
    return Outcome(good, f"{edited} {text}")


def compare(config: Config, tables: list[str], request: Request) -> Outcome:
    app = load_app(config) if request.repair and not tables else None
    report = reconciliation.both_ways(config, tables, request, lambda _: None)
    if config.installs and not tables:
        with source_of(config) as source, target_of(config) as target:
            report.outbox = reconciliation.audit_outbox(config, source, target, app)
    verdicts = Counter(table.verdict for table in report.tables)
    found = ", ".join(f"{counted(count, 'table')} {verdict}" for verdict, count in verdicts.items())
    text = f"Run {report.run}: {found or 'no table to compare'}."
    if (audit := report.outbox) and audit.missing:
        text += f" Of the outbox's events, {audit.missing:,} had not arrived; {audit.delivered:,} delivered."
    return Outcome(report.is_good, text)


def undo(config: Config, run: int) -> Outcome:
    tables = undo_run(config, run)
    restored, left = sum(table.restored for table in tables), sum(table.left for table in tables)
    rest = f"; {left:,} have changed since, and stay" if left else ""
    return Outcome(True, f"{counted(restored, 'row')} put back{rest}.")


def resolve(config: Config, ids: list[int], how: resolution.Resolution, who: str) -> Outcome:
    return Outcome(True, f"Resolved {counted(resolution.resolve(config, ids, how, who), 'conflict')}.")


def order(config: Config, ids: list[str], retry: bool, who: str) -> Outcome:
    states = Counter(one.state for one in (processes.retry if retry else processes.cancel)(config, ids, who))
    now = ", ".join(f"{count:,} {state}" for state, count in states.items())
    return Outcome("stuck" not in states, f"The order was carried out. Now: {now}.")


def dismiss(config: Config, ids: list[UUID]) -> Outcome:
    with target_of(config) as target:
        return Outcome(True, f"Stopped waiting for {counted(commands.dismiss(target, ids), 'command')}.")
