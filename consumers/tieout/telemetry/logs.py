"""Logs for people on a terminal, and as JSON lines anywhere else. Known secrets are masked in both."""

import json
import logging
import sys
from datetime import UTC, datetime

from tieout.model.errors import redact


def _trace_id(record: logging.LogRecord) -> str | None:
    if given := getattr(record, "trace_id", None):
        return str(given)
    trace = sys.modules.get("opentelemetry.trace")
    context = trace.get_current_span().get_span_context() if trace else None
    return f"{context.trace_id:032x}" if context and context.is_valid else None


def printable(text: str) -> str:
    """Text from a message or a database, with no control character left for a terminal to obey."""
    return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)


class _Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        trace = f" (trace {trace_id})" if (trace_id := _trace_id(record)) else ""
        return printable(redact(f"{self.formatTime(record, '%H:%M:%S')} {level}{super().format(record)}{trace}"))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": redact(super().format(record)),
            "trace_id": _trace_id(record),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def configure(*, service: bool) -> None:
    """A `service` logs JSON unless it has a terminal; a one-off command always logs for people."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if service and not sys.stderr.isatty() else _Readable())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("httpx", "httpx2", "apprise"):  # they log addresses, which may hold credentials
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("psycopg").setLevel(logging.ERROR)  # it warns of each rollback on a lost connection
