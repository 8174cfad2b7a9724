"""A two-way table's whole life, and calls to a sink. Single runs, with start-up."""

from benchmarks.measure import Command, timed

TABLE = '[tables.invoices]\nowners = { source = ["vat"], target = ["paid"], rows = "source" }'
SINK = """
@app.sink("crm")
def crm(call):
    with open("calls", "a") as calls:
        calls.write(f"{call.payload}\\n")

@app.on("order", "Paid")
def tell(event, tx):
    crm.enqueue(tx, event.key, event.payload)
"""


def run(bench):
    rows, conflicts = bench.size(100_000), bench.size(10_000)
    with bench.pipeline() as p:

        def command(label, *arguments, status=0):
            done = Command(p, *arguments).wait(status)
            bench.cost(label, done.seconds, done.megabytes)

        def agreed(vat, paid):
            for db in (p.source, p.target):
                assert db("select count(*), sum(vat), sum(paid) from invoices") == [(rows, vat, paid)]

        for db in (p.source, p.target):
            db("create table invoices (id int primary key, vat numeric(12, 2), paid numeric(12, 2))")
        p.source(f"insert into invoices select generate_series(1, {rows}), 0, 0; analyze invoices")
        p.configure(TABLE, top='owner = "bench"', handlers=SINK).setup()
        command(f"first load of {rows:,} rows", "run", "--until-idle")
        bench.cost("capture, with the source's update of each", timed(p.source, "update invoices set vat = 1"))
        p.target("update invoices set paid = 1")
        command("both sides have edited each", "run", "--until-idle")
        agreed(rows, rows)
        command("reconcile", "reconcile")
        for number, way in enumerate(("--restore", "--accept"), 2):
            p.target(f"update invoices set vat = {number} where id <= {conflicts}")
            command(f"{conflicts:,} conflicts", "run", "--until-idle", status=None)
            command("conflicts list", "conflicts", "list", status=1)
            command(f"conflicts resolve --all {way}", "conflicts", "resolve", "--all", way)
            p.drain()
        agreed(rows + 2 * conflicts, rows)

        p.source(f"select tieout.emit('order', g::text, 'Paid', to_json(g)) from generate_series(1, {conflicts}) g")
        command(f"{conflicts:,} calls to a sink", "run", "--until-idle")
        assert sorted(map(int, (p.folder / "calls").read_text().split())) == list(range(1, conflicts + 1))
