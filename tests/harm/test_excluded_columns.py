"""Someone else's topic has the columns that `exclude` names. Nothing of ours may keep or show them."""

import json

import pytest

from tests.capture.debezium import built
from tests.support.registry import as_avro
from tests.support.topics import Topic
from tieout.model.errors import Halt
from tieout.model.messages import StoredRecord
from tieout.ops.dlq import edits
from tieout.store import dead_letters

SECRET = "4111-1111"
TABLE = "create table docs (id text primary key, note text constraint short check (length(note) < 9))"
OWNED = 'owner = "us"'


@pytest.fixture
def topic(p):
    p.target(TABLE)
    with Topic(p) as made:
        yield made


def row(key, note):
    text = built.typed("string")
    columns = {"id": (text, key), "note": (text, note), "card": (text | {"optional": False}, SECRET)}
    source = built.POSTGRES | {"query": f"update docs set card = '{SECRET}'"}
    record = built.envelope(columns, op="u", source=source, headers=[("copied", SECRET.encode())])
    whole = json.loads(record.value())
    whole["payload"]["before"] = whole["payload"]["after"]
    return StoredRecord("erp", record.key(), built.dumps(whole), record.headers())


def places(p):
    """Our tables that have the secret."""
    tables = p.target("select tablename from pg_tables where schemaname = %s", p.state)
    texts = {table: str(p.target(f"select * from {p.state}.{table}")) for (table,) in tables}
    return sorted(table for table, text in texts.items() if SECRET in text)


@pytest.mark.parametrize("format", ["json", "schemaless", "avro", "avro with headers"])
def test_no_dead_letter_trail_archive_or_log_has_it_and_replay_still_works(p, topic, registry, caplog, format):
    written = {
        "json": lambda record: record,
        "schemaless": built.without_schemas,
        "avro": lambda record: as_avro(registry, record),
        "avro with headers": lambda record: as_avro(registry, record, in_headers=True),
    }[format]
    topic.setup(f'exclude = ["card"]\n[keep]\nmessages = true\n[registry]\nurl = "{registry.url}"', top=OWNED)
    for key, note in [("a", "fine"), ("b", "much too long"), ("c", "has a \0")]:
        topic.add(written(row(key, note)))
    for value in (b'{"data":{"card":"%b"}}' % SECRET.encode(), row("d", "cut off").value()[:-3]):
        topic.add(StoredRecord("erp", b'{"id":"d"}', value))
    topic.deliver()
    assert (len(p.held()), p.target.one(f"select count(*) from {p.state}.messages"), places(p)) == (4, 2, [])

    db = topic.applier.db
    with db.transaction():
        dead_letters.discard(db, dead_letters.selected(db, dead_letters.Selection(key="")), "us", "They cannot be read")
    p.target(f"alter table docs drop constraint short; update {p.state}.held set state = 'waiting'")
    topic.release()
    assert (topic.rows(), p.held()) == ([("a", "fine"), ("b", "much too long")], [])
    assert (places(p), "Parked" in caplog.text, SECRET in caplog.text) == ([], True, False)


def test_setup_takes_it_out_of_what_was_stored_before_and_an_edit_cannot_put_it_back(p, topic):
    topic.setup("[keep]\nmessages = true", top=OWNED)
    topic.add(row("a", "much too long"))
    topic.deliver()

    def edit():
        again = edits.replace_with(row("a", "still too long").value())
        edits.edit(p.direction, topic.applier.db, dead_letters.Selection(key="a"), again, "us")

    edit()
    p.target(f"truncate {p.state}.ledger_1")
    assert places(p) == ["held", "held_trail", "messages"]
    topic.setup('exclude = ["card"]\n[keep]\nmessages = true', top=OWNED)
    assert places(p) == []
    edit()
    assert places(p) == []


def test_a_blanked_column_is_not_written_once_it_is_no_longer_excluded(p, topic, registry):
    schemas = f'[registry]\nurl = "{registry.url}"'
    topic.setup(f'exclude = ["card"]\n{schemas}', top=OWNED)
    topic.add(as_avro(registry, row("a", "much too long")))
    topic.deliver()
    p.target(f"alter table docs drop constraint short, add card text; update {p.state}.held set state = 'waiting'")
    topic.setup(schemas, top=OWNED)
    topic.release()
    assert p.target.one(f"select image from {p.state}.ledger_1") == '{"id":"a","note":"much too long"}'
    assert p.held() == []


def test_avro_that_cannot_be_opened_is_neither_stored_nor_skipped(p, topic, registry):
    topic.setup('exclude = ["card"]', top=OWNED)
    topic.add(as_avro(registry, row("a", "fine")))
    with pytest.raises(Halt, match=r"Add \[registry\]"):
        topic.deliver()
    assert places(p) == []
