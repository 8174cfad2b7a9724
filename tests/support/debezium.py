"""Connectors as their users run them, from connectors/*.json, and the records that they write."""

import json
import secrets
from importlib import resources

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from psycopg.conninfo import conninfo_to_dict

from tests.support.pipeline import eventually
from tieout.kafka.connect import Connect
from tieout.model.messages import StoredRecord

SCHEMALESS = {"key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false"}


def template(database):
    return json.loads(resources.files("tieout_connectors").joinpath(f"{database}.json").read_text())


class Connector:
    """A running connector that the pipeline `p` removes when it closes. `topics` has each table's topic."""

    def __init__(self, p, database, name, schema, tables, settings, partitions):
        self._p = p
        self.topics = {table: f"{name}.{schema}.{table}" for table in tables}
        self.connect = Connect(p.env["TIEOUT_CONNECT_URL"], name)
        p.connectors.append(name)
        p.topics += [*self.topics.values(), f"__debezium-heartbeat.{name}", f"{name}.history"]
        for topic in self.topics.values():
            p.cluster.create(topic, partitions)
        self._partitions = partitions
        ours = {"topic.prefix": name, "table.include.list": ",".join(f"{schema}[.]{table}" for table in tables)}
        chosen = template(database) | ours | settings
        self.connect.put({key: value for key, value in chosen.items() if value is not None})
        self.connect.start()

    def records(self, table, count):
        """A table's records from the start, tombstones too, once there are at least `count`."""
        consumer = Consumer(
            {
                "bootstrap.servers": self._p.env["TIEOUT_KAFKA"],
                "group.id": "unused",
                "enable.auto.commit": False,
                "fetch.wait.max.ms": 20,
            }
        )
        consumer.assign([TopicPartition(self.topics[table], n, OFFSET_BEGINNING) for n in range(self._partitions)])
        found = []

        def enough():
            for m in consumer.consume(10_000, 0.05):
                assert not m.error(), m.error()
                found.append(StoredRecord(m.topic(), m.key(), m.value(), m.headers(), m.partition(), m.offset()))
            if len(found) < count:
                status = self.connect.status()
                assert status.state != "FAILED", status.error
            return min(len(found), count)

        try:
            eventually(enough, count)
        finally:
            consumer.close()
        return found


def postgres_settings(p, tables):
    """Publish these tables of `p.source`. Returns a name for their connector, and how it reaches them."""
    name = f"{p.name}_{secrets.token_hex(2)}"
    p.source(f"create publication {name} for table {', '.join(tables)}")
    login = conninfo_to_dict(p.source.dsn)
    ours = {f"database.{key}": login[key] for key in ("port", "user", "password", "dbname")}
    return name, ours | {"database.hostname": login["host"], "slot.name": name, "publication.name": name}


def postgres(p, tables, settings=None, *, partitions=1):
    """Stream these tables of `p.source`'s public schema. A setting of None is left to Debezium's default."""
    name, ours = postgres_settings(p, tables)
    return Connector(p, "postgres", name, "public", tables, ours | (settings or {}), partitions)


def mariadb(p, maria, tables, settings=None, *, partitions=1):
    """Stream these tables of the database that the fixture `maria` gives."""
    name = f"{p.name}_{secrets.token_hex(2)}"
    ours = {
        "database.hostname": "127.0.0.1",
        "database.port": str(maria.server.port),
        "database.user": maria.server.user,
        "database.password": maria.server.password,
        "database.server.id": str(2 + secrets.randbelow(1_000_000)),
        "database.include.list": maria.name,
        "schema.history.internal.kafka.bootstrap.servers": p.env["TIEOUT_KAFKA"],
        "schema.history.internal.kafka.topic": f"{name}.history",
    }
    return Connector(p, "mariadb", name, maria.name, tables, ours | (settings or {}), partitions)
