"""Any bytes give a change or one of our errors, in little memory. Generated values are judged by PostgreSQL."""

import contextlib
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.capture.debezium.built import (
    CONNECT,
    DATA,
    TIME,
    VARIABLE,
    decoder,
    dumps,
    envelope,
    typed,
    unscaled,
    without_schemas,
)
from tests.support.registry import as_avro, running
from tieout.capture.debezium import temporal
from tieout.capture.debezium.encodings import WORDS
from tieout.handlers.avro_payloads import AvroPayloads
from tieout.kafka.schema_registry import Registry
from tieout.model.errors import BadMessage, Drift
from tieout.model.messages import StoredRecord
from tieout.pg import literals
from tieout.pg.db import Database

pytestmark = pytest.mark.slow

SAMPLE = envelope(
    {
        "amount": (typed("bytes", CONNECT + "Decimal", scale=2), unscaled(150)),
        "rate": (VARIABLE, {"scale": 1, "value": unscaled(5)}),
        "at": (typed("int64", TIME + "NanoTimestamp"), 1000),
        "zoned": (typed("string", TIME + "ZonedTimestamp"), "2024-01-01T10:00:00+02:00"),
        "flags": (typed("bytes", DATA + "Bits", length=3), "AQ=="),
        "tags": (typed("array") | {"items": typed("string")}, ["a", None]),
        "size": (typed("float", source=("FLOAT4", 8, 8)), 0.5),
    }
)
NAMES = st.from_regex("scale|value|wkb|srid|x|y|year|month|day|hour|nanos|vector|type|fields", fullmatch=True)
SCALARS = st.one_of(
    st.sampled_from([None, True, 2**31, 2**63, -(10**40), 1e308, "1e999999999", "2000000000", "AQ==", "\0", "NaN"]),
    st.sampled_from(["struct", "array", "bytes", "string", "null", "oracle", "mysql", "d", "t", "r"]),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=8),
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4), max_leaves=6
)
SPLICES = st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 3), st.binary(max_size=10)), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def in_avro():
    with running() as registry:
        yield as_avro(registry, SAMPLE), Registry(registry.url).schema


@contextlib.contextmanager
def contained():
    tracemalloc.start()
    try:
        with contextlib.suppress(BadMessage, Drift):
            yield
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def check(subject, key, value):
    record = StoredRecord("erp", key, value, offset=1)
    with contained():
        subject.describe(record)
    with contained():
        if change := subject.decode(record):
            assert change.version >= 0 and change.at.tzinfo and (change.key or change.kind == "truncate")
            assert all(type(part) is str and "\0" not in part for part in change.key)
            assert all("\0" not in (value or "") for value in (change.image or {}).values())


def spliced(data, splices):
    for place, cut, put in splices:
        start = len(data) - place % (len(data) + 1)
        data = data[:start] + put + data[start + cut :]
    return data


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def mutated(data, text):
    document = json.loads(text)
    parent, key = data.draw(st.sampled_from(list(places(document))))
    parent[key] = data.draw(VALUES)
    return dumps(document)


@settings(max_examples=400)
@given(form=st.integers(0, 2), splices=SPLICES, in_key=st.booleans())
def test_damaged_bytes(in_avro, form, splices, in_key):
    record = (SAMPLE, without_schemas(SAMPLE), in_avro[0])[form]
    key, value = record.key(), record.value()
    subject = decoder(in_avro[1])
    subject.decode(record)
    check(subject, *((spliced(key, splices), value) if in_key else (key, spliced(value, splices))))
    with contained():
        json.loads(AvroPayloads(in_avro[1]).to_json(spliced(value, splices)))


@settings(max_examples=400)
@given(data=st.data(), record=st.sampled_from([SAMPLE, without_schemas(SAMPLE)]))
def test_well_formed_json_of_the_wrong_shape(data, record):
    check(decoder(), record.key(), mutated(data, record.value()))
    check(decoder(), mutated(data, record.key()), record.value())


@settings(max_examples=200)
@given(data=st.data())
def test_avro_schemas_of_the_wrong_shape(in_avro, data):
    record, schemas = in_avro
    schema = mutated(data, schemas(int.from_bytes(record.value()[1:5]))).decode()
    check(decoder(lambda _: schema), SAMPLE.key(), record.value())
    with contained():
        json.loads(AvroPayloads(lambda _: schema).to_json(record.value()))


@settings(max_examples=60)
@given(value=VALUES)
def test_any_value_under_every_hint(value):
    record = envelope({"c": (typed("string"), value)}, schemas=False)
    for word in [*WORDS, "decimal(2)", "bits(8)", "date[]"]:
        check(decoder(types={"c": word}), record.key(), record.value())


@pytest.fixture
def db(stack):
    with Database(stack.target.dsn(), "target", "none") as opened:
        yield opened


@settings(max_examples=300)
@given(
    days=st.integers(-2_440_588, 100_000_000),
    micros=st.integers(0, 86_400 * 10**6 - 1),
    span=st.tuples(st.integers(-30, 30), st.integers(-2, 2), st.integers(-(10**12), 10**12)),
    single=st.floats(width=32),
    double=st.floats(),
    whole=st.integers(),
    scale=st.integers(0, 50),
    texts=st.lists(st.none() | st.text(' {}",\\\t\nNULl\xa0'), max_size=3),
)
def test_literals_are_those_that_postgres_prints(db, days, micros, span, single, double, whole, scale, texts):
    months, span_days, span_micros = span
    pairs = {
        f"date '1970-01-01' + {days}": temporal.date(days),
        f"(date '1970-01-01' + {days} + interval '{micros} us')::timestamptz": temporal.timestamp(10**6, "+00")(
            days * 86_400 * 10**6 + micros
        ),
        f"interval '{months} mons {span_days} days {span_micros} us'": temporal.interval(
            months, span_days, span_micros * 1000
        ),
        f"numeric '{whole}e-{scale}'": literals.decimal(scale)(unscaled(whole)),
        # Equal, and not always the same text: at a tie PostgreSQL prints more digits than it needs.
        f"real '{single}' = '{literals.real(single)}'": "true",
        f"float8 '{double}' = '{literals.double(double)}'": "true",
        f"array[{', '.join('null' if text is None else f'$${text}$$' for text in texts)}]::text[]": literals.array(
            texts
        ),
    }
    assert list(db.rows(f"select {', '.join(f'({sql})::text' for sql in pairs)}")[0]) == list(pairs.values())
