"""The relay and a poller on PostgreSQL: how fast they publish, and what an idle poll costs the source."""

import statistics
import threading

from benchmarks import measure, workload
from tests.support.pipeline import KAFKA
from tieout import plan
from tieout.capture.poll import poller
from tieout.capture.trigger.relay import Relay
from tieout.config.kinds import PollSettings
from tieout.pg.db import source_of, target_of
from tieout.store import registry

POLLED = '[tables.docs]\ncapture = "poll"\ncursor = "updated_at"'


def published(p, kind):
    return sum(p.cluster.ends(p.cluster.topics([f"{p.name}.{kind}"]).values()).values())


def run(bench):
    """Each publishes with no consumer running. One then applies it all, and the copy is checked."""
    rows = bench.size(300_000)
    with bench.pipeline() as relayed, bench.pipeline() as polled:
        relayed.source(f"create table docs ({workload.COLUMNS})")
        relayed.configure("[tables.docs]", relay=True).setup().drain()
        workload.write(relayed, rows)
        workload.fill(polled.source, rows)
        polled.source(
            "update docs set updated_at = updated_at - interval '20 years'; create index on docs (updated_at)"
        )
        polled.source("vacuum analyze docs")
        polled.configure(POLLED, stream=KAFKA).setup().target(f"update {polled.state}.tables set loaded = true")

        def relay():
            before, stop = published(relayed, "changes"), threading.Event()
            with source_of(relayed.config) as source:
                seconds = measure.timed(Relay(relayed.config, stop).publish_since, source, "3:3:")
            assert published(relayed, "changes") > before
            return {"the relay, rows/s": rows / seconds}

        def poll():
            before, config = published(polled, "polled"), polled.config
            polled.target(
                f"truncate {polled.state}.sent; update {polled.state}.polls set cursor = null, due_at = now()"
            )
            with source_of(config) as source, target_of(config) as target:
                seconds = measure.timed(
                    poller.Poller(plan.decide(config), f"{config.name}.polled", 1, threading.Event()).run,
                    source,
                    target,
                )
            assert published(polled, "polled") - before == rows
            return {"a poller, rows/s": rows / seconds}

        found = bench.interleave([relay, poll])
        with source_of(polled.config) as source, target_of(polled.config) as target:
            reader = polled.direction.capture_of(PollSettings()).open(registry.require(target, "docs").spec, source)
            cursor = polled.target.one(f"select cursor::json from {polled.state}.polls")
            idle = statistics.median(measure.timed(list, reader.poll(cursor)) for _ in range(200))
        for p in (relayed, polled):
            p.drain()
            workload.check(p)
    for label, speed in found.items():
        bench.target(label, speed, at_least=30_000)
    bench.target("an idle poll, with its round trips, ms", idle * 1000, at_most=5)
