"""Reads the source's outbox and changelog tables, which keep each message until it is accounted for."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from tieout.config import Config
from tieout.model.messages import Change, StoredRecord, event_record, kafka_key
from tieout.pg.arrays import array
from tieout.pg.db import Database
from tieout.pg.spool import detached, paged

_PAGE = 20_000
_PRUNE = 5_000
_key = msgspec.json.Decoder(tuple[str | None, ...] | None)


class Snapshot(msgspec.Struct):
    """Which transactions had committed at one moment."""

    text: str

    @property
    def xmin(self) -> int:
        """All transactions below this one had ended."""
        return int(self.text.split(":")[0])

    @property
    def xmax(self) -> int:
        return int(self.text.split(":")[1])


def snapshot(db: Database) -> Snapshot:
    return Snapshot(db.value("select pg_current_snapshot()::text"))


def oversize(db: Database, pointer: Change) -> bytes | None:
    payload = db.value("select payload from @.oversize where version = $1", pointer.version)
    return payload.encode() if payload and str(pointer.event_id) in payload[:60] else None


def events(db: Database, config: Config, since: int, seen: Snapshot) -> Iterator[list[tuple[int, int, UUID]]]:
    """xid, seq and id of the events that are owed to this pipeline."""
    born = db.value("select born::text from tieout.pipelines where name = $1", config.slot)
    select = """select xid, seq, id from tieout.events
                where (xid, seq) > ($1, $2) and pg_visible_in_snapshot(xid::text::xid8, $3::text::pg_snapshot)
                  and pg_visible_in_snapshot(xid::text::xid8, $4::text::pg_snapshot) is not true"""
    after = (since, -1)
    while rows := db.rows(f"{select} order by 1, 2 limit {_PAGE}", *after, seen.text, born):
        after = rows[-1][:2]
        yield rows


class Lot(NamedTuple):
    """Some of one table's changes, as parameters: Python never looks at most of them."""

    table: str
    xids: str
    versions: str
    keys: str  # Kafka's, with chr(30) between them
    ids: str | None


def changes(db: Database, since: int, seen: Snapshot, with_ids: Sequence[str]) -> Iterator[Lot]:
    select = f"""select max(array[xid, version]), table_name, array_agg(xid)::text, array_agg(version)::text,
                        string_agg(key, chr(30)), (array_agg(id) filter (where table_name = any ($4::text[])))::text
                 from (select * from @.changelog
                       where (xid, version) > ($1, $2) and pg_visible_in_snapshot(xid::text::xid8,
                         $3::text::pg_snapshot)
                       order by xid, version limit {_PAGE}) as page
                 group by table_name"""
    after = [since, -1]
    while rows := db.rows(select, *after, seen.text, array(with_ids)):
        after = max(row[0] for row in rows)
        yield from (Lot(*row[1:]) for row in rows)


def row_key(table: str, text: str) -> tuple[Any, ...] | None:
    """Empty for a TRUNCATE, and None where the changelog could not say."""
    key = _key.decode(text[len(table) + 1 :])
    return None if key is None or None in key else key


def newest_versions(db: Database, table: str, since: int, keys: Sequence[Sequence[str]]) -> tuple[list[int], int]:
    """For each key its highest version in the changelog, or -1; and that of the table's last TRUNCATE."""
    wanted = [kafka_key(table, key) for key in [*keys, ()]]
    select = (
        "select key, max(version) from @.changelog where xid >= $1 and key in (select unnest($2::text[])) group by key"
    )
    found = dict(db.rows(select, since, array(wanted)))
    *versions, truncated = [found.get(key, -1) for key in wanted]
    return versions, truncated


def change_records(db: Database, config: Config, places: Sequence[tuple[int, int]]) -> list[StoredRecord]:
    """The changes at these xids and versions."""
    wanted = "(xid, version) in (select unnest($1::bigint[]), unnest($2::bigint[]))"
    return list(read_changes(db, config, wanted, *map(array, zip(*places, strict=True))))


def event_records(db: Database, config: Config, ids: Sequence[UUID]) -> list[StoredRecord]:
    return list(read_events(db, config, "id = any ($1::uuid[])", array(ids)))


def read_changes(db: Database, config: Config, condition: str, *parameters: Any) -> Iterator[StoredRecord]:
    """As the connector would have sent them, and in order."""
    select = f"select key, payload, id::text, table_name from @.changelog where {condition} order by version"
    topic = config.changes_topic
    for key, payload, id, table in _read(db, select, parameters):
        yield StoredRecord(topic, key.encode(), payload.encode(), [("id", id.encode()), ("table", table.encode())])


def read_events(db: Database, config: Config, condition: str, *parameters: Any) -> Iterator[StoredRecord]:
    select = f"""select aggregateid, payload, id::text, format::text, kind, aggregatetype, type, seq::text,
                        to_char(created_at, 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'), traceparent, route
                 from tieout.events where {condition}
                 order by (select max(place) from @.commits c where c.xid = events.xid) nulls first, events.seq"""
    for key, payload, *headers in _read(db, select, parameters):
        yield event_record(config.events_topic, key, payload, headers)


def _read(db: Database, select: str, parameters: Sequence[Any]) -> Iterator[Any]:
    """The second column is a message."""
    for page in detached(paged(db.stream(select, *parameters), _PAGE, lambda row: len(row[1] or ""), 500_000)):
        yield from page


def accounted(db: Database, config: Config) -> int:
    return int(db.value("select accounted from tieout.pipelines where name = $1", config.slot) or 0)


def account(db: Database, config: Config, xid: int) -> None:
    """Tell the source that our target has all that transactions below `xid` wrote."""
    db.run("update tieout.pipelines set accounted = $2 where name = $1", config.slot, xid)


def _oldest(table: str, order: str, accounted: str) -> str:
    """The first few rows, if they are old and accounted for. A batch of young rows ends the search."""
    first = f"select ctid, created_at from {table} where xid < ({accounted}) order by xid, {order} limit {_PRUNE}"
    return (
        f"delete from {table} where ctid = any (array(select ctid from ({first}) as first "
        "where created_at < now() - $1))"
    )


def prune_changelog(db: Database, config: Config, age: timedelta) -> int:
    delete = _oldest("@.changelog", "version", "select accounted from tieout.pipelines where name = $2")
    statement = f"""with gone as ({delete} returning version),
                         large as (delete from @.oversize where version in (select version from gone))
                    select count(*) from gone"""
    return int(db.value(statement, age, config.slot))


def prune_beats(db: Database, age: timedelta, needed: int | None) -> int:
    """The newest stays, and so do those from `needed` on."""
    return db.run(
        f"""delete from @.beats where at < now() - $1 and fence in (
                select fence from @.beats where fence < least($2, (select max(fence) from @.beats))
                order by fence limit {_PRUNE})""",
        age,
        needed,
    ).rowcount


def prune_commits(db: Database, config: Config) -> int:
    done = "select ctid from @.commits where xid < (select accounted from tieout.pipelines where name = $1)"
    return db.run(f"delete from @.commits where ctid = any (array({done} limit {_PRUNE}))", config.slot).rowcount


def prune_outbox(db: Database, age: timedelta, *, archive: bool) -> int:
    pruned = 0
    for table in ("tieout.outbox", "tieout.binary_outbox"):
        delete = _oldest(table, "seq", "select min(accounted) from tieout.pipelines")
        if archive:
            delete = f"with gone as ({delete} returning *) insert into tieout.outbox_archive select * from gone"
        pruned += db.run(delete, age).rowcount
    return pruned


def written_since(db: Database, seen: Snapshot, tables: Sequence[str]) -> str | None:
    """One of these tables that has changed since then, if any has."""
    select = """select table_name from @.changelog where xid >= $1 and table_name = any ($3::text[])
                and not pg_visible_in_snapshot(xid::text::xid8, $2::text::pg_snapshot) limit 1"""
    name: str | None = db.value(select, seen.xmin, seen.text, array(tables))
    return name


def recent_edits(db: Database) -> list[tuple[str, tuple[Any, ...], datetime]]:
    """Table, key and time of the last ten minutes' latest changes that no write of ours caused."""
    rows = db.rows(
        """select table_name, key, created_at from (select * from @.changelog order by xid desc limit 5000) as latest
           where created_at > now() - interval '10 min' and payload ~ '"induced" : false}}$'"""
    )
    return [(name, row, at) for name, key, at in rows if (row := row_key(name, key))]


def hottest_keys(db: Database, limit: int = 3) -> list[tuple[str, float]]:
    """The keys with the largest share of the latest few thousand messages of the last hour."""
    return db.rows(
        """select * from (
               select key, (count(*) / sum(count(*)) over ())::float8 as share from (
                   (select key, created_at from @.changelog order by xid desc limit 5000)
                   union all
                   (select aggregatetype || ':' || aggregateid, created_at from tieout.outbox
                     order by xid desc limit 5000)
               ) as latest where created_at > now() - interval '1 hour' group by key
           ) as keys order by share desc, key limit $1""",
        limit,
    )
