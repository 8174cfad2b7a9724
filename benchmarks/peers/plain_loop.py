"""A Kafka loop with an inbox and a transaction an event: BROKER TOPIC DSN COUNT. Prints its events a second."""

import json
import sys
import time

import psycopg
from confluent_kafka import Consumer, TopicPartition


def main(servers, topic, dsn, count):
    # An offset is stored after the database's commit, and sent in the background.
    consumer = Consumer({"bootstrap.servers": servers, "group.id": "plain", "enable.auto.offset.store": False})
    consumer.assign([TopicPartition(topic, number, 0) for number in range(4)])
    done, began = 0, None
    with psycopg.connect(dsn) as conn:
        while done < count:
            record = consumer.poll(10)
            headers = dict(record.headers())
            if headers["kind"] == b"event":
                began = began or time.perf_counter()
                claim = "insert into seen values (%s) on conflict do nothing"
                if conn.execute(claim, [headers["id"].decode()]).rowcount:
                    conn.execute(
                        "update balances set paid = paid + %s where id = %s",
                        (json.loads(record.value())["amount"], record.key().decode()),
                    )
                conn.commit()
                consumer.store_offsets(record)
                done += 1
    print(count / (time.perf_counter() - began))
    consumer.close()


main(*sys.argv[1:4], int(sys.argv[4]))
