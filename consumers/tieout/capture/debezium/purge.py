"""Takes excluded columns out of the records that the target stored before they were excluded."""

import functools
from collections.abc import Collection, Iterator

from tieout.capture.debezium.excluded import withheld_from
from tieout.config import Config
from tieout.kafka.records import censored
from tieout.model.errors import counted
from tieout.model.messages import Record, table_stream
from tieout.pg.db import Database
from tieout.store import archive, registry


def purge(config: Config, target: Database) -> Iterator[str]:
    """Do it, and say what was done."""
    for replica in registry.read(target).values():
        table = replica.spec
        if table.settings.exclude and (topic := config.topic_of(table)):
            censor, stream = functools.partial(censored, config, table), table_stream(table.name)
            count = archive.rewrite_records(
                target, stream, censor, functools.partial(_has_lost, table.settings.exclude)
            )
            if count := count + archive.rewrite_values(target, stream, topic, censor):
                yield f"take the excluded columns of {table.name} out of {counted(count, 'stored message')}"


def _has_lost(columns: Collection[str], record: Record) -> bool:
    return set(withheld_from(record)) >= set(columns)
