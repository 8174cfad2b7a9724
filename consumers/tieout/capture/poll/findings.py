"""What status and doctor say of a polled table."""

from collections.abc import Iterator
from datetime import datetime

from tieout.capture.base import Polling
from tieout.config.kinds import PollSettings
from tieout.model.errors import counted
from tieout.model.problems import Problem
from tieout.model.tables import Table
from tieout.model.times import duration
from tieout.pg import catalog
from tieout.pg.db import Database
from tieout.store import verdicts
from tieout.store.polls import Poll

_LEAST_SILENCE = 60
_UNATTENDED_SECONDS = 20  # With no consumer, no poll is under way that could explain a longer silence.
_DAILY_EXPORT = "26h"


def polling(name: str, settings: PollSettings, poll: Poll, now: datetime) -> Polling:
    expect = settings.expect or (_DAILY_EXPORT if settings.capture == "file" else None)
    age, silence = ((now - at).total_seconds() for at in (poll.began_at or poll.news_at, poll.news_at))
    allowed = _LEAST_SILENCE + 3 * settings.poll_interval.total_seconds()
    overdue = max(0, min(age, silence) - allowed, silence - duration(expect).total_seconds() if expect else 0)
    return Polling(name, age, silence, overdue, poll.error, poll.withheld_deletes, poll.lateness, expect, allowed)


def poll_problems(poll: Polling, *, consuming: bool) -> Iterator[Problem]:
    name = poll.table
    if poll.error:
        yield Problem("poll", name, f"{name} cannot be polled. {poll.error}")
    elif poll.overdue and poll.expect and poll.silence > duration(poll.expect).total_seconds():
        cause = f"{name} has had no news for {poll.silence:,.0f} s, and some is expected every {poll.expect}."
        yield Problem("silent", name, cause, "Check its source, or raise `expect`.")
    elif poll.overdue:
        running = "See the consumers' logs. Restart any that started before the first polled table was added."
        remedy = running if consuming else "Start a consumer with: tieout run"
        yield Problem("silent", name, f"{name} has not been polled for {poll.age:,.0f} s.", remedy)
    elif not consuming and poll.age > poll.allowed - _LEAST_SILENCE + _UNATTENDED_SECONDS:
        cause = f"{name} has not been polled for {poll.age:,.0f} s."
        yield Problem("consumer", name, cause, "Start a consumer with: tieout run", "pending")
    if count := poll.withheld_deletes:
        cause = (
            f"The last snapshot of {name} lacks {counted(count, 'row')} and may have been cut short, "
            "so nothing was deleted."
        )
        remedy = f"If it is whole, give a CSV file its .done marker, or else run: tieout reconcile {name}"
        yield Problem("withheld", name, cause, f"{remedy} --repair --allow-mass-change")


def cursor_warnings(
    source: Database, target: Database, table: Table, settings: PollSettings, poll: Poll
) -> Iterator[str]:
    name, cursor = table.name, settings.cursor or ""
    if poll.lateness > duration(settings.overlap).total_seconds() / 2:
        yield (
            f"A row of {name} has shown up {poll.lateness:,.0f} s after its stamp, "
            f"and `overlap` is {settings.overlap}. One that is later than that is missed until reconciliation. "
            "Raise it."
        )
    if (last := verdicts.last(target, name)) and last.missing + last.changed:
        yield (
            f"Polling missed {counted(last.missing + last.changed, 'row')} of {name} before its last reconciliation. "
            f"Raise `overlap`, and check `timezone` and that every writer sets {cursor}."
        )
    if table.source.origin == "catalog" and not catalog.leads_index(
        source, settings.changes or str(table.source), cursor
    ):
        yield f"Each poll of {name} reads the whole table. Ask for an index on {cursor}."
