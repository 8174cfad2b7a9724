"""The one policy that tells an outage from a bad message."""

import logging
import time
from collections.abc import Callable

import psycopg
import tenacity

from tieout.model.errors import Outage, forget_frames

log = logging.getLogger(__name__)

# Connection, authorization, rollback (deadlock), resources (full disk), operator intervention and system errors;
# then a read-only server, an idle transaction that was ended, a database that is away, and a lock that timed out.
_OUTAGE_STATES = ("08", "28", "40", "53", "57", "58", "25006", "25P03", "3D000", "55P03")


def is_outage(error: BaseException | None) -> bool:
    """Whether waiting can help. An outage that a handler wrapped with `raise ... from` is still one."""
    while error is not None:
        if isinstance(error, Outage):
            return True
        if isinstance(error, psycopg.Error):
            state = error.sqlstate
            return state.startswith(_OUTAGE_STATES) if state else isinstance(error, psycopg.OperationalError)
        error = error.__cause__
    return False


def summary(error: BaseException) -> str:
    """The first line of an error: enough to name its cause, and free of the row that PostgreSQL appends."""
    text = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    lines = (text or str(error)).strip().splitlines()
    return lines[0][:500] if lines else type(error).__name__


def waiting_out_outages(what: str, sleep: Callable[[float], None], stop: Callable[[], bool]) -> tenacity.Retrying:
    """Retries for as long as there is an outage, or until `stop` says so, when the outage is raised."""

    def report(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if error and (state.attempt_number <= 2 or state.attempt_number % 20 == 0):
            log.warning("%s is waiting out an outage: %s", what, summary(error))
        forget_frames(error)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_outage),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=3),
        stop=lambda _: stop(),
        sleep=sleep,
        before_sleep=report,
        reraise=True,
    )


def on_lock_timeout(seconds: float) -> tenacity.Retrying:
    """Retries DDL whose short lock_timeout ran out, leaving the table's writers a pause between tries."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected)),
        wait=tenacity.wait_random(0.5, 1.5),
        stop=tenacity.stop_after_delay(seconds),
        before_sleep=lambda _: log.info("Waiting for a lock that another transaction holds"),
        reraise=True,
    )


def wait_until(condition: Callable[[], object], seconds: float, every: float = 0.05) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(every)
    return True
