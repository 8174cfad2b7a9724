"""How values are written on a page."""

import difflib
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
from flask import Flask
from markupsafe import Markup, escape
from rich.filesize import decimal

from tieout.model.errors import counted, redact
from tieout.model.messages import key_text
from tieout.model.times import ago, span
from tieout.telemetry.logs import printable

_LONGEST_INDENTED = 20_000
_LONGEST_SHOWN = 100_000
_MOST_COMPARED_LINES = 500
_TONES = {
    **dict.fromkeys(("agreed", "done", "completed", "replay"), "good"),
    **dict.fromkeys(("repaired", "unverified", "waiting", "blocked", "loading", "compensating", "open"), "unsure"),
    **dict.fromkeys(("diverged", "dead", "halted", "failed", "stuck", "in doubt", "given up", "discard"), "bad"),
}


def install(app: Flask) -> None:
    app.jinja_env.finalize = _shown
    # A password may well be the pipeline's name, and masking that would break every link.
    app.jinja_env.globals["url_for"] = lambda *arguments, **values: escape(app.url_for(*arguments, **values))
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.filters.update(
        ago=ago,
        span=span,
        counted=counted,
        bytes=decimal,
        key=key_text,
        indented=indented,
        clip=clip,
        number="{:,}".format,
        signed=_signed,
        utc=_utc,
        tone=lambda word: _TONES.get(word, "plain"),
    )


def _shown(value: Any) -> Any:
    """Every value passes through here, and is escaped afterwards. A form's field must not change, and uses `|e`."""
    if value is None:
        return ""
    if isinstance(value, Markup):
        return value
    text = redact(str(value))
    return text if text.isprintable() else printable(text)


def clip(text: str | None, length: int = _LONGEST_SHOWN) -> str:
    """Secrets go first: half of one would not be recognised."""
    text = redact(text or "")
    return text if len(text) <= length else f"{text[:length]}…"


def indented(text: str) -> str:
    """Small JSON is laid out, with every digit and escape as it was."""
    try:
        laid_out = msgspec.json.format(text) if len(text) < _LONGEST_INDENTED else text
    except (msgspec.DecodeError, RecursionError):
        return text
    return laid_out if len(laid_out) < _LONGEST_SHOWN else text


def changes(before: bytes, after: bytes) -> list[str]:
    """Lines that start with a space, - or +."""
    old, new = (clip(indented(side.decode(errors="backslashreplace"))).split("\n") for side in (before, after))
    if old == new and max(len(before), len(after)) > _LONGEST_SHOWN and before != after:
        return [" The change lies beyond the part that can be shown here."]
    if len(old) + len(new) > _MOST_COMPARED_LINES * 2:  # comparing them could take seconds
        return ["-" + "\n".join(old), "+" + "\n".join(new)]
    lines = list(difflib.unified_diff(old, new, lineterm="", n=4))[3:]
    return [" …" if line.startswith("@@") else line for line in lines]


def _signed(number: int | Decimal) -> str:
    return f"{number:+,}".replace("-", "−") if number else "0"


def _utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
