"""One bad row among a statement's many."""

import json

import pytest


def test_it_is_parked_alone_and_can_be_read_edited_and_replayed(p):
    p.source("create table t (id int primary key, n int, note text); create table u (id int primary key)")
    p.target("create table t (id int primary key, n int check (n >= 0), note text)")
    p.configure("[tables.t]\n[tables.u]", top='owner = "tests"').setup().start()
    p.sync()
    note = 'a "b", (c)\\\x1e\n'
    with p.source.connect() as conn:
        conn.execute(
            "insert into t select g, case g when 317 then -1 else g end, %s from generate_series(1, 500) g", [note]
        )
        conn.execute("insert into u values (1)")
    p.sync()
    assert p.target("select count(*), count(*) filter (where id = 317), (select count(*) from u) from t") == [
        (499, 0, 1)
    ]

    (line,) = p.json("dlq", "list", status=1)["messages"]
    assert (line["state"], "317" in line["key"]) == ("dead", True)
    (letter,) = p.json("dlq", "show", line["id"])
    assert json.loads(letter["value"])["image"] == {"id": "317", "n": "-1", "note": note}

    p.cli("dlq", "edit", line["id"], "--set", '{"n": "317"}')
    p.cli("dlq", "replay", line["id"])
    assert p.held() == []
    assert p.target("select * from t order by id") == [(n, n, note) for n in range(1, 501)]


@pytest.mark.postgres
def test_two_of_one_statement_are_two_letters_and_a_replay_never_overwrites_a_later_change(p, direct):
    p.source("create table t (id int primary key, n int)")
    p.target("create table t (id int primary key, n int constraint positive check (n >= 0))")
    direct.setup("[tables.t]")
    p.source("insert into t values (1, 1), (2, -2), (3, 3), (4, -4)")
    records = direct.take()
    direct.apply(records)
    direct.apply(records)
    assert [state for state, _ in p.held()] == ["dead", "dead"]
    assert p.target("select id from t order by id") == [(1,), (3,)]
    p.source("update t set n = 20 where id in (1, 2)")
    direct.apply()
    p.target("alter table t drop constraint positive")
    direct.replay()
    assert p.held() == []
    p.assert_agrees("t")
