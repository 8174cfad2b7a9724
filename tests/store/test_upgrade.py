from tieout.pg import scripts

# What format 2 added to the source.
UNDO = """
drop view tieout.events;
drop function tieout.send;
alter table tieout.outbox drop route;
alter table tieout.binary_outbox drop route;
alter table tieout.outbox_archive drop route;
alter table tieout.pipelines drop relayed;
create view tieout.events as
select xid, seq, id, aggregatetype, aggregateid, type, convert_to(payload, 'UTF8') as payload, traceparent, kind,
  format,
       created_at from tieout.outbox;
update tieout.versions set version = 1;
"""


def test_a_pipeline_of_format_1_is_upgraded_by_setup_and_keeps_all_that_it_had(p):
    p.source("create table t (id int primary key)")
    p.target("create table t (id int primary key constraint small check (id < 5)); create table seen (key text)")
    handlers = "app.on('order')(lambda event, tx: tx.execute('insert into seen values (%s)', [event.key]))"
    p.configure("[tables.t]", top='owner = "tests"', handlers=handlers, relay=True).setup()
    p.source("insert into t values (1), (9)")
    p.emit(("order", 1, "Paid", {}))
    p.drain(status=1)

    p.target(f"alter schema {p.state} rename to newer")
    p.target(scripts.render("tieout.store", "schema_1.sql", schema=p.state) + f"; delete from {p.state}.pipeline")
    p.target(f"alter table newer.ledger_1 set schema {p.state}")
    for table in ("pipeline", "progress", "inbox", "tables", "held"):
        rows = f"select r.* from newer.{table} t, json_populate_record(null::{p.state}.{table}, to_json(t)) r"
        p.target(f"insert into {p.state}.{table} overriding system value {rows}")
    p.target(f"update {p.state}.pipeline set format = 1; drop schema newer cascade")
    p.source(UNDO + "insert into t values (2)")
    p.emit(("order", 2, "Paid", {}))
    assert "Upgrade them with: tieout setup" in p.drain(status=2)

    p.setup().target("alter table t drop constraint small")
    p.cli("dlq", "replay", "--all")
    p.drain()
    p.assert_agrees("t")
    assert p.target("select key from seen order by key") == [("1",), ("2",)]
