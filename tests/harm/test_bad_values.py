"""A value that no replica can hold stays with its row."""

import threading
from contextlib import closing

import pytest

from tests.support.direct import Direct
from tests.support.pipeline import KAFKA, eventually
from tieout.capture.sql import rows
from tieout.capture.trigger import audit
from tieout.kafka.records import decode
from tieout.ops.recovery import reconciliation
from tieout.pg.snapshots import take_snapshot
from tieout.reconcile import sides
from tieout.reconcile.request import Request
from tieout.store import changelog, outbox

DOCS = "create table docs (id text primary key, note text, ok bool default true, at timestamptz default now())"
QUICK = '[reconcile]\nsettle = "10ms"\n'
ENCODINGS = pytest.mark.parametrize(("encoding", "byte"), [("SQL_ASCII", "xe9"), ("WIN1252", "x81")])


def legacy(pipelines, encoding):
    p = pipelines(source_options=f"template template0 encoding '{encoding}' locale 'C'")
    p.source.dsn += "?client_encoding=utf8"
    p.source(DOCS)
    return p


def repair(p):
    request = Request(repair=True)
    return reconciliation.reconcile(p.direction, [], lambda *_: request, threading.Event(), lambda _: None).tables[0]


def notes(p):
    return dict(p.target("select id, note from docs"))


def letters(p):
    return dict(p.target(f"select key, cause from {p.state}.held where state = 'dead'"))


@pytest.mark.postgres
@ENCODINGS
def test_a_bad_byte_is_a_dead_letter_in_the_first_load_and_in_the_changelog(pipelines, encoding, byte, monkeypatch):
    monkeypatch.setattr(rows, "_CHUNK_ROWS", 1)  # so that the bad key is also where a chunk ends
    p = legacy(pipelines, encoding)
    p.source(rf"insert into docs values ('a', 'é€'), (E'b''\\\{byte}', ''), ('c', E'é\{byte}'), ('d', null)")
    direct = Direct(p).setup("[tables.docs]")
    assert notes(p) == {"a": "é€", "d": None}
    assert f"The column note holds a byte, 0{byte}, that has no UTF8 form. Mend or delete" in letters(p)["c"]

    p.source(rf"""insert into docs values (E'e\{byte}', ''), ('é', repeat(E'\{byte}', 200000)),
                                       ('f', repeat('€', 400000));
                  update docs set note = 'mended' where id = 'c'""")
    records = direct.take()
    assert max(len(record.value()) for record in records) < 900_000
    direct.apply(records)
    assert notes(p) == {"a": "é€", "c": "mended", "d": None, "f": "€" * 400000}
    assert "The key holds a byte" in letters(p)[rf"e\{byte}"]
    assert "The column note" in letters(p)["é"]
    assert not audit.find(direct.config, direct.source, direct.target, take_snapshot(direct.source))
    assert rf'docs:["e\{int(byte[1:], 16):o}"]' in dict(changelog.hottest_keys(direct.source, 9))
    direct.close()


@pytest.mark.postgres
@ENCODINGS
def test_a_bad_byte_is_named_in_the_verdict_and_the_rest_is_repaired(pipelines, encoding, byte, monkeypatch):
    monkeypatch.setattr(sides, "_PAGE_ROWS", 1)
    p = legacy(pipelines, encoding)
    wide = "€" if encoding == "WIN1252" else "😀"
    p.source(rf"""insert into docs values ('a', 'x' || repeat('é', 60)), (E'b\{byte}', ''), ('c', E'\{byte}'),
                                          ('d', '{wide}')""")
    p.target(f"{DOCS}; insert into docs values ('a', 'wrong'), ('c', 'older'), ('gone', '')")
    p.configure(QUICK + '[tables.docs]\nwhere = "docs.ok"\nreconcile = { by = ["note"] }', stream="")
    verdict = repair(p)
    assert (verdict.verdict, verdict.repaired) == ("diverged", 3), verdict.summary
    assert "2 rows cannot be copied" in verdict.summary
    assert "key c, whose column note holds a byte that has no UTF8 form" in verdict.summary
    assert (sorted(notes(p)), notes(p)["c"]) == (["a", "c", "d"], "older")
    p.source("delete from docs where id like 'b%'; update docs set note = 'mended' where id = 'c'")
    assert repair(p).verdict == "repaired"
    p.assert_agrees("docs")


@pytest.mark.postgres
def test_only_the_event_that_cannot_be_sent_as_it_is_has_a_flaw(pipelines):
    p = legacy(pipelines, "WIN1252")
    with closing(Direct(p).setup()) as direct:
        p.source(r"""select tieout.emit('order', 'é', 'Paid', to_json(text))
                     from unnest(array['€', E'\x81', repeat('€', 400000)]) as text;
                     insert into tieout.binary_outbox (aggregatetype, aggregateid, type, payload)
                     values ('order', 'é', 'Paid', '\x0081')""")
        good, bad, large, binary = decode(list(outbox.read_events(direct.source, direct.config, "true")))
    assert [(e.key, e.payload, e.flaw) for e in (good, binary)] == [("é", '"€"'.encode(), None), ("é", b"\0\x81", None)]
    assert "Its payload holds a byte, 0x81," in bad.flaw
    assert "too large for Kafka" in large.flaw


def test_the_relay_and_a_poller_go_on_past_a_bad_byte_and_the_remedy_ends_in_an_equal_copy(pipelines):
    p = legacy(pipelines, "SQL_ASCII")
    p.source(DOCS.replace("docs", "polled"))
    p.target("create table handled (key text, payload text)")
    tables = '[tables.docs]\n[tables.polled]\ncapture = "poll"\ncursor = "at"\ninterval = "100ms"'
    handlers = """
        @app.on("order")
        def keep(event, tx):
            tx.execute("insert into handled values (%s, %s)", [event.key, event.payload])"""
    p.configure(tables, top='owner = "tests"', handlers=handlers, relay=True).setup().start()
    p.sync()
    for table in ("docs", "polled"):
        p.source(rf"insert into {table} values ('a', E'caf\xe9'), ('b', 'é'), (E'c\xe9', '')")
    p.source(r"""select tieout.emit('order', key, 'Paid', payload)
                 from (values ('1', E'"\xe9"'), (E'2\xe9', '"x"'), ('3', '"é"')) as given (key, payload)""")
    eventually(lambda: sorted(key for _, key in p.held()), ["1", r"2\xe9", "a", "a", r"c\xe9", r"c\xe9"])
    eventually(lambda: p.target("select note from docs union all select note from polled"), [("é",), ("é",)])
    eventually(lambda: p.target("select * from handled"), [("3", "é")])
    problems = p.problems()
    assert "Its payload holds a byte, 0xe9," in problems
    assert "Its key holds a byte" in problems
    assert "table polled: The column note holds a byte" in problems
    assert "xe9" in p.cli("explain", "docs", "a", status=None)

    for table in ("docs", "polled"):
        p.source(f"update {table} set note = 'café', at = now() where id = 'a'; delete from {table} where id like 'c%'")
    eventually(lambda: p.agrees("docs", "polled"))
    p.sync()
    p.cli("dlq", "discard", "--all", "--reason", "mended")
    p.cli("reconcile", "--repair")
    eventually(p.problems, "")


def test_bad_values_in_a_polled_mariadb_table_hold_up_no_delete(p, maria):
    maria("""create table docs (id varchar(9), day date, note text, due date, primary key (id, day),
                                at timestamp(6) not null default now(6) on update now(6));
             insert into docs select seq, '2030-01-01', 'fine', '2030-01-01', now() from seq_1_to_9""")
    p.env["TIEOUT_SOURCE_DSN"] = maria.url
    tables = '[tables.docs]\ncapture = "poll"\ncursor = "at"\nwhere = "due > \'2000-01-01\'"\ninterval = "100ms"'
    p.configure(tables, top='owner = "tests"', stream=KAFKA).setup().start()
    p.first_verdicts()
    maria(r"""set sql_mode = ''; update docs set note = 'a\0b' where id = 1;
              update docs set due = '2030-00-15' where id = 2;
              insert into docs (id, day) values ('x\0', '2030-01-01'), ('y', '2030-00-15'), ('y', '2030-00-16')""")
    eventually(lambda: len(p.held()), 5)
    maria("delete from docs where id = '9'")
    p.target("update docs set note = 'wrong' where id = '3'")
    verdict = repair(p)
    assert (verdict.verdict, verdict.extra, verdict.repaired) == ("diverged", 1, 2), verdict.summary
    assert notes(p) == dict.fromkeys("12345678", "fine")
    assert 'key ["1","2030-01-01"], whose column note holds a NUL' in verdict.summary
    assert 'key ["y","2030-00-15"], whose column day is refused' in verdict.summary
    maria("delete from docs where id > '9' or id = '2'; update docs set note = 'mended' where id = '1'")
    eventually(lambda: notes(p)["1"], "mended")
    p.cli("dlq", "discard", "--all", "--reason", "mended", "--dry-run")
    p.cli("dlq", "discard", "--all", "--reason", "mended")
    p.cli("reconcile", "--repair")
    assert notes(p) == dict.fromkeys("345678", "fine") | {"1": "mended"}


def test_many_bad_rows_are_no_mass_change(p, maria):
    maria("""set sql_mode = ''; create table docs (id int primary key, note text, due date);
             insert into docs select seq, '', '2030-00-15' from seq_1_to_20000""")
    p.target("""create table docs (id int primary key, note text, due date);
                insert into docs select g, '', '2030-01-15' from generate_series(0, 20000) g""")
    p.env["TIEOUT_SOURCE_DSN"] = maria.url
    p.configure(QUICK + "[tables.docs]", stream="")
    verdict = repair(p)
    assert "20,000 rows cannot be copied" in verdict.summary
    assert p.target("select min(id), count(due) from docs") == [(1, 20000)]
