"""The last step of set-up: from here on, whatever happens to a table on either side is noticed."""

from tieout.capture import watch
from tieout.capture.steps import Report
from tieout.pg.db import Database
from tieout.pipeline.direction import Direction
from tieout.reconcile import replica_watch
from tieout.store import registry


def begin(direction: Direction, source: Database | None, target: Database, report: Report) -> None:
    for step in replica_watch.tend(target, patient=True):
        report(step)
    replica_watch.look(target)
    replicas = registry.read(target).values()
    if source:
        watch.note_fingerprints(direction, source, target, replicas)
    for replica in replicas:
        if lacking := ", ".join(replica.lacking if replica.left_out is None else replica.newly_lacking):
            report(f"leave {lacking} out of {replica.spec.target}. To add it: tieout setup --adopt {replica.name}")
        if replica.left_out is None:
            registry.leave_out(target, replica)
