"""A consumer that serves its metrics, and the pipeline that the tests of telemetry run."""

import contextlib
import json

import httpx
from confluent_kafka import Consumer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from tests.support.pipeline import eventually
from tieout.stack.local import free_port

PAYLOAD = "4111-1111-1111-1111"  # stands for whatever must stay out of spans and metrics
OWNED = 'owner = "billing"'
HANDLERS = """
import collections, logging, os
calls = collections.Counter()

@app.on("order", "Paid")
def pay(event, tx):
    tx.execute("insert into paid values (%s)", [event.key])

@app.on("order", "Logged")
def logs(event, tx):
    logging.getLogger("shop").info("Handling in %s", os.environ["TIEOUT_TARGET_DSN"])

@app.on("order", "Flaky")
def flaky(event, tx):
    calls[event.event_id] += 1
    if calls[event.event_id] == 1:
        raise ValueError(event.payload)

@app.on("order", "Broken")
def broken(event, tx):
    raise ValueError(event.payload)
"""


def shop(p, sections="", *, top=OWNED, handlers=""):
    """One replicated table, `items`, and handlers that succeed, log, fail once and always fail."""
    p.source("create table items (id int primary key, note text)")
    p.target("create table paid (key text)")
    return p.configure(f"[tables.items]\n{sections}", top=top, handlers=HANDLERS + handlers).setup()


def emit_again(p, event_id):
    """Send an event a second time, as a restarted connector does."""
    columns = "id, aggregatetype, aggregateid, type, payload, traceparent"
    (row,) = p.source(f"delete from tieout.outbox where id = %s returning {columns}", event_id)
    p.source(f"insert into tieout.outbox ({columns}) values (%s, %s, %s, %s, %s, %s)", *row)


def in_kafka(p, topic, count):
    """The first records of one of the pipeline's topics, less markers and commits, once that many have arrived."""
    reader = Consumer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], "group.id": "unused"})
    reader.assign(
        [
            TopicPartition(f"{p.name}.{topic}", number, 0)
            for number in range(p.config.partitions_of(f"{p.name}.{topic}"))
        ]
    )
    records = []

    def read():
        unmarked = (record for record in reader.consume(count, 0.1) if ("kind", b"marker") not in record.headers())
        records.extend(record for record in unmarked if "commit" not in dict(record.headers()))
        return len(records) >= count

    with contextlib.closing(reader):
        eventually(read)
    return records[:count]


class Watched:
    def __init__(self, p, env=None):
        self.address = f"127.0.0.1:{free_port()}"
        self.process = p.start("--listen", self.address, env=env)

    def get(self, path):
        """Status and text, or None while nothing listens."""
        assert self.process.poll() is None, self.process.log.read_text()
        with contextlib.suppress(httpx.ConnectError):
            answer = httpx.get(f"http://{self.address}{path}", trust_env=False)
            return answer.status_code, answer.text.strip()
        return None

    def ready(self):
        eventually(lambda: self.get("/readyz"), (200, "ok"))
        return self

    def values(self, name, **labels):
        return [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1] + "\n")
            for sample in family.samples
            if sample.name == f"tieout_{name}" and labels.items() <= sample.labels.items()
        ]

    def log(self):
        return [json.loads(line) for line in self.process.log.read_text().splitlines()]

    def stop(self, seconds=30):
        self.process.terminate()
        assert self.process.wait(seconds) == 0
