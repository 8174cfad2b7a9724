"""Lengths of time and time zones, as people write and read them."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def ago(moment: datetime) -> str:
    return f"{span((datetime.now(UTC) - moment).total_seconds())} ago"


_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def duration(text: str) -> timedelta:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(ms|s|m|h|d|w)", text.strip().lower())
    if not found:
        raise ValueError(f'{text!r} is not a duration. Write a number and a unit, such as "30s", "5m", "12h" or "7d"')
    return timedelta(seconds=float(found[1]) * _UNITS[found[2]])


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f'{name!r} is not a time zone. Use a name such as "Europe/Riga"') from None
