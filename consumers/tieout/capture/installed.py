"""What capture by triggers and capture from the log share: our schema in the source, a slot, and markers."""

from collections.abc import Iterator

from tieout.capture.base import Capture, S
from tieout.capture.steps import SetUp, Step
from tieout.kafka.cluster import Cluster
from tieout.model.errors import Gap
from tieout.model.problems import Findings
from tieout.pg import slots
from tieout.pg.db import Database
from tieout.pipeline.inputs import HEAL
from tieout.store.registry import Replica


class InstalledCapture(Capture[S]):
    has_markers = True
    loads_by_scan = True
    can_load_again = True

    @property
    def is_on(self) -> bool:
        return self.config.installs

    def check(self, setup: SetUp) -> None:
        assert setup.source is not None
        self.source_calls(setup.source, setup.tables, setup.left)  # it raises for a table that cannot be captured
        if setup.cluster and (stream := self.stream(setup.source, setup.tables, setup.left)):
            stream.check(setup.cluster, setup.skip)

    def steps_before_target(self, setup: SetUp) -> Iterator[Step]:
        """The slot comes before the triggers, so that no captured change precedes the stream."""
        if setup.source and (stream := self.stream(setup.source, setup.tables, setup.left)):
            yield from stream.steps(setup.cluster, setup.skip)

    def topic_steps(self, cluster: Cluster) -> Iterator[Step]:
        return iter(())

    def register(self, target: Database, replica: Replica, old: Replica | None) -> None:
        """It stays NEW until set-up has seen its `signatures`."""

    def require_slot(self, source: Database, slot: str) -> None:
        if (status := slots.slot_status(source, slot)) in (None, "lost"):
            fate = "has been dropped" if status is None else "was invalidated, having held too much WAL"
            raise Gap(f"The replication slot {fate}, so changes are not being streamed. {HEAL}")

    def examine_slot(self, source: Database, slot: str) -> Findings:
        if slots.slot_status(source, slot) == "unreserved":
            yield (
                "problem",
                f"The slot {slot} is about to be invalidated. Start its connector, or raise max_slot_wal_keep_size.",
            )
        if slots.lacks_failover(source, slot):
            remedy = (
                "Run `tieout setup`. Or pause its connector, and have a DBA connect with replication=database and run:"
            )
            text = (
                f"{slot} is no failover slot, so no standby keeps a copy of it. {remedy} {slots.failover_command(slot)}"
            )
            yield "warning", text
