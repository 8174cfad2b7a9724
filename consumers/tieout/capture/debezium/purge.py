"""Takes excluded columns out of the records that the target stored before they were excluded."""

from collections.abc import Iterator

import msgspec

from tieout.capture.debezium.excluded import withheld_from
from tieout.config import Config
from tieout.kafka.records import censored
from tieout.model.errors import counted
from tieout.model.messages import Record, StoredRecord, table_stream
from tieout.model.tables import Table
from tieout.pg.db import Database
from tieout.store import held, registry

_PAGE = 200


def purge(config: Config, target: Database) -> Iterator[str]:
    """Do it, and say what was done."""
    for replica in registry.read(target).values():
        table = replica.spec
        if table.settings.exclude and config.topic_of(table):
            count = sum(_purge_records(config, target, table, place) for place in ("held", "messages"))
            count += _purge_values(config, target, table, "held", "original_value", "raw_headers")
            count += _purge_values(config, target, table, "held_trail", "raw_value", "null")
            if count:
                yield f"take the excluded columns of {table.name} out of {counted(count, 'stored message')}"


def _purge_records(config: Config, db: Database, table: Table, place: str) -> int:
    """Records that have been through this end with one and the same header, so they need not be read."""
    last_header = censored(config, table, StoredRecord("", None, None)).headers()
    done = msgspec.msgpack.encode(last_header)[1:]
    select = f"""select id, {held.RAW_COLUMNS} from @.{place} where stream = $1 and id > $2 and topic <> ''
                   and position($3 in raw_headers) = 0 order by id limit {_PAGE} for update"""
    count = after = 0
    while True:
        with db.transaction():
            rows = db.rows(select, table_stream(table.name), after, done)
            for after, *row in rows:
                record = held.stored_record(row)
                if not set(withheld_from(record)) >= set(table.settings.exclude):
                    changed = "(raw_key, raw_value, raw_headers) = ($2, $3, $4)"
                    raw = held.raw_columns(censored(config, table, record))[3:]
                    count += db.run(f"update @.{place} set {changed} where id = $1", after, *raw).rowcount
        if not rows:
            return count


def _purge_values(config: Config, db: Database, table: Table, place: str, column: str, headers: str) -> int:
    select = f"""select id, {column}, {headers} from @.{place} where stream = $1 and id > $2 and {column} is not null
                   and position('{{"v":1,' in {column}) <> 1 order by id limit {_PAGE}"""  # a loaded row never had them
    count = after = 0
    while rows := db.rows(select, table_stream(table.name), after):
        for after, value, packed in rows:
            record: Record = held.stored_record([config.topic_of(table), -1, -1, None, value, packed or b"\xc0"])
            if (kept := censored(config, table, record).value()) != value:
                count += db.run(f"update @.{place} set {column} = $2 where id = $1", after, kept).rowcount
    return count
