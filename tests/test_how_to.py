"""The how-to pages, run as they are written."""

import os
import subprocess
import sys

from tests.support.docs import blocks
from tests.support.pipeline import eventually


def python(p, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=p.folder, env=os.environ | p.env, capture_output=True, text=True
    )


def write(p, page, **renames):
    for kind, text in blocks(f"docs/how-to/{page}.md").items():
        for old, new in renames.items():
            text = text.replace(f'"{old}"', f'"{new}"')
        if kind.startswith("sql"):
            getattr(p, kind.split()[1])(text)
        else:
            (p.folder / ("tieout.toml" if kind == "toml" else kind.split()[1])).write_text(text)
    return p


def test_existing_target(p):
    write(p, "existing-target").configure((p.folder / "tieout.toml").read_text()).setup()
    p.drain()
    p.source("update erp.doc set org_id = 15 - org_id")
    p.drain()
    assert p.target("select number, total, deleted_at is null from billing.invoice order by 1") == [
        ("A-1", 120, False),
        ("B-1", 60, True),
    ]


def test_three_teams_subscribe_to_a_service_that_only_publishes(p, pipelines):
    write(p, "publish", orders=p.name).cli("setup")
    for _ in range(2):
        assert python(p, "shop.py").returncode == 0
    assert "all is well" in p.cli("status")
    teams = [pipelines(source=p.source) for _ in range(3)]
    for team in teams:
        del team.env["TIEOUT_SOURCE_DSN"]
        write(team, "subscribe", orders=p.name, loyalty=team.name)
    for consumer in [team.start("--until-idle") for team in teams]:
        assert consumer.wait(60) == 0
    assert [team.target("select * from points") for team in teams] == [[(42, 21)]] * 3
    first, second, _ = teams
    assert "all is well" in first.cli("status")

    first.target("truncate points")
    first.cli("rewind", "--yes")
    consumer = first.start()
    eventually(lambda: first.target("select * from points"), [(42, 21)])
    (second.folder / "tieout.toml").write_text((first.folder / "tieout.toml").read_text())
    assert "Give one of them another `name`" in second.drain(status=2)
    assert consumer.poll() is None


def test_an_adopted_outbox_and_a_handler_that_emits_in_one_database(p, pipelines):
    p.source(
        "create table outbox (id bigserial, aggregatetype text, aggregateid int, type text, payload jsonb); "
        "create table done (n int)"
    )
    p.env["TIEOUT_TARGET_DSN"] = p.source.dsn
    handlers = """
        app.on("order")(lambda event, tx: tieout.emit(tx, "stock", event.key, "Reserve", event.payload + 1))
        app.on("stock")(lambda event, tx: tx.execute("insert into done values (%s)", [event.payload]))
    """
    file = p.configure(handlers=handlers).folder / "tieout.toml"
    file.write_text(file.read_text().replace("[source]", '[source]\noutbox = "outbox"'))
    p.setup().start()
    p.source(
        "insert into outbox (aggregatetype, aggregateid, type, payload) values ('order', 1, 'Paid', '1'); "
        "delete from outbox"
    )
    eventually(lambda: p.source("select * from done"), [(2,)])

    other = pipelines(source=p.source).configure().setup()  # it shares the outbox, and is owed only what follows
    p.emit(("stock", 1, "Reserve", 5))
    other.drain()
    assert other.status().unhandled == {"stock Reserve": 1}
    other.cli("teardown", "--yes")
    p.emit(("stock", 1, "Reserve", 6))
    eventually(lambda: p.source("select * from done order by n"), [(2,), (5,), (6,)])


def test_handler_tests(p):
    write(write(p, "subscribe"), "test-handlers")
    (p.folder / "test_more.py").write_text(
        """import tieout
from handlers import app

def test_a_bad_payload(courier):
    courier(app).deliver("order", 1, "OrderPaid", {})

def test_what_is_emitted(courier):
    relay = tieout.App()
    relay.on("a")(lambda event, tx: tieout.emit(tx, "b", event.key, "Next", event.payload))
    service = courier(relay)
    service.deliver("a", 1, "T", {"n": 1}, twice=True)
    assert [(event.aggregate, event.key, event.payload) for event in service.emitted()] == [("b", "1", {"n": 1})]
"""
    )
    p.env["TIEOUT_TEST_DSN"] = p.target.dsn
    said = python(p, "-m", "pytest", "-q").stdout
    assert "1 failed, 2 passed" in said
    assert "would be parked: The payload does not fit its type: Object missing required field `amount`" in said
    assert p.target("select from points union all select from pg_namespace where nspname like 'tieout%%'") == []


def test_the_readme(p):
    page = blocks("README.md")
    for db in (p.source, p.target):
        db("create table orders (id int primary key)")
    (p.folder / "tieout.toml").write_text(page["toml reconcile"])
    assert "orders: agreed" in p.cli("reconcile")

    p.target("create table balances (id int, paid numeric); insert into balances values (42, 0)")
    (p.folder / "handlers.py").write_text(page["python handlers.py"])
    p.configure().setup().source("""select tieout.emit('order', '42', 'OrderPaid', '{"amount": 10}')""")
    p.drain()
    assert p.target("select paid from balances") == [(10,)]
