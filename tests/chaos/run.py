"""One run: traffic and faults, then calm, a drain and the checker."""

import random
import time
from collections import Counter

from tests.chaos import checker, workload
from tests.chaos.faults import Faults
from tests.chaos.reader import Reader
from tests.support.pipeline import eventually

SECTIONS = """
[connect.config]
"producer.override.request.timeout.ms" = 1500
[tables.accounts]
[tables.items]
"""


def run(p, *, seed, messages, faults, pause, rate=2000, only=None, without=None, top="", report=print):
    """Returns the violations. `faults` are drawn in shuffled rounds of the whole menu, or of `only`."""
    rng, env = random.Random(seed), {"WITHOUT": without or ""}
    p.source("set check_function_bodies = off;" + workload.SOURCE)
    p.target(workload.TARGET)
    p.configure(SECTIONS, top=f'owner = "chaos"\n{top}', handlers=workload.HANDLERS).setup()
    chaos, plan, began = Faults(p, rng, env), [], time.monotonic()
    p.sync()
    while len(plan) < faults:
        plan += rng.sample(menu := only or chaos.menu(), len(menu))
    with Reader(p.target, checker.BOOKS, pause=0.02, through_outages=True) as reader:
        with workload.Traffic(p, rate, seed) as traffic:
            for number, name in enumerate(plan[:faults], 1):
                time.sleep(rng.uniform(0, 2 * pause))
                eventually(lambda due=messages * number // faults: traffic.messages >= due, seconds=600)
                report(f"{time.monotonic() - began:5.0f} s, {traffic.messages:>9,} messages: fault {number}, {name}")
                chaos.revive()
                assert not any("Halted" in c.log.read_text() for c in chaos.consumers), "an outage has caused a halt"
                getattr(chaos, name)()
        chaos.finish()
        p.sync()

    found = [
        f"a consumer ended by itself: {c.log.read_text()[-500:]}"
        for c in p.processes
        if c not in chaos.killed and c.poll() is not None
    ]
    found += checker.unbalanced(reader, workload.ACCOUNTS)
    found += checker.parked_wrongly(p.target, p.state)
    p.target("alter table items drop constraint poison")
    p.cli("dlq", "replay", "--all", env={"MENDED": "1"})
    p.cli("reconcile", "--repair")
    found += checker.violations(p.source, p.target, p.state, chaos.damaged)
    found += [
        f"lost in Kafka, as {c.log.name} says" for c in p.processes if "never came through Kafka" in c.log.read_text()
    ]
    sent = p.source.one(f"select (select count(*) from {p.capture}.changes) + (select count(*) from tieout.outbox)")
    counts = f"{sent:,} changes and events, {faults} faults and {reader.reads:,} reads of the replica"
    report(f"{counts} in {time.monotonic() - began:.0f} s: {len(found)} violations")
    report(", ".join(f"{name} {count}" for name, count in Counter(plan[:faults]).most_common()))
    return found
