"""The time and memory of every command and API, through a pipeline's whole life, on each input. Single runs."""

import json
import traceback

import tieout
from benchmarks import measure
from benchmarks.inputs import INPUTS
from benchmarks.measure import Command, timed

MOST_UPDATED = 100_000
SETTINGS = '[tables."docs*"]\n[keep]\nmessages = true\n[dead_letters]\nattempts = 1\nflood = 10000000'
HANDLERS = """
import os

@app.on("note", "Written")
def one(event, tx):
    if os.environ.get("POISON"):
        raise ValueError("poison")
    tx.execute("insert into notes values (%s)", [event.payload["number"]])

@app.on_batch("note", "Batched")
def many(events, tx):
    tx.execute("insert into notes select unnest(%s::int[])", [[event.payload["number"] for event in events]])
"""


def run(bench):
    names, failed = bench.options.case or INPUTS, []
    assert set(names) <= set(INPUTS), f"--case takes {', '.join(INPUTS)}"
    for name in names:
        with bench.pipeline() as p:
            try:
                Life(bench, p, name).run()
            except AssertionError:  # the other inputs are still wanted
                traceback.print_exc()
                failed.append(name)
    bench.target(f"inputs with a wrong result {failed or ''}", len(failed), at_most=0)
    peaks = [cost["megabytes"] or 0 for cost in bench.results["costs"].values()]
    bench.target("the most memory of any command, MB", max(peaks, default=0), at_most=250)


class Life:
    def __init__(self, bench, p, name):
        self.bench, self.p, self.name, self.input = bench, p, name, INPUTS[name]
        self.rows = max(bench.size(self.input.rows), min(self.input.rows, 10))
        self.events = max(bench.size(self.input.events), 10)

    def command(self, *arguments, status=0, label=None, env=None):
        done = Command(self.p, *map(str, arguments), env=env).wait(status)
        self.bench.cost(f"{self.name}: {label or ' '.join(arguments)}", done.seconds, done.megabytes)
        return done.output

    def catch_up(self, label, **options):
        """Time the consumer alone: Kafka has everything before it starts."""
        measure.flush(self.p)
        self.command("run", "--until-idle", label=f"run: {label}", **options)

    def run(self):
        stages = self.install, self.changes, self.reconcile, self.handlers, self.dead_letters
        for stage in (*stages, self.migrate, self.maintain):
            stage()

    def install(self):
        p, input = self.p, self.input
        for table in input.names:
            input.create(p.source, table)
            input.insert(p.source, table, self.rows)
        p.target("create table notes (number int)")
        self.command("--help")
        self.command("init")
        p.configure(SETTINGS, top='owner = "bench"', handlers=HANDLERS)
        self.command("sql", "install")
        self.command("setup", "--dry-run")
        self.command("setup")
        if input.ledger:
            input.fill_ledger(p, self.rows)
        if input.inbox:
            input.fill_inbox(p, self.bench.size(input.inbox))
        self.command("run", "--until-idle", label="run: nothing to do" if input.ledger else "run: first load")
        self.command("setup", label="setup, again")

    def changes(self):
        p, count = self.p, min(self.rows, self.bench.size(MOST_UPDATED)) or 1
        scattered = f"where id % {self.rows // count} = 0" if self.input.ledger else ""
        updates = [f"update {table} set amount = amount + 1 {scattered}" for table in self.input.names]
        if self.input.hot_updates:
            updates = [
                f"""do $$ begin for n in 1..{self.bench.size(self.input.hot_updates)} loop
                       set local synchronous_commit = off; {updates[0]}; commit; end loop; end $$"""
            ]
        self.bench.cost(f"{self.name}: capture, with the source's updates", sum(timed(p.source, u) for u in updates))
        self.catch_up("changes")

    def reconcile(self):
        p = self.p
        p.target("update docs0 set amount = -1 where ctid = any (array(select ctid from docs0 limit 100))")
        report = self.command("reconcile", "--repair", "--json", label="reconcile --repair")
        self.command("reconcile", "--undo", json.loads(report[report.index("{") :])["run"], label="reconcile --undo")
        assert p.target.one("select count(*) from docs0 where amount = -1") == min(self.rows, 100)
        self.command("explain", "docs0", *self.input.key, status=None, label="explain")
        self.command("rederive", "docs0", label="rederive")
        self.command("reconcile")
        self.input.check(p)

    def emit(self, type):
        text = "x" * self.input.payload_bytes
        with self.p.source.connect() as conn:
            for number in range(self.events):
                tieout.emit(conn, "note", number % self.input.event_keys, type, {"number": number, "text": text})

    def handled(self):
        found = self.p.target("select count(*), count(distinct number) from notes")
        assert found == [(self.events, self.events)], found
        self.p.target("truncate notes")

    def handlers(self):
        self.bench.cost(f"{self.name}: tieout.emit, {self.events:,} times", timed(self.emit, "Written"))
        self.catch_up("app.on")
        self.handled()
        self.command("rerun", "note", "--since", "2000-01-01", label="rerun")
        self.handled()
        self.emit("Batched")
        self.catch_up("app.on_batch")
        self.handled()

    def dead_letters(self):
        self.emit("Written")
        self.catch_up("parking every event", status=1, env={"POISON": "1"})
        first = self.p.target.one(f"select min(id) from {self.p.state}.held")
        self.command("status", status=1, label="status, with dead letters")
        self.command("dlq", "list", status=1)
        self.command("dlq", "show", first, label="dlq show")
        self.command("dlq", "edit", "--all", "--set", '{"edited": true}', label="dlq edit --all")
        self.command("dlq", "replay", "--all")
        self.handled()
        self.command("dlq", "trail")

    def migrate(self):
        p = self.p
        consumer = p.start()
        p.sync()
        with p.source.connect() as conn:
            conn.execute("update docs0 set amount = 7 where ctid = any (array(select ctid from docs0 limit 100))")
            token = tieout.token(conn)
        with p.exported():
            seconds = timed(lambda: tieout.wait_for(token, 60, config=p.folder / "tieout.toml"))
        self.bench.cost(f"{self.name}: tieout.wait_for, the first call", seconds)
        assert p.target.one("select count(*) from docs0 where amount = 7") == min(self.rows, 100)
        self.command("cutover", "docs*", "--check", label="cutover --check")
        self.command("cutover", "docs*", label="cutover")
        consumer.terminate()
        consumer.wait()
        self.command("cutover", "docs*", "--undo", "--yes", label="cutover --undo")

    def maintain(self):
        self.command("heal")
        self.command("status", status=None)
        self.command("doctor", status=None)
        self.command("connector", "status")
        self.command("repartition", "8", label="repartition")
        self.command("teardown", "--yes")
