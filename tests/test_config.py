import pytest
from hypothesis import given
from hypothesis import strategies as st

from tieout.config import file as config
from tieout.model.errors import ConfigError

GOOD = """name = "erp"
[source]
dsn = "${DSN}"
[target]
dsn = "host=b"
[connect]
url = "http://c:8083"
[kafka]
bootstrap.servers = "k:9092"
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("DSN", 'password="a\\b"')

    def load(text):
        (tmp_path / "tieout.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load(tmp_path / "tieout.toml")

    return load


def test_a_file_saved_on_windows_reads_the_same(load):
    loaded = load(GOOD)
    assert (loaded.source.dsn, loaded.kafka) == ('password="a\\b"', {"bootstrap.servers": "k:9092"})
    assert load("\ufeff" + GOOD.replace("\n", "\r\n")) == loaded


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("onwer = 'x'\n" + GOOD, "Unknown key 'onwer' in the top level. Did you mean 'owner'?"),
        (GOOD + "[tables.t]\nExclude = []", "in [tables.t]. Did you mean 'exclude'?"),
        (GOOD + "[tables.t]\nreconcile = { loopback = '7d' }", "[tables.t.reconcile]. Did you mean 'lookback'?"),
        (GOOD + "[tables.t]\nowner = 'x'", "Did you mean 'owners'?"),
        (GOOD + "[tables.t]\nhandlers = 'x'", "belongs at the top"),
        (GOOD + "[tables.t]\ncapture = 'triggers'", "Choose from 'trigger', 'wal', 'poll'"),
        (GOOD + "[tables.erp.doc]", '[tables."schema.table"]'),
        (GOOD + "[tables.t]\nkey = 'id'", "In [tables.t]: Expected `array`, got `str` - at `key`"),
        (GOOD + "[tables.t]\nreconcile = { lookback = 'a week' }", "is not a duration"),
        (GOOD + "[reconcile]\nschedule = '99 2 * * *'", "is not a cron line"),
        (GOOD + "[reconcile]\ntimezone = 'Mars/Olympus'", "is not a time zone"),
        (GOOD + "[keep]\ninbox = '1d'", "at least 7d"),
        (GOOD + "'enable.auto.commit' = true", "could commit offsets before the database"),
        (GOOD + "'auto.offset.reset' = 'latest'", "could skip lost messages"),
        (GOOD.replace("DSN", "UNSET"), "source.dsn reads ${UNSET}, which is not set"),
        (GOOD.replace('"erp"', '"Erp!"'), "cannot name a pipeline"),
        (GOOD.replace('name = "erp"', ""), "Missing required field `name`"),
        (GOOD.replace("http://", ""), "connect.url must look like"),
        (GOOD + "oops", "cannot be read as TOML"),
        ("a = " + "[" * 5000, "cannot be read as TOML"),
        (GOOD.encode("utf-16"), "Save it as UTF-8"),
        ("#" * 1_000_001, "larger than 1 MB"),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "bytes",
)
def test_a_mistake_is_named(load, text, expected):
    with pytest.raises(ConfigError) as refusal:
        load(text)
    assert expected in str(refusal.value)


KEYS = st.sampled_from([*config.Config.__struct_fields__, "dsn", "url", "config", "key", "by", "schedule", "t"])
VALUES = st.recursive(
    st.text(max_size=5) | st.integers() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_document_is_read_or_refused_with_a_message(changes):
    document = {"name": "erp", "source": {"dsn": "a"}, "target": {"dsn": "b"}} | changes
    try:
        assert config.parse(document, ".").name == document["name"]
    except ConfigError as refusal:
        assert len(str(refusal)) > 20
