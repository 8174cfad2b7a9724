"""A status brought down to one answer: is the copy right, and how fresh?"""

from typing import Literal

from msgspec import Struct

from tieout.model.errors import counted
from tieout.model.times import ago, span
from tieout.ops.status.report import Status, standing
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.store import registry


class Headline(Struct):
    level: Literal["good", "unsure", "bad"]
    text: str
    detail: str = ""


class Lag(Struct):
    records: int
    seconds: float


def headline(now: Status) -> Headline:
    level, answer = _answer(now)
    facts = []
    if now.heartbeat_age is not None:
        facts.append(f"The stream is at most {span(max(now.heartbeat_age, 1))} behind the source.")
    if stands := standing(now):
        facts.append(f"The replica stands at source time {stands}.")
    if polls := now.activity.polls:
        facts.append(f"Polling is at most {span(max(1, *(poll.age for poll in polls)))} behind.")
    if checks := [table.last.at for table in now.tables if table.last]:
        facts.append(f"{'The oldest verdict is from' if len(checks) > 1 else 'It was compared'} {ago(min(checks))}.")
    return Headline(level, answer, " ".join(facts))


def _answer(now: Status) -> tuple[Literal["good", "unsure", "bad"], str]:
    diverged = [table.name for table in now.tables if table.verdict == "diverged"]
    away = [service for service, reachable in now.reachable.items() if not reachable]
    dead = sum(group.count for group in now.held if group.state == "dead")
    if now.halts:
        return "bad", f"The copy is not being kept up: the {now.halts[0].stream} is halted."
    if away:
        return "bad", f"The copy cannot be vouched for: no answer from {' or '.join(map(_service, away))}."
    if diverged:
        where = diverged[0] if len(diverged) == 1 else counted(len(diverged), "table")
        return "bad", f"The copy differs from the source in {where}."
    if dead:
        return "bad", f"The copy is incomplete: {counted(dead, 'dead letter')} to deal with."
    if any(problem.severity == "error" for problem in now.problems):
        return "bad", f"The pipeline needs attention: {counted(len(now.problems), 'problem')}."
    if now.problems:
        return "unsure", "The copy is not ready yet."
    if now.unknowns:
        return "unsure", "Nothing is known to be wrong, but not everything can be checked."
    return "good", "The copy is right." if now.tables else "All is well."


def _service(name: str) -> str:
    return name.title() if name in ("kafka", "connect") else f"the {name}"


def table_lags(direction: Direction, target: Database, now: Status) -> dict[str, Lag]:
    """Each table has the lag of its topic, which others may share, and the age of its last poll, if it is polled."""
    lags, polled = {}, {poll.table: poll.age for poll in now.activity.polls}
    for name, replica in registry.read(target).items():
        if lag := lag_of(now, direction.topic_of(replica.spec)):
            lags[name] = Lag(lag.records, lag.seconds + polled.get(name, 0))
    return lags


def lag_of(now: Status, topic: str | None = None) -> Lag | None:
    partitions = [partition for partition in now.partitions if topic in (None, partition.topic)]
    if not partitions or any(partition.lag is None for partition in partitions):
        return None
    return Lag(sum(p.lag or 0 for p in partitions), max(p.lag_seconds or 0 for p in partitions))
