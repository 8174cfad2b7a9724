"""FastStream with an inbox table: BROKER TOPIC DSN COUNT. Prints its events a second.

It has a worker for each partition, which is the most that keeps a key's order, with asyncpg and uvloop, and no
access log or validation. The inbox makes redelivery harmless, so offsets are committed only now and then.
"""

import asyncio
import logging
import sys
import time
import uuid

import asyncpg
import uvloop
from faststream import AckPolicy
from faststream.kafka import KafkaBroker

WORKERS = 4
log = logging.getLogger()
log.setLevel(logging.ERROR)


async def main(servers, topic, dsn, count):
    broker = KafkaBroker(servers, logger=log, apply_types=False, serializer=None)
    connections = [await asyncpg.connect(dsn) for _ in range(WORKERS)]
    times, finished = [], asyncio.Event()

    @broker.subscriber(
        topic,
        group_id=f"faststream-{uuid.uuid4()}",
        auto_offset_reset="earliest",
        ack_policy=AckPolicy.MANUAL,
        max_workers=WORKERS,
        heartbeat_interval_ms=100,  # so that all workers get their share at once
    )
    async def credit(payload):
        message = broker.context.get_local("message")
        if message.headers["kind"] != "event" or finished.is_set():
            return
        record, conn = message.raw_message, connections.pop()
        async with conn.transaction():
            claim = "insert into seen values ($1) on conflict do nothing returning true"
            if await conn.fetchval(claim, message.headers["id"]):
                update = "update balances set paid = paid + $1 where id = $2"
                await conn.execute(update, payload["amount"], int(record.key))
        connections.append(conn)
        if record.offset % 500 == 499:
            await message.ack()
        times.append(time.perf_counter())
        if len(times) == count:
            finished.set()

    await broker.start()
    await asyncio.wait_for(finished.wait(), 10 + count / 100)
    warm = count // 5
    print((count - 1 - warm) / (times[count - 1] - times[warm]))
    await broker.stop()


uvloop.run(main(*sys.argv[1:4], int(sys.argv[4])))
