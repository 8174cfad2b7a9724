"""Where each poller stands, and what it last published for each key."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

import msgspec
import psycopg
from msgspec import Struct, field

from tieout.model.errors import redact
from tieout.pg.arrays import array
from tieout.pg.db import Database
from tieout.store.state import storable

_PAGE = 10_000
_LIVE = "from @.polls p join @.tables on id = table_id where cut_at is null"


class Poll(Struct, kw_only=True):
    table_id: int
    cursor: str | None
    position: int
    pending: int | None
    last_key: str | None
    tried_at: datetime | None
    began_at: datetime | None
    news_at: datetime
    error: str | None
    withheld_deletes: int = field(name="spared")  # rows that the last snapshot lacked, and that were not deleted
    lateness: float


def read(db: Database) -> dict[int, Poll]:
    return {poll.table_id: poll for poll in db.structs(Poll, f"select p.* {_LIVE}")}


def begin(db: Database, table_id: int, position: int = 0) -> None:
    db.run("insert into @.polls (table_id, position) values ($1, $2) on conflict do nothing", table_id, position)


def forget(db: Database, table_id: int) -> None:
    for table in ("sent", "polls"):
        db.run(f"delete from @.{table} where table_id = $1", table_id)


def due(db: Database) -> list[int]:
    due = "due_at <= now() or wanted_at > coalesce(tried_at, '-infinity')"
    return db.column(f"select id {_LIVE} and ({due}) order by due_at")


def request(db: Database, ids: Sequence[int]) -> datetime:
    db.run(
        "update @.polls set wanted_at = $2 where table_id = any ($1::int[])",
        array(ids),
        now := db.now(),
    )
    return now


def differing(db: Database, table_id: int, keys: str, digests: str) -> tuple[list[tuple[int, int]], int | None]:
    """Of these rows, the place of each that is not as it was sent, with when it was; and of the last that is known."""
    differing, last_known = db.rows(
        """select json_agg(array[place - 1, coalesce(position, 0)] order by place) filter (where s.digest is distinct
           from r.digest),
                  max(place - 1) filter (where s.digest is not null and position > 0)
           from unnest($2::text[], $3::bigint[]) with ordinality as r (key, digest, place)
           left join lateral (select digest, position from @.sent where table_id = $1 and key = r.key limit 1) as s
             on true""",
        *(table_id, keys, digests),
    )[0]
    return differing or [], last_known


def record(db: Database, table_id: int, keys: Sequence[str], digests: Sequence[int | None], position: int) -> None:
    db.run(
        """insert into @.sent as s select $1, unnest($2::text[]), unnest($3::bigint[]), $4
           on conflict (table_id, key) do update set digest = excluded.digest, position = excluded.position,
               former = case when s.position = excluded.position then s.former else s.position end""",
        *(table_id, array(keys), array(digests), position),
    )


def resend_pending(db: Database, poll: Poll) -> None:
    """Some of those may have reached Kafka, and some not. Whatever a poll next finds for their keys must go out."""
    unsure = "update @.sent set digest = 0, position = former where table_id = $1 and position = $2"
    with db.transaction():
        db.run(unsure, poll.table_id, poll.pending)
        db.run("update @.polls set pending = null where table_id = $1", poll.table_id)


def note_repairs(db: Database, table_id: int, present: Mapping[tuple[str, ...], bool]) -> None:
    """The replica no longer has what was last sent. Whatever a poll next finds for these keys must go out."""
    keys = [msgspec.json.encode(key).decode() for key in present]
    position = db.value("select position from @.polls where table_id = $1", table_id)
    if position is not None:
        record(db, table_id, keys, [0 if there else None for there in present.values()], position)
        db.run(
            "update @.polls set spared = greatest(0, spared - $2) where table_id = $1",
            table_id,
            sum(not there for there in present.values()),
        )


def find_absent(db: Database, table_id: int) -> int:
    """Count the keys that were sent, and are not in the temporary table `seen`."""
    count = db.run(
        f"""create temp table absent as select row_number() over () as number, key from @.sent s
            where table_id = {table_id} and digest is not null and not exists (select from pg_temp.seen
              where key = s.key)"""
    ).rowcount
    db.run("create index on absent (number)")
    return count


def respelled(db: Database, table_id: int, key_types: Sequence[str], keys: list[str]) -> set[str]:
    """Those of these keys that the temporary table `seen` has in another spelling, as 1.00 is of 1.0.

    They are noted as gone. The other spelling must go out again if it was sent before them.
    """

    def typed(key: str) -> str:
        return ", ".join(f"({key}::json ->> {place})::{type}" for place, type in enumerate(key_types))

    with contextlib.suppress(psycopg.DataError), db.transaction():  # the consumer reports a key that does not fit
        return set(
            db.column(
                f"""with twins as (
                        select old, seen.key as new from unnest($2::text[]) as old
                        join pg_temp.seen on ({typed("old")}) = ({typed("seen.key")}) and old <> seen.key),
                    again as (
                        update @.sent s set digest = 0 from twins join @.sent o on (o.table_id, o.key) = ($1, old)
                        where (s.table_id, s.key) = ($1, new) and s.position < o.position)
                    update @.sent set digest = null from twins where (table_id, key) = ($1, old) returning old""",
                table_id,
                array(keys),
            )
        )
    return set()


def absent(db: Database, count: int) -> Iterator[list[str]]:
    for start in range(0, count, _PAGE):
        yield db.column("select key from pg_temp.absent where number > $1 and number <= $2", start, start + _PAGE)


def forget_cursor(db: Database, table_id: int) -> None:
    db.run("update @.polls set cursor = null where table_id = $1", table_id)


def note_pending(db: Database, table_id: int, position: int) -> None:
    db.run("update @.polls set pending = $2 where table_id = $1", table_id, position)


def checkpoint(db: Database, poll: Poll, *, had_news: bool) -> None:
    """Kafka has all that was pending."""
    db.run(
        """update @.polls set cursor = $2, position = $3, pending = null, last_key = $4, spared = $5, lateness = $6,
                              news_at = case when $7 then now() else news_at end where table_id = $1""",
        *(poll.table_id, poll.cursor, poll.position, poll.last_key, poll.withheld_deletes, poll.lateness, had_news),
    )


def finish(db: Database, table_id: int, began: datetime, error: str | None, interval: timedelta) -> None:
    """A slow source is left alone for as long as it was kept busy, up to a minute."""
    db.run(
        """update @.polls set tried_at = $2, began_at = case when $3::text is null then $2 else began_at end,
                              error = $3, due_at = now() + greatest($4, least(now() - $2, '1 min'))
           where table_id = $1""",
        *(table_id, began, error and storable(redact(error)), interval),
    )
