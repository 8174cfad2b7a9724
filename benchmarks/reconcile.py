"""Reconciliation beside reladiff, and its memory on tables that are large or wholly different."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import workload
from benchmarks.measure import Command
from tieout.stack.system import cache_dir

DIFFERENCES = 100
# Its default bisection, and two that reach small segments in two rounds on this many rows.
RELADIFF_SETTINGS = [
    ["-j", "2"],
    ["-j", "2", "--bisection-factor", "64", "--bisection-threshold", "1024"],
    ["-j", "2", "--bisection-factor", "128", "--bisection-threshold", "256"],
]


def reladiff():
    folder = cache_dir() / "reladiff"
    if not (folder / "bin/reladiff").exists():
        subprocess.check_call([sys.executable, "-m", "venv", folder])
        subprocess.check_call([folder / "bin/pip", "install", "--quiet", "reladiff==0.6.0", "psycopg2-binary"])
    return folder / "bin/reladiff"


def fill(p, rows):
    def one(db):
        db(
            f"create unlogged table docs ({workload.COLUMNS.replace('primary key', '')}); "
            f"{workload.insert('docs', 1, rows)}"
        )
        db("alter table docs add primary key (id)")
        db("vacuum analyze docs")

    with ThreadPoolExecutor() as pool:
        list(pool.map(one, (p.source, p.target)))


def beside_reladiff(bench):
    rows, peer = bench.size(3_000_000), reladiff()
    with bench.pipeline() as p:
        fill(p, rows)
        # A streaming pipeline, as users run it: the fence confirms, and no settling time is needed.
        p.configure("[tables.docs]").setup(skip=["connector"])
        p.target(f"update {p.state}.tables set loaded = true, doubt = null")

        def ours(expected):
            command = Command(p, "reconcile", "docs", "--json").wait(int(bool(expected)))
            report = json.loads(command.output[command.output.index("{") :])
            assert report["tables"][0]["changed"] == expected
            return {"tieout, s": command.seconds, "  memory, MB": command.megabytes}

        def theirs(expected, settings):
            began = time.perf_counter()
            command = [
                peer,
                p.source.dsn,
                "docs",
                p.target.dsn,
                "docs",
                "-k",
                "id",
                "-c",
                "%",
                "--assume-unique-key",
                *settings,
            ]
            assert sum(line.startswith(b"+ ") for line in subprocess.check_output(command).splitlines()) == expected
            return {f"reladiff {' '.join(settings)}, s": time.perf_counter() - began}

        for expected, times in ((0, 2), (DIFFERENCES, 5)):
            p.target(
                f"update docs set status = 'void' where id in (select 1 + g * 7368787 % {rows} "
                f"from generate_series(1::bigint, {expected}) g)"
            )
            runs = [
                lambda n=expected, settings=settings: theirs(n, settings)
                for settings in RELADIFF_SETTINGS[: 3 if expected else 1]
            ]
            found = bench.interleave([lambda n=expected: ours(n), *runs])
            best = min(seconds for label, seconds in found.items() if label.startswith("reladiff"))
            bench.target(
                f"times reladiff's best, with {expected} differences", best / found["tieout, s"], at_least=times
            )


def memory(bench):
    for label, rows, damage, status in (
        ("ten times the rows", bench.size(30_000_000), "id % 300000 = 0", 1),
        ("every row differs", bench.size(3_000_000), "true", 1),
    ):
        with bench.pipeline() as p:
            fill(p, rows)
            p.target(f"update docs set status = 'void' where {damage}")
            command = Command(p.configure(stream=""), "reconcile").wait(status)
            print(f"  {command.output.partition('docs: diverged. ')[2].splitlines()[0]} {command.seconds:.0f} s")
            bench.target(f"memory, {label}, MB", command.megabytes, at_most=250)
