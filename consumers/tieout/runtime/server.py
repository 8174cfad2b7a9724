"""/metrics, /healthz and /readyz."""

import contextlib
import logging
import socket
import sys
import threading
import time
from collections.abc import Iterator
from socketserver import ThreadingTCPServer

from prometheus_client import REGISTRY, MetricsHandler

from tieout.config import Config
from tieout.model.errors import ConfigError
from tieout.runtime.consumer import Consumer
from tieout.runtime.gauges import StatusCollector
from tieout.runtime.jobs import Jobs

log = logging.getLogger(__name__)

_STUCK_SECONDS = 120


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise ConfigError(f"--listen takes HOST:PORT, such as 127.0.0.1:9464, not {text!r}.")
    return host.strip("[]") or "127.0.0.1", int(port)


@contextlib.contextmanager
def serving(listen: tuple[str, int], config: Config, consumer: Consumer | None, jobs: Jobs) -> Iterator[None]:
    def unhealthy() -> str | None:
        """Only what a restart would cure. A halt is not that, nor is an outage that delays the start."""
        stuck = consumer and consumer.announced and time.monotonic() - consumer.alive_at > _STUCK_SECONDS
        return "the consumer's loop is stuck" if stuck else None

    def unready() -> str | None:
        """Causes can quote a row, so they stay in `tieout status`."""
        if (consumer and consumer.halted) or (jobs.status and jobs.status.halts):
            return "halted; see tieout status"
        if jobs.status is None or (consumer and not consumer.ready):
            return "starting, or waiting out an outage"
        needed = ("target", "kafka") if consumer else ("source", "target")
        return next(
            (f"the {name} does not answer" for name in needed if not jobs.status.reachable.get(name, True)), None
        )

    class Handler(MetricsHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif check := {"/healthz": unhealthy, "/readyz": unready}.get(path):
                trouble = check()
                self.send_response(503 if trouble else 200)
                self.send_header("Content-Type", "text/plain")
                self.end_headers()
                self.wfile.write(f"{trouble or 'ok'}\n".encode())
            else:
                self.send_error(404, "Try /metrics, /healthz or /readyz")

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in listen[0] else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: object, client_address: object) -> None:
            if not isinstance(sys.exception(), OSError):  # a probe that hangs up is no news
                log.exception("A request to --listen failed")

    try:
        server = Server(listen, Handler)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {listen[0]}:{listen[1]}: {error.strerror}. Choose another address."
        ) from None
    collector = StatusCollector(config, lambda: jobs.status)
    REGISTRY.register(collector)
    threading.Thread(target=server.serve_forever, args=[0.1], name="server", daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        REGISTRY.unregister(collector)
