"""Each job's last success and last error."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from tieout.model.errors import redact
from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database
from tieout.store.state import storable

_FORGOTTEN = "interval '1 minute'"  # No process has wanted a job for this long, so its record is history.


class JobRecord(Struct):
    name: str
    succeeded_at: datetime | None
    failed_at: datetime | None
    error: str | None
    failures: int
    age_limit: float | None
    age: float | None  # seconds for which it has been wanted without a success. None if no process wants it

    @property
    def is_failing(self) -> bool:
        return bool(self.failed_at and not (self.succeeded_at and self.succeeded_at > self.failed_at))


class JobReport(NamedTuple):
    """From one process."""

    name: str
    age_limit: float | None
    succeeded: float | None  # seconds ago
    failed: float | None
    error: str | None
    failures: int


def record(db: Database, reports: Sequence[JobReport]) -> None:
    db.run(
        f"""insert into @.jobs as j
            select name, now() - make_interval(secs => succeeded), now() - make_interval(secs => failed), error,
                   failures, age_limit, now(), now()
            from unnest($1::text[], $2::float8[], $3::float8[], $4::float8[], $5::text[], $6::int[])
                as report (name, age_limit, succeeded, failed, error, failures)
            order by name
            on conflict (name) do update set succeeded_at = greatest(j.succeeded_at, excluded.succeeded_at),
                failed_at = greatest(j.failed_at, excluded.failed_at), error = coalesce(excluded.error, j.error),
                failures = case when excluded.failed_at is null then j.failures else excluded.failures end,
                age_limit = excluded.age_limit, wanted_at = now(),
                wanted_since = case when j.wanted_at > now() - {_FORGOTTEN} then j.wanted_since else now() end""",
        *arrays([one._replace(error=one.error and storable(redact(one.error))) for one in reports], 6),
    )


def note_done(db: Database, names: Collection[str]) -> None:
    """Their work has just been done outside a supervisor."""
    db.run("update @.jobs set succeeded_at = now() where name = any ($1::text[])", array(list(names)))


def read(db: Database) -> list[JobRecord]:
    age = "greatest(0, extract(epoch from wanted_at - greatest(succeeded_at, wanted_since)))::float8"
    select = f"select *, case when wanted_at > now() - {_FORGOTTEN} then {age} end as age from @.jobs order by name"
    return db.structs(JobRecord, select)


def clear(db: Database) -> None:
    db.run("delete from @.jobs")
