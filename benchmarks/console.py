"""How long the console's pages take, with a great many dead letters."""

from functools import partial
from uuid import uuid4

from benchmarks.measure import timed
from tests.support.console import console
from tests.support.pipeline import eventually

TABLE = "create table docs (id int primary key, day date, account int, amount numeric(12, 2))"
SECTION = '[tables.docs]\nreconcile = { by = ["day", "account"], sum = ["amount"] }'
COPIED = (
    'state, stream, claimed, ordered, error, traceback, topic, partition, "offset", raw_key, raw_value, raw_headers'
)


def pages(bench):
    letters = bench.size(200_000)
    with bench.pipeline() as p:
        p.source(
            f"{TABLE}; insert into docs select n, current_date - n % 31, n % 40, n from generate_series(1, 9999) n"
        )
        p.target(f"{TABLE}; alter table docs add check (amount > 0)")
        p.configure(SECTION, top='owner = "benchmarks"').setup()
        consumer = p.start()
        p.sync()
        p.target("update docs set amount = amount + 1 where id % 3 = 0")
        p.cli("reconcile", "docs", status=1)
        p.source("update docs set amount = -1 where id = 1")
        p.sync()
        consumer.terminate()
        consumer.wait()
        # One real letter, copied: nine in ten share its cause, and each has a step in the trail.
        p.target(
            f"""insert into {p.state}.held (key, event_id, version, cause, {COPIED})
                select n, gen_random_uuid(), version, concat(cause, case when n % 10 = 0 then n % 200 end), {COPIED}
                from {p.state}.held, generate_series(2, {letters}) n;
                insert into {p.state}.held_trail (action, actor, held_id, stream, key, event_id, cause)
                select 'replay', 'benchmarks', id, stream, key, event_id, cause from {p.state}.held"""
        )
        p.target(f"vacuum analyze {p.state}.held, {p.state}.held_trail")
        cause = p.target.one(f"select cause from {p.state}.held where id = 1")
        group = {"state": "dead", "stream": "table docs", "cause": cause}
        asked = {
            "overview": ("/", {}),
            "causes": ("/letters", {}),
            "the largest group": ("/letters/group", group),
            "its last page": ("/letters/group", group | {"after": letters - 50}),
            "one letter": (f"/letters/{letters // 2}", {}),
            "preview of its replay": ("/letters/replay", {"id": letters // 2}),
            "preview of the group's discard": ("/letters/discard", group),
            "preview of replaying all": ("/letters/replay", {"all": 1}),
            "audit trail": ("/letters/trail", {}),
            "search by key": ("/search", {"q": letters // 3}),
            "search for an unknown event_id": ("/search", {"q": str(uuid4())}),
            "reconciliation": ("/reconciliation", {}),
            "heat map of 1,240 buckets": ("/reconciliation/table", {"table": "docs"}),
            "one row": ("/reconciliation/row", {"table": "docs", "key": 3}),
        }
        with console(p) as served:
            eventually(lambda: f"{letters:,}" in served.read("/"))

            def each_page():
                return {
                    f"{label}, ms": 1000 * timed(partial(served.get, path, **parameters))
                    for label, (path, parameters) in asked.items()
                }

            slowest = max(bench.interleave([each_page]).values())
        bench.target(f"the slowest page with {letters:,} dead letters, ms", slowest, at_most=300)
