"""Publishes the outbox and the changelog where there is no Debezium.

Its cursor is a snapshot, and each round sends what the next snapshot sees and the last did not. So a transaction
goes out whole once it has committed, however long it took and whatever committed meanwhile.
"""

import itertools
import threading
import time
import uuid
from collections.abc import Iterator

import msgspec

from tieout.config import Config
from tieout.kafka.publish import Publisher
from tieout.kafka.records import commit_record, with_commit
from tieout.model.errors import ConfigError, Outage
from tieout.model.messages import Commit, StoredRecord
from tieout.pg.db import Database
from tieout.pg.snapshots import Snapshot, take_snapshot
from tieout.store import accounts, beats, changelog, installation, outbox

LOCK = "relay"  # This lock is taken in the source.
_RECORDS_PER_FLUSH = 50_000
_REST = 0.01
_HEARTBEAT_SECONDS = 5
_TURN_SECONDS = 1  # After this long it saves its cursor and lets go of its lock, so that it can be stopped.
# A frozen relay must lose its lock, but not one that waits 30 s for Kafka. What it sends on waking is only sent twice.
_SESSION = """set statement_timeout = 0; set idle_session_timeout = '45s';
              set idle_in_transaction_session_timeout = '45s'; set tcp_user_timeout = '45s'"""


class Relay:
    def __init__(self, config: Config, stop: threading.Event) -> None:
        self._config, self._stop = config, stop
        self._publisher = Publisher(config)
        self._topics: list[tuple[str, int]] = []
        self._fence = 0
        self._beat_at = 0.0
        self._unfinished: tuple[str, str, int] | None = None  # a round's two snapshots, and how much Kafka has of it

    def run(self, source: Database) -> None:
        source.run(_SESSION)
        with source.locked(LOCK, wait=False) as ours:
            if not ours:
                self._stop.wait(_TURN_SECONDS / 4)
                return
            account = accounts.read(source, self._config)
            cursor, published = account.relay_cursor, 0
            if account.name is None:
                raise ConfigError(f"This pipeline is not set up in the {source.side}. Run: tieout setup")
            if (topics := installation.marked_partitions(source)) != self._topics:
                self._topics, self._publisher = topics, Publisher(self._config)  # the old one has the old partitions
            until = time.monotonic() + _TURN_SECONDS
            while time.monotonic() < until and not self._stop.is_set():
                cursor, count = self.publish_since(source, cursor)
                published += count
                self._stop.wait(0 if count > 100 else _REST)
            if published:
                accounts.update(source, self._config, relayed=cursor)

    def publish_since(self, source: Database, cursor: str) -> tuple[str, int]:
        """Returns the next cursor, and how many records it took to get there."""
        if self._unfinished and self._unfinished[0] == cursor:
            return self._unfinished[1], self._publish(source, *self._unfinished)
        if time.monotonic() > self._beat_at:
            beats.fence(source)
            self._beat_at = time.monotonic() + _HEARTBEAT_SECONDS
        number, at, version = beats.latest(source)  # first, so that the snapshot has all that came before that fence
        seen = take_snapshot(source).text
        count = self._publish(source, cursor, seen, 0) if seen != cursor else 0
        if number != self._fence:
            marker = {"v": 1, "kind": "marker", "fence": number, "at": at, "version": version}
            count += self._publisher.publish(
                _marker(topic, n, marker) for topic, size in self._topics for n in range(size)
            )
            self._fence = number
        return seen, count

    def _publish(self, source: Database, cursor: str, seen: str, done: int) -> int:
        # A cursor from the future means a restore, after which numbers say nothing: all that the tables have goes out.
        wanted = ("true",) if Snapshot(cursor).xmax > Snapshot(seen).xmax else (accounts.BETWEEN, cursor, seen)
        rest = itertools.islice(self._round(source, wanted), done, None)
        while count := self._publisher.publish(itertools.islice(rest, _RECORDS_PER_FLUSH)):
            done += count
            self._unfinished = (cursor, seen, done)
            if count == _RECORDS_PER_FLUSH and self._stop.is_set():
                raise Outage("The relay was stopped.")
        self._unfinished = None
        return done

    def _round(self, source: Database, wanted: tuple[str, ...]) -> Iterator[StoredRecord]:
        """To the consumer, a round is one transaction."""
        config, count = self._config, 0
        for count, record in enumerate(changelog.read_changes(source, config, *wanted), 1):  # noqa: B007
            yield record
        events = outbox.read_events(source, config, *wanted)
        first = list(itertools.islice(events, 1))
        if config.keeps_order and (count or first):
            position, millis = installation.log_position(source)
            yield commit_record(config.changes_topic, position, count)
            yield from (with_commit(event, Commit(position - 1, millis)) for event in itertools.chain(first, events))
        else:
            yield from itertools.chain(first, events)


def _marker(topic: str, partition: int, fields: dict[str, object]) -> StoredRecord:
    id = str(uuid.uuid4())
    headers = [("id", id.encode()), ("kind", b"marker")]
    return StoredRecord(topic, id.encode(), msgspec.json.encode(fields | {"id": id}), headers, partition)
