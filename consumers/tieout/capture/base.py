"""The seam between a kind of capture and the rest of tieout, which never asks which kind a table has.

The defaults are those of a kind that publishes our own change format to a topic of its own, from a job. So a new kind
needs its settings, `jobs`, and `reader` if its rows are not in source.dsn. tests/capture/test_new_kind.py has one.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import ClassVar, Generic, NamedTuple, TypeVar, cast

import msgspec
from msgspec import Struct

from tieout.apply.batch import Batch
from tieout.apply.transaction import Transaction
from tieout.apply.writer import ReplicaWriter
from tieout.capture import shapes
from tieout.capture.connector.streams import Stream
from tieout.capture.sql.postgres import PostgresSource
from tieout.capture.steps import LeftTable, Report, SetUp, SourceTable, Step, create_topics
from tieout.config.user_code import blaming
from tieout.kafka.cluster import Cluster
from tieout.kafka.publish import LARGEST_RECORD
from tieout.kafka.records import Decoders
from tieout.model.lifecycle import Transition
from tieout.model.messages import Change, Key
from tieout.model.problems import Findings, Problem
from tieout.model.settings import Settings
from tieout.model.source import Source
from tieout.model.tables import Table
from tieout.pg import catalog
from tieout.pg.catalog import Relation
from tieout.pg.db import Database
from tieout.pg.snapshots import Snapshot
from tieout.pipeline import inputs
from tieout.pipeline.direction import Direction
from tieout.pipeline.job import Job
from tieout.store import ddl, registry
from tieout.store.registry import Replica

S = TypeVar("S", bound=Settings)


class Signature(NamedTuple):
    """What a capture has put in the source for one table."""

    firing: bool
    storage: str | None  # a digest that changes with whatever alters rows and sends no change


class Polling(Struct, rename={"withheld_deletes": "spared"}):
    """How fresh a table is whose changes have to be asked for."""

    table: str
    age: float  # seconds since the last complete poll began
    silence: float  # seconds since a poll last found a change
    overdue: float  # by how much the greater of those exceeds what is expected of it
    error: str | None
    withheld_deletes: int
    lateness: float
    expect: str | None
    allowed: float  # the seconds that may pass between two polls


class Capture(Generic[S]):
    """One kind of capture in one direction, for all the tables that have that kind."""

    name: ClassVar[str]  # its value for `capture`
    settings_type: ClassVar[type[Settings]]
    writer: ClassVar[type[ReplicaWriter]] = ReplicaWriter
    has_markers = False  # fences write markers into its topics. Without them, a fence waits for the topics' ends
    follows_from_end = False  # what a new topic holds already, the first load will bring
    loads_by_scan = (
        False  # `load.py` copies a table from a PostgreSQL source. Otherwise its messages are its first load
    )
    can_fence = True  # after `flush`, its topics have all that the source had. Otherwise a difference must settle
    has_changelog = False  # the source lists every change, so that none can have passed unseen
    can_load_again = False  # under a new key. It then has `version_to_load_again`
    misses_changes = False  # its tables are then reconciled every hour

    def __init__(self, direction: Direction) -> None:
        self.direction, self.config = direction, direction.config
        self.sections = {
            name: cast(S, one) for name, one in self.config.tables.items() if type(one) is self.settings_type
        }

    @property
    def is_on(self) -> bool:
        """One that is off only describes and reads tables, as when tieout merely reconciles."""
        return self.config.kafka is not None

    def own(self, tables: Iterable[SourceTable]) -> list[SourceTable]:
        return [table for table in tables if type(table.settings) is self.settings_type]

    # Describing and reading a table

    def in_postgres(self, settings: S) -> bool:
        return self.config.source is not None and not settings.has_own_source

    def locate(self, source: Database, name: str, settings: S) -> Relation:
        """A table that is `in_postgres`."""
        return catalog.require(source, name)

    def describe(self, target: Database, name: str, settings: S, known: Replica | None) -> Relation:
        """Any other table."""
        with blaming(name), closing(self.reader(name, settings)) as reader:
            columns, key = reader.describe()
        return shapes.of_reader(target, name, settings, columns, key, settings.types)

    def reader(self, name: str, settings: S) -> Source:
        """The rows of a table that is not `in_postgres`."""
        from tieout.capture.sql.alchemy import SqlSource  # it needs an extra

        return SqlSource(name, settings, self.config.other_source or "")

    def open(self, table: Table, source: Database) -> Source:
        """The rows of a table that is set up, wherever they are."""
        name, settings = table.name, cast(S, table.settings)
        made = (
            PostgresSource(name, settings, source, table.source)
            if self.in_postgres(settings)
            else self.reader(name, settings)
        )
        made.key, made.types = table.key, {column.name: column.base for column in table.source.columns}
        return made

    def relocate(self, source: Database, old: Table) -> Relation:
        """A table that is set up, as it is now and as far as it is captured."""
        relation = self.locate(source, old.name, cast(S, old.settings))
        if old.settings.exclude:  # only the columns that set-up named are sent
            named = {*old.source.names, *old.settings.exclude}
            columns = tuple(column for column in relation.shape.columns if column.name in named)
            relation.shape = msgspec.structs.replace(relation.shape, columns=columns)
        return relation

    def cannot_capture(self, table: SourceTable) -> Iterable[str]:
        """Why this table of a PostgreSQL source cannot be captured exactly. Set-up refuses it, and later it halts."""
        return ()

    def shows_settings(self, source: Database, stored: Table) -> bool:
        """Whether the source itself shows that set-up asked for this, so that nothing is taken on the target's word."""
        return False

    def now(self, source: Database | None) -> int:
        """`Table.shaped_at` for the columns as they are now."""
        return time.time_ns() // 1_000_000

    def load_version(self, source: Database | None) -> int:
        """The version of a first load that must outrank any change still on its way from an earlier set-up."""
        return 0

    def version_to_load_again(self, source: Database | None, target: Database, old: Replica) -> int:
        """For a halted table that is captured under its new key: above 0, and above every change under the old one."""
        raise NotImplementedError

    # Setting up and removing

    def check_table(self, source: Database, table: SourceTable) -> None:
        """The part of `check` that concerns this one table of a PostgreSQL source."""

    def check(self, setup: SetUp) -> None:
        """Raise whatever can be foreseen, before anything is changed."""
        if setup.cluster and "topics" in setup.skip:
            inputs.require_topics(self.config, setup.cluster, self.topics(None))

    def steps_before_target(self, setup: SetUp) -> Iterator[Step]:
        if setup.cluster and "topics" not in setup.skip:
            yield from self.topic_steps(setup.cluster)

    def topic_steps(self, cluster: Cluster) -> Iterator[Step]:
        """Make those of its topics that no `stream` makes."""
        return create_topics(self.config, cluster, self.topics(None), LARGEST_RECORD)

    def register(self, target: Database, replica: Replica, old: Replica | None) -> None:
        """In the transaction that adds a table to the target, or brings it up to date."""
        registry.move(target, replica.name, Transition.SKIP_LOAD)

    def source_calls(self, source: Database, tables: list[SourceTable], left: Sequence[LeftTable]) -> dict[str, str]:
        """By what each does, the SQL that makes the source capture just its share of these. Each is one transaction."""
        return {}

    def steps_after_target(self, setup: SetUp) -> Iterator[Step]:
        if setup.source and "source" not in setup.skip:
            for text, call in self.source_calls(setup.source, setup.tables, setup.left).items():
                yield Step(text, partial(ddl.run_ddl, setup.source, call))

    def purge_excluded(self, target: Database, table: Table) -> int:
        """Take excluded columns out of the messages that were stored with them, and count those."""
        return 0

    def stream(self, source: Database, tables: list[SourceTable], left: Sequence[LeftTable]) -> Stream | None:
        """Its connector or relay, if it has one of its own."""
        return None

    def existing_topics(self, cluster: Cluster) -> list[str]:
        """Those that set-up has made for it. Teardown deletes them."""
        return list(cluster.topics([self.shared_topic] if self.shared_topic else []))

    def remove(self, source: Database, skip: Collection[str], report: Report) -> None:
        """Undo what set-up did outside the target, except for the topics."""

    # Reading and applying its changes

    @property
    def shared_topic(self) -> str | None:
        """The one topic of all its tables, in our own format. None if each table has its own."""
        return f"{self.config.name}.{self.name}"

    def own_topic(self, table: Table) -> str | None:
        return None

    def topics(self, target: Database | None) -> list[str]:
        """What the consumer reads for it. With no `target`, those that tieout.toml alone can name."""
        return [self.shared_topic] if self.sections and self.shared_topic else []

    def decoders(self, replicas: list[Replica]) -> Decoders:
        """By topic, for those that are not in our own format."""
        return {}

    def settle_versions(self, tx: Transaction, replica: Replica, batch: Batch) -> None:
        """Before a batch is written: give its changes any part of their versions that their records do not have."""

    def jobs(self, stop: threading.Event) -> Iterable[Job]:
        return ()

    def flush(self, target: Database, replicas: Sequence[Replica], stop: threading.Event) -> None:
        """Return once all that their sources have now is in Kafka, or is ahead of the next marker."""

    def may_have_changed(self, source: Database, name: str, since: Snapshot) -> bool:
        return True

    # Its side of a reconciliation

    def compares_in_place(self, table: Table) -> bool:
        """Otherwise the source's rows are first copied to the target, and compared from there."""
        return table.is_plain_table

    def before_copying(self, target: Database, replica: Replica, stop: threading.Event) -> str | None:
        """Returns why a repair must not trust the copy unless it is told to, if there is a reason."""
        return None

    def begin_scan(self, target: Database, replica: Replica, reader: Source) -> int:
        """Returns the lowest version that may be newer than a scan which starts now."""
        return replica.ledger.highest(target) + 1

    def confirms_by_key(self, reader: Source) -> bool:
        """Whether to confirm differences a page at a time, each behind a fence, and not by one more scan."""
        return reader.has("fetch")

    def logged_versions(self, source: Database, name: str, since: int, keys: Sequence[Key]) -> tuple[list[int], int]:
        """From a changelog: each key's highest version or -1, and that of the last TRUNCATE."""
        return [-1] * len(keys), -1

    def logged_changes(self, source: Database, name: str, key: Sequence[str], limit: int) -> list[Change]:
        return []

    def note_repairs(self, db: Database, replica: Replica, present: Mapping[Key, bool]) -> None:
        """In a repair's transaction: these rows have been written, or deleted, apart from the stream."""

    # What can be wrong

    def signatures(self, source: Database, tables: Sequence[Table]) -> dict[str, Signature]:
        """By name, for each of these tables that has something of ours in the source."""
        return {}

    def check_source(self, source: Database, target: Database) -> None:
        """Raise Gap unless its stream can carry on from where it is."""

    def why_stalled(self) -> str | None:
        """For a fence that is not being passed: a reason that no waiting will change."""
        return None

    def blind_spot(self, table: Table) -> str | None:
        """What can go wrong with a table's stream that only a comparison would show."""
        return None

    def pollings(self, target: Database, replicas: list[Replica]) -> list[Polling]:
        return []

    def problems(self, target: Database, replicas: list[Replica]) -> Iterable[Problem]:
        """For `tieout status`."""
        return ()

    def examine_source(self, source: Database, tables: list[SourceTable]) -> Findings:
        """For `tieout doctor`'s check of the source."""
        return iter(())

    def checks(self) -> dict[str, Callable[[], Findings]]:
        """`tieout doctor`'s checks of its own, by their titles."""
        return {}
