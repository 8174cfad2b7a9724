"""Traces as an operator finds them: through a real Jaeger's query API."""

import json
import re
import secrets
import shlex
import shutil
import sys
from dataclasses import dataclass

import httpx
import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import tieout
from tests.ops.tools import answers, run
from tests.support.pipeline import eventually
from tests.telemetry.watched import PAYLOAD, Watched, emit_again, in_kafka, shop
from tieout.stack import jaeger as installed
from tieout.stack.local import Stack

MORE_HANDLERS = """
@app.on("order", "Traced")
def traced(event, tx):
    from opentelemetry import trace
    trace.get_tracer("shop").start_span("price").end()

@app.on_batch("order", "Bulk")
def bulk(events, tx): ...

@app.on("order", "Away")
def away(event, tx):
    calls[event.event_id] += 1
    if calls[event.event_id] == 1:
        raise tieout.Retry(event.payload)

@app.on("order", "Mended")
def mended(event, tx):
    assert tx.execute("select from paid where key = 'mended'").rowcount
"""


@dataclass
class Span:
    id: str
    trace: str
    name: str
    service: str
    parent: str | None
    links: set[str]
    tags: dict
    start: int
    end: int


def spans_of(trace):
    return sorted(
        (
            Span(
                span["spanID"],
                span["traceID"],
                span["operationName"],
                trace["processes"][span["processID"]]["serviceName"],
                next((ref["spanID"] for ref in span["references"] if ref["refType"] == "CHILD_OF"), None),
                {ref["traceID"] for ref in span["references"] if ref["refType"] == "FOLLOWS_FROM"},
                {tag["key"]: tag["value"] for tag in span["tags"]},
                span["startTime"],
                span["startTime"] + span["duration"],
            )
            for span in trace["spans"]
        ),
        key=lambda span: span.start,
    )


class Traced:
    """A pipeline, an application that traces its own work, and what Jaeger has of both."""

    def __init__(self, p, jaeger):
        self.p, self.jaeger, self.service = shop(p, handlers=MORE_HANDLERS), jaeger, f"tieout-{p.name}"
        self.env = jaeger.env() | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        self.provider = TracerProvider(resource=Resource({"service.name": "shop"}))
        endpoint = f"{self.env['OTEL_EXPORTER_OTLP_ENDPOINT']}/v1/traces"
        self.provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(endpoint)))

    def emit(self, type, key="42", aggregate="order"):
        with (
            self.p.source.connect() as conn,
            self.provider.get_tracer("shop").start_as_current_span("checkout") as span,
        ):
            event_id = tieout.emit(conn, aggregate, key, type, {"card": PAYLOAD})
        return event_id, f"{span.get_span_context().trace_id:032x}"

    def spans(self, trace_id):
        answer = httpx.get(f"{self.jaeger.url}/api/traces/{trace_id}", trust_env=False)
        assert PAYLOAD not in answer.text
        return spans_of(answer.json()["data"][0]) if answer.is_success else []

    def settled(self, trace_id, commits=1):
        """The trace, once it has reached its last step."""
        eventually(lambda: [span.name for span in self.spans(trace_id)].count("commit offsets"), commits)
        return self.spans(trace_id)

    def find(self, tags=None, **parameters):
        traces = self.jaeger.search(self.service, tags=json.dumps(tags or {}), limit=5000, **parameters)
        assert PAYLOAD not in json.dumps(traces)
        return {trace["traceID"] for trace in traces}


@pytest.fixture
def traced(p, jaeger):
    made = Traced(p, jaeger)
    yield made
    made.provider.shutdown()


def outcomes(spans):
    fields = ("tieout.outcome", "tieout.attempt", "error.type")
    return [tuple(span.tags.get(name) for name in fields) for span in spans if "tieout.outcome" in span.tags]


def writer(flags="01"):
    trace_id = "f" + secrets.token_hex(16)[1:]
    return trace_id, f"00-{trace_id}-{secrets.token_hex(8)}-{flags}"


def write_item(p, number, traceparent):
    with p.source.connect() as conn:
        conn.execute(f"set local tieout.traceparent = '{traceparent}'")
        conn.execute("insert into items values (%s, %s)", (number, PAYLOAD))


def test_one_trace_runs_from_the_application_to_the_offsets_and_is_found_by_id_and_key(traced):
    p = traced.p
    Watched(p, traced.env).ready()
    traced.emit("Paid", key="another")
    event_id, trace_id = traced.emit("Traced")

    checkout, process, price, commit, offsets = traced.settled(trace_id)
    assert [(span.service, span.name, span.parent) for span in (checkout, process, price, commit, offsets)] == [
        ("shop", "checkout", None),
        (traced.service, f"process {p.name}.events", checkout.id),
        (traced.service, "price", process.id),
        (traced.service, "COMMIT", process.id),
        (traced.service, "commit offsets", process.id),
    ]
    assert process.end <= commit.start < commit.end <= offsets.start
    assert p.source.one("select traceparent from tieout.outbox where id = %s", event_id)[3:-3] == (
        f"{trace_id}-{checkout.id}"
    )
    assert {
        "span.kind": "consumer",
        "messaging.system": "kafka",
        "messaging.operation.type": "process",
        "messaging.destination.name": f"{p.name}.events",
        "messaging.consumer.group.name": p.name,
        "messaging.message.id": str(event_id),
        "messaging.kafka.message.key": "42",
        "tieout.event_type": "Traced",
        "tieout.outcome": "handled",
    }.items() <= process.tags.items()
    assert {"messaging.kafka.offset", "messaging.destination.partition.id"} <= process.tags.keys()
    assert (commit.tags["db.system.name"], offsets.tags["messaging.operation.type"]) == ("postgresql", "settle")
    assert not any("error" in span.tags for span in (process, commit, offsets))
    assert traced.find({"messaging.message.id": str(event_id)}) == {trace_id}
    assert traced.find({"messaging.kafka.message.key": "42"}) == {trace_id}


def test_a_batch_and_its_messages_link_to_each_other(traced):
    members = {traced.emit("Bulk")[1] for _ in range(3)}
    in_kafka(traced.p, "events", 3)
    traced.p.drain(env=traced.env)

    batches = {}
    for trace_id in members:
        (batches[trace_id],) = traced.settled(trace_id)[1].links
    assert len(set(batches.values())) < len(members)
    for batch_id in set(batches.values()):
        batch, *steps = traced.settled(batch_id)
        assert batch.links == {member for member in members if batches[member] == batch_id}
        assert batch.tags["messaging.batch.message_count"] == len(batch.links)
        assert [span.name for span in (batch, *steps)] == ["process batch", "COMMIT", "commit offsets"]


def test_a_duplicate_a_retry_an_outage_and_a_failure_each_look_like_one(traced):
    p = traced.p
    Watched(p, traced.env).ready()

    event_id, trace_id = traced.emit("Paid")
    traced.settled(trace_id)
    emit_again(p, event_id)
    assert outcomes(traced.settled(trace_id, commits=2)) == [("handled", 1, None), ("duplicate", None, None)]
    assert traced.find({"tieout.outcome": "duplicate"}) == {trace_id}

    assert outcomes(traced.settled(traced.emit("Flaky")[1])) == [("failed", 1, "ValueError"), ("handled", 2, None)]
    assert outcomes(traced.settled(traced.emit("Away")[1])) == [("failed", 1, "Retry"), ("handled", 1, None)]
    assert outcomes(traced.settled(traced.emit("Unknown", aggregate="stock")[1])) == [("unhandled", None, None)]

    _, trace_id = traced.emit("Broken")
    spans = traced.settled(trace_id)
    assert outcomes(spans) == [*[("failed", n, "ValueError") for n in (1, 2, 3)], ("parked", None, None)]
    assert [span.tags.get("error") for span in spans[1:5]] == [True] * 4
    assert p.target.one(f"select trace_id from {p.state}.held") == trace_id
    assert outcomes(traced.settled(traced.emit("Paid")[1])) == [("waiting", None, None)]


def test_a_replayed_dead_letter_goes_on_in_its_trace(traced):
    _, trace_id = traced.emit("Mended")
    traced.p.drain(status=1, env=traced.env)
    traced.p.target("insert into paid values ('mended')")
    traced.p.cli("dlq", "replay", "--all", env=traced.env)
    eventually(lambda: outcomes(traced.spans(trace_id))[3:], [("parked", None, None), ("handled", 1, None)], 10)


def test_an_event_with_no_usable_traceparent_gets_one_trace_for_all_its_attempts(traced):
    emit = "select tieout.emit('order', %s, 'Flaky', '{}', traceparent => %s)"
    events = [traced.p.source.one(emit, str(key), parent) for key, parent in enumerate([None, "not a traceparent"])]
    traced.p.drain(env=traced.env)
    for event_id in events:
        (trace_id,) = eventually(lambda: traced.find({"messaging.message.id": str(event_id)}))  # noqa: B023
        seen = outcomes(traced.settled(trace_id))
        assert (seen[0], seen[-1][0]) == (("failed", 1, "ValueError"), "handled")


def test_changes_are_traced_by_batch_and_join_a_writers_trace(traced):
    p = traced.p
    p.source("insert into items select n, %s from generate_series(1, 1000) n", PAYLOAD)
    for number in range(2000, 2040):  # writers that kept no trace must not crowd out the one that did
        write_item(p, number, writer("00")[1])
    trace_id, traceparent = writer()
    write_item(p, 3000, traceparent)
    in_kafka(p, "changes", 42)  # the first is a pack of 1,000
    p.drain(env=traced.env)

    process, *steps = traced.settled(trace_id)
    assert [span.name for span in (process, *steps)] == [f"process {p.name}.changes", "COMMIT", "commit offsets"]
    assert process.parent == traceparent.split("-")[2]
    assert (process.tags["tieout.stream"], process.tags["messaging.kafka.message.key"]) == ("table items", "3000")

    def batches():
        return [traced.spans(found)[0] for found in traced.find(operation="process batch")]

    eventually(lambda: sum(batch.tags.get("messaging.batch.message_count", 0) for batch in batches()), 42)
    assert {batch.tags["tieout.tables"] for batch in batches()} == {'["items"]'}
    assert sum(batch.tags["tieout.count.applied"] for batch in batches()) == 1041
    assert len(traced.find()) == len(batches()) + 1 < 20


def test_the_sampler_and_the_service_name_are_the_standard_ones(traced):
    traced.service = f"billing-{traced.p.name}"
    traced.p.emit(*[("order", key, "Paid", {}) for key in range(20)])
    _, kept = traced.emit("Paid")
    sampling = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}
    traced.p.drain(env=traced.env | sampling | {"OTEL_SERVICE_NAME": traced.service})
    traced.settled(kept)
    assert traced.find() == {kept}
    assert traced.p.target.one("select count(*) from paid") == 21


@pytest.fixture
def untraced_stack(stack, tmp_path):
    """The running stack, seen from a folder that has no Jaeger yet."""
    (folder := tmp_path / "stack").mkdir()
    for name in ("stack.json", *(f"{service.name}.pid" for service in stack.services)):
        shutil.copy(stack.folder / name, folder)
    view = Stack(folder)
    yield view
    view.jaeger.kill()


def tieout_command(*arguments, **options):
    return run(sys.executable, "-m", "tieout", *arguments, **options)


def exported(stack):
    return dict(
        shlex.split(line)[1].split("=", 1)
        for line in tieout_command("stack", "env", "--dir", stack.folder).splitlines()
    )


def test_the_stack_has_jaeger_only_where_it_is_installed(untraced_stack, tmp_path):
    stack, nowhere = untraced_stack, {"XDG_CACHE_HOME": str(tmp_path), "PATH": str(tmp_path)}
    assert "  jaeger " not in tieout_command("stack", "up", "--dir", stack.folder, env=nowhere)
    assert exported(stack) == stack.env()

    (tmp_path / "jaeger").symlink_to("/bin/false")
    assert "  jaeger " not in tieout_command("stack", "up", "--dir", stack.folder, env=nowhere), (
        "a broken one is left out"
    )

    (tmp_path / "jaeger").unlink()
    (tmp_path / "jaeger").symlink_to(installed.program())
    assert "  jaeger " in tieout_command("stack", "up", "--dir", stack.folder, env=nowhere)
    variables = exported(stack)
    assert variables.keys() - stack.env().keys() == {"OTEL_EXPORTER_OTLP_ENDPOINT"}
    assert {connection.laddr.ip for connection in stack.jaeger.process().net_connections()} == {"127.0.0.1"}

    stack.jaeger.kill()
    Stack(stack.folder).start_jaeger()
    assert exported(stack) == variables, "a shell's variables outlast a restart"

    for service in stack.services:  # so that `down` knows only of Jaeger
        (stack.folder / f"{service.name}.pid").unlink()
    url = stack.jaeger.url
    assert answers(f"{url}/api/services")
    tieout_command("stack", "down", "--dir", stack.folder)
    assert not answers(f"{url}/api/services")


def test_the_demo_prints_the_address_of_a_whole_trace(untraced_stack):
    said = tieout_command("demo", "--dir", untraced_stack.folder)
    trace_id = re.search(rf"{untraced_stack.jaeger.url}/(?:api/traces|trace)/(\w+)", said)[1]
    (trace,) = httpx.get(f"{untraced_stack.jaeger.url}/api/traces/{trace_id}", trust_env=False).json()["data"]
    names = {span.name for span in spans_of(trace)}
    assert names == {
        "receive payment",
        "emit counterparty",
        "process erp.changes",
        "process erp.events",
        "COMMIT",
        "commit offsets",
    }
    assert all(name in said for name in names)
