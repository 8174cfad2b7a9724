"""Envelopes that no database here can make: Oracle's and SQL Server's, from their manuals, and broken ones."""

import json
from datetime import UTC, datetime

import pytest

from tests.capture.debezium.built import (
    CONNECT,
    DATA,
    POSTGRES,
    TIME,
    VARIABLE,
    b64,
    decode,
    decoder,
    dumps,
    envelope,
    struct,
    typed,
    unscaled,
    without_schemas,
)
from tieout.capture.debezium import formats
from tieout.capture.debezium.envelopes import Description, Hints
from tieout.model.errors import BadMessage, ConfigError, Drift
from tieout.model.messages import StoredRecord, log_version

MARK = "__debezium_unavailable_value"
ORACLE = {"connector": "oracle", "scn": "2122185", "commit_scn": "2122190", "txSeq": 1}
SQLSERVER = {"connector": "sqlserver", "commit_lsn": "00000027:00000758:0005", "change_lsn": "00000027:00000758:0003"}
MYSQL = {"connector": "mysql", "file": "mysql-bin.000003", "pos": 154, "row": 0}
NAIVE, ZONED = "timestamp without time zone", "timestamp with time zone"
SPARSE = struct(DATA + "SparseDoubleVector", dimensions=typed("int16"), vector=typed("map"))


def edited(record, key=..., value=...):
    return StoredRecord("erp", record.key() if key is ... else key, record.value() if value is ... else value)


@pytest.mark.parametrize(
    ("source", "schema", "value", "type", "literal"),
    [
        (ORACLE, VARIABLE, {"scale": 38, "value": unscaled(-(10**38) + 1)}, "numeric", "-0." + "9" * 38),
        (ORACLE, VARIABLE, {"scale": -125, "value": unscaled(9)}, "numeric", "9" + "0" * 125),
        (ORACLE, typed("bytes", CONNECT + "Decimal", scale=-2), unscaled(0), "numeric", "0"),
        (ORACLE, typed("string", source=("NUMBER", 10, 2)), "1E+3", "numeric(10,2)", "1000"),
        (POSTGRES, VARIABLE, {"scale": 16000, "value": unscaled(-15)}, "numeric", "-15e-16000"),
        (POSTGRES, typed("string", source="NUMERIC"), "1E+100000", "numeric", "1e+100000"),
        (ORACLE, typed("float", source="BINARY_FLOAT"), 1.1, "real", "1.1"),
        (ORACLE, typed("int64", TIME + "Timestamp", "DATE"), 1522108800000, NAIVE, "2018-03-27 00:00:00"),
        (ORACLE, typed("int64", TIME + "NanoTimestamp"), -1000, NAIVE, "1969-12-31 23:59:59.999999"),
        (
            ORACLE,
            typed("string", TIME + "ZonedTimestamp"),
            "2018-12-31T23:34:56.00789-11:00",
            ZONED,
            "2019-01-01 10:34:56.00789+00",
        ),
        (ORACLE, typed("string", TIME + "Interval"), "P-3Y-6M0DT0H0M0S", "interval", "-3 years -6 mons"),
        (ORACLE, typed("string", TIME + "Interval"), "P0Y0M-1DT-2H-3M-4.56S", "interval", "-1 days -02:03:04.56"),
        (ORACLE, typed("bytes", source="BLOB"), b64(b"\0\xff"), "bytea", "\\x00ff"),
        (SQLSERVER, typed("boolean", source="bit"), True, "boolean", "t"),
        (SQLSERVER, typed("bytes", CONNECT + "Decimal", "money", scale=4), unscaled(-128), "numeric", "-0.0128"),
        (SQLSERVER, typed("string", TIME + "IsoDate"), "0001-01-01Z", "date", "0001-01-01"),
        (
            SQLSERVER,
            typed("string", TIME + "IsoTimestamp"),
            "9999-12-31T23:59:59.997Z",
            NAIVE,
            "9999-12-31 23:59:59.997",
        ),
        (SQLSERVER, typed("int64", TIME + "NanoTime"), 36_000_500_000_000, "time without time zone", "10:00:00.5"),
        (
            SQLSERVER,
            typed("string", source="uniqueidentifier"),
            "6F9619FF-8B86-D011-B42D-00C04FC964FF",
            "uuid",
            "6f9619ff-8b86-d011-b42d-00c04fc964ff",
        ),
        (MYSQL, typed("int64", source="BIGINT UNSIGNED"), -1, "numeric(20,0)", "18446744073709551615"),
        (MYSQL, typed("bytes", CONNECT + "Decimal", scale=2), 1.25, "numeric", "1.25"),
        (MYSQL, typed("array", DATA + "FloatVector"), [1.0, 0.1], "text", "[1,0.1]"),
        (MYSQL, SPARSE, {"dimensions": 9, "vector": [[7, 0.5], [1, 2.0]]}, "text", "{1:2,7:0.5}/9"),
    ],
)
def test_types_from_the_manuals(source, schema, value, type, literal):
    record = envelope({"c": (schema, value)}, source=source)
    assert decode(record).image == {"id": "1", "c": literal}
    assert decoder().describe(record) == Description((("id", "integer"), ("c", type)), ("id",))


@pytest.mark.parametrize(
    "history",
    [
        [
            ("r", {"connector": "oracle", "scn": "999"}),
            ("u", ORACLE | {"scn": "998", "commit_scn": "1000", "txSeq": 9}),  # in flight during the snapshot
            ("u", ORACLE | {"scn": "998", "commit_scn": "1000", "txSeq": 10}),
            ("d", ORACLE | {"scn": "1001", "commit_scn": str(2**63), "txSeq": 1}),
        ],
        [("u", {"connector": "oracle", "lcr_position": digits.zfill(66)}) for digits in ("09ff", "0a00")],
        [
            ("r", {"connector": "sqlserver", "commit_lsn": "00000027:00000758:0004"}),
            ("d", SQLSERVER | {"event_serial_no": 1}),
            ("u", SQLSERVER | {"commit_lsn": "0000002a:00000001:0001", "change_lsn": "00000026:00000001:0001"}),
        ],
        [("u", MYSQL | {"file": "db.1.999999", "pos": 2**32}), ("u", MYSQL | {"file": "db.1.1000000", "pos": 4})],
    ],
    ids=["logminer", "xstream", "sqlserver", "mysql"],
)
def test_positions_order_changes_whatever_their_offsets(history):
    versions = [decode(envelope(op=op, source=source, offset=99 - n)).version for n, (op, source) in enumerate(history)]
    assert versions == sorted(set(versions))


def test_offsets_order_the_rows_of_a_compressed_transaction():
    first, second = (decode(envelope(source=MYSQL | {"row": row}, offset=n)) for n, row in enumerate((5, 0)))
    assert first.version < second.version
    assert first.event_id != second.event_id


def test_a_change_has_its_source_time_and_an_offset_of_at_least_zero():
    change = decode(envelope(offset=-1))
    assert change.at == datetime(2023, 11, 14, 22, 13, 20, 123000, UTC)
    assert (change.table, change.version) == ("docs", log_version(1000, 0, 1_700_000_000_123))


def test_a_change_sent_again_keeps_its_id_and_a_snapshot_taken_again_does_not():
    assert decode(envelope()).event_id == decode(envelope(sent=2, offset=8)).event_id
    assert decode(envelope(op="r")).event_id == decode(envelope(op="r", offset=8)).event_id
    assert decode(envelope(op="r")).event_id != decode(envelope(op="r", sent=2)).event_id


@pytest.mark.parametrize("source", [ORACLE, SQLSERVER])
def test_an_unchanged_lob_is_left_out(source):
    lobs = {"clob": (typed("string"), MARK), "blob": (typed("bytes"), b64(MARK.encode())), "n": (typed("int8"), None)}
    change = decode(envelope(lobs, op="u", source=source))
    assert (change.partial, change.image) == (True, {"id": "1", "n": None})


def test_digits_below_a_microsecond_are_cut_or_kept_only_when_asked():
    record = envelope(
        {"at": (typed("string", TIME + "IsoTimestamp"), "2024-01-01T10:00:00.1000007Z")}, source=SQLSERVER
    )
    with pytest.raises(BadMessage, match=r"docs.at .* below a microsecond"):
        decode(record)
    assert decode(record, types={"at": "cut"}).image["at"] == "2024-01-01 10:00:00.1"
    assert decode(record, types={"at": "keep"}).image["at"] == "2024-01-01 10:00:00.1000007"
    assert decoder(types={"at": "keep"}).describe(record).columns[1] == ("at", "text")
    assert decode(without_schemas(record), types={"at": "timestamp_iso cut"}).image["at"] == "2024-01-01 10:00:00.1"


@pytest.mark.parametrize(
    ("schema", "value", "says"),
    [
        (typed("int64", TIME + "MicroDuration"), 1, "interval.handling.mode=string"),
        (typed("double", source="NUMERIC"), 0.1, "decimal.handling.mode"),
        (typed("int64", CONNECT + "Timestamp", ("TIMESTAMP", 29, 6)), 1, "time.precision.mode"),
        (typed("array") | {"items": typed("string")}, ["[Ljava.lang.String;@690ddd45"], "several dimensions"),
        (typed("string"), "a\0b", "NUL"),
        (VARIABLE, {"scale": 2**31, "value": "AQ=="}, "scale"),
        (VARIABLE, {"scale": 0, "value": b64(b"\1" * 9000)}, "bytes"),
        (typed("string", source="NUMERIC"), "1e999999999", "range"),
        (typed("bytes", CONNECT + "Decimal", scale=2), "12.50", "form"),
        (typed("string", TIME + "ZonedTimestamp"), "now", "ISO 8601"),
        (typed("int32", TIME + "Date"), 2**31 - 1, "calendar"),
        (typed("bytes", DATA + "Bits", length=2), b64(b"\4"), "2 bits"),
    ],
)
def test_a_lossy_or_impossible_value_is_refused(schema, value, says):
    record = envelope({"c": (schema, value)})
    with pytest.raises(BadMessage, match=f"docs.c cannot be read exactly: .*{says}"):
        decode(record)
    assert decode(record, exclude=("c",)).image == {"id": "1"}


def test_a_hint_never_overrules_a_schema():
    record = envelope({"c": (typed("bytes", CONNECT + "Decimal", scale=3), unscaled(1500))})
    assert decode(record, types={"c": "decimal(2)"}).image["c"] == "1.500"


@pytest.mark.parametrize(
    "schema", [typed("bytes", source="PAIR"), typed("string", source="BYTEA"), typed("string", "x.Y")]
)
def test_a_schema_that_leaves_a_doubt_needs_a_hint(schema):
    record = envelope({"c": (schema, "YWI=")})
    with pytest.raises(Drift, match=r"docs.c is ambiguous"):
        decode(record)
    assert decode(record, types={"c": "bytes_as_text"}).image["c"] == "ab"


def test_with_no_schema_a_decimal_halts_until_its_scale_is_given():
    record = envelope({"amount": (typed("bytes"), "1234"), "secret": (typed("string"), "x")}, schemas=False)
    hints = {"target_types": {"amount": "numeric"}, "exclude": ("secret",)}
    with pytest.raises(Drift, match=r'\[tables.docs\], for example types = { amount = "decimal\(2\)" }'):
        decode(record, **hints)
    assert decode(record, types={"amount": "decimal(2)"}, **hints).image == {"id": "1", "amount": "-26588.24"}
    assert decode(record, types={"amount": "decimal_text"}, **hints).image["amount"] == "1234"
    described = decoder(types={"amount": "decimal(2)"}, **hints).describe(record)
    assert described == Description((("id", None), ("amount", "numeric")), ("id",))


def test_with_no_schema_a_number_keeps_every_digit():
    record = envelope({"n": (typed("double"), 0.5)}, schemas=False)
    long = "12345678901234567890.123456789012345678900"
    assert decode(edited(record, value=record.value().replace(b"0.5", long.encode()))).image["n"] == long


def test_an_unknown_hint_is_a_configuration_error():
    with pytest.raises(ConfigError, match=r"\[tables.docs\], at: .*Did you mean 'timestamp_ms'"):
        Hints("docs", types={"at": "timestamps_ms"})


@pytest.mark.parametrize(
    "value",
    [
        None,
        b"null",
        b'{"schema":null,"payload":null}',
        b'{"ts_ms":1}',
        dumps(
            {"schema": struct("io.debezium.connector.common.Heartbeat", ts_ms=typed("int64")), "payload": {"ts_ms": 1}}
        ),
        envelope(op="m").value(),
    ],
    ids=range(6),
)
def test_some_records_carry_no_change(value):
    record = edited(envelope(), value=value)
    assert (decode(record), decoder().describe(record)) == (None, None)


@pytest.mark.parametrize(
    ("record", "error", "says"),
    [
        (edited(envelope(), value=b'{"id":1,"ts_ms":1}'), BadMessage, "ExtractNewRecordState"),
        (edited(envelope(), value=b"{}"), BadMessage, "no `op`"),
        (edited(envelope(), value=b""), BadMessage, "Not a Debezium change"),
        (edited(envelope(), value=b'{"before":' + b"[" * 500_000), BadMessage, "Not a Debezium change"),
        (edited(envelope(), value=b"\0\0\0\0\1\0"), Drift, r"\[registry\]"),
        (edited(envelope(), key=None), Drift, "message.key.columns"),
        (edited(envelope(), key=b"Struct{id=1}"), BadMessage, "key.converter"),
        (edited(envelope(), key=b'{"no":1}'), Drift, r"the key \(no\), not \(id\)"),
        (edited(envelope(), key=b'{"id":null}'), BadMessage, "NULL"),
        (envelope(op="x"), BadMessage, "`op`"),
        (envelope(source={"connector": "db2"}), BadMessage, "connector is not one of"),
        (envelope(source={"connector": "postgresql"}), BadMessage, "no position"),
        (envelope(source=SQLSERVER | {"commit_lsn": "-1"}), BadMessage, "out of range"),
    ],
)
def test_what_is_not_a_change_says_why(record, error, says):
    with pytest.raises(error, match=says):
        decode(record, key=("id",))


def test_a_record_that_an_editor_has_laid_out_again_is_the_same_change():
    record, shared = envelope({"payload": (typed("string"), '","payload":')}), decoder()
    change, message = shared.decode(record), json.loads(record.value())
    for value in (
        json.dumps(message, indent=2, sort_keys=True).encode(),
        record.value() + b"\n",
        dumps(message | {"note": {}}),
    ):
        assert shared.decode(StoredRecord("erp", record.key(), value, offset=7)) == change


def test_each_schema_is_parsed_once_however_they_alternate(monkeypatch):
    parsed, parse = [], formats._schema
    monkeypatch.setattr(formats, "_schema", lambda text: parsed.append(text) or parse(text))
    shared = decoder()
    for scale in [*range(1, 9)] * 3:
        record = envelope({"c": (typed("bytes", CONNECT + "Decimal", scale=scale), unscaled(1))})
        assert shared.decode(record).image["c"] == f"0.{1:0{scale}}"
    assert len(parsed) == 8 + 1  # and the key's
