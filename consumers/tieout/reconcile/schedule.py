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
from tieout.reconcile.request import Request
from tieout.store import registry, verdicts
from tieout.store.registry import Replica
from tieout.store.verdicts import Verdict

_LEAST_GRACE_SECONDS = 300
_SPOT_CHECK_SECONDS = 60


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


def age_limit(direction: Direction, table: Table, last: Verdict) -> float | None:
    """For how many seconds a verdict is evidence: until its successor is well overdue."""
    settings = of_table(direction, table)
    if spot := spot_check_seconds(direction, table, last):
        return 2 * spot + _LEAST_GRACE_SECONDS
    if (due := next_after(settings, last.at)) is None:
        return None
    period = ((next_after(settings, due) or due) - due).total_seconds()
    return (due - last.at).total_seconds() + max(_LEAST_GRACE_SECONDS, period / 2) + 3 * last.seconds


def is_overdue(direction: Direction, table: Table, last: Verdict) -> bool:
    limit = age_limit(direction, table, last)
    return limit is not None and (datetime.now(UTC) - last.at).total_seconds() > limit


def spot_check_seconds(direction: Direction, table: Table, last: Verdict) -> float | None:
    """How often a table is compared whose stream could stall unseen. A repair would hide that, so these only report."""
    own, fenced = table.settings.reconcile.every, direction.capture_of(table.settings).can_fence
    if own or fenced or not direction.config.kafka or direction.config.reconcile.schedule == "never":
        return None
    return min(max(_SPOT_CHECK_SECONDS, 20 * last.seconds), max(3600, 2 * last.seconds))


def is_spot_check_due(direction: Direction, table: Table, last: Verdict) -> bool:
    every = spot_check_seconds(direction, table, last)
    return every is not None and (datetime.now(UTC) - last.at).total_seconds() > every


def request_for(direction: Direction, target: Database, table: str) -> Request:
    """A full pass is due if waiting for the next run would leave the last one older than `full_every`."""
    settings = of_table(direction, registry.require(target, table).spec)
    last, now = verdicts.last_complete(target, table), datetime.now(UTC)
    upcoming = next_after(settings, now) or now
    slack = min(timedelta(hours=1), (upcoming - now) / 2)  # runs start a little after their time
    full = last is None or upcoming - slack > last + duration(settings.full_every)
    return Request(settings.repair, full, settings.delete_unknown, duty=settings.duty)


def wants_another_look(replica: Replica, last: Verdict | None, retry_after: float, settings: Reconcile) -> bool:
    """A new or newly unverified table is compared at once. A check that failed waits, the longer the more it took."""
    if last is None:
        return settings.schedule != "never" or replica.unverified_because is not None
    if last.verdict == "unverified":
        rest = retry_after * max(1, last.seconds / 6)
        if (datetime.now(UTC) - last.at).total_seconds() >= rest + last.seconds:
            return True
    if replica.unverified_because is None or replica.unverified_since is None:
        return False
    # It stays unverified after a run that found differences and was not asked to repair them.
    return last.at <= replica.unverified_since or (settings.repair and last.verdict == "diverged")
