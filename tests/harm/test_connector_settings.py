"""A connector's settings can lose data in ways that no message shows."""

import pytest

from tests.support import debezium
from tests.support.pipeline import KAFKA, STREAM, eventually
from tieout.capture.connector import settings as connector
from tieout.capture.topic import settings_check
from tieout.model.errors import ConfigError

AVRO = {"value.converter": "io.confluent.connect.avro.AvroConverter"}


def losses(database, settings, rows=True):
    chosen = {name: value for name, value in (debezium.template(database) | settings).items() if value is not None}
    return list(settings_check.losses(chosen, rows=rows))


@pytest.mark.parametrize("database", ["postgres", "mysql", "mariadb", "sqlserver", "oracle"])
def test_our_own_files_lose_nothing(database):
    assert (
        losses(database, {}) == losses(database, AVRO | {"value.converter.ignore.default.for.nullables": "true"}) == []
    )


@pytest.mark.parametrize(
    ("database", "settings", "says"),
    [
        ("postgres", AVRO, '"value.converter.ignore.default.for.nullables": "false" by default'),
        ("postgres", {"value.converter.replace.null.with.default": None}, "in place of NULL"),
        ("postgres", {"value.converter": None}, "its worker's converter"),
        ("postgres", {"event.converting.failure.handling.mode": None}, 'Set that to "fail"'),
        ("postgres", {"skipped.operations": None}, 'Set that to "none"'),
        ("postgres", {"offset.mismatch.strategy": "trust_slot"}, "hides the gap"),
        ("postgres", {"column.truncate.to.20.chars": "public.t.note"}, "cuts those columns"),
        ("mysql", {"snapshot.mode": "when_needed"}, "misses deletes"),
        ("mariadb", {"enable.time.adjuster": None}, "year 50"),
        ("sqlserver", {"data.query.mode": "function"}, "reorders"),
        ("oracle", {"log.mining.transaction.retention.ms": "60000"}, "drops long transactions"),
    ],
)
def test_a_setting_or_a_default_that_loses_data_is_named(database, settings, says):
    (loss,) = losses(database, settings)
    assert says in loss


def test_an_outbox_is_held_only_to_what_can_harm_its_events():
    (loss,) = losses("postgres", {"skipped.operations": "t", "transforms.o.table.expand.json.payload": "true"}, False)
    assert "drops a payload's nulls" in loss


def test_setup_refuses_a_topic_whose_connector_loses_data(p):
    p.source("create table t (id int primary key, n int default 5); insert into t values (1, null)")
    p.cluster.create(renamed := f"{p.name}-renamed", 1)
    route = {
        "transforms": "rename",
        "transforms.rename.type": "org.apache.kafka.connect.transforms.RegexRouter",
        "transforms.rename.regex": ".*[.]t",
        "transforms.rename.replacement": renamed,
    }
    theirs = debezium.postgres(p, ["t"], {"value.converter.replace.null.with.default": None})
    assert b'"n":5' in theirs.records("t", 1)[0].value()
    ask = '[topics]\nconnect = "${TIEOUT_CONNECT_URL}"\n'
    table = f'[tables.t]\ntopic = "{theirs.topics["t"]}"'
    for sections, options in [(table, {"stream": STREAM}), (ask + table, {"stream": KAFKA, "source": False})]:
        with pytest.raises(ConfigError, match=f"connector {theirs.connect.name}, .* in place of NULL"):
            p.configure(sections, **options).setup()
    assert p.target("select from pg_tables where schemaname !~ '^pg_|^information'") == []
    theirs.connect.put(theirs.connect.settings() | {"value.converter.replace.null.with.default": "false"})
    p.setup()

    p.configure(f'{ask}[tables.t]\ntopic = "{renamed}"', stream=KAFKA, source=False)
    with pytest.raises(ConfigError, match="No connector at"):
        p.setup()
    debezium.postgres(p, ["t"], route | {"errors.tolerance": "all"})
    eventually(lambda: "drops the records" in " ".join(settings_check.problems(p.config)))


@pytest.mark.parametrize(
    "setting",
    [
        '"decimal.handling.mode" = "double"',
        '"time.precision.mode" = "connect"',
        '"include.unknown.datatypes" = false',
        '"unavailable.value.placeholder" = "x"',
        '"message.key.columns" = "public.t:n"',
        '"skip.messages.without.change" = true',
        '"replica.identity.autoset.values" = ".*:NOTHING"',
        '"topic.delimiter" = "-"',
        '"flush.lsn.source" = false',
        '"producer.override.delivery.timeout.ms" = 40000',
        '"producer.override.max.in.flight.requests.per.connection" = 5',
    ],
)
def test_our_own_connectors_take_no_setting_that_loses_data(p, setting):
    config = p.configure(f"[connect.config]\n{setting}").config
    with pytest.raises(ConfigError, match="could lose or reorder changes"):
        connector.settings(config, {}, [])
