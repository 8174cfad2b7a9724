"""Avro payloads and the registry client, against Confluent's own serializer."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import msgspec
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import SerializationContext

from tests.capture.debezium.built import decode, decoder, envelope
from tests.support.registry import as_avro
from tieout.handlers.avro_payloads import AvroPayloads
from tieout.kafka import avro
from tieout.kafka.schema_registry import Registry
from tieout.model.errors import BadMessage, ConfigError, Drift, Outage, TieoutError, redact


def record(name, **fields):
    listed = [
        {"name": field, **(type if "default" in type and "symbols" not in type else {"type": type})}
        for field, type in fields.items()
    ]
    return {"type": "record", "name": name, "namespace": "erp", "fields": listed}


def status(*symbols):
    return {"type": "enum", "name": "Status", "symbols": list(symbols), "default": symbols[0]}


FIELDS = {
    "amount": {"type": "bytes", "logicalType": "decimal", "precision": 40, "scale": 2},
    "day": {"type": "int", "logicalType": "date"},
    "at": {"type": "long", "logicalType": "timestamp-micros"},
    "ref": {"type": "string", "logicalType": "uuid"},
    "scan": ["null", "bytes"],
    "status": status("open", "paid"),
}
PAID = record("Paid", **FIELDS)


class Paid(msgspec.Struct):
    amount: Decimal
    day: date
    at: datetime
    ref: UUID
    scan: bytes | None
    status: str


VALUE = Paid(
    Decimal("-" + "9" * 37 + ".10"),
    date(2024, 2, 29),
    datetime(2024, 1, 1, 0, 0, 0, 1, UTC),
    UUID(int=7),
    b"\xff",
    "paid",
)
DATUM = msgspec.structs.asdict(VALUE)


@pytest.fixture
def payloads(registry):
    return AvroPayloads(Registry(registry.url).schema)


@pytest.mark.parametrize("headers", [None, []], ids=["id in the value", "id in a header"])
def test_a_payload_reaches_its_type_exactly(registry, payloads, headers):
    value = registry.serialize("events", PAID, DATUM, headers=headers)
    text = payloads.to_json(value, headers=headers)
    assert msgspec.json.decode(text, type=Paid) == VALUE
    assert f'"amount":{VALUE.amount},'.encode() in text


def test_what_we_write_confluent_reads(registry):
    value = avro.encode(Registry(registry.url).register("events/Paid", PAID), PAID, DATUM)
    reader = AvroDeserializer(registry.client(), conf={"subject.name.strategy.type": "TOPIC"})
    assert reader(value, SerializationContext("events", "value")) == DATUM
    for wrong in (DATUM | {"amount": Decimal("0.001")}, DATUM | {"typo": 1}, {}):
        with pytest.raises(TieoutError, match="does not fit"):
            avro.encode(1, PAID, wrong)


def test_added_fields_pass_and_an_unknown_symbol_is_drift(registry, payloads):
    newer = record("Paid", **FIELDS | {"status": status("open", "paid", "void"), "extra": "string"})
    reader = record("Paid", **FIELDS, note={"type": "string", "default": "none"})
    known = json.loads(payloads.to_json(registry.serialize("events", newer, DATUM | {"extra": "x"}), reader))
    assert (known["note"], known["status"], "extra" in known) == ("none", "paid", False)
    with pytest.raises(Drift, match="void"):
        payloads.to_json(registry.serialize("events", newer, DATUM | {"extra": "x", "status": "void"}), reader)
    with pytest.raises(ConfigError, match="handler's schema"):
        payloads.to_json(registry.serialize("events", PAID, DATUM), record("Paid", a="Missing"))


def test_references_are_resolved(registry, payloads):
    client = registry.client()
    client.register_schema("status", Schema(json.dumps(status("open", "paid") | {"namespace": "erp"}), "AVRO"))
    line = Schema(json.dumps(record("Line", status="Status")), "AVRO", [SchemaReference("erp.Status", "status", 1)])
    client.register_schema("line", line)
    order = record("Order", first="erp.Line", rest={"type": "array", "items": "Line"})
    id = client.register_schema("order", Schema(json.dumps(order), "AVRO", [SchemaReference("erp.Line", "line", 1)]))
    text = payloads.to_json(b"\0" + id.to_bytes(4) + b"\2\2\0\0")
    assert json.loads(text) == {"first": {"status": "paid"}, "rest": [{"status": "open"}]}


def doubling(levels):
    schema = record("R0", a="null")
    for level in range(1, levels):
        schema = record(f"R{level}", a=schema, b=f"R{level - 1}")
    return schema


HUGE = b"\xfe" + b"\xff" * 7 + b"\x7f"  # 2**62 - 1


@pytest.mark.parametrize(
    ("schema", "body", "says"),
    [
        ({"type": "array", "items": "null"}, HUGE, "next to no bytes"),
        ({"type": "array", "items": record("Empty")}, HUGE, "next to no bytes"),
        ({"type": "map", "values": doubling(10)}, HUGE, "next to no bytes"),
        ({"type": "array", "items": {"type": "fixed", "name": "F", "size": 0}}, HUGE, "next to no bytes"),
        ({"type": "array", "items": "boolean"}, HUGE, "do not fit"),
        ({"type": "array", "items": "double"}, HUGE, "do not fit"),
        ({"type": "array", "items": ["null", "int"]}, HUGE, "do not fit"),
        ({"type": "map", "values": "null"}, HUGE, "do not fit"),
        ("bytes", HUGE, "do not fit"),
        (record("Chain", next=["null", "Chain"]), b"\2" * 500_000, "contains itself"),
        (doubling(40), b"", "too large"),
        (FIELDS["amount"] | {"scale": 10**9}, b"\2\1", "do not fit"),
        (FIELDS["amount"], b"\x80\x80\x40" + b"\1" * 2**19, "do not fit"),
        ("int", b"\2\2", "past the end"),
        ("double", b"\xff" * 8, "NaN"),
    ],
    ids=range(15),
)
def test_no_schema_and_no_bytes_run_away(schema, body, says):
    with pytest.raises(BadMessage, match=says):
        AvroPayloads(lambda _: json.dumps(schema)).to_json(b"\0\0\0\0\1" + body)


def test_an_outage_of_the_registry_is_an_outage_and_what_is_cached_still_works(registry):
    message = as_avro(registry, envelope())
    warm, cold = (decoder(Registry(registry.url).schema) for _ in range(2))
    warm.decode(message)
    for registry.failing in (500, 503, 401, 403, 404, 429):
        with pytest.raises(Outage):
            cold.decode(message)
    registry.failing = None
    registry.stop()
    with pytest.raises(Outage, match="does not answer at"):
        cold.decode(message)
    assert warm.decode(message) == decode(envelope())
    registry.start()
    assert cold.decode(message) == decode(envelope())


def test_the_client_asks_once_and_tells_bad_data_from_bad_credentials(registry):
    client = Registry(registry.url)
    for _ in range(2):
        assert json.loads(client.schema(client.register("paid", PAID))) == PAID
    assert len(registry.requests) == 2
    with pytest.raises(BadMessage, match="has no schema 99"):
        client.schema(99)
    with pytest.raises(BadMessage, match="PROTOBUF"):
        client.schema(registry.client().register_schema("other", Schema('syntax = "proto3";', "PROTOBUF")))
    with pytest.raises(ConfigError, match="Invalid schema"):
        client.register("paid", "{")
    with pytest.raises(Outage, match="user:password@") as refused:
        Registry(registry.url.replace("s3cret", "wrong")).schema(1)
    assert "wrong" not in refused.value.args[0]
    assert "s3cret" not in redact(registry.url + registry.password)
    with pytest.raises(ConfigError, match="must look like"):
        Registry("localhost:8081")
