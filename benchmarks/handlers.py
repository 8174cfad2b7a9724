"""Handlers that update one row an event, and dead letters in bulk."""

import json
import time

from confluent_kafka import Consumer, TopicPartition

from benchmarks import measure
from benchmarks.measure import Command

ACCOUNTS = 10_000
HANDLERS = """
import os
from dataclasses import dataclass

@dataclass
class Paid:
    amount: int

def one(event: tieout.Event[Paid], tx):
    if os.environ.get("POISON") and event.payload.amount % int(os.environ["POISON"]) == 0:
        raise ValueError("poison")
    tx.execute("update balances set paid = paid + %s where id = %s", (event.payload.amount, event.key))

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
        "create table seen (id uuid primary key)"
    )
    p.configure(sections, top='owner = "bench"', handlers=HANDLERS).setup()
    p.source(
        f"select tieout.emit('account', (g % {accounts})::text, 'Paid', json_build_object('amount', g)) "
        f"from generate_series(1, {count}) g"
    )
    return measure.reach_kafka(p, f"{p.name}.events", count)


def reset(p, accounts):
    p.target(
        f"truncate balances, seen; insert into balances select generate_series(0, {accounts}), 0; analyze balances"
    )


def plain_loop(p, count):
    """The usual way: a transaction an event, with an inbox, and then the offset."""
    reset(p, ACCOUNTS)
    consumer = Consumer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], "group.id": "plain", "enable.auto.commit": False})
    consumer.assign([TopicPartition(f"{p.name}.events", number, 0) for number in range(4)])
    done, began = 0, None
    with p.target.connect() as conn:
        while done < count:
            record = consumer.poll(10)
            headers = dict(record.headers())
            if headers["kind"] == b"event":
                began = began or time.perf_counter()
                if conn.execute(
                    "insert into seen values (%s) on conflict do nothing", [headers["id"].decode()]
                ).rowcount:
                    conn.execute(
                        "update balances set paid = paid + %s where id = %s",
                        (json.loads(record.value())["amount"], record.key().decode()),
                    )
                conn.commit()
                consumer.commit(record)
                done += 1
    seconds = time.perf_counter() - began
    consumer.close()
    return {"a plain loop, events/s": count / seconds}


def handlers(bench):
    count = bench.size(60_000)
    with bench.pipeline() as p, measure.collector() as traced:
        total = backlog(p, count, ACCOUNTS)

        def ours(label, env):
            reset(p, ACCOUNTS)
            speed, _ = measure.drain(p, f"{p.name}.events", total, env=env, status=int("POISON" in env))
            assert "POISON" in env or p.target.one("select sum(paid) from balances") == count * (count + 1) // 2
            return {label: speed}

        variants = {
            "tieout": {},
            "a batch handler": {"BATCH": "1"},
            "one poison event in 1,000": {"POISON": "997"},
            "traced": traced,
        }
        found = bench.interleave(
            [lambda: plain_loop(p, count // 12), *(lambda pair=pair: ours(*pair) for pair in variants.items())]
        )
    print(f"  tracing costs {(1 / found['traced'] - 1 / found['tieout']) * 1e6:.0f} µs for each sampled event")
    bench.target("a handler, times the plain loop", found["tieout"] / found["a plain loop, events/s"], at_least=5)
    bench.target(
        "a batch handler, times the plain loop", found["a batch handler"] / found["a plain loop, events/s"], at_least=30
    )
    bench.target("share kept with poison", found["one poison event in 1,000"] / found["tieout"], at_least=0.5)


def dead_letters(bench):
    count = bench.size(100_000)
    with bench.pipeline() as p:
        total = backlog(p, count, count, "[dead_letters]\nattempts = 1\nflood = 10000000")
        reset(p, count)
        speed, _ = measure.drain(p, f"{p.name}.events", total, env={"POISON": "1"}, status=1)
        print(f"  parked {len(p.held()):,} events at {speed:,.0f}/s")
        bench.target("dlq list, s", Command(p, "dlq", "list").wait(1).seconds, at_most=1)
        bench.target("dlq replay --all, s", Command(p, "dlq", "replay", "--all").wait().seconds, at_most=60)
        assert p.target.one("select sum(paid) from balances") == count * (count + 1) // 2
