"""The source's changelog, which keeps each captured change until the target has accounted for it."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from tieout.config import Config
from tieout.model import packs
from tieout.model.flaws import in_json
from tieout.model.messages import Change, Pack, StoredRecord, kafka_key
from tieout.pg.arrays import array, arrays
from tieout.pg.charsets import Charset, charset_of
from tieout.pg.db import Database
from tieout.pg.snapshots import Snapshot
from tieout.store.accounts import PAGE_ROWS, PRUNED_AT_ONCE, delete_oldest, read_detached

_LARGEST_MESSAGE = 900_000  # as in append_message, which counts bytes before they have become UTF-8
_PAGE_BYTES = 2_000_000  # as they are stored, which is compressed
_key = msgspec.json.Decoder(tuple[str | None, ...] | None)


def oversize(db: Database, pointer: Change) -> bytes | None:
    either = """coalesce((select payload from @.oversize where version = $1),
                         (select payload from @.changelog where version = $1 and not payload like '%"oversize"}'))"""
    found = db.value(f"select {charset_of(db).exact(either)}", pointer.version)
    payload = _json(charset_of(db), found or "")
    return payload if str(pointer.event_id).encode() in payload[:60] else None


def _json(charset: Charset, selected: Any) -> bytes:
    return in_json(charset.decode(selected)).encode()


def _known_key(db: Database) -> str:
    """No ledger can be asked for a key that has no UTF-8 form."""
    return f"case when {charset_of(db).fits('key')} then key else table_name || ':null' end"


class ChangePage(NamedTuple):
    """Some of one table's changes, as parameters: Python never looks at most of them."""

    table: str
    xids: str
    versions: str
    keys: str  # Kafka's, with chr(30) between them
    ids: str | None


def changes(
    db: Database, since: int, seen: Snapshot, with_ids: Sequence[str], receipts: Callable[[int, int], str]
) -> Iterator[ChangePage]:
    """`receipts` gives the ids of the packs between two versions that can be left out, unless `with_ids` has them."""
    visible = "pg_visible_in_snapshot(xid::text::xid8, $3::text::pg_snapshot)"
    page = f"""select max(array[xid, version]), min(version), max(version)
               from (select *, sum(size) over (order by xid, version) - size as earlier
                     from (select xid, version, pg_column_size(payload) as size from @.changelog
                           where (xid, version) > ($1, $2) and {visible}
                           order by xid, version limit {PAGE_ROWS}) as next) as page
               where earlier < {_PAGE_BYTES}"""
    select = f"""select table_name, array_agg(xid)::text, array_agg(version)::text,
                        string_agg({_known_key(db)}, chr(30)),
                        (array_agg(id) filter (where table_name = any ($6::text[])))::text
                 from @.changes where (xid, message) > ($1, $2) and (xid, message) <= ($4, $5) and {visible}
                   and (table_name = any ($6::text[]) or message_id not in (select unnest($7::uuid[])))
                 group by table_name"""
    after = [since, -1]
    while (found := db.rows(page, *after, seen.text)[0])[0]:
        last, lowest, highest = found
        rows = db.rows(select, *after, seen.text, *last, array(with_ids), receipts(lowest, highest))
        yield from map(ChangePage._make, rows)
        after = last


def row_key(table: str, text: str) -> tuple[Any, ...] | None:
    """Empty for a TRUNCATE, and None where the changelog could not say."""
    key = _key.decode(text[len(table) + 1 :])
    return None if key is None or None in key else key


def newest_versions(db: Database, table: str, since: int, keys: Sequence[Sequence[str]]) -> tuple[list[int], int]:
    """For each key its highest version in the changelog, or -1; and that of the table's last TRUNCATE."""
    wanted = [kafka_key(table, key) for key in [*keys, ()]]
    select = """select key, max(version) from @.changes
                where xid >= $1 and table_name = $2 and key in (select unnest($3::text[])) group by key"""
    found = dict(db.rows(select, since, table, array(wanted)))
    *versions, truncated = [found.get(key, -1) for key in wanted]
    return versions, truncated


def change_records(db: Database, config: Config, places: Sequence[tuple[int, int]]) -> Iterator[StoredRecord]:
    """The messages that have the changes at these xids and versions."""
    wanted = """(xid, version) in (
        select w.xid, (select max(c.version) from @.changelog c where c.xid = w.xid and c.version <= w.version)
        from unnest($1::bigint[], $2::bigint[]) as w (xid, version))"""
    return read_changes(db, config, wanted, *arrays(places, 2))


def read_changes(db: Database, config: Config, condition: str, *parameters: Any) -> Iterator[StoredRecord]:
    """As the connector would have sent them, and in order."""
    topic, charset = config.changes_topic, charset_of(db)
    select = f"""select {charset.exact("key")}, {charset.exact("payload")}, id::text, table_name
                 from @.changelog where {condition} order by version"""
    for key, payload, id, table in read_detached(db, select, parameters):
        if len(value := _json(charset, payload)) > _LARGEST_MESSAGE:
            value = value.partition(b',"kind":')[0] + b',"kind":"oversize"}'
        yield StoredRecord(topic, _json(charset, key), value, [("id", id.encode()), ("table", table.encode())])


def prune_changelog(db: Database, config: Config, age: timedelta) -> int:
    delete = delete_oldest("@.changelog", "version", "select accounted from tieout.pipelines where name = $2")
    statement = f"""with gone as ({delete} returning version),
                         large as (delete from @.oversize where version in (select version from gone))
                    select count(*) from gone"""
    return int(db.value(statement, age, config.slot))


def prune_commits(db: Database, config: Config) -> int:
    done = "select ctid from @.commits where xid < (select accounted from tieout.pipelines where name = $1)"
    return db.run(
        f"delete from @.commits where ctid = any (array({done} limit {PRUNED_AT_ONCE}))", config.slot
    ).rowcount


def written_since(db: Database, seen: Snapshot, tables: Sequence[str]) -> str | None:
    """One of these tables that has changed since then, if any has."""
    select = """select table_name from @.changelog where xid >= $1 and table_name = any ($3::text[])
                and not pg_visible_in_snapshot(xid::text::xid8, $2::text::pg_snapshot) limit 1"""
    name: str | None = db.value(select, seen.xmin, seen.text, array(tables))
    return name


def recent_edits(db: Database) -> list[tuple[str, tuple[Any, ...], datetime]]:
    """Table, key and time of the last ten minutes' latest changes that no write of ours caused."""
    rows = db.rows(
        f"""select table_name, {_known_key(db)}, created_at
           from (select xid, version as message, created_at as at, payload from @.changelog
                 order by xid desc limit 5000) as latest join @.changes using (xid, message)
           where at > now() - interval '10 min' and strpos(payload, '"induced" : false}}') > 0 limit 5000"""
    )
    return [(name, row, at) for name, key, at in rows if (row := row_key(name, key))]


def hottest_keys(db: Database, limit: int = 3) -> list[tuple[str, float]]:
    """The keys with the largest share of the latest few thousand messages of the last hour."""
    return db.rows(
        f"""select {charset_of(db).shown("key")}, share from (
               select key, (count(*) / sum(count(*)) over ())::float8 as share from (
                   (select key, created_at from @.changes order by xid desc limit 5000)
                   union all
                   (select aggregatetype || ':' || aggregateid, created_at from tieout.outbox
                     order by xid desc limit 5000)
               ) as latest where created_at > now() - interval '1 hour' group by key
           ) as keys order by share desc, key limit $1""",
        limit,
    )


def has(db: Database, event_id: UUID | None) -> bool:
    return bool(db.value("select true from @.changelog where id = $1 order by xid desc limit 1", event_id))


def written_by(db: Database, xid: int) -> Iterator[tuple[str, str, int, UUID]]:
    """The table, Kafka key, version and id of each of a transaction's changes, in order."""
    return db.stream(
        f"select table_name, {_known_key(db)}, version, id from @.changes where xid = $1 order by version", xid
    )


def latest(db: Database, table: str, key: Sequence[str], limit: int) -> list[Change]:
    """A key's last changes, newest first."""
    charset = charset_of(db)
    select = f"""select {charset.exact("coalesce(o.payload, c.payload)")}
                 from @.changelog c left join @.oversize o using (version)
                 where (xid, version) in (select xid, message from @.changes where table_name = $1 and key = $2
                                          order by version desc limit $3)"""
    found = [_json(charset, payload) for payload in db.column(select, table, kafka_key(table, key), limit)]
    read = [packs.read(one) if one.startswith(packs.START) else msgspec.json.decode(one, type=Change) for one in found]
    every = [change for one in read for change in (packs.changes_of(one) if isinstance(one, Pack) else [one])]
    return sorted((one for one in every if one.key == tuple(key)), key=lambda one: -one.version)[:limit]
