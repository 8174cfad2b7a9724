"""How much of a plain table's rate is kept with tracing, poison, a mapping, or 70 tables."""

from benchmarks import measure, workload

MAPPING = '[tables.docs]\ncolumns = { number = "doc_no", total = "amount + vat" }\nwhere = "account_id >= 0"'
SEVENTY = [f"docs{number}" for number in range(70)]
SHARES = {"traced": 0.9, "one poison change in 1,000": 0.5, "mapped": 0.8, "70 tables": 0.8}


def check_mapped(p):
    workload.check(
        p, "(select id, number, total::float from docs)", "(select id, doc_no, (amount + vat)::float from docs)"
    )


def run(bench):
    count = bench.size(140_000)
    with bench.pipeline() as p, bench.pipeline() as mapped, bench.pipeline() as many, measure.collector() as traces:
        backlogs = {}
        for pipeline, tables, sections in (
            (p, ["docs"], "[tables.docs]"),
            (mapped, ["docs"], MAPPING),
            (many, SEVENTY, '[tables."docs*"]'),
        ):
            workload.capture(pipeline, tables, sections)
            workload.write(pipeline, count, tables)
            backlogs[pipeline] = measure.backlog(pipeline, "changes")

        def speed(pipeline, tables=(), env=None):
            found, _ = measure.consume(pipeline, *backlogs[pipeline], env=env, changes=count)
            for table in tables:
                workload.check(pipeline, table)
            return found

        def with_poison():
            p.target("alter table docs add constraint poison check (id % 900 <> 1) not valid")
            found = speed(p)
            sound = "(select * from docs where id % 900 <> 1)"
            workload.check(p, "docs", sound)
            assert p.held() or not p.source("select from docs where id % 900 = 1")  # a small history deletes them all
            p.target("alter table docs drop constraint poison")
            return found

        def with_mapping():
            found = speed(mapped)
            check_mapped(mapped)
            return found

        def each():
            return {
                "one plain table, changes/s": speed(p, ["docs"]),
                "traced, changes/s": speed(p, ["docs"], traces),
                "one poison change in 1,000, changes/s": with_poison(),
                "mapped, changes/s": with_mapping(),
                "70 tables, changes/s": speed(many, SEVENTY),
            }

        found = bench.interleave([each])
    for label, share in SHARES.items():
        kept = found[f"{label}, changes/s"] / found["one plain table, changes/s"]
        bench.target(f"{label}: share of the plain rate", kept, at_least=share)
