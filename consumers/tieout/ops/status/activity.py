"""The part of a pipeline's status that concerns pollers, sinks, conflicts, commands and processes."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct, field

from tieout.model.errors import counted
from tieout.model.tables import duration
from tieout.pg.db import Database
from tieout.store import commands, conflicts, polls, processes, queue
from tieout.store.conflicts import ConflictCount
from tieout.store.queue import Backlog
from tieout.store.registry import Replica

_SINK_SECONDS = 300
_LEAST_SILENCE = 60
_DAILY_EXPORT = "26h"


class Polling(Struct, kw_only=True):
    table: str
    age: float  # since the last poll that came to its end began
    silence: float  # since it last had news
    overdue: float  # by how much the greater of those exceeds what is expected of it
    error: str | None
    withheld_deletes: int = field(name="spared")
    lateness: float
    expect: str | None


class Activity(Struct):
    polls: list[Polling] = field(default_factory=list)
    sinks: list[Backlog] = field(default_factory=list)
    conflicts: list[ConflictCount] = field(default_factory=list)
    processes: dict[str, int] = field(default_factory=dict)  # by state, of those that have not ended
    unanswered: dict[str, int] = field(default_factory=dict)  # by receiver

    def problems(self, *, consuming: bool) -> Iterator[tuple[str, str]]:
        for poll in self.polls:
            yield from _of_poll(poll, consuming)
        for sink in self.sinks:
            if sink.age > _SINK_SECONDS:
                why = f"Its last failure: {sink.error}" if sink.error else "Is a consumer with this sink running?"
                waiting = f"{counted(sink.calls, 'call')} waiting, the oldest for {sink.age:,.0f} s"
                yield f"sink {sink.sink}", f"The sink {sink.sink} has {waiting}. {why}"
        for tally in self.conflicts:
            what = f"{tally.table}.{tally.field}" if tally.field else f"the rows of {tally.table}"
            text = f"{counted(tally.count, 'conflict')}: a side that does not own {what} has written there."
            yield f"conflict {what}", f"{text} See: tieout conflicts list"
        if stuck := self.processes.get("stuck"):
            yield (
                "stuck",
                f"{stuck:,} {'process is' if stuck == 1 else 'processes are'} stuck. See: tieout process list",
            )
        for receiver, count in self.unanswered.items():
            text = f"{receiver} has not answered {counted(count, 'command')} in time."
            yield f"unanswered {receiver}", f"{text} See: tieout commands list"


def read(target: Database, replicas: dict[str, Replica]) -> Activity:
    now: datetime = target.value("select now()")
    known, polling = polls.read(target), []
    for replica in replicas.values():
        if (poll := known.get(replica.id)) and not replica.cut_at:
            settings = replica.spec.settings
            expect = settings.expect or (_DAILY_EXPORT if settings.capture == "file" else None)
            age, silence = ((now - at).total_seconds() for at in (poll.began_at or poll.news_at, poll.news_at))
            allowed = _LEAST_SILENCE + 3 * settings.poll_interval.total_seconds()
            overdue = max(0, min(age, silence) - allowed, silence - duration(expect).total_seconds() if expect else 0)
            polling.append(
                Polling(
                    table=replica.name,
                    age=age,
                    silence=silence,
                    overdue=overdue,
                    error=poll.error,
                    withheld_deletes=poll.withheld_deletes,
                    lateness=poll.lateness,
                    expect=expect,
                )
            )
    return Activity(
        polling, queue.backlogs(target), conflicts.counts(target), processes.counts(target), commands.overdue(target)
    )


def _of_poll(poll: Polling, consuming: bool) -> Iterator[tuple[str, str]]:
    name = poll.table
    if poll.error:
        yield f"poll {name}", f"{name} cannot be polled. {poll.error}"
    elif poll.overdue and poll.expect and poll.silence > duration(poll.expect).total_seconds():
        yield (
            f"silent {name}",
            (
                f"{name} has had no news for {poll.silence:,.0f} s, and some is expected every {poll.expect}. "
                "Check its source, or raise `expect`."
            ),
        )
    elif poll.overdue:
        remedy = "See the consumers' logs." if consuming else "Start a consumer with: tieout run"
        yield f"silent {name}", f"{name} has not been polled for {poll.age:,.0f} s. {remedy}"
    if poll.withheld_deletes:
        yield (
            f"spared {name}",
            (
                f"The last snapshot of {name} lacks {counted(poll.withheld_deletes, 'row')} and may have been cut short, "
                "so nothing "
                "was deleted. If it is whole, give a CSV file its .done marker, or "
                f"else run: tieout reconcile {name} --repair --allow-mass-change"
            ),
        )
