"""What set-up gives a capture, and what it gets back."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec import Struct, field

from tieout.config import Config
from tieout.kafka.cluster import Cluster
from tieout.model.errors import counted
from tieout.model.settings import Settings
from tieout.model.tables import Shape
from tieout.pg import mapping
from tieout.pg.catalog import Relation
from tieout.pg.db import Database

Report = Callable[[str], None]


class SourceTable(Struct):
    """A table of tieout.toml, as its source has it now."""

    name: str
    settings: Settings
    relation: Relation

    @property
    def shape(self) -> Shape:
        """Without the excluded columns."""
        return mapping.source_side(self.name, self.settings, self.relation)[0]


class LeftTable(Struct):
    """A table with a fault of its own. Whatever has been installed for it stays."""

    name: str
    settings: Settings
    shape: Shape | None  # as it was set up, if it was
    cause: str  # with the remedy

    def __str__(self) -> str:
        return f"{self.name} is left {'as it is' if self.shape else 'out'}. {self.cause}"


class SetUp(Struct):
    source: Database | None
    cluster: Cluster | None  # with none, only the two databases are set up
    skip: Collection[str]  # of "source", "topics" and "connector", those that someone else looks after
    tables: list[SourceTable] = field(default_factory=list)
    left: list[LeftTable] = field(default_factory=list)


class Step(NamedTuple):
    """Steps come from a generator. In a real run, it goes on only once the last step has been applied."""

    text: str | None  # what a dry run would do, and a real one has done. None if it only makes sure of something
    apply: Callable[[], object]


def run_steps(steps: Iterable[Step], report: Report, *, dry_run: bool = False) -> None:
    for step in steps:
        if not dry_run:
            step.apply()
        if step.text:
            report(step.text)


def create_topics(config: Config, cluster: Cluster, names: list[str], largest_record: int) -> Iterator[Step]:
    for name in sorted(set(names) - set(cluster.topics(names))):
        count = config.partitions_of(name)
        text = f"create the topic {name} with {counted(count, 'partition')}"
        yield Step(text, partial(cluster.create, name, count, largest_record * 2))
