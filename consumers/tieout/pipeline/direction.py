"""One direction of a pipeline, as `plan.py` has decided it. A two-way pipeline has two, and any other has one."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tieout.config import Config
from tieout.kafka.records import Decoders
from tieout.model.errors import TieoutError
from tieout.model.settings import Settings
from tieout.model.tables import Table
from tieout.pg.db import Database, reader_of, source_of, target_of
from tieout.store.registry import Replica

if TYPE_CHECKING:  # the two seams. Their members come from above, through the plan
    from tieout.apply.writer import ReplicaWriter
    from tieout.capture.base import Capture


class Direction:
    def __init__(
        self,
        config: Config,
        kinds: "Mapping[type[Settings], type[Capture[Any]]]",
        choose_writer: "Callable[[Direction, Replica], type[ReplicaWriter]]",
        reread: Callable[[], Config],
    ) -> None:
        self.config = config
        self.reread = reread  # gives the configuration as the file has it now
        self.back: Direction | None = None
        self._choose_writer = choose_writer
        self._kinds = {settings: kind(self) for settings, kind in kinds.items()}
        self.captures = [capture for capture in self._kinds.values() if capture.is_on]

    @property
    def both(self) -> "list[Direction]":
        return [self, self.back] if self.back else [self]

    def capture_of(self, settings: Settings) -> "Capture[Any]":
        return self._kinds[type(settings)]

    def by_capture(self, replicas: Iterable[Replica]) -> "Iterable[tuple[Capture[Any], list[Replica]]]":
        groups = defaultdict(list)
        for replica in replicas:
            groups[self.capture_of(replica.spec.settings)].append(replica)
        return groups.items()

    def writer_of(self, replica: Replica) -> "type[ReplicaWriter]":
        return self._choose_writer(self, replica)

    def topic_of(self, table: Table) -> str:
        capture = self.capture_of(table.settings)
        return capture.own_topic(table) or capture.shared_topic or ""

    def topics(self, target: Database | None) -> list[str]:
        """All that the consumer reads. With no `target`, those that tieout.toml alone can name."""
        return [*(topic for one in self.captures for topic in one.topics(target)), *self.config.subscribed_topics]

    def marked_topics(self, target: Database) -> list[str]:
        """Those into which a fence writes markers."""
        return [topic for one in self.captures if one.has_markers for topic in one.topics(target)]

    @property
    def unmarked_topics(self) -> list[str]:
        """Those with no heartbeat, whose end offsets are all that we know."""
        return [topic for one in self.captures if not one.has_markers for topic in one.topics(None)]

    def decoders(self, replicas: Collection[Replica]) -> Decoders:
        """For the topics that are not in our own format. They keep state, so each thread needs its own."""
        groups = dict(self.by_capture(replicas))
        return {topic: read for one in self.captures for topic, read in one.decoders(groups.get(one, [])).items()}

    def databases(self, *, only_reads: bool = False) -> tuple[Database, Database]:
        """Source and target, not yet connected. A pipeline that has only one of them gets it twice."""
        config = self.config
        first = (reader_of if only_reads else source_of)(config) if config.source else target_of(config)
        return first, target_of(config) if config.source and config.target else first

    @contextlib.contextmanager
    def connected(self) -> Iterator[tuple[Database, Database]]:
        source, target = self.databases()
        with source, target:
            yield source, target

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """For code that works on both directions: an error says so if it arose on the way back."""
        try:
            yield
        except TieoutError as error:
            error.is_back |= self.config.is_back
            raise
