"""`capture = "poll"`, `"file"` and `"odata"`. They differ only in their reader."""

import operator
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from tieout.capture import shapes
from tieout.capture.base import Capture, Polling
from tieout.capture.poll import findings
from tieout.capture.poll.poller import WORKERS, Poller
from tieout.capture.sql.postgres import PostgresSource
from tieout.capture.steps import SetUp, SourceTable
from tieout.config.kinds import PollSettings
from tieout.config.user_code import blaming, load_object
from tieout.model.errors import ConfigError, TieoutError
from tieout.model.lifecycle import Transition
from tieout.model.messages import Key, log_position, log_version
from tieout.model.problems import Findings, Problem
from tieout.model.source import Source
from tieout.model.tables import Table
from tieout.pg import catalog, mapping
from tieout.pg.catalog import Relation
from tieout.pg.db import Database
from tieout.pipeline import fence
from tieout.pipeline.fence import NotPassed
from tieout.pipeline.job import Job
from tieout.store import polls, registry
from tieout.store.registry import Replica

_PATIENCE_SECONDS = 900  # A fence gives up on a poll that has not moved for this long.
_CUT_SHORT = (
    "Nothing was repaired, since the last snapshot may have been cut short. If it is whole, add --allow-mass-change."
)
_read_by = operator.attrgetter("capture", "cursor", "changes", "source", "entity", "timezone")


class PollCapture(Capture[PollSettings]):
    name = "poll"
    settings_type = PollSettings
    can_load_again = True
    misses_changes = True

    def locate(self, source: Database, name: str, settings: PollSettings) -> Relation:
        return catalog.require(source, name, views=True)

    def _check_cursors(self, source: Database, tables: list[SourceTable]) -> None:
        for table in (table for table in self.own(tables) if not table.settings.has_own_source):
            reader = PostgresSource(table.name, table.settings, source, table.shape)
            reader.key = mapping.source_side(table.name, table.settings, table.relation)[1]
            reader.describe()

    def version_to_load_again(self, source: Database | None, target: Database, old: Replica) -> int:
        with target.locked(f"poll {old.id}"):  # a poll that began before the halt may still publish
            poll = polls.read(target).get(old.id)
        return log_version(max(poll.position, poll.pending or 0) + 1 if poll else 1, 0, 0)

    def check_table(self, source: Database, table: SourceTable) -> None:
        self._check_cursors(source, [table])

    def check(self, setup: SetUp) -> None:
        super().check(setup)
        if setup.source:
            self._check_cursors(setup.source, setup.tables)

    def examine_source(self, source: Database, tables: list[SourceTable]) -> Findings:
        self._check_cursors(source, tables)
        return iter(())

    def describe(self, target: Database, name: str, settings: PollSettings, known: Replica | None) -> Relation:
        if settings.capture != "file":
            return super().describe(target, name, settings, known)
        like = shapes.as_known(target, name, settings, known)  # a file has no types of its own
        with blaming(name), closing(self.reader(name, settings)) as reader:
            reader.types = {column.name: column.portable for column in like.shape.columns} if like else {}
            try:
                columns, key = reader.describe()
            except TieoutError:
                if like and known and settings.types == known.spec.settings.types:
                    return like  # its files may have been cleared away
                raise
        return shapes.of_reader(target, name, settings, columns, key, settings.types)

    def reader(self, name: str, settings: PollSettings) -> Source:
        """Each is imported only when it is used."""
        if settings.source:
            make = load_object(self.config, settings.source, "source")
            with blaming(name):
                made = make() if isinstance(make, type) else make
            if not (isinstance(made, Source) and made.has("scan")):
                raise ConfigError(
                    f"{settings.source} is no tieout.Source with a `scan`. Check `source` in [tables.{name}]."
                )
            return made
        if settings.capture == "file":
            from tieout.capture.poll.files import FileSource

            return FileSource(name, settings, Path(self.config.folder))
        if settings.capture == "odata" and self.config.odata:
            from tieout.capture.poll.odata.source import ODataSource

            return ODataSource(name, settings, self.config.odata)
        return super().reader(name, settings)

    def register(self, target: Database, replica: Replica, old: Replica | None) -> None:
        """Its first poll is its first load."""
        registry.move(target, replica.name, Transition.START_LOAD)
        polls.begin(target, replica.id, log_position(replica.floor))
        if old and _read_by(PollSettings.of(old.spec.settings)) != _read_by(replica.spec.settings):
            polls.forget_cursor(target, replica.id)

    @property
    def shared_topic(self) -> str:
        return f"{self.config.name}.polled"

    def jobs(self, stop: threading.Event) -> Iterable[Job]:
        """Each table has a lock of its own."""
        for share in range(WORKERS if self.sections else 0):
            poller = Poller(self.direction, self.shared_topic, share, stop)
            yield Job(f"poll {share + 1}", poller.run, every=0.05, feeds=True, only_reads=True)

    def flush(self, target: Database, replicas: Sequence[Replica], stop: threading.Event) -> None:
        """Return when a poll of each that began after now has been published."""
        asked = polls.request(target, [replica.id for replica in replicas])
        for replica in replicas:
            seen, moved_at = None, time.monotonic()
            while (poll := polls.read(target).get(replica.id)) and not (poll.tried_at and poll.tried_at >= asked):
                if poll != seen:
                    seen, moved_at = poll, time.monotonic()
                if stop.wait(0.01) or not fence.consumers(target):
                    raise NotPassed(
                        f"No consumer is running, so {replica.name} is not polled. Start one with: tieout run"
                    )
                if time.monotonic() - moved_at > _PATIENCE_SECONDS:
                    raise NotPassed(
                        f"A poll of {replica.name} has not moved for {_PATIENCE_SECONDS} s. Check its source."
                    )
            if poll and poll.error:
                raise NotPassed(f"{replica.name} cannot be polled. {poll.error}")

    def compares_in_place(self, table: Table) -> bool:
        return table.is_plain_table and bool(PollSettings.of(table.settings).cursor)

    def before_copying(self, target: Database, replica: Replica, stop: threading.Event) -> str | None:
        if replica.spec.settings.capture == "file" and self.is_on and fence.consumers(target):
            self.flush(target, [replica], stop)  # a file counts only once it is taken
        return _CUT_SHORT if (poll := polls.read(target).get(replica.id)) and poll.withheld_deletes else None

    def begin_scan(self, target: Database, replica: Replica, reader: Source) -> int:
        """Files are read as far as the last poll has taken them."""
        poll = polls.read(target).get(replica.id)
        reader.cursor = msgspec.json.decode((poll and poll.cursor) or "null")
        return log_version(poll.position + 1 if poll else 0, 0, 0)

    def confirms_by_key(self, reader: Source) -> bool:
        """A fence is a poll, which for some readers is a whole scan."""
        return reader.has("fetch") and reader.has("poll")

    def note_repairs(self, db: Database, replica: Replica, present: Mapping[Key, bool]) -> None:
        polls.note_repairs(db, replica.id, present)

    def blind_spot(self, table: Table) -> str | None:
        settings = PollSettings.of(table.settings)
        by_cursor = settings.cursor and not settings.changes
        return "Only a comparison finds a deleted row, or an edit that left its cursor alone." if by_cursor else None

    def pollings(self, target: Database, replicas: list[Replica]) -> list[Polling]:
        known, now = polls.read(target), target.now()
        return [
            findings.polling(r.name, PollSettings.of(r.spec.settings), known[r.id], now)
            for r in replicas
            if r.id in known
        ]

    def problems(self, target: Database, replicas: list[Replica]) -> Iterable[Problem]:
        consuming = bool(fence.consumers(target))
        return [
            one for poll in self.pollings(target, replicas) for one in findings.poll_problems(poll, consuming=consuming)
        ]

    def checks(self) -> dict[str, Callable[[], Findings]]:
        return {"polling": self._examine} if self.sections else {}

    def _examine(self) -> Findings:
        with self.direction.connected() as (source, target):
            for poll in polls.read(target).values() if target.exists() else ():
                table = registry.by_id(target, poll.table_id).spec
                settings = PollSettings.of(table.settings)
                if (settings.reconcile.every or self.config.reconcile.schedule) == "never":
                    yield (
                        "warning",
                        f"{table.name} is never reconciled, and no poll shows a deleted row. Give it a schedule.",
                    )
                if settings.cursor and settings.capture != "file":
                    yield from (
                        ("warning", text) for text in findings.cursor_warnings(source, target, table, settings, poll)
                    )
