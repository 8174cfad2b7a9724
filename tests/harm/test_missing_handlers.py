"""A message that is owed to a handler is kept until there is one."""

import pytest

import tieout


def note(message, tx):
    tx.execute("insert into seen (what) values (%s)", [getattr(message, "type", "change")])


def fail(message, tx):
    raise ValueError


def seen(p):
    return [what for (what,) in p.target("select what from seen order by at")]


def replay(direct, app):
    return direct.replay(app).still_held


@pytest.fixture
def p(p):
    p.source("create table t (id int primary key)")
    p.target("create table seen (at serial, what text)")
    (p.folder / "handlers.py").touch()
    return p


def test_a_type_with_no_handler_yet_is_kept_without_blocking_its_key_and_reported_once(p, direct, caplog):
    direct.app.on("order", "Paid")(note)
    direct.setup("[dead_letters]\nflood = 1", top="")  # with no owner, and a flood of them, nothing halts
    for _ in range(3):
        p.emit(("order", 1, "Refunded", {}), ("order", 1, "Paid", {}), ("stock", 1, "Moved", {}))
        direct.apply()
    assert (seen(p), p.held()) == (["Paid"] * 3, [("dead", "1")] * 3)
    assert caplog.text.count("No handler takes 'Refunded'") == 1
    assert "3 dead letters in aggregate order: No handler takes 'Refunded'" in p.problems()
    assert p.status().unhandled == {"stock Moved": 3}

    assert replay(direct, direct.app) == 3
    p.emit(("order", 1, "Paid", {}))
    direct.apply()
    direct.app.on("order", "Refunded")(note)
    assert replay(direct, direct.app) == 0
    assert seen(p) == ["Paid"] * 4 + ["Refunded"] * 3


@pytest.mark.parametrize("kind", ["event", "change"])
def test_a_dead_letter_whose_handler_is_gone_stays_dead_and_keeps_its_keys_order(p, direct, kind):
    def app(handler):
        made = tieout.App()
        (made.on("order") if kind == "event" else made.on_change("t"))(handler)
        return made

    direct.app = app(fail)
    direct.setup("[tables.t]")
    p.emit(("order", 1, "First", {}), ("order", 1, "Second", {}))
    p.source("insert into t values (1); delete from t")
    direct.apply()
    assert replay(direct, tieout.App()) == 2
    assert p.held() == [("dead", "1")] * 2
    assert replay(direct, app(note)) == 0
    assert seen(p) == (["First", "Second"] if kind == "event" else ["change"] * 2)


def test_an_old_file_or_old_code_does_not_pass_over_what_has_had_a_handler(p):
    handler = 'app.on("{}")(lambda event, tx: tx.execute("insert into seen (what) values (%s)", [event.type]))\n'
    old, new = handler.format("stock"), handler.format("stock") + handler.format("order")
    p.configure(relay=True, handlers=new).setup()
    p.emit(("order", 1, "Paid", {}))
    (p.folder / "handlers.py").unlink()
    assert "has had handlers" in p.configure(relay=True).drain(status=2)
    p.configure(relay=True, handlers=new).drain()
    p.emit(("order", 1, "Shipped", {}))
    p.configure(relay=True, handlers=old)
    for command in (("run", "--until-idle"), ("heal",)):
        assert "has had handlers for aggregate order" in p.cli(*command, status=2)
    p.configure(relay=True, handlers=new).drain()
    assert seen(p) == ["Paid", "Shipped"]
    p.configure(relay=True, handlers=old).setup().drain()


def test_it_stays_dead_also_where_its_record_has_lost_excluded_columns(p):
    p.source("alter table t add secret text")
    table = '[tables.t]\ncapture = "wal"\nexclude = ["secret"]'
    p.configure(table, top='owner = "us"', handlers='app.on_change("t")(lambda change, tx: 1 // 0)').setup().drain()
    p.source("insert into t values (1, 'x')")
    assert "1 dead letter" in p.drain(status=1)
    assert "1 failed or must still wait" in p.configure(table, top='owner = "us"', handlers="").cli(
        "dlq", "replay", "--all", status=1
    )
