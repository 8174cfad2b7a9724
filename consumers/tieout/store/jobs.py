"""Each job's last success and last error."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from tieout.model.errors import redact
from tieout.pg.arrays import arrays
from tieout.pg.db import Database
from tieout.store.state import storable


class JobRecord(Struct):
    name: str
    succeeded_at: datetime | None
    failed_at: datetime | None
    error: str | None

    @property
    def is_failing(self) -> bool:
        return bool(self.failed_at and not (self.succeeded_at and self.succeeded_at > self.failed_at))


def record(db: Database, runs: Sequence[tuple[str, float, str | None]]) -> None:
    """Each is a job's name, how many seconds ago it ended, and its error if it failed."""
    db.run(
        """insert into @.jobs as j
           select name, max(at) filter (where error is null), max(at) filter (where error is not null), max(error)
           from unnest($1::text[], $2::float8[], $3::text[]) as run (name, age, error),
                lateral (select now() - make_interval(secs => age)) as ended (at)
           group by name order by name
           on conflict (name) do update set succeeded_at = greatest(j.succeeded_at, excluded.succeeded_at),
               failed_at = greatest(j.failed_at, excluded.failed_at), error = coalesce(excluded.error, j.error)""",
        *arrays([(name, age, error and storable(redact(error))) for name, age, error in runs], 3),
    )


def read(db: Database) -> list[JobRecord]:
    return db.structs(JobRecord, "select * from @.jobs order by name")


def clear(db: Database) -> None:
    db.run("delete from @.jobs")
