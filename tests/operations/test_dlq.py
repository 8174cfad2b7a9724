"""A dead letter's life, as its owner lives it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.pipeline import eventually

HANDLERS = """
@app.on("order", "Paid")
def credit(event, tx):
    tx.execute("insert into done values (%s, %s)", [event.key, int(event.payload["amount"])])
"""


@pytest.fixture
def webhook():
    """Collects notifications, and fails the first."""
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if len(received) == 1 else 200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://127.0.0.1:{server.server_port}/s3cret-path", received
        server.shutdown()


def test_parked_told_edited_replayed_and_discarded(p, webhook):
    url, received = webhook
    p.target("create table done (key text, amount int)")
    p.configure(top=f'owner = "billing"\nnotify = ["{url}"]', handlers=HANDLERS).setup()
    p.emit(
        *(("order", key, "Paid", {"amount": f"\x1b[31m{key}"}) for key in "abc"), ("order", "a", "Paid", {"amount": 2})
    )
    p.emit(("order", "d", "Paid", {"amount": 4}))
    consumer = p.start()
    eventually(lambda: len(received) >= 2)
    assert received[1]["title"] == f"tieout {p.name} needs attention (billing)"
    assert "dead letter" in received[1]["message"]
    assert "credit: ValueError at handlers.py:6" in received[1]["message"]

    p.sync()
    listing = p.json("dlq", "list", status=1)
    assert [(cause["state"], cause["count"]) for cause in listing["causes"]] == [("dead", 3), ("waiting", 1)]
    ids = {line["key"]: line["id"] for line in listing["messages"] if line["state"] == "dead"}
    shown = p.cli("dlq", "list", status=1) + p.cli("dlq", "show", ids["a"])
    assert all(part in shown for part in ("Traceback", f"{p.name}.events[", "billing", "waiting"))
    assert "\x1b" not in shown

    assert "1 message waiting behind" in p.cli("dlq", "replay", "--key", "a", "--dry-run")
    assert "4 failed or must still wait" in p.cli("dlq", "replay", "--cause", "valueerror", status=1)
    assert "Give valid JSON" in p.cli("dlq", "edit", ids["a"], "--value", "{", status=2)
    p.cli("dlq", "edit", ids["a"], "--file", "-", input='\ufeff{"amount": 1}\r\n')
    (letter,) = p.json("dlq", "show", ids["a"])
    assert (letter["value"], letter["original"]) == ('{"amount": 1}', '{"amount": "\\u001b[31ma"}')
    p.cli("dlq", "replay", ids["a"])
    assert p.target("select * from done") == [("d", 4), ("a", 1), ("a", 2)]

    p.cli("dlq", "edit", "--all", "--set", '{"rate": 0.10}')
    assert {letter["value"][-12:] for letter in p.json("dlq", "show", "--all")} == {'"rate":0.10}'}
    assert "Which dead letters?" in p.cli("dlq", "discard", "--reason", "x", status=2)
    assert "needs a reason" in p.cli("dlq", "discard", "--all", status=2)
    assert len(received) == 2
    p.cli("dlq", "discard", "--all", "--reason", "test orders")
    trail = [(step["action"], step["reason"]) for step in p.json("dlq", "trail")]
    assert trail == [
        *[("discard", "test orders")] * 2,
        *[("edit", None)] * 2,
        ("replay", None),
        ("edit", None),
        *[("replay", None)] * 3,
    ]
    eventually(lambda: received[-1]["title"], f"tieout {p.name} is well again (billing)")
    assert "s3cret" not in consumer.log.read_text()
