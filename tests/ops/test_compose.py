"""The compose files as the real Compose reads them, and as much of their settings as can run without an engine."""

import json
import re
import secrets
import tomllib
from pathlib import Path

import httpx
import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.ops.tools import COMPOSE, OBSERVABILITY, ROOT, read_yaml, run, services
from tieout.stack import jaeger, jars, postgres, system
from tieout.stack.kafka import WORKER_SETTINGS, Broker, Worker
from tieout.stack.local import free_port

THREE = "three-brokers.yaml"
OURS = ("setup", "traffic", "consumer", "console")
both = pytest.mark.parametrize("overrides", [(), (THREE,)], ids=["one broker", "three brokers"])


def properties(path):
    return dict(line.split("=", 1) for line in path.read_text().splitlines() if line and not line.startswith("#"))


def bases(dockerfile):
    return re.findall(r"^(?:FROM |ARG BASE=)([^$\s]+)", dockerfile.read_text(), re.MULTILINE)


def brokers(found):
    return {name: service["environment"] for name, service in found.items() if name.startswith("kafka")}


@both
def test_every_service_is_pinned_checked_and_on_loopback(overrides):
    found = services(*overrides)
    assert found.keys() - {"kafka2", "kafka3"} == {
        *("source", "target", "kafka", "connect", *OURS, "jaeger", "prometheus", "alertmanager", "grafana")
    }
    for name, service in found.items():
        build = service.get("build")
        images = bases(Path(build["context"], build["dockerfile"])) if build else [service["image"]]
        assert images
        assert all(re.search(r":v?\d+\.\d+", image) for image in images), name
        assert name in ("setup", "traffic") or service["healthcheck"]["test"]
        volumes = service.get("volumes", [])
        for volume in volumes:
            assert volume["type"] == "volume" or (Path(volume["source"]).exists() and volume["read_only"]), name
        keeps_data = name not in (*OURS, "connect", "jaeger")
        assert [volume["source"] for volume in volumes if volume["type"] == "volume"] == [name] * keeps_data
    ports = [port for service in found.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)


def test_consumers_wait_for_one_set_up_and_can_scale():
    found = services()
    assert found["setup"]["restart"] == "no"
    assert found["consumer"]["depends_on"]["setup"]["condition"] == "service_completed_successfully"
    assert not found["consumer"].keys() & {"ports", "container_name", "hostname"}
    (discovery,) = read_yaml(OBSERVABILITY / "prometheus/prometheus.yaml")["scrape_configs"][0]["dns_sd_configs"]
    assert discovery["names"] == ["consumer"]
    assert f'"0.0.0.0:{discovery["port"]}"' in (COMPOSE / "Dockerfile").read_text()


def test_a_password_reaches_both_its_server_and_its_clients():
    found = services(env={"SOURCE_PASSWORD": "s @/:1", "TARGET_PASSWORD": "t @/:2", "CONNECTOR_PASSWORD": "c"})
    for side, password in (("source", "s @/:1"), ("target", "t @/:2")):
        server = found[side]["environment"]
        login = conninfo_to_dict(found["consumer"]["environment"][f"TIEOUT_{side.upper()}_DSN"])
        assert (login["host"], login["dbname"]) == (side, server["POSTGRES_DB"])
        assert login["password"] == server["POSTGRES_PASSWORD"] == password
    knowing = {name for name, s in found.items() if s.get("environment", {}).get("TIEOUT_CONNECTOR_PASSWORD") == "c"}
    assert knowing == {"source", "target", "connect"}


def test_three_brokers_replicate_everything_and_every_client_knows_them():
    found = services(THREE)
    nodes = brokers(found)
    voters = ",".join(f"{env['KAFKA_NODE_ID']}@{name}:9093" for name, env in nodes.items())
    assert sorted(env["KAFKA_NODE_ID"] for env in nodes.values()) == ["1", "2", "3"]
    for name, env in nodes.items():
        assert {value for key, value in env.items() if key.endswith("REPLICATION_FACTOR")} == {"3"}
        assert env["KAFKA_MIN_INSYNC_REPLICAS"] == "2"
        assert env["KAFKA_CONTROLLER_QUORUM_VOTERS"] == voters
        published = found[name]["ports"][0]["published"]
        assert env["KAFKA_ADVERTISED_LISTENERS"] == f"INTERNAL://{name}:9092,HOST://127.0.0.1:{published}"
    for client in ("connect", "setup", "consumer", "console"):
        assert found[client]["environment"]["TIEOUT_KAFKA"] == "kafka:9092,kafka2:9092,kafka3:9092"
    assert nodes.keys() <= found["connect"]["depends_on"].keys()


@both
def test_kafka_accepts_each_brokers_variables(overrides, tmp_path):
    """The step with which Apache's image turns variables into settings, checks them and formats its storage."""
    for name, env in brokers(services(*overrides)).items():
        folder = tmp_path / name
        folder.mkdir()
        (folder / "server.properties").touch()
        for logging in ("log4j2.yaml", "tools-log4j2.yaml"):
            (folder / logging).write_text("Configuration: {Loggers: {Root: {level: INFO}, Logger: []}}")
        (final := folder / "final").mkdir()
        run(
            *(system.java(), "-cp", f"{jars.kafka()}/*", "kafka.docker.KafkaDockerWrapper", "setup"),
            *("--default-configs-dir", folder, "--mounted-configs-dir", folder / "none", "--final-configs-dir", final),
            env=env | {"KAFKA_LOG_DIRS": str(folder / "data")},
        )
        assert properties(folder / "data/meta.properties")["node.id"] == env["KAFKA_NODE_ID"]


def test_versions_and_settings_agree_with_the_local_stack(tmp_path):
    found = services()
    assert found["kafka"]["image"] == bases(COMPOSE / "connect/Dockerfile")[-1] == f"apache/kafka:{jars.KAFKA_VERSION}"
    assert f"<version>{jars.DEBEZIUM_VERSION}</version>" in (COMPOSE / "connect/pom.xml").read_text()
    assert found["jaeger"]["image"] == f"jaegertracing/jaeger:{jaeger.VERSION}"
    assert f"$cache/{jaeger.built().relative_to(system.cache_dir())}\n" in (ROOT / "scripts/ops-jaeger").read_text()
    assert found["source"]["image"] == found["target"]["image"]
    assert found["source"]["image"].startswith(f"postgres:{system._OLDEST_POSTGRES}.")

    source = dict(option.removeprefix("--").split("=") for option in found["source"]["command"][1:])
    assert source.items() <= postgres._SETTINGS.items()
    assert source["wal_level"] == "logical"
    assert found["target"]["command"] == found["source"]["command"]

    broker = Broker(tmp_path, "", 0, 0, 1, 1).settings
    for name in broker.keys() - {"listeners", "advertised.listeners", "controller.quorum.voters", "log.dirs"}:
        if not name.startswith("broker."):  # the local stack notices a dead broker sooner, for its tests
            assert found["kafka"]["environment"][f"KAFKA_{name.upper().replace('.', '_')}"] == str(broker[name])

    worker = properties(COMPOSE / "connect/worker.properties")
    assert WORKER_SETTINGS.items() <= worker.items()
    assert worker.keys() - Worker(tmp_path, 0, []).settings.keys() == {"plugin.path", "rest.advertised.host.name"}
    logging = "log4j2.properties"
    assert (COMPOSE / "connect" / logging).read_text() == (ROOT / "consumers/tieout/stack" / logging).read_text()

    ours = tomllib.loads((COMPOSE / "tieout.toml").read_text())
    del ours["connect"]["config"], ours["connect"]["back"]
    assert ours == tomllib.loads((ROOT / "consumers/erp/tieout.toml").read_text())


@pytest.fixture
def compose_worker(p, tmp_path, monkeypatch):
    """A worker with compose's settings, and the role that compose makes, beside the stack's own."""
    password = secrets.token_hex(8) + "'"
    monkeypatch.setenv("TIEOUT_KAFKA", p.env["TIEOUT_KAFKA"])
    monkeypatch.setenv("TIEOUT_CONNECTOR_PASSWORD", password)
    role = (COMPOSE / "debezium-role.sql").read_text().replace("role debezium", f"role {p.name}")
    for db in (p.source, p.target):
        run(system.postgres_bin() / "psql", "-v", "ON_ERROR_STOP=1", db.dsn, input=role)
    worker = Worker(tmp_path, free_port(), [])
    topics = {f"{store}.storage.topic": f"{p.name}-{store}" for store in ("config", "offset", "status")}
    own = {"listeners": worker.url, "rest.advertised.host.name": "127.0.0.1", "group.id": f"{p.name}-connect"}
    worker.settings = properties(COMPOSE / "connect/worker.properties") | topics | own
    p.topics += topics.values()
    shared, p.env["TIEOUT_CONNECT_URL"] = p.env["TIEOUT_CONNECT_URL"], worker.url
    try:
        worker.start()
        yield worker, password
    finally:
        worker.kill()
        p.env["TIEOUT_CONNECT_URL"] = shared
        for db in (p.source, p.target):
            db(f"drop owned by {p.name}; drop role {p.name}")


def test_the_example_streams_through_composes_worker_which_alone_knows_its_password(p, compose_worker):
    worker, password = compose_worker
    found = services()
    for name, db in (("source", p.source), ("target", p.target)):
        for volume in found[name]["volumes"]:
            if "initdb" in volume["target"] and "role" not in volume["target"]:
                db(Path(volume["source"]).read_text())
    for volume in found["setup"]["volumes"]:
        text = re.sub('"(erp|debezium)"', f'"{p.name}"', Path(volume["source"]).read_text())
        (p.folder / Path(volume["target"]).name).write_text(text)

    p.cli(*found["setup"]["command"], env={"TIEOUT_CONNECTOR_PASSWORD": ""})
    p.emit(("counterparty", 1, "PaymentReceived", {"document_id": 1, "amount": 10}))
    p.drain()

    p.assert_agrees("counterparties", "documents")
    assert p.target("select counterparty_id, payments from balances") == [(1, 1)]
    for db in (p.source, p.target):
        assert db("select 1 from pg_stat_replication where usename = %s", p.name)
    stored = httpx.get(f"{worker.url}/connectors/{p.connectors[0]}/config", trust_env=False).json()
    assert stored["database.password"] == "${env:TIEOUT_CONNECTOR_PASSWORD}"
    for secret in (password, conninfo_to_dict(p.source.dsn)["password"]):
        assert secret not in json.dumps(stored) + worker.log.read_text()
