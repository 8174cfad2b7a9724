"""What the two kinds of capture share whose topics hold Debezium's envelopes, one table in each."""

import functools
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from tieout.capture.base import Capture, S
from tieout.capture.debezium import router
from tieout.capture.debezium.writer import LogWriter
from tieout.kafka.records import Decoders, decode_change
from tieout.kafka.schema_registry import shared_registry
from tieout.model.errors import BadMessage, Drift
from tieout.model.messages import Change, Message, Record, StoredRecord, Unreadable, table_stream
from tieout.model.settings import Settings
from tieout.model.tables import Table
from tieout.pg.db import Database
from tieout.store import archive
from tieout.store.registry import Replica

if TYPE_CHECKING:
    from tieout.capture.debezium.envelopes import EnvelopeDecoder

_WAL_MARKER = b'{"schema":{"type":"string"'


class EnvelopeCapture(Capture[S]):
    """Its decoders are imported on use: most pipelines have no need of them, or of Avro."""

    writer = LogWriter

    @property
    def shared_topic(self) -> None:
        return None

    def decoders(self, replicas: list[Replica]) -> Decoders:
        last_to_count = sorted(replicas, key=lambda replica: not replica.removed)
        return {self.own_topic(r.spec) or "": _nothing if r.removed else self._decoder(r.spec) for r in last_to_count}

    def purge_excluded(self, target: Database, table: Table) -> int:
        from tieout.capture.debezium.excluded import Censored, withheld_from

        exclude, stream = table.settings.exclude, table_stream(table.name)
        censor = partial(Censored, columns=exclude, schemas=self._schemas)
        count = archive.rewrite_records(
            target, stream, censor, lambda record: set(withheld_from(record)) >= set(exclude)
        )
        return count + archive.rewrite_values(target, stream, self.own_topic(table) or "", censor)

    @property
    def _schemas(self) -> Callable[[int], str] | None:
        return shared_registry(self.config.registry.url).schema if self.config.registry else None

    def envelopes(self, name: str, settings: Settings, table: Table | None = None) -> "EnvelopeDecoder":
        """It refuses wrong `types`."""
        from tieout.capture.debezium import envelopes, postgres

        types, copies, key = settings.types, {}, settings.key
        if table:
            key = table.key
            copies = {origin: table.target.column(copy).base for copy, origin in table.mapping.items()}
            if table.source.origin == "catalog":
                types = postgres.hinted_types(table.source.columns) | types
        return envelopes.EnvelopeDecoder(envelopes.Hints(name, key, types, copies, settings.exclude), self._schemas)

    def _decoder(self, table: Table) -> Callable[[Record], Message]:
        from tieout.capture.debezium import excluded

        envelopes, has_markers = self.envelopes(table.name, table.settings, table), self.has_markers
        exclude, schemas = table.settings.exclude, self._schemas

        @functools.cache
        def without(withheld: tuple[str, ...]) -> "EnvelopeDecoder":
            """For a stored record that has lost columns which are no longer excluded."""
            return self.envelopes(
                table.name, msgspec.structs.replace(table.settings, exclude=(*exclude, *withheld)), table
            )

        def read(record: Record) -> Message:
            if has_markers and (value := record.value()) and value.startswith(_WAL_MARKER):
                return decode_change(router.unwrap(value))
            decoder = envelopes
            if type(record) is StoredRecord and (withheld := excluded.withheld_from(record)):
                decoder = without(withheld)
            message: Message
            try:
                message = decoder.decode(record) or _nothing(record)
            except (BadMessage, Drift) as error:
                message = Unreadable(record, error, stream=table_stream(table.name))
            if exclude:
                message.record = excluded.Censored(record, exclude, schemas)
            return message

        return read


def _nothing(_: Record) -> Change:
    """What stands for a record that only moves the offset on."""
    return Change(1, "marker")
