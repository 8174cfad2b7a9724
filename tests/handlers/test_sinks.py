import json
import random
import threading
import urllib.error
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import tieout
from tests.support.pipeline import KAFKA, eventually
from tieout.handlers.sinks import is_away

HANDLERS = """
import os, httpx
client = httpx.Client(base_url=os.environ["CRM"], timeout=None)

@app.sink("crm", attempts=4, timeout="500ms")
def crm(call: tieout.Call[dict[str, int]]):
    client.post(f"/{call.key}", json=call.payload, headers={"Idempotency-Key": call.idempotency_key}).raise_for_status()

@app.on("order")
def forward(event, tx):
    crm.enqueue(tx, event.key, event.payload)
    if event.type == "Broken":
        raise ValueError
"""


@pytest.fixture
def crm():
    """It fails, hangs and loses replies. It takes each idempotency key once, and refuses negative numbers."""
    chance, closing, lock = random.Random(9), threading.Event(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            number = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["n"]
            with lock:
                fault = chance.choices([None, "busy", "hang", "lose"], [14, 2, 1, 3])[0]
                server.faults.add(fault)
                if fault != "busy" and number >= 0:
                    server.taken.setdefault(self.headers["Idempotency-Key"], (self.path[1:], number))
            if fault == "hang":
                closing.wait()
            elif fault != "lose":
                self.send_response(503 if fault else 422 if number < 0 else 204)
                self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.taken, server.faults = {}, set()
        server.numbers = lambda key: [number for other, number in list(server.taken.values()) if other == key]
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        closing.set()
        server.shutdown()


def test_a_sink_gets_each_call_in_order_through_failures_hangs_lost_replies_and_a_kill(p, crm):
    p.env["CRM"] = f"http://127.0.0.1:{crm.server_port}"
    stream = KAFKA + '"group.instance.id" = "one"'
    p.configure(top='owner = "tests"', handlers=HANDLERS, stream=stream, relay=True).setup()
    p.emit(*[("order", key, "Paid", {"n": number}) for number in range(8) for key in range(10)])
    p.emit(("order", "rolled back", "Broken", {"n": 1}), *[("order", "bad", "Paid", {"n": n}) for n in (1, -2, 3)])
    consumer = p.start()
    eventually(lambda: len(crm.taken) > 20)
    consumer.kill()
    p.start()
    eventually(lambda: [crm.numbers(str(key)) for key in range(10)], [list(range(8))] * 10)
    eventually(p.held, [("dead", "rolled back"), ("dead", "bad")])
    assert (crm.faults, crm.numbers("bad"), crm.numbers("rolled back")) == ({None, "busy", "hang", "lose"}, [1], [])
    assert "1 dead letter in sink crm: crm: HTTPStatusError" in p.problems()

    p.cli("dlq", "edit", "--stream", "crm", "--set", '{"n": 2}')
    p.cli("dlq", "replay", "--stream", "crm")
    eventually(lambda: crm.numbers("bad"), [1, 2, 3])
    eventually(lambda: p.status().activity.sinks, [])


def test_only_a_call_that_is_to_blame_counts_against_it():
    def answered(status):
        request = httpx.Request("GET", "http://crm.test")
        return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))

    unreachable = urllib.error.URLError("")
    unreachable.__context__ = ConnectionRefusedError()
    away = [answered(429), answered(503), httpx.ConnectError(""), unreachable, tieout.Retry(), TimeoutError()]
    blamed = [
        answered(422),
        answered(500),
        urllib.error.HTTPError("", 404, "", {}, None),
        KeyError(),
        FileNotFoundError(),
    ]
    assert list(map(is_away, away + blamed)) == [True] * len(away) + [False] * len(blamed)
