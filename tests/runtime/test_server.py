import socket
import threading

import httpx
import psycopg
import pytest

from tests.support.pipeline import eventually
from tests.telemetry.watched import PAYLOAD, Watched, emit_again, in_kafka, shop
from tieout import App
from tieout.kafka.publish import Publisher
from tieout.model.errors import ConfigError
from tieout.ops.status.report import Status
from tieout.runtime import server
from tieout.runtime.consumer import Consumer
from tieout.runtime.gauges import StatusCollector
from tieout.runtime.jobs import Jobs
from tieout.stack.local import free_port
from tieout.telemetry.traces import Tracer


def test_metrics_say_what_happened_and_sigterm_ends_the_server(p):
    consumer = Watched(shop(p)).ready()
    assert consumer.get("/healthz") == (200, "ok")
    assert consumer.get("/")[0] == 404
    assert consumer.values("messages_total", stream="aggregate order", outcome="applied") == [0]

    p.source("insert into items values (1, 'first')")
    eventually(lambda: p.agrees("items"))
    p.source("update items set note = %s", PAYLOAD)
    eventually(lambda: p.agrees("items"))
    Publisher(p.config).publish(in_kafka(p, "changes", 1))
    paid, *_ = p.emit(("order", 7, "Paid", {}), ("order", 8, "Broken", PAYLOAD), ("order", 8, "Paid", {}))
    emit_again(p, paid)

    for stream, outcome, count in [
        ("table items", "applied", 2),
        ("table items", "stale", 1),
        ("aggregate order", "applied", 1),
        ("aggregate order", "duplicate", 1),
        ("aggregate order", "parked", 1),
    ]:
        eventually(lambda: consumer.values("messages_total", stream=stream, outcome=outcome), [count])  # noqa: B023
    eventually(lambda: consumer.values("dead_letters") + consumer.values("held_messages"), [1, 1])
    eventually(lambda: consumer.values("lag_messages") + consumer.values("lag_seconds"), [0] * 10)
    assert consumer.values("dead_letter_age_seconds")[0] > 0
    assert consumer.values("latency_seconds_count") == consumer.values("latency_seconds_bucket", le="60.0") == [7]
    assert sum(consumer.values("partition_records_total", topic=f"{p.name}.events")) >= 4
    assert 0 < consumer.values("heartbeat_age_seconds")[0] < 60
    assert len(consumer.values("slot_wal_bytes")) == 1
    assert consumer.values("connector_task", state="RUNNING") == [1]
    assert [abs(skew) < 1 for skew in consumer.values("clock_skew_seconds")] == [True, True]
    assert consumer.get("/readyz") == (200, "ok"), "a dead letter stops only its own key"
    assert PAYLOAD not in consumer.get("/metrics")[1]
    assert "order:8" in [key for key, _ in p.status().hottest_keys[:2]]
    consumer.stop()


def test_an_outage_passes_and_a_halt_keeps_the_process_up_and_red(p):
    consumer = Watched(shop(p, top="")).ready()
    with psycopg.connect(p.stack.target.dsn(), autocommit=True) as admin:
        admin.execute(f"alter database {p.name} allow_connections false")
        p.target.disconnect()
        admin.execute("select pg_terminate_backend(pid) from pg_stat_activity where datname = %s", [p.name])
        eventually(lambda: consumer.values("reachable", service="target"), [0])
        assert (consumer.get("/healthz")[0], consumer.get("/readyz")[0]) == (200, 503)
        assert consumer.values("dead_letters") == consumer.values("halted") == [], "unknown is not zero"
        admin.execute(f"alter database {p.name} allow_connections true")
    consumer.ready()

    p.emit(("order", 1, "Broken", PAYLOAD))
    eventually(lambda: consumer.get("/readyz"), (503, "halted; see tieout status"))
    eventually(lambda: consumer.values("halted", stream="pipeline"), [1])
    assert sum(consumer.values("lag_messages", topic=f"{p.name}.events")) >= 1
    assert consumer.get("/healthz") == (200, "ok")
    assert any(line["level"] == "error" and line["message"].startswith("Halted") for line in consumer.log())
    consumer.stop()


def test_only_a_loop_that_has_started_and_stands_still_is_unhealthy(p):
    direction, stop, port = p.configure().direction, threading.Event(), free_port()
    consumer = Consumer(direction, App(), Tracer(), stop)

    def status(path):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).status_code

    with server.serving(("127.0.0.1", port), direction.config, consumer, Jobs(direction, App(), Tracer(), stop)):
        consumer.alive_at -= 600
        assert (status("/healthz"), status("/readyz")) == (200, 503)
        consumer.announced = object()
        assert status("/healthz") == 503


def test_gauges_that_are_no_longer_refreshed_show_their_age(p):
    latest = [Status("erp", None)]
    collector = StatusCollector(p.configure().config, lambda: latest[-1])

    def age():
        return next(f.samples[0].value for f in collector.collect() if f.name == "tieout_status_age_seconds")

    eventually(lambda: age() > 0.3, seconds=5)
    latest.append(Status("erp", None))
    assert age() < 0.3


def test_a_port_that_is_taken_is_a_wrong_call(p):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = p.configure().cli("run", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", status=2)
    assert "Choose another address" in said


@pytest.mark.parametrize(
    ("text", "host"), [("9464", "127.0.0.1"), (":9464", "127.0.0.1"), ("[::1]:9464", "::1"), ("a.b:9464", "a.b")]
)
def test_an_address_is_on_loopback_unless_it_says_otherwise(text, host):
    assert server.address(text) == (host, 9464)


@pytest.mark.parametrize("text", ["localhost", "localhost:", "localhost:0", "localhost:65536", "localhost:http"])
def test_an_address_needs_a_port(text):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        server.address(text)
