"""The part of a pipeline's status that concerns pollers, sinks, conflicts, commands and processes."""

from collections.abc import Iterator

from msgspec import Struct, field

from tieout.capture.base import Polling
from tieout.model.errors import counted
from tieout.model.problems import Problem
from tieout.pg.db import Database
from tieout.store import commands, conflicts, processes, queue
from tieout.store.conflicts import ConflictCount
from tieout.store.queue import Backlog

_SINK_SECONDS = 300


class Activity(Struct):
    polls: list[Polling] = field(default_factory=list)
    sinks: list[Backlog] = field(default_factory=list)
    conflicts: list[ConflictCount] = field(default_factory=list)
    processes: dict[str, int] = field(default_factory=dict)  # by state, of those that have not ended
    unanswered: dict[str, int] = field(default_factory=dict)  # by receiver

    def problems(self) -> Iterator[Problem]:
        for sink in self.sinks:
            if sink.age > _SINK_SECONDS:
                why = f"Its last failure: {sink.error}" if sink.error else "Is a consumer with this sink running?"
                waiting = f"{counted(sink.calls, 'call')} waiting, the oldest for {sink.age:,.0f} s"
                yield Problem("sink", sink.sink, f"The sink {sink.sink} has {waiting}.", why)
        for group in self.conflicts:
            what = f"{group.table}.{group.field}" if group.field else f"the rows of {group.table}"
            cause = f"{counted(group.count, 'conflict')}: a side that does not own {what} has written there."
            yield Problem("conflict", what, cause, "See: tieout conflicts list")
        if stuck := self.processes.get("stuck"):
            cause = f"{stuck:,} {'process is' if stuck == 1 else 'processes are'} stuck."
            yield Problem("stuck", "", cause, "See: tieout process list")
        for receiver, count in self.unanswered.items():
            cause = f"{receiver} has not answered {counted(count, 'command')} in time."
            yield Problem("unanswered", receiver, cause, "See: tieout commands list")


def read(target: Database, polls: list[Polling]) -> Activity:
    return Activity(
        polls, queue.backlogs(target), conflicts.counts(target), processes.counts(target), commands.overdue(target)
    )
