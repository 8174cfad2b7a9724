"""Timing, and the report."""

import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.pipeline import Pipeline, eventually


class Bench:
    def __init__(self, stack, folder, options):
        self.stack, self.folder, self.options = stack, folder, options
        self.missed = []

    def size(self, usual):
        return int(usual * self.options.scale)

    def pipeline(self):
        return contextlib.closing(Pipeline(self.stack, self.folder))

    def interleave(self, contenders):
        """Run each in turn, several times. Each returns {label: figure}. Prints them, and returns their medians."""
        figures = defaultdict(list)
        for _ in range(self.options.repeats):
            for contender in contenders:
                for label, figure in contender().items():
                    figures[label].append(figure)
        for label, values in figures.items():
            print(
                f"  {label:<70}{_number(statistics.median(values)):>10}  ({_number(min(values))} to "
                f"{_number(max(values))})",
                flush=True,
            )
        return {label: statistics.median(values) for label, values in figures.items()}

    def target(self, label, figure, *, at_least=None, at_most=None):
        met = figure >= at_least if at_most is None else figure <= at_most
        goal = f"at least {at_least:,}" if at_most is None else f"at most {at_most:,}"
        print(f"  {'met   ' if met else 'MISSED'} {label:<63}{_number(figure):>10}  ({goal})", flush=True)
        if not met:
            self.missed.append(label)


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def peak_megabytes(process):
    """Linux keeps a process's highest resident size."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    return 0


class Command:
    """A tieout command, with the time that it took and the most memory that it had."""

    def __init__(self, p, *arguments, env=None):
        self._began = time.perf_counter()
        self._log = p.folder / "command.log"
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "tieout", *arguments]
            self.process = subprocess.Popen(
                command, cwd=p.folder, env=os.environ | p.env | (env or {}), stdout=log, stderr=log
            )

    def wait(self, status=0):
        peak = 0
        while self.process.poll() is None:
            peak = peak_megabytes(self.process) or peak
            time.sleep(0.02)
        self.seconds, self.megabytes = time.perf_counter() - self._began, peak
        self.output = self._log.read_text()
        assert self.process.returncode == status, self.output
        return self


def rate(done, total):
    """How fast `done()` gets to `total`, from its first step, so that start-up is left out."""
    start = done()
    first = eventually(lambda: (now := done()) > start and now, seconds=120)
    began = time.perf_counter()
    while done() < total:
        assert time.perf_counter() - began < 1800
        time.sleep(0.02)
    return (total - first) / (time.perf_counter() - began)


def reach_kafka(p, topic, count):
    """Wait until the topic has this many records, and return how many it has."""
    cluster = p.cluster
    topics = cluster.topics([topic]).values()
    return eventually(lambda: (ends := sum(cluster.ends(topics).values())) >= count and ends, seconds=900)


def drain(p, topic, total, *, status=0, env=None):
    """Have one consumer apply a topic from its start. Returns its rate, and the finished command."""
    p.target(f"update {p.state}.progress set next_offset = 0, fence = 0; truncate {p.state}.inbox, {p.state}.held")
    p.target(f"update {p.state}.pipeline set audited = 0")
    p.target("checkpoint")
    command = Command(p, "run", "--until-idle", env=env)
    speed = rate(
        lambda: int(p.target.one(f"select sum(next_offset) from {p.state}.progress where topic = %s", topic)), total
    )
    return speed, command.wait(status)


@contextlib.contextmanager
def collector():
    """Takes OTLP and drops it, so that what is measured is our side. Yields the variables that point at it."""

    class Sink(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()
