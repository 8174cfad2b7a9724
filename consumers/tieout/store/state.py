"""The pipeline's schema in the target, its one row of state, and its halts."""

from datetime import datetime
from uuid import UUID

import msgspec

from tieout.model.errors import ConfigError, Gap, Halt, StandingHalt, redact
from tieout.pg import scripts
from tieout.pg.db import Database, quote
from tieout.pg.snapshots import Snapshot

FORMAT = 3
MISFIT = "@.misfit"  # a SQL function that raises the error for a value which does not fit its column
PIPELINE = "pipeline"  # the stream name of a halt that stops everything


class State(msgspec.Struct):
    format: int
    id: UUID
    source: str | None
    audited: int
    audited_at: datetime | None
    fenced: str | None
    missing: int
    unfit: dict[str, str]
    scheduled_at: datetime
    inbox_horizon: datetime | None
    source_database: str | None
    source_xid: int | None


class Halted(msgspec.Struct):
    stream: str
    cause: str
    needs_heal: bool
    since: datetime


def migrate(db: Database) -> None:
    with db.locked("migrate"), db.transaction():
        found = db.value("select format from @.pipeline") if db.exists() else 0
        scripts.check_version(db.side, found, FORMAT)
        path = db.value("show search_path")
        for step in range(found + 1, FORMAT + 1):
            db.conn.execute(scripts.render(__package__, f"schema_{step}.sql", schema=db.schema).encode())
            db.run("update @.pipeline set format = $1", step)
        db.run("select set_config('search_path', $1, true)", path)


def read(db: Database) -> State:
    if not db.exists():
        raise ConfigError(f"This pipeline is not set up in the {db.side}. Run: tieout setup")
    scripts.check_version(db.side, found := db.value("select format from @.pipeline"), FORMAT)
    if found < FORMAT:
        raise ConfigError(f"Our tables in the {db.side} are from an older tieout. Upgrade them with: tieout setup")
    return db.structs(State, "select * from @.pipeline")[0]


def halts(db: Database) -> list[Halted]:
    return db.structs(Halted, "select * from @.halts order by since")


def halt(db: Database, stream: str, cause: str, *, needs_heal: bool = False, retried: bool = False) -> None:
    """A halt that is `retried` is lifted when its cause may have gone. If it has not, the stream halts again."""
    db.run(
        """insert into @.halts as h (stream, cause, needs_heal, retried) values ($1, $2, $3, $4)
           on conflict (stream) do update set cause = $2, needs_heal = $3, retried = h.retried and $4
           where not h.needs_heal and h.cause <> $2""",
        *(stream, storable(redact(cause)), needs_heal, retried),
    )


def record(db: Database, error: Halt) -> None:
    """Halt the pipeline. A halt that was read from the target is not written back: it may have been lifted since."""
    if not isinstance(error, StandingHalt):
        with db.transaction():
            halt(db, PIPELINE, str(error), needs_heal=isinstance(error, Gap))


def require_running(db: Database) -> None:
    if cause := db.value("select cause from @.halts where stream = $1", PIPELINE):
        raise StandingHalt(cause)


def lift(db: Database, stream: str, *, unless_cause: str = "") -> None:
    db.run("delete from @.halts where stream = $1 and cause <> $2", stream, unless_cause)


def retry(db: Database, stream: str) -> None:
    db.run("delete from @.halts where stream = $1 and retried", stream)


def lift_for_new_code(db: Database) -> None:
    """A consumer that starts may bring the fix. If it does not, the same message halts it again."""
    db.run("delete from @.halts where not needs_heal and (stream = $1 or retried)", PIPELINE)


def storable(text: str) -> str:
    """Fit for a text column: no NUL, and no lone surrogate."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()


def update(db: Database, **values: object) -> None:
    """Set these columns of the pipeline's one row. Each is a field of `State`, or else `handled`."""
    columns = ", ".join(f"{name} = ${number}" for number, name in enumerate(values, 1))
    db.run(f"update @.pipeline set {columns}", *values.values())


def record_audit(db: Database, seen: Snapshot, missing: int) -> None:
    audited = "case when $1 = 0 then greatest(audited, $2) else audited end"
    changed = f"missing = $1, audited = {audited}, fenced = $3, audited_at = now()"
    db.run(f"update @.pipeline set {changed}", missing, seen.xmin, seen.text)


def lock_handled(db: Database) -> list[str] | None:
    """The streams that have had handlers, or None if the pipeline has none."""
    streams: list[str] | None = db.value("select handled from @.pipeline for update")
    return streams


def drop(db: Database) -> None:
    db.run(f"drop schema {quote(db.schema)} cascade")
