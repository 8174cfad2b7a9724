"""What tracing must not cost. What it records is tested against Jaeger, in tests/ops."""

import os
import socket
import subprocess
import sys

import pytest

from tests.support.pipeline import eventually
from tests.telemetry.watched import Watched, shop

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def deaf():
    """A collector that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


def url(listener, login=""):
    return f"http://{login}127.0.0.1:{listener.getsockname()[1]}"


def python(code, **env):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)


def test_without_an_endpoint_opentelemetry_is_never_imported(p):
    shop(p).source("insert into items values (1, 'a')")
    p.source("select tieout.emit('order', '1', 'Paid', '{}', traceparent => %s)", f"00-{TRACE}-00f067aa0ba902b7-01")
    imports = p.drain(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert p.target("table paid") == [("1",)]
    assert "tieout.telemetry.traces" in imports
    assert "opentelemetry" not in imports


@pytest.mark.parametrize(
    ("env", "imported"),
    [({}, True), ({"OTEL_SDK_DISABLED": "true"}, False), ({"OTEL_TRACES_EXPORTER": "none"}, False)],
)
def test_the_standard_variables_turn_tracing_off(deaf, env, imported):
    code = "import sys; from tieout.telemetry import traces; traces.tracer('a'); print('opentelemetry' in sys.modules)"
    assert python(code, **{ENDPOINT: url(deaf)}, **env).stdout == f"{imported}\n"


@pytest.mark.parametrize("env", [{"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, {"OTEL_BSP_MAX_QUEUE_SIZE": "0"}])
def test_a_setting_that_cannot_work_is_refused(deaf, env):
    done = python("from tieout.telemetry import traces; traces.tracer('a')", **{ENDPOINT: url(deaf)}, **env)
    assert done.stderr.splitlines()[-1].startswith("tieout.model.errors.ConfigError")


def test_the_collectors_credentials_are_masked(deaf):
    code = """
from tieout.model import errors
from tieout.telemetry import traces
traces.tracer("a")
print(errors.redact("pass-word, Bearer to-ken, me"))
"""
    env = {ENDPOINT: url(deaf, "me:pass-word@"), "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20to-ken"}
    assert python(code, **env).stdout == "***, ***, me\n"


def test_a_dead_collector_delays_neither_work_nor_exit_and_logs_still_have_trace_ids(p, deaf):
    env = {ENDPOINT: url(deaf), "OTEL_EXPORTER_OTLP_TIMEOUT": "600", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    consumer = Watched(shop(p), env | {"OTEL_BSP_MAX_QUEUE_SIZE": "512"}).ready()
    for type in ("Logged", "Broken"):
        p.source("select tieout.emit('order', 'a', %s, '{}', traceparent => %s)", type, f"00-{TRACE}-{'1' * 16}-01")
    with deaf.accept()[0]:  # an export is now waiting, and would for ten minutes
        p.emit(*[("order", key, "Paid", {}) for key in range(1000)])  # six times the spans that the queue holds
        eventually(lambda: p.target.one("select count(*) from paid"), 1000, seconds=30)
        consumer.stop(seconds=10)

    lines = {line["message"].split()[0]: line for line in consumer.log()}
    assert lines["Handling"]["trace_id"] == lines["Parked"]["trace_id"] == TRACE
    assert "postgresql://postgres:***@" in lines["Handling"]["message"]
    assert len(consumer.log()) < 10, "dropped spans must not flood the log"
