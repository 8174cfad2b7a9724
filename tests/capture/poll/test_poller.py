"""Polling PostgreSQL, and a source of the user's own."""

import contextlib
import secrets
import threading

import pytest
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.pipeline import KAFKA, eventually
from tieout import plan
from tieout.capture.poll import poller
from tieout.capture.sql import postgres
from tieout.kafka.publish import Publisher
from tieout.model.errors import ConfigError
from tieout.ops.status import doctor
from tieout.pg.db import source_of, target_of
from tieout.store import polls, registry

MEMO = (
    "create table memo (id serial primary key, body text, updated_at timestamptz default now()); "
    "create index on memo (updated_at)"
)
BY_TIME = '[tables.memo]\ncapture = "poll"\ncursor = "updated_at"\n'


def polled(p, sections, **options):
    return p.configure(sections, top='owner = "tests"', stream=KAFKA, **options).setup()


def published(p):
    return sum(p.cluster.ends(p.cluster.topics([f"{p.name}.polled"]).values()).values())


def poll_once(p, stop=None):
    """A new poller polls every table, with no consumer. Returns how many messages it published, and its errors."""
    config, before = p.config, published(p)
    with source_of(config) as source, target_of(config) as target, contextlib.suppress(poller.Outage):
        target.run("update @.tables set loaded = true; update @.polls set due_at = now()")
        for share in {replica.id % poller.WORKERS for replica in registry.read(target).values()}:
            poller.Poller(plan.decide(config), f"{config.name}.polled", share, stop or threading.Event()).run(
                source, target
            )
    with target_of(config) as target:
        return published(p) - before, " ".join(one.error for one in polls.read(target).values() if one.error)


@pytest.mark.parametrize("cursor", ["updated_at", "id"])
def test_a_late_commit_is_not_lost_even_with_no_overlap_and_no_right_to_see_its_start(p, cursor):
    role = f"reader_{secrets.token_hex(4)}"
    p.source(f"{MEMO}; create role {role} login password 'secret'; grant select on memo to {role}")
    p.env["TIEOUT_SOURCE_DSN"] = f"postgresql://{role}:secret@{p.source.dsn.partition('@')[2]}"
    polled(p, f'[tables.memo]\ncapture = "poll"\ncursor = "{cursor}"\noverlap = "0s"')
    assert poll_once(p) == (0, "")
    with p.source.connect() as slow:
        slow.execute("insert into memo (body) values ('slow')")
        p.source("insert into memo (body) values ('quick')")
        last_seen = p.source.one(f"select max({cursor}) from memo")
        assert [poll_once(p), poll_once(p)] == [(1, ""), (0, "")]
    assert p.source(f"select body from memo where {cursor} > %s", last_seen) == []  # what the naive poller would get
    assert [poll_once(p), poll_once(p)] == [(1, ""), (0, "")]
    p.drain()
    p.assert_agrees("memo")
    assert p.source("select from pg_namespace where nspname like 'tieout%'") == []


def test_a_row_without_a_stamp_is_polled(p):
    p.source(MEMO)
    poll_once(polled(p, BY_TIME))
    p.source("insert into memo (updated_at) values (null)")
    assert [poll_once(p), poll_once(p)] == [(1, ""), (0, "")]


def test_a_restart_among_rows_of_one_timestamp_skips_none_and_repeats_none(p, monkeypatch):
    p.source(MEMO)
    polled(p, BY_TIME)
    poll_once(p)
    p.source("insert into memo (body) select 'seed' from generate_series(1, 250)")
    monkeypatch.setattr(postgres, "_PAGE_ROWS", 100)

    class AfterOnePage(threading.Event):
        def is_set(self):
            return published(p) > 0

    assert [poll_once(p, AfterOnePage()), poll_once(p), poll_once(p)] == [(100, ""), (150, ""), (0, "")]
    p.drain()
    p.assert_agrees("memo")


def test_a_zoneless_cursor_needs_its_zone_and_a_clock_two_minutes_behind_loses_nothing(p):
    p.source("create table memo (id int primary key, updated_at timestamp)")
    with pytest.raises(ConfigError, match="has no time zone"):
        polled(p, BY_TIME)
    polled(p, BY_TIME + 'timezone = "America/Lima"')
    poll_once(p)
    p.source("insert into memo values (1, now() at time zone 'America/Lima' - interval '2 min')")
    assert poll_once(p) == (1, "")
    assert "Ask for an index" in " ".join(finding.text for finding in doctor.examine(p.direction))


def test_the_cursor_stays_until_kafka_has_taken_the_rows(p):
    p.source(MEMO)
    polled(p, BY_TIME + 'overlap = "0s"')
    poll_once(p)
    admin = AdminClient({"bootstrap.servers": p.env["TIEOUT_KAFKA"]})

    def limit(size):
        entry = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", f"{p.name}.polled", incremental_configs=[entry])
        admin.incremental_alter_configs([resource])[resource].result()
        eventually(lambda: p.cluster.topic_settings(f"{p.name}.polled")["max.message.bytes"], str(size))

    limit(100)
    p.source("insert into memo (body) values (repeat('x', 1000))")
    sent, error = poll_once(p)
    assert (sent, error[:28], "cannot be polled" in p.problems()) == (0, "Kafka did not take a message", True)
    limit(1_000_000)
    assert poll_once(p) == (1, "")


def test_a_change_that_was_published_and_not_recorded_is_taken_back_if_the_source_has(p, monkeypatch):
    p.source(f"{MEMO}; insert into memo (body) values ('a'), ('b')")
    polled(p, '[tables.memo]\ncapture = "poll"')
    poll_once(p)
    p.source("update memo set body = 'A' where id = 1; insert into memo (body) values ('c')")
    publish = Publisher.publish
    with monkeypatch.context() as crash:
        crash.setattr(Publisher, "publish", lambda *arguments: publish(*arguments) / 0)
        assert poll_once(p)[0] == 2
    p.source("update memo set body = 'a' where id = 1; delete from memo where id = 3")
    assert [poll_once(p), poll_once(p)] == [(2, ""), (0, "")]
    assert p.target.one(f"select position from {p.state}.polls") <= published(p)  # as a restored target will count
    p.drain()
    p.assert_agrees("memo")


def test_what_polling_cannot_see_is_repaired_in_a_table_and_in_a_view_and_a_change_table_shows_deletes(p):
    p.source(
        f"""{MEMO}; insert into memo (body, updated_at) values ('a', now()), ('b', '2020-01-01'), ('c', null), ('d',
            '2020-01-01');
            create view shouted as select id, upper(body) as body, updated_at from memo;
            create table doc (kind text, no int, body text, primary key (kind, no));
            insert into doc values ('x', 1, 'a'), ('x', 2, 'b');
            create table doc_log (id serial primary key, kind text, no int)"""
    )
    p.target("create table heard (id text)")
    handlers = "app.on_change('memo')(lambda change, tx: tx.execute('insert into heard values (%s)', change.key))"
    sections = (
        f'{BY_TIME}reconcile = {{ every = "never" }}\n'
        '[tables.shouted]\ncapture = "poll"\ncursor = "updated_at"\nkey = ["id"]\nreconcile = { every = "1s" }\n'
        '[tables.doc]\ncapture = "poll"\ncursor = "id"\nchanges = "doc_log"\nreconcile = { every = "never" '
        '}\nexpect = "1s"'
    )
    polled(p, sections, handlers=handlers).start()
    eventually(lambda: p.agrees("memo", "shouted", "doc") and all(table.loaded for table in p.status().tables))
    p.source(
        """update memo set body = 'A', updated_at = now() where id = 1; update memo set body = 'unseen' where id = 2;
           delete from memo where id = 4; delete from doc where no = 1; update doc set body = 'B';
           insert into doc_log (kind, no) values ('x', 1), ('x', 2), ('x', 2)"""
    )
    eventually(lambda: p.agrees("shouted", "doc") and p.target("select id from heard") == [("1",)])
    (verdict,) = p.json("reconcile", "memo", "--repair")["tables"]
    assert (verdict["verdict"], verdict["changed"], verdict["extra"]) == ("repaired", 1, 1)
    p.assert_agrees("memo")
    assert "Polling missed 1 row of memo" in " ".join(p.cli("doctor", status=None).split())
    eventually(lambda: "doc has had no news" in p.problems())


OWN = """
import json, pathlib, tieout

class Rates(tieout.Source):
    key = ["code"]
    columns = {"code": "text", "rate": "numeric(8,2)", "active": "boolean"}

    def scan(self):
        yield from json.loads(pathlib.Path(__file__).with_name("rates.json").read_text())
"""


def test_a_source_of_the_users_own_needs_only_a_scan_and_a_failed_one_deletes_nothing(p):
    rates = p.folder / "rates.json"
    (p.folder / "own.py").write_text(OWN)
    rates.write_text('[{"code": "a", "rate": 1.5, "active": true}, {"code": "b", "rate": null, "active": false}]')
    polled(p, '[tables.rates]\ncapture = "poll"\nsource = "own:Rates"\ninterval = "200ms"', source=False).start()
    eventually(lambda: p.target.texts("rates"), ["(a,1.50,t)", "(b,,f)"])
    p.first_verdicts()
    for content, complaint in (
        ("[", "JSONDecodeError"),
        ("[]", "lacks 2 rows"),
        ('[{"code": "a", "rate": 9, "active": true}, {"code": "a", "rate": 8, "active": true}]', "twice"),
    ):
        rates.write_text(content)
        eventually(lambda complaint=complaint: complaint in p.problems())
        assert p.target.texts("rates") == ["(a,1.50,t)", "(b,,f)"]
    rates.write_text('[{"code": "a", "rate": 2, "active": true}]')
    eventually(lambda: p.target.texts("rates"), ["(a,2.00,t)"])
    p.target("update rates set rate = 3")
    assert "1 changed; 1 repaired" in p.cli("reconcile", "--repair")
    assert p.target.texts("rates") == ["(a,2.00,t)"]
    eventually(p.problems, "")


def test_an_export_that_stops_at_the_same_row_twice_deletes_nothing_and_one_that_gets_further_does(p):
    def export(number, ids):
        (p.folder / f"full{number}.csv").write_text("id,v\n" + "".join(f"{id},a\n" for id in ids))

    export(1, range(1, 11))
    polled(p, '[tables.t]\ncapture = "file"\nfile = { snapshots = "full*.csv", settle = "0s" }')
    sent = [poll_once(p)]
    for number, ids in enumerate([range(1, 10), range(1, 10), [*range(1, 10), 11]], 2):
        export(number, ids)
        sent.append(poll_once(p))
    assert sent == [(10, ""), (0, ""), (0, ""), (2, "")]
