"""TLS, SASL and passwords, passed through to the real services."""

import contextlib
import shutil
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.pipeline import eventually
from tieout.kafka.cluster import Cluster
from tieout.kafka.publish import Publisher
from tieout.model.messages import StoredRecord
from tieout.stack.kafka import Broker
from tieout.stack.local import free_port


@pytest.fixture
def certificate(tmp_path):
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1 -keyout key.pem "
        "-out cert.pem"
    )
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "cert.pem", tmp_path / "key.pem"


def test_kafka_with_sasl_over_tls(p, tmp_path, certificate):
    port, inner, controller = free_port(), free_port(), free_port()
    (tmp_path / "both.pem").write_text("".join(path.read_text() for path in certificate))
    broker = Broker(tmp_path, "c2VjdXJlLWNsdXN0ZXItMQ", inner, controller, 1, 1)
    broker.settings |= {
        "listeners": f"{broker.settings['listeners']},SASL_SSL://127.0.0.1:{port}",
        "advertised.listeners": f"{broker.settings['advertised.listeners']},SASL_SSL://127.0.0.1:{port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": tmp_path / "both.pem",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            'org.apache.kafka.common.security.plain.PlainLoginModule required user_us="open-sesame";'
        ),
    }
    kafka = f"""[kafka]
        "bootstrap.servers" = "127.0.0.1:{port}"
        "security.protocol" = "SASL_SSL"
        "ssl.ca.location" = "{certificate[0]}"
        "sasl.mechanism" = "PLAIN"
        "sasl.username" = "us"
        "sasl.password" = "${{PASSWORD}}"
        [reconcile]
        settle = "1ms"
    """
    p.env["PASSWORD"] = "open-sesame"
    p.configure(top='outbox_topics = ["outbox.event.a"]', stream=kafka, source=False)
    with contextlib.ExitStack() as stack:
        stack.callback(broker.kill)
        broker.start()
        Cluster(p.config).create("outbox.event.a", 1)
        Publisher(p.config).publish([StoredRecord("outbox.event.a", b"k", b"{}", [("id", str(uuid.uuid4()).encode())])])
        p.drain()
        assert p.status().unhandled == {"a ": 1}
        said = p.drain(status=1, env={"PASSWORD": "shut-sesame"})
    assert "Authentication failed" in said
    assert "sesame" not in said


@pytest.mark.disruptive
def test_postgresql_with_tls_and_connect_behind_a_password(p, certificate):
    connect = p.env["TIEOUT_CONNECT_URL"]

    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = httpx.Response(401)
            if self.headers["Authorization"] == "Basic dXM6b3Blbi1zZXNhbWU=":  # us:open-sesame
                answer = httpx.request(
                    self.command,
                    connect + self.path,
                    content=body,
                    headers={"Content-Type": "application/json"},
                    verify=False,
                    timeout=60,
                )
            self.send_response(answer.status_code)
            self.end_headers()
            self.wfile.write(answer.content)

        do_PUT = do_POST = do_DELETE = do_GET

    server = p.stack.source
    for path, name in zip(certificate, ("server.crt", "server.key"), strict=True):
        server._hand_over(shutil.copy(path, server.data / name))
    p.source("create table t (id int primary key); insert into t values (1)")
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as gate, contextlib.ExitStack() as stack:
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        stack.callback(gate.shutdown)
        stack.callback(p.source, "select pg_reload_conf()")
        stack.callback(p.source, "alter system reset ssl")
        p.source("alter system set ssl = on")
        eventually(lambda: p.source("select pg_reload_conf(), current_setting('ssl')"), [(True, "on")])
        env = {"TIEOUT_SOURCE_DSN": f"{p.source.dsn}?sslmode=verify-full&sslrootcert={certificate[0]}"}
        p.configure("[tables.t]")
        assert "refuses us" in p.cli(
            "setup", status=2, env=env | {"TIEOUT_CONNECT_URL": f"http://127.0.0.1:{gate.server_port}"}
        )
        env["TIEOUT_CONNECT_URL"] = f"http://us:open-sesame@127.0.0.1:{gate.server_port}"
        p.cli("setup", env=env)
        p.source("insert into t values (2)")
        p.drain(env=env)
        p.assert_agrees("t")
        assert p.connect.settings()["database.sslmode"] == "verify-full"
        assert p.source(
            "select ssl from pg_stat_ssl join pg_replication_slots on pid = active_pid "
            "where database = current_database()"
        ) == [(True,)]
