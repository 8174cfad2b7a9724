"""Turns a source's state into changes: reads what may have changed, and publishes what is not as it was last sent.

What is about to be sent is noted first, as pending. The cursor moves only after Kafka has confirmed every message.
"""

import contextlib
import hashlib
import itertools
import logging
import pickle
import tempfile
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from datetime import UTC, datetime
from typing import IO, Any
from uuid import UUID

import msgspec
from xxhash import xxh3_64_intdigest

from tieout.capture import declared, row_text
from tieout.config.kinds import PollSettings
from tieout.config.user_code import blaming
from tieout.guards import identity
from tieout.kafka.cluster import Cluster
from tieout.kafka.publish import LARGEST_RECORD, Publisher
from tieout.model.errors import Outage, TieoutError
from tieout.model.lifecycle import Transition
from tieout.model.messages import NO_IMAGE, Change, Edit, StoredRecord, image_writer, log_version, table_stream
from tieout.model.retry import summary
from tieout.model.source import Page, Row, Source
from tieout.model.tables import is_mass_change
from tieout.pg.arrays import array
from tieout.pg.db import Database
from tieout.pipeline import fence
from tieout.pipeline.direction import Direction
from tieout.store import polls, registry, state
from tieout.store.polls import Poll
from tieout.store.registry import Replica

log = logging.getLogger(__name__)

WORKERS = 4
_CHUNK = 5000
_encode = msgspec.json.Encoder().encode
# A key as JSON, its digest, the position at which it was last sent, and its values. A delete has no digest or values.
News = tuple[str, int | None, int, row_text.Literals | None]


class Poller:
    """One thread's share of the tables. A lock keeps each table to one poller among all consumers."""

    def __init__(self, direction: Direction, topic: str, share: int, stop: threading.Event) -> None:
        self.direction, self.config, self.topic, self.share, self.stop = direction, direction.config, topic, share, stop
        self.cluster, self.publisher = Cluster(self.config), Publisher(self.config)
        self._sources: dict[int, tuple[object, Source]] = {}
        self._checked: object = None  # the connection that is known to lead to the right source

    def run(self, source: Database, target: Database) -> None:
        """Poll each table that is due."""
        for table_id in polls.due(target):
            if table_id % WORKERS == self.share and not self.stop.is_set():
                with target.locked(f"poll {table_id}", wait=False) as ours:
                    if ours and table_id in polls.due(target):
                        self._poll(source, target, table_id)

    def _poll(self, source: Database, target: Database, table_id: int) -> None:
        replica, began, error = registry.by_id(target, table_id), target.now(), None
        halts = [h for h in state.halts(target) if h.stream in (state.PIPELINE, table_stream(replica.name))]
        try:
            if halts:
                error = f"The {halts[0].stream} is halted."
            else:
                with blaming(replica.name):
                    _Round(self, target, replica, self._source(replica, source, target)).run()
        except Exception as failure:
            if target.conn.closed or self.stop.is_set():
                raise
            if (poll := polls.read(target).get(table_id)) is None:  # set-up has just ended its polling
                return
            error = str(failure) if isinstance(failure, TieoutError) else summary(failure)
            if error != poll.error:
                log.warning("%s cannot be polled: %s", replica.name, error)
            if self.config.source:
                source.close()
        polls.finish(target, table_id, began, error, PollSettings.of(replica.spec.settings).poll_interval)

    def _source(self, replica: Replica, db: Database, target: Database) -> Source:
        if self._checked is not (conn := db.conn):
            identity.require_source(self.config, db, target)
            self._checked = conn
        spec, known = self._sources.get(replica.id, (None, None))
        if known is None or spec != replica.spec:
            table = declared.table(self.direction, db, target, replica.spec)
            if known:
                known.close()
            self._sources[replica.id] = (
                replica.spec,
                known := self.direction.capture_of(table.settings).open(table, db),
            )
        return known


class _Round:
    def __init__(self, poller: Poller, db: Database, replica: Replica, source: Source) -> None:
        self._poller, self._db, self._replica, self._source = poller, db, replica, source
        self._table, self._names = replica.spec, replica.spec.source.names
        self._poll: Poll = polls.read(db)[replica.id]
        self._topic = poller.topic
        self._news = self._rows = 0
        self._last_key: str | None = None
        self._last_known: str | None = None
        self._listing = False  # whether the table `seen` has this snapshot's keys
        self._unlisted: list[str] = []

    def run(self) -> None:
        poll, poller = self._poll, self._poller
        if poll.pending:
            polls.resend_pending(self._db, poll)
        # Taken before the source is read, so that of two readings the later has the higher version. The topic's
        # length keeps that true after the target has been restored.
        ends = poller.cluster.ends(poller.cluster.topics([self._topic]).values())
        self._position = max(poll.position, sum(ends.values())) + 1
        self._source.cursor = cursor = msgspec.json.decode(poll.cursor or "null")
        with tempfile.TemporaryFile() as spool, contextlib.closing(self._pages(cursor)) as pages:
            for first in pages:
                with self._db.transaction():
                    for page in itertools.chain([first], pages):
                        if poller.stop.is_set():
                            raise Outage("It was stopped.")
                        self._sift(page, spool)
                        if page.cursor is not None:
                            break
                    else:
                        raise TieoutError(
                            f"The poll of {self._table.name} ended with no cursor. Give its last Page one."
                        )
                    if page.whole:
                        self._find_deletes(page, spool)
                    if self._news:
                        polls.note_pending(self._db, poll.table_id, self._position)
                self._checkpoint(page, spool)
        if not self._replica.loaded:
            ends = fence.ends_of(poller.config, [self._topic])
            fence.wait(poller.direction, self._db, None, poller.stop, ends=ends, expect_consumer=True)
            registry.move(self._db, self._table.name, Transition.END_LOAD)
            log.info("Loaded %s", self._table.name)

    def _pages(self, cursor: Any) -> Generator[Page, None, None]:
        if self._source.has("poll"):
            yield from self._source.poll(cursor)
        else:
            yield from map(Page, row_text.chunked(self._source.scan(), _CHUNK))
            yield Page(cursor={}, whole=True)

    def _sift(self, page: Page, spool: IO[bytes]) -> None:
        """Set aside those of a page's rows that are news."""
        for rows in row_text.chunked(page.rows, _CHUNK):
            values = row_text.tuples(rows, self._names)
            keys, digests = self._keys(rows), [xxh3_64_intdigest(_encode(row)) >> 1 | 1 for row in values]
            differing, known = polls.differing(self._db, self._replica.id, listed := array(keys), array(digests))
            self._set_aside([(keys[n], digests[n], sent, values[n]) for n, sent in differing], spool)
            if page.lateness and self._replica.loaded:
                self._poll.lateness = max([self._poll.lateness, *(page.lateness(rows[n]) for n, _ in differing)])
            self._rows, self._last_key = self._rows + len(keys), keys[-1]
            self._last_known = self._last_known if known is None else keys[known]
            self._list()  # the last chunk's; a page that is followed by its cursor at once needs no list
            self._unlisted = [listed]
        for rows in row_text.chunked(page.gone, _CHUNK):
            self._set_aside_deletes(self._really_gone(self._keys(rows)), spool)

    def _keys(self, rows: Sequence[Row]) -> list[str]:
        keys = row_text.tuples(rows, self._table.key)
        if any(None in key for key in keys):
            raise TieoutError(f"A row of {self._table.name} has no value in its key. Mend it, or choose another `key`.")
        return [_encode(key).decode() for key in keys]

    def _list(self, *, even_if_empty: bool = False) -> None:
        if (self._unlisted or even_if_empty) and not self._listing:
            self._db.run(
                'drop table if exists pg_temp.seen, pg_temp.absent; create temp table seen (key text collate "C")'
            )
            self._listing = True
        while self._unlisted:
            self._db.run("insert into pg_temp.seen select unnest($1::text[])", self._unlisted.pop())

    def _set_aside(self, news: list[News], spool: IO[bytes]) -> None:
        if news:
            news = list({one[0]: one for one in news}.values())
            pickle.dump(news, spool)
            polls.record(self._db, self._replica.id, [one[0] for one in news], [one[1] for one in news], self._position)
            self._news += len(news)

    def _really_gone(self, keys: list[str]) -> list[str]:
        """A row that is there in another spelling is not gone. Its old spelling is only noted as deleted."""
        if not self._replica.ledger.loose:
            return keys
        self._list(even_if_empty=True)
        there = polls.respelled(self._db, self._replica.id, self._replica.key_types, keys)
        return [key for key in keys if key not in there]

    def _set_aside_deletes(self, keys: list[str], spool: IO[bytes]) -> None:
        differing, _ = polls.differing(self._db, self._replica.id, array(keys), array([None] * len(keys)))
        self._set_aside([(keys[n], None, sent, None) for n, sent in differing], spool)

    def _find_deletes(self, page: Page, spool: IO[bytes]) -> None:
        """A snapshot that may have been cut short is believed only if it gets as far as the last one did."""
        self._list(even_if_empty=True)
        self._db.run("analyze pg_temp.seen")
        if twice := self._db.value("select key from pg_temp.seen group by key having count(*) > 1 limit 1"):
            raise TieoutError(f"The source of {self._table.name} has the key {twice} twice. Mend it, or check `key`.")
        absent = listed = polls.find_absent(self._db, self._replica.id)
        for keys in polls.absent(self._db, listed if self._replica.ledger.loose else 0):
            absent -= len(keys) - len(self._really_gone(keys))
        # After one that was not believed, it must get further: an exporter can stop at the same row every night.
        further = not self._poll.withheld_deletes or self._last_key != self._last_known
        complete = page.sealed or (self._last_known == self._poll.last_key and further)
        self._poll.last_key, self._poll.withheld_deletes = self._last_key, absent
        if complete and not is_mass_change(absent, absent + self._rows):
            self._poll.withheld_deletes = 0
            for keys in polls.absent(self._db, listed):
                self._set_aside_deletes(keys, spool)

    def _checkpoint(self, page: Page, spool: IO[bytes]) -> None:
        db, poll = self._db, self._poll
        if self._news:
            self._poller.publisher.publish(self._records(spool))
            poll.position, self._position = self._position, self._position + 1
        poll.cursor = _encode(page.cursor).decode()
        polls.checkpoint(db, poll, had_news=bool(self._news or self._table.settings.capture == "file"))
        if self._news and not self._replica.loaded:
            registry.note_loaded(db, self._replica, self._news)
        spool.seek(0)
        spool.truncate()
        self._news = self._rows = 0
        self._listing, self._unlisted, self._last_known = False, [], None

    def _records(self, spool: IO[bytes]) -> Iterator[StoredRecord]:
        name, first = self._table.name, not self._replica.loaded
        version = log_version(self._position, 0, time.time_ns() // 1_000_000)
        # The first poll is the first load: its rows are no changes to a handler, and no edits by anyone.
        at, edit = (None, None) if first else (datetime.now(UTC), Edit() if self._table.settings.owners else None)
        headers, salt = [("table", name.encode())], f"{state.read(self._db).id} {self._replica.id}"
        end, write = spool.tell(), image_writer(self._names)
        spool.seek(0)
        while spool.tell() < end:
            for key, digest, sent, values in pickle.load(spool):
                # It does not depend on when it is sent, so one that is sent again after a crash is known for the same.
                id = None if first else UUID(bytes=hashlib.md5(f"{salt} {key} {digest} {sent}".encode()).digest())
                image = NO_IMAGE if values is None else msgspec.Raw(write(*values))
                if len(image) > LARGEST_RECORD:
                    registry.mark_unverified(self._db, name, "a row is too large for Kafka", cause_known=True)
                    continue
                change = Change(1, "change", name, msgspec.Raw(key), version, id, image, at, edit=edit)  # type: ignore[arg-type]
                yield StoredRecord(self._topic, f"{name}:{key}".encode(), _encode(change), headers)
