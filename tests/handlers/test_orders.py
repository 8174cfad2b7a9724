"""The example's order process, across a shop and a warehouse with a database each."""

from decimal import Decimal
from importlib import resources

import pytest

import tieout
from tests.support.pipeline import STREAM, eventually

EXAMPLE = resources.files("tieout_erp.orders")
STATIC = STREAM.replace("[connect]", '"group.instance.id" = "one"\n[connect]')  # a successor need not wait
# Dies once for each type of command and reply that it sends, before the commit; and for some, once more after it.
KILLS = """
import os, pathlib
from tieout.kafka.reader import Reader
from tieout.store import outbox
add, commit, sent = outbox.add, Reader.commit, set()

def die_once(when, names):
    for name in names:
        if not (mark := pathlib.Path(f"killed {when} {name}")).exists():
            mark.touch()
            os.kill(os.getpid(), 9)

def adding(db, messages):
    add(db, messages)
    die_once("before", names := {f"{message.kind} {message.type}" for message in messages})
    sent.update(names & {"reply Charge", "reply Reserve", "command Refund"})

outbox.add, Reader.commit = adding, lambda *arguments: (die_once("after", list(sent)), commit(*arguments))
"""


@pytest.fixture
def services(pipelines):
    def make(extra="", **edits):
        shop, warehouse = pipelines(), pipelines()
        for name, p, other in (("shop", shop, warehouse), ("warehouse", warehouse, shop)):
            p.env["TIEOUT_TARGET_DSN"] = p.source.dsn
            p.source((EXAMPLE / f"{name}.sql").read_text())
            code = (EXAMPLE / f"{name}.py").read_text().replace(*edits.get(name, ("", "")))
            (p.folder / "handlers.py").write_text(code + extra)
            p.configure(top=f'owner = "tests"\nsubscribe = ["{other.name}"]', stream=STATIC, relay=p is warehouse)
        return shop.setup(), warehouse.setup()

    return make


def assert_conserved(shop, warehouse):
    completed = shop.source("select id from orders where status = 'completed' order by id")
    takings = shop.source.one("select coalesce(sum(amount), 0) from takings")
    assert (takings, shop.source.one("select sum(balance) from customers")) == (10 * len(completed), 2005 - takings)
    assert warehouse.source("select order_id from reservations order by 1") == completed
    assert warehouse.source.one("select sum(free) from stock") == 101 - len(completed)


def test_each_order_ends_whole_or_compensated_when_both_services_are_killed_at_every_step(services):
    shop, warehouse = services(KILLS)
    for customer, sku in [(1, "bolt"), (2, "bolt"), (3, "bolt"), (1, "gear")] * 5:
        shop.source("select place_order(%s, %s, 1, 10)", customer, sku)

    def ended():
        for p in (shop, warehouse):
            if not p.processes or p.processes[-1].poll() is not None:
                p.start()
        return not shop.source("select from orders where status = 'placed'")

    eventually(ended, seconds=150)
    assert shop.source("select status, note, count(*) from orders group by 1, 2 order by 1, 2") == [
        ("compensated", "charge was refused: The customer has too little money", 5),
        ("compensated", "notify was refused: The customer has no address", 5),
        ("compensated", "reserve was refused: There is not enough of gear", 5),
        ("completed", None, 5),
    ]
    assert_conserved(shop, warehouse)
    assert [len(list(p.folder.glob("killed *"))) for p in (shop, warehouse)] == [10, 3]
    assert (shop.json("process", "list"), shop.source(f"select from {shop.state}.held")) == ([], [])


def test_every_command_and_reply_of_a_process_is_in_the_trace_that_started_it(services):
    shop, warehouse = services()
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    shop.source(f"set tieout.traceparent = '00-{trace}-00f067aa0ba902b7-01'; select place_order(3, 'bolt', 1, 10)")
    for p in (shop, warehouse):
        p.start()
    eventually(lambda: shop.source.one("select status from orders"), "compensated")
    sent = "select split_part(traceparent, '-', 2) from tieout.outbox"
    assert shop.source(sent) + warehouse.source(sent) == [(trace,)] * 11  # the event, and five commands with replies


def test_a_silent_receiver_is_compensated_for_and_so_is_its_late_success_and_plain_commands_are_answered(services):
    replies = """
@app.on_reply("stock")
def heard(reply: tieout.Reply, tx):
    tx.execute("insert into heard values (%s, %s)", (reply.type, reply.refusal))
"""
    shop, warehouse = services(replies, shop=('timeout="30s"', 'timeout="300ms", retries=1'))
    shop.source("create table heard (type text, refusal text)")
    shop.start()
    with shop.source.connect() as conn:
        tieout.send(conn, "stock", "x", "Reserve", {"sku": "gear", "quantity": 1}, timeout="100ms")
        conn.execute("select tieout.send('stock', 'y', 'Reserv', '{}', '100 ms')")
        conn.execute("insert into orders default values")
        id = tieout.start(conn, "order", 1, {"customer": 1, "sku": "bolt", "quantity": 1, "amount": Decimal(10)})
    eventually(lambda: "1 process is stuck" in shop.problems())
    assert "stock has not answered 2 commands in time" in shop.problems()
    stuck = shop.json("process", "show", "1")
    assert (stuck["id"], stuck["steps"]) == (str(id), {"charge": "undone", "reserve": "in doubt", "notify": ""})
    assert "reserve had no answer from stock" in shop.cli("process", "list", status=1)
    assert "Waiting for stock" in shop.cli("process", "retry", "--stuck")

    warehouse.start()
    eventually(lambda: shop.source("select status from orders"), [("compensated",)])
    assert_conserved(shop, warehouse)
    assert "is compensated already" in shop.cli("process", "cancel", id, status=2)
    assert shop.source("select * from heard") == [("Reserve", "There is not enough of gear")]
    assert "stock has no handler for 'Reserv'. Did you mean 'Reserve'?" in warehouse.problems()
    assert [command["type"] for command in shop.json("commands", "list", status=1)] == ["Reserv"]
    shop.cli("commands", "dismiss", "--all")
    eventually(shop.problems, "")


def test_commands_need_the_outbox_beside_the_handlers_writes(p):
    p.configure(handlers='app.command("stock", "Reserve")(lambda command, tx: None)', relay=True).setup()
    assert "the same database" in p.drain(status=2)


def test_a_command_is_tested_without_kafka(p, courier):
    from tieout_erp.orders import shop

    p.source((EXAMPLE / "shop.sql").read_text())
    post = courier(shop.app, p.source.dsn)
    assert (
        post.send("payments", 1, "Charge", {"customer": 2, "amount": 10}).refusal == "The customer has too little money"
    )
    assert post.conn.execute("select count(*) from takings").fetchone() == (0,)
    assert post.send("mail", 7, "Notify", {"customer": 1, "amount": 10}).refusal is None
    assert post.queued("mail") == [("one@example.com", "Order 7 is on its way")]
