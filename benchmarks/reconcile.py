"""Reconciliation beside reladiff, and its memory on tables that are large or wholly different."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import peers, workload
from benchmarks.measure import Command

DIFFERENCES = 100
# Its default bisection is faster here than those that reach small segments in two rounds.
RELADIFF = ["-k", "id", "-c", "%", "--assume-unique-key", "-j", "2"]


def fill(p, rows):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda db: workload.fill(db, rows, "unlogged"), (p.source, p.target)))


def beside_reladiff(bench):
    rows, peer = bench.size(3_000_000), peers.install(bench, "reladiff")
    with bench.pipeline() as p:
        fill(p, rows)
        # A streaming pipeline, as users run it: the fence confirms, and no settling time is needed.
        p.configure("[tables.docs]").setup(skip=["connector"])
        p.target(f"update {p.state}.tables set loaded = true, doubt = null")

        alone = p.folder / "alone.toml"
        alone.write_text(
            'name = "alone"\n[source]\ndsn = "${TIEOUT_SOURCE_DSN}"\n[target]\ndsn = "${TIEOUT_TARGET_DSN}"'
        )

        def ours(expected, name="tieout", *options):
            command = Command(p, "reconcile", "docs", "--json", *options).wait(int(bool(expected)))
            report = json.loads(command.output[command.output.index("{") :])
            assert report["tables"][0]["changed"] == expected
            label = f"{name}, {expected} differences"
            return {f"{label}, s": command.seconds, f"{label}, MB": command.megabytes}

        def theirs(expected):
            began = time.perf_counter()
            command = [peer / "reladiff", p.source.dsn, "docs", p.target.dsn, "docs", *RELADIFF]
            assert sum(line.startswith(b"+ ") for line in subprocess.check_output(command).splitlines()) == expected
            return {f"reladiff, {expected} differences, s": time.perf_counter() - began}

        for expected in (0, DIFFERENCES):
            p.target(
                f"update docs set status = 'void' where id in (select 1 + g * 7368787 % {rows} "
                f"from generate_series(1::bigint, {expected}) g)"
            )
            sides = [partial(side, expected) for side in (ours, *[theirs] * bool(peer))]
            found = bench.interleave(sides + [partial(ours, expected, "alone", "--config", alone)] * bool(expected))
            if peer and expected:
                times = found[f"reladiff, {expected} differences, s"] / found[f"alone, {expected} differences, s"]
                bench.target("with no stream, and so with settling: times better than reladiff", times, at_least=4)
            if peer:
                times = found[f"reladiff, {expected} differences, s"] / found[f"tieout, {expected} differences, s"]
                bench.versus(
                    f"Reconcile, {expected or 'no'} differences", "reladiff", times, at_least=5 if expected else 2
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
            assert "docs: diverged" in command.output
            bench.figure(f"{label}, s", command.seconds)
            bench.target(f"memory, {label}, MB", command.megabytes, at_most=250)
