"""An event's handler runs only once the replica has the transaction that emitted it."""

import pytest

from tests.support.pipeline import eventually

LINES = 3000
HANDLERS = """
@app.on("order", "Placed")
def placed(event, tx):
    tx.execute("insert into found select %(id)s, count(*) from lines where order_id = %(id)s", {"id": int(event.key)})
"""


@pytest.mark.parametrize("relay", [False, True])
def test_a_handler_reads_the_rows_that_its_transaction_wrote_after_emitting(p, relay):
    p.source("create table lines (order_id int, n int, primary key (order_id, n))")
    p.target("create table found (order_id int, lines int)")
    p.configure("[tables.lines]", handlers=HANDLERS, relay=relay).setup()
    p.start(), p.start()
    eventually(lambda: len(p.cluster.members()), 2)
    p.sync()
    for order in range(12):  # enough keys to reach both consumers
        with p.source.connect() as conn:
            conn.execute(f"select tieout.emit('order', '{order}', 'Placed', 'null')")
            p.source(f"insert into lines values (-1, {order})")  # a commit that is past the event in the log
            conn.execute(f"""insert into lines select {order}, g from generate_series(2, {LINES}) g;
                             insert into lines values ({order}, 1)""")
    p.sync()
    assert p.target("select * from found order by 1") == [(order, LINES) for order in range(12)]


def test_a_handler_waits_while_the_consumer_that_has_the_changes_is_held_up(p):
    p.source("create table lines (order_id int, n int, primary key (order_id, n))")
    p.target("create table found (order_id int, lines int)")
    p.configure("[tables.lines]", handlers=HANDLERS).setup()
    p.start(), p.start()
    eventually(lambda: len(p.cluster.members()), 2)
    p.sync()
    with p.target.connect() as obstacle:
        obstacle.execute("insert into lines values (0, 1)")
        p.source("""select tieout.emit('order', g::text, 'Placed', 'null') from generate_series(0, 11) g;
                    insert into lines select g, 1 from generate_series(0, 11) g""")
        waited = """select from pg_stat_activity where %s = any (pg_blocking_pids(pid))
                    and clock_timestamp() > query_start + interval '1 s'"""
        eventually(lambda: p.target(waited, obstacle.info.backend_pid))
        assert p.target("table found") == []
        obstacle.rollback()
    p.sync()
    assert p.target("select * from found order by 1") == [(order, 1) for order in range(12)]
