"""Handlers that update one row an event, beside FastStream and a plain loop; and dead letters in bulk."""

import subprocess
import sys
from functools import partial

from benchmarks import measure, peers
from benchmarks.measure import Command

ACCOUNTS = 10_000
HANDLERS = """
import os
from dataclasses import dataclass

@dataclass
class Paid:
    amount: int

execute = tieout.defer if os.environ.get("DEFER") else lambda tx, *statement: tx.execute(*statement)

def one(event: tieout.Event[Paid], tx):
    if os.environ.get("POISON") and event.payload.amount % int(os.environ["POISON"]) == 0:
        raise ValueError("poison")
    execute(tx, "update balances set paid = paid + %s where id = %s", (event.payload.amount, event.key))

def many(events: list[tieout.Event[Paid]], tx):
    tx.execute(
        '''update balances set paid = paid + total
           from (select key, sum(amount) as total from unnest(%b::int[], %b::int[]) as paid (key, amount)
             group by key) as s
           where id = key''',
        ([int(event.key) for event in events], [event.payload.amount for event in events]),
    )

app.on_batch("account", "Paid")(many) if os.environ.get("BATCH") else app.on("account", "Paid")(one)
"""


def backlog(p, count, accounts, sections=""):
    p.target(
        "create table balances (id int primary key, paid bigint) with (fillfactor = 70); "
        "create table seen (event_id uuid primary key)"
    )
    p.configure(sections, top='owner = "bench"', handlers=HANDLERS).setup()
    p.source(
        f"select tieout.emit('account', (g % {accounts})::text, 'Paid', json_build_object('amount', g)) "
        f"from generate_series(1, {count}) g"
    )
    return measure.backlog(p, "events")


def reset(p, accounts):
    p.target(
        f"truncate balances, seen; insert into balances select generate_series(0, {accounts}), 0; analyze balances"
    )


def check(p, inbox, at_least):
    """Slow contenders stop early. Each balance must be the sum of its events that are in the inbox and not held."""
    assert p.target.one(f"select count(*) from {inbox}") >= at_least
    handled = p.target.one(
        f"select array(select event_id from {inbox} except select event_id from {p.state}.held)::text"
    )
    expected = """select aggregateid::int, sum((payload::json ->> 'amount')::int)
                  from tieout.outbox join unnest(%s::uuid[]) as handled (id) using (id) group by 1 order by 1"""
    assert p.target("select id, paid from balances where paid > 0 order by id") == p.source(expected, handled)


def run(bench):
    count, faststream = bench.size(200_000), peers.install(bench, "FastStream")
    with bench.pipeline() as p, measure.collector() as traced:
        topic, total = backlog(p, count, ACCOUNTS)

        def ours(label, part, env, consumers=1):
            reset(p, ACCOUNTS)
            speed, _ = measure.consume(p, topic, total // part, consumers, env=env)
            check(p, f"{p.state}.inbox", total // part - (total - count))
            return {f"{label}, events/s": speed}

        def theirs(label, python, script):
            reset(p, ACCOUNTS)
            measure.rewind(p)
            events = max(count // 40, min(count, 1000))
            command = [python, peers.HERE / script, p.env["TIEOUT_KAFKA"], topic, p.target.dsn, str(events)]
            speed = float(subprocess.check_output(command))
            check(p, "seen", events)
            return {f"{label}, events/s": speed}

        rivals = {"a plain loop": (sys.executable, "plain_loop.py")}
        if faststream:
            rivals["FastStream"] = (faststream / "python", "faststream_inbox.py")
        found = bench.interleave(
            [
                *(partial(theirs, label, *how) for label, how in rivals.items()),
                partial(ours, "tieout", 4, {}),
                partial(ours, "tieout, 2 consumers", 4, {}, 2),
                partial(ours, "deferred, 2 consumers", 2, {"DEFER": "1"}, 2),
                partial(ours, "a batch handler, 2 consumers", 1, {"BATCH": "1"}, 2),
                partial(ours, "one poison event in 1,000", 4, {"POISON": "997"}),
                partial(ours, "traced", 20, traced),
            ]
        )
    found = {label.removesuffix(", events/s"): speed for label, speed in found.items()}
    best = max(rivals, key=found.get)
    bench.figure("tracing, µs for each sampled event", (1 / found["traced"] - 1 / found["tieout"]) * 1e6)
    bench.versus("Handler, tx.execute", best, found["tieout, 2 consumers"] / found[best], at_least=6)
    bench.versus("Handler, tieout.defer", best, found["deferred, 2 consumers"] / found[best], at_least=6)
    bench.versus("Batch handler", best, found["a batch handler, 2 consumers"] / found[best], at_least=40)
    bench.target("share kept with poison", found["one poison event in 1,000"] / found["tieout"], at_least=0.5)


def dead_letters(bench):
    count = bench.size(100_000)
    with bench.pipeline() as p:
        events = backlog(p, count, count, "[dead_letters]\nattempts = 1\nflood = 10000000")
        reset(p, count)
        bench.figure("parked, events/s", measure.consume(p, *events, env={"POISON": "1"})[0])
        assert len(p.held()) == count
        bench.target("dlq list, s", Command(p, "dlq", "list").wait(1).seconds, at_most=1)
        bench.target("dlq replay --all, s", Command(p, "dlq", "replay", "--all").wait().seconds, at_most=60)
        assert not p.held()
        check(p, f"{p.state}.inbox", count)
