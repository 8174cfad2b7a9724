"""A nightly export of a million rows, of which 1% have changed; and a workbook."""

import openpyxl

from benchmarks import workload
from benchmarks.measure import Command

TABLE = """
[tables.docs]
capture = "file"
key = ["id"]
file = { snapshots = "docs-*.csv" }
"""


def snapshot(bench):
    rows = bench.size(1_000_000)
    with bench.pipeline() as p:
        p.source(f"create table docs ({workload.COLUMNS}); {workload.insert('docs', 1, rows)}")
        p.target(f"create table docs ({workload.COLUMNS})")
        nights = iter(range(100))

        def export():
            path = p.folder / f"docs-{next(nights)}.csv"
            statement = "copy (select * from docs order by id) to stdout (format csv, header)"
            with p.source.connect() as conn, conn.cursor().copy(statement) as copy, path.open("wb") as file:
                file.writelines(copy)
            path.with_suffix(".done").touch()

        export()
        p.configure(TABLE, source=False).setup()
        first = Command(p, "run", "--until-idle").wait()
        bench.cost("the first file", first.seconds, first.megabytes)

        def night():
            p.source("update docs set amount = amount + 1 where id % 100 = 0")
            export()
            run = Command(p, "run", "--until-idle").wait()
            assert workload.digest(p.target) == workload.digest(p.source)
            return {"from the file to the replica, s": run.seconds, "memory, MB": run.megabytes}

        found = bench.interleave([night])
    bench.target("a snapshot with 1% changed, s", found["from the file to the replica, s"], at_most=30)
    bench.target("its memory, MB", found["memory, MB"], at_most=250)
    workbook(bench, rows // 20)


def workbook(bench, rows):
    with bench.pipeline() as p:
        p.source(f"create table docs ({workload.COLUMNS}); {workload.insert('docs', 1, rows)}")
        p.target(f"create table docs ({workload.COLUMNS})")
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in [workload.NAMES, *p.source(f"select {', '.join(workload.NAMES)}::text from docs")]:
            sheet.append(row)
        book.save(p.folder / "docs-1.xlsx")
        (p.folder / "docs-1.done").touch()
        p.configure(TABLE.replace(".csv", ".xlsx"), source=False).setup()
        done = Command(p, "run", "--until-idle").wait()
        workload.check(p)
        bench.cost(f"a first xlsx file of {rows:,} rows", done.seconds, done.megabytes)
