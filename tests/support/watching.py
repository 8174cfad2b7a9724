"""For tests of the watch that run without Kafka, and call the jobs themselves."""

import threading

from tieout.ops.recovery import reconciliation
from tieout.ops.status import evidence
from tieout.ops.status.report import Status
from tieout.reconcile import replica_watch
from tieout.reconcile.request import Request
from tieout.reconcile.touched import FollowUp
from tieout.store import registry, touches

TABLE = "create table t (id int primary key, amount numeric(9, 2), day date)"
ROWS = "insert into t select g, g, date '2020-01-01' + g from generate_series(1, 100) g"


def loaded(direct, replica="", section="[tables.t]"):
    direct.p.source(f"{TABLE}; {ROWS}")
    if replica:
        direct.p.target(replica)
    direct.setup(section)
    assert reconcile(direct).verdict == "agreed"
    assert said(direct) == ""
    return direct.p


def said(direct):
    """What status says of the replicas, with no job having run."""
    now = Status("test", None)
    evidence.of_replicas(now, direct.config, replica_watch.sights(direct.target), touches.summarise(direct.target))
    assert all(one.is_fresh for one in now.evidence) == (not now.problems)
    return " ".join(problem.text for problem in now.problems)


def run_jobs(direct):
    replica_watch.tend(direct.target)
    replica_watch.look(direct.target)
    FollowUp(direct.direction, threading.Event()).run(direct.source, direct.target, eager=True)


def reconcile(direct, **asked):
    report = reconciliation.reconcile(direct.direction, ["t"], lambda *_: Request(**asked), threading.Event(), print)
    return report.tables[0]


def doubt(direct):
    return registry.require(direct.target, "t").unverified_because
