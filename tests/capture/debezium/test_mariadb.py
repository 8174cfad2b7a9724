"""Real Debezium against MariaDB."""

import httpx

from tests.capture.debezium.built import decoder
from tests.support import debezium
from tests.support import debezium_types as every
from tests.support.pipeline import KAFKA, eventually
from tests.support.registry import as_avro
from tieout.kafka.schema_registry import Registry
from tieout.model.messages import split_log_version
from tieout.pg.db import Database


def test_every_type_is_decoded_as_postgres_prints_it_and_reconciles_with_its_table(p, maria, registry):
    every.create(maria, every.MARIADB)
    expected = every.fill_mariadb(maria, 1)
    connector = debezium.mariadb(p, maria, ["every_type"])
    connector.records("every_type", len(expected))
    expected += every.fill_mariadb(maria, 101)
    records = connector.records("every_type", len(expected))

    changes = list(map(decoder().decode, records))
    assert [change.image for change in changes] == expected
    in_avro = decoder(Registry(registry.url).schema)
    assert [in_avro.decode(as_avro(registry, record)) for record in records] == changes

    columns = decoder().describe(records[0]).columns
    assert [type for _, type in columns[1:]] == [type for type, _ in every.MARIADB.values()]
    p.target(f"create extension hstore; create table copy ({', '.join(map(' '.join, columns))})")
    for image in expected:
        p.target(f"insert into copy values ({', '.join(['%s'] * len(columns))})", *image.values())
    with Database(p.target.dsn, "target", "none") as db:
        assert db.column("select hstore_to_json(hstore(copy)) from copy order by id") == expected

    p.env["TIEOUT_SOURCE_DSN"] = maria.url
    table = f'[tables.every_type]\ntopic = "{connector.topics["every_type"]}"\ntypes = {{ c_time_6_ = "time_us" }}'
    p.configure(f'[reconcile]\nsettle = "100ms"\n{table}', stream=KAFKA).setup().drain()
    maria("set sql_log_bin = 0; update every_type set c_bit_10_ = 6 where id = 1; delete from every_type where id = 2")
    (verdict,) = p.json("reconcile", "--repair")["tables"]
    found = [(one["key"], one["kind"], list(one["columns"])) for one in verdict["differences"]]
    assert (verdict["verdict"], sorted(found)) == (
        "repaired",
        [(["1"], "changed", ["c_bit_10_"]), (["2"], "extra", [])],
    )
    assert p.target("select c_bit_10_ from every_type where id <= 2") == [("0000000110",)]


def test_order_survives_binlog_rollover_and_a_change_sent_again_keeps_its_id(p, maria):
    maria("create table docs (id int primary key, note text); insert into docs values (1, 'a')")
    maria("reset master to 999999")
    connector = debezium.mariadb(p, maria, ["docs"])
    connector.records("docs", 1)
    maria("update docs set note = repeat('b', 5000)")
    connector.records("docs", 2)
    offsets = f"{p.env['TIEOUT_CONNECT_URL']}/connectors/{connector.connect.name}/offsets"
    earlier = eventually(
        lambda: (found := httpx.get(offsets).json())["offsets"] and "snapshot" not in str(found) and found
    )
    maria("flush binary logs; update docs set note = 'c'; update docs set id = 2; truncate docs")
    connector.records("docs", 7)
    connector.connect.stop()
    httpx.patch(offsets, json=earlier).raise_for_status()
    connector.connect.start()
    records = eventually(lambda: b'"op":"t"' in ((found := connector.records("docs", 12))[-1].value() or b"") and found)

    assert b"binlog.999999" in records[1].value() and b"binlog.1000000" in records[2].value()
    changes = list(filter(None, map(decoder().decode, records)))
    first, again = changes[:6], changes[6:]
    assert [(change.kind, change.key, change.image) for change in first[2:]] == [
        ("change", ("1",), {"id": "1", "note": "c"}),
        ("change", ("1",), None),
        ("change", ("2",), {"id": "2", "note": "c"}),
        ("truncate", (), None),
    ]
    positions = [split_log_version(change.version)[0] for change in first]
    assert positions[0] < positions[1] < positions[2] < positions[3] == positions[4] < positions[5]
    assert len({change.event_id for change in first}) == 6
    assert len(again) in (4, 5)  # the saved offset may be from before the first update
    assert [change.event_id for change in again] == [change.event_id for change in first[-len(again) :]]
    assert again[0].version < first[3].version
