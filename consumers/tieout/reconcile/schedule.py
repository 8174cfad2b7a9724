"""When a running pipeline reconciles, and how much."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim

from tieout.config import Reconcile
from tieout.model.tables import Table
from tieout.model.times import duration
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.reconcile.table import Request
from tieout.store import registry, verdicts
from tieout.store.registry import Replica
from tieout.store.verdicts import Verdict


def next_after(settings: Reconcile, moment: datetime) -> datetime | None:
    if settings.schedule == "never":
        return None
    if not settings.is_cron:
        return moment + duration(settings.schedule)
    upcoming = next(CronSim(settings.schedule, moment.astimezone(ZoneInfo(settings.timezone))), None)
    return upcoming and upcoming.astimezone(UTC)


def of_table(direction: Direction, table: Table) -> Reconcile:
    """Polling misses deletes, and two writers drift apart, so those tables are compared every hour.

    Where both sides write, a difference may be someone's work, and is not mended unasked.
    """
    settings, own = direction.config.reconcile, table.settings.reconcile
    hourly = direction.capture_of(table.settings).misses_changes or table.settings.owners is not None
    every = own.every or ("1h" if hourly and settings.is_cron else settings.schedule)
    repair = settings.repair and not table.settings.owners if own.repair is None else own.repair
    return msgspec.structs.replace(settings, schedule=every, repair=repair)


def is_due_alone(direction: Direction, table: Table, last: Verdict | None) -> bool:
    """For a table with a schedule of its own."""
    own = of_table(direction, table)
    if own.schedule in (direction.config.reconcile.schedule, "never"):
        return False
    return last is None or last.at + timedelta(seconds=last.seconds) + duration(own.schedule) <= datetime.now(UTC)


def request_for(direction: Direction, target: Database, table: str) -> Request:
    """A full pass is due if waiting for the next run would leave the last one older than `full_every`."""
    settings = of_table(direction, registry.require(target, table).spec)
    last, now = verdicts.last_complete(target, table), datetime.now(UTC)
    upcoming = next_after(settings, now) or now
    slack = min(timedelta(hours=1), (upcoming - now) / 2)  # runs start a little after their time
    full = last is None or upcoming - slack > last + duration(settings.full_every)
    return Request(settings.repair, full, settings.delete_unknown, duty=settings.duty)


def wants_another_look(replica: Replica, last: Verdict | None, retry_after: float, repairs: bool) -> bool:
    """A newly unverified table is compared at once. A check that failed waits, the longer the more it took."""
    if last and last.verdict == "unverified":
        rest = retry_after * max(1, last.seconds / 6)
        if (datetime.now(UTC) - last.at).total_seconds() >= rest + last.seconds:
            return True
    if replica.unverified_because is None or replica.unverified_since is None:
        return False
    # It stays unverified after a run that found differences and was not asked to repair them.
    return last is None or last.at <= replica.unverified_since or (repairs and last.verdict == "diverged")
