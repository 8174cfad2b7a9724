"""A broker that has yet to learn of a new partition refuses its first batch, and then takes the second as the first."""

import contextlib

import pytest

from tests.support import debezium
from tests.support.pipeline import KAFKA, eventually
from tieout.kafka.connect import Connect
from tieout.kafka.publish import Publisher
from tieout.model.errors import Outage

TABLES, ROWS = 6, 300


def test_a_connector_fills_the_topics_that_it_has_just_made(p):
    tables = [f"t{number}" for number in range(TABLES)]
    for table in tables:
        p.source(f"create table {table} (id int primary key); insert into {table} select generate_series(1, {ROWS})")
    name, settings = debezium.postgres_settings(p, tables)
    small_batches = {"producer.override.batch.size": "2000", "topic.creation.default.partitions": "8"}
    p.connectors.append(name)
    p.topics.append(f"__debezium-heartbeat.{name}")
    Connect(p.env["TIEOUT_CONNECT_URL"], name).put(
        debezium.template("postgres") | settings | small_batches | {"topic.prefix": name, "table.include.list": ".*"}
    )
    cluster = p.cluster

    def delivered():
        with contextlib.suppress(Outage):  # a partition that is still being made
            return sum(cluster.ends(cluster.topics(cluster.names(f"{name}.")).values()).values())

    eventually(delivered, TABLES * ROWS, 40)


@pytest.mark.parametrize("file", ["source", "postgres", "mysql", "mariadb", "sqlserver", "oracle"])
def test_no_connector_has_a_second_request_in_flight(file):
    assert debezium.template(file)["producer.override.max.in.flight.requests.per.connection"] == "1"


@pytest.mark.parametrize("name", ["max.in.flight", "max.in.flight.requests.per.connection"])
def test_nor_has_our_own_producer_whatever_the_configuration_says(p, name):
    p.configure(top='subscribe = ["other"]', stream=f'{KAFKA}"{name}" = 5\n', source=False)
    given = Publisher(p.config)._settings
    assert {value for setting, value in given.items() if setting.startswith("max.in.flight")} == {1}
