"""What goes wrong with one pipeline, and leaves the services that other tests share alone."""

import httpx
from confluent_kafka import Consumer, TopicPartition

from tests.support.pipeline import STREAM, eventually

# A successor with the same id takes over at once.
ONE_CONSUMER = STREAM.replace("[connect]", '"group.instance.id" = "only"\n[connect]')


def kill(p):
    p.processes[-1].kill()
    p.processes[-1].wait()


def replace_consumer(p):
    kill(p)
    p.start()


def redeliver(p, records):
    """The consumer reads the last records again, most likely from the middle of a transaction."""
    kill(p)
    p.target(f"update {p.state}.progress set next_offset = greatest(0, next_offset - %s)", records)
    p.start()


def ends(p):
    cluster = p.cluster
    return cluster.ends(cluster.topics(p.topics[:1]).values())


def resent(p):
    """How many records of the changes topic repeat an earlier one."""
    left = {number: end for (_, number), end in ends(p).items() if end}
    consumer, values = Consumer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], "group.id": f"{p.name}-reader"}), []
    consumer.assign([TopicPartition(p.topics[0], number, 0) for number in left])

    def read_all():
        values.extend(record.value() for record in consumer.consume(100_000, 0.2))
        return len(values) >= sum(left.values())

    eventually(read_all)
    consumer.close()
    return len(values) - len(set(values))


class Bookmark:
    """Where the connector and its slot stand now. Both can be put back there, as when a crash loses their progress."""

    def __init__(self, p):
        self._p, self._slot = p, p.config.slot
        self._url = f"{p.env['TIEOUT_CONNECT_URL']}/connectors/{p.connectors[0]}/offsets"
        eventually(self._offsets)
        self._stop()
        self._saved = self._offsets()
        p.source("select pg_copy_logical_replication_slot(%s, %s)", self._slot, f"{self._slot}_copy")
        p.connect.start()

    def _offsets(self):
        return httpx.get(self._url).json()["offsets"]

    def _stop(self):
        self._p.connect.stop()
        eventually(
            lambda: self._p.source.one("select not active from pg_replication_slots where slot_name = %s", self._slot)
        )

    def go_back(self):
        """The consumer is replaced too, since it would halt if it looked just while there is no slot."""
        p, copy = self._p, f"{self._slot}_copy"
        self._stop()
        kill(p)
        p.source("select pg_drop_replication_slot(%s)", self._slot)
        p.source("select pg_copy_logical_replication_slot(%s, %s)", copy, self._slot)
        p.source("select pg_drop_replication_slot(%s)", copy)
        httpx.patch(self._url, json={"offsets": self._saved}, timeout=60).raise_for_status()
        p.start()
        p.connect.start()
