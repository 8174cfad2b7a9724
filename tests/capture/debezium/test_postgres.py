"""Real Debezium against PostgreSQL, which also judges what was decoded."""

import json

import pytest

from tests.capture.debezium.built import decoder
from tests.support import debezium
from tests.support import debezium_types as every
from tests.support.registry import as_avro
from tieout.capture.debezium.postgres import hinted_types, unsupported
from tieout.kafka.schema_registry import Registry
from tieout.model.errors import BadMessage, Drift
from tieout.model.messages import split_log_version
from tieout.pg import catalog
from tieout.pg.db import Database

PROPAGATE = "column.propagate.source.type"


def columns_of(p, table):
    with Database(p.source.dsn, "source", "none") as db:
        return catalog.require(db, table).shape.columns


def printed(p, table):
    """Each row, as its columns' output functions print it."""
    with Database(p.source.dsn, "source", "none") as db:
        return [
            json.loads(row) for row in db.column(f"select hstore_to_json(hstore(t))::text from {table} t order by id")
        ]


def test_every_type_is_decoded_as_postgres_prints_it(p, registry):
    p.source(every.POSTGRES_TYPES)
    every.create(p.source, every.POSTGRES)
    count = every.fill_postgres(p.source, 1)
    connector = debezium.postgres(p, ["every_type"])
    bare = debezium.postgres(p, ["every_type"], debezium.SCHEMALESS)
    connector.records("every_type", count), bare.records("every_type", count)
    every.fill_postgres(p.source, 101)
    records = connector.records("every_type", 2 * count)

    columns = columns_of(p, "every_type")
    types = hinted_types(columns)
    expected = printed(p, "every_type")
    for row in expected:
        row["c_money"] = row["c_money"] and row["c_money"].replace("$", "").replace(",", "")
    changes = list(map(decoder(types=types).decode, records))
    assert [change.image for change in changes] == expected
    assert [change.snapshot for change in changes] == [True] * count + [False] * count
    assert [c.name for c in columns if c.category != "A" and unsupported(c)] == []

    in_avro = decoder(Registry(registry.url).schema, types=types)
    for in_headers in (False, True):
        assert [in_avro.decode(as_avro(registry, r, in_headers=in_headers)) for r in records] == changes

    description = decoder(types=types).describe(records[0])
    assert description.key == ("id",)
    vaguer = set(in_avro.describe(as_avro(registry, records[0])).columns) - set(description.columns)
    assert vaguer == {("c_lseg", "text"), ("c_box", "text")}
    p.source(f"create table copy ({', '.join(f'{name} {type}' for name, type in description.columns)})")
    for change in changes:
        p.source(f"insert into copy values ({', '.join(['%s'] * len(columns))})", *change.image.values())
    assert printed(p, "copy") == expected

    # With no schemas, each column either is right or halts, and the words in `hints` make all of them right.
    hints = types | {"c_numeric_5__2_": "decimal_text"} | SCHEMALESS_HINTS
    targets = {column.name: column.base for column in columns}
    records = bare.records("every_type", 2 * count)
    images = [decoder(types=hints, target_types=targets).decode(record).image for record in records]
    for image, row in zip(images, expected, strict=True):
        assert (image.pop("c_numeric_5__2_") or "").partition(".")[0] == (row.pop("c_numeric_5__2_") or "")
        assert image == row
    for name in SCHEMALESS_HINTS:
        lacking = decoder(types={key: word for key, word in hints.items() if key != name}, target_types=targets)
        with pytest.raises(Drift, match=f"docs.{name} is ambiguous"):
            list(map(lacking.decode, records))


SCHEMALESS_HINTS = {
    "c_bytea": "bytes",
    "c_date": "date",
    "c_day": "date",
    "c_time": "time_us",
    "c_time_3_": "time_ms",
    "c_timestamp": "timestamp_us",
    "c_timestamp_3_": "timestamp_ms",
    "c_bit_10_": "bits(10)",
    "c_point": "point",
    "c_line": "line",
    "c_circle": "circle",
    "c_lseg": "geometry",
    "c_box": "geometry",
    "c_bytea_array": "bytes[]",
    "c_date_array": "date[]",
    "c_time_array": "time_us[]",
    "c_timestamp_array": "timestamp_us[]",
}


@pytest.mark.parametrize(
    ("settings", "types"),
    [
        (
            {"time.precision.mode": "structured", "hstore.handling.mode": "map"},
            {t: every.POSTGRES[t] for t in ("date", "timestamp", "timestamptz", "interval", "hstore")}
            | {"time": ["23:59:59.999999"], "timetz": ["12:00:00.5+02", "24:00-05:30"]},
        ),
        (
            {"time.precision.mode": "isostring", "decimal.handling.mode": "precise", PROPAGATE: None},
            {
                "date": ["2024-02-29", "0044-03-15 BC"],
                "time": ["00:00", "23:59:59.999999"],
                "timestamp": ["1969-12-31 23:59:59.5", "12345-01-01"],
                "numeric": ["-1.5", "1e40"],
                "numeric(38,20)": ["-1.28", "0", "123456789012345678.00000000000000000001"],
            },
        ),
    ],
    ids=["structured", "isostring and precise"],
)
def test_other_modes_of_the_connector(p, settings, types):
    p.source("create extension hstore")
    every.create(p.source, types)
    count = every.fill_postgres(p.source, 1, types)
    connector = debezium.postgres(p, ["every_type"], settings)
    connector.records("every_type", count)
    every.fill_postgres(p.source, 101, types)
    images = [decoder().decode(record).image for record in connector.records("every_type", 2 * count)]
    assert images == printed(p, "every_type")


def test_what_set_up_refuses_does_not_arrive(p):
    lost = {"timetz": ["12:00+02"], "varbit": ["001"], "polygon": ["((0,0),(1,2),(0,0))"], "interval[]": ["{1 day}"]}
    p.source("create extension hstore")
    every.create(p.source, lost)
    every.fill_postgres(p.source, 1, lost)
    record = debezium.postgres(p, ["every_type"]).records("every_type", 1)[0]
    names = set(every.columns(lost))
    assert {column.name for column in columns_of(p, "every_type") if unsupported(column)} == names
    for name in ("c_timetz", "c_varbit"):
        with pytest.raises(BadMessage, match=f"docs.{name} cannot be read exactly"):
            decoder(exclude=tuple(names - {name})).decode(record)
    image = decoder(exclude=("c_timetz", "c_varbit")).decode(record).image
    assert image == {"id": "1", "c_polygon": "((0,0),(1,2))"}


LARGE = {
    "text": "repeat('x', 9000)",
    "numeric": "repeat('7', 9000)::numeric",
    "jsonb": "to_jsonb(repeat('x', 9000))",
    "bytea": "repeat('x', 9000)::bytea",
    "hstore": "hstore('a', repeat('x', 9000))",
    "tags": "hstore('a', repeat('x', 9000))",
    "pair": "(1, repeat('x', 9000))::pair",
}


def test_a_large_value_that_an_update_leaves_alone_is_left_out(p):
    p.source(every.POSTGRES_TYPES)
    every.create(p.source, every.POSTGRES, "probe")
    declared = every.columns(every.POSTGRES)
    arrays = [declared[c.name] for c in columns_of(p, "probe") if c.category == "A" and not unsupported(c)]
    assert len(arrays) == 10
    large = LARGE | {type: f"array_fill(($${every.POSTGRES[type][0]}$$::{type})[1], array[3000])" for type in arrays}
    every.create(p.source, large, "docs")
    for name in every.columns(large):
        p.source(f"alter table docs alter {name} set storage external")
    p.source(f"alter table docs add note text; insert into docs values (1, {', '.join(large.values())})")
    connector = debezium.postgres(p, ["docs"])
    connector.records("docs", 1)
    p.source("update docs set note = 'new'")
    p.source("update docs set id = 2")
    p.source("insert into docs (id, c_text) values (3, '__debezium_unavailable_value')")

    decode = decoder(types=hinted_types(columns_of(p, "docs"))).decode
    first, update, delete, tombstone, create, insert = map(decode, connector.records("docs", 6))
    assert not first.partial
    assert (update.partial, update.image) == (True, {"id": "1", "note": "new"})
    assert (delete.key, delete.image, tombstone) == (("1",), None, None)
    assert (create.key, create.partial, create.image) == (("2",), True, {"id": "2", "note": "new"})
    assert (insert.partial, insert.image["c_text"]) == (False, "__debezium_unavailable_value")


def test_versions_and_ids_through_copy_truncate_and_a_second_snapshot(p):
    p.source("""
        create table docs (day date, n int, note text default 'unset', primary key (day, n));
        create table signals (id text primary key, type text, data text);
        insert into docs values ('2024-01-01', 0, null)""")
    connector = debezium.postgres(p, ["docs", "signals"], {"signal.data.collection": "public.signals"})
    connector.records("docs", 1)
    with p.source.connect() as conn, conn.cursor().copy("copy docs from stdin") as copy:
        copy.write("2024-01-01\t1\ta\n2024-01-01\t2\ta\n")
    connector.records("docs", 3)
    p.source("""insert into signals values ('1', 'execute-snapshot', '{"data-collections": ["public.docs"]}')""")
    connector.records("docs", 6)
    p.source("update docs set note = 'b' where n = 1; truncate docs")
    records = connector.records("docs", 8)

    changes = list(map(decoder(key=("n", "day")).decode, records))
    first, one, two, again, _, _, update, truncate = changes
    assert (first.key, first.image["note"], first.snapshot) == (("0", "2024-01-01"), None, True)
    assert (again.key, again.image, again.snapshot) == (first.key, first.image, True)
    assert split_log_version(again.version)[:2] == (0, 3)
    assert split_log_version(one.version)[0] == split_log_version(two.version)[0]
    assert first.version < one.version < two.version < update.version < truncate.version
    assert (truncate.kind, truncate.key) == ("truncate", ())
    assert len({change.event_id for change in changes}) == 8
