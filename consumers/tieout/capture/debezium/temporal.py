"""Dates, times and intervals, as PostgreSQL prints them under DateStyle ISO, IntervalStyle postgres and UTC.

Fractions keep every digit that the source gave, even those below a microsecond.
"""

import re
from collections.abc import Callable
from datetime import date as Date
from functools import lru_cache
from operator import index
from typing import Any

MILLIS, MICROS, NANOS = 10**3, 10**6, 10**9  # ticks in a second

_EPOCH = Date(1970, 1, 1).toordinal()
_CYCLE = 146_097  # days in 400 years, after which the calendar repeats
_MINUTES = [f"{minute // 60:02}:{minute % 60:02}:" for minute in range(1440)]
_SECONDS = [f"{second:02}" for second in range(60)]
_ENDLESS_DATES = {2146033979: "infinity", -2147472692: "infinity", -2147472691: "-infinity"}
_ENDLESS_TICKS = {
    9223372036825200000: "infinity",
    2**63 - 1: "infinity",
    -9223372036832400000: "-infinity",
    -(2**63): "-infinity",
}
_ENDLESS_WORDS = {
    "infinity": "infinity",
    "-infinity": "-infinity",
    "POSITIVE_INFINITY": "infinity",
    "NEGATIVE_INFINITY": "-infinity",
}

_DATE = r"([+-]?\d{4,9})-(\d\d)-(\d\d)"
_TIME = r"([01]\d|2[0-4]):([0-5]\d)(?::([0-5]\d)(?:\.(\d{1,9}))?)?"
_ZONE = r"(Z|[+-]\d\d(?::\d\d){0,2})"
_iso_date = re.compile(f"{_DATE}Z?", re.ASCII).fullmatch
_iso_time = re.compile(f"{_TIME}{_ZONE}?", re.ASCII).fullmatch
_iso_timestamp = re.compile(f"{_DATE}T{_TIME}{_ZONE}?", re.ASCII).fullmatch
_in_utc = re.compile(r"[1-9]\d\d\d-\d\d-\d\dT[0-2]\d:\d\d:\d\d(?:\.\d{1,6})?Z", re.ASCII).fullmatch
_iso_interval = re.compile(
    r"P(-?\d{1,10})Y(-?\d{1,10})M(-?\d{1,10})DT(-?\d{1,12})H(-?\d{1,12})M(-?)(\d{1,15})(?:\.(\d{1,9})0*)?S", re.ASCII
).fullmatch


@lru_cache(maxsize=8192)
def _calendar(days: int) -> tuple[str, str]:
    """The date, and its era."""
    if not -2_440_588 <= days <= 2_145_042_905:
        raise ValueError("it is outside PostgreSQL's calendar")
    cycles, rest = divmod(days + _EPOCH - 1, _CYCLE)
    day = Date.fromordinal(rest + 1)
    year = day.year + 400 * cycles
    return f"{year if year > 0 else 1 - year:04}-{day.month:02}-{day.day:02}", "" if year > 0 else " BC"


def _days(year: int, month: int, day: int) -> int:
    cycles, rest = divmod(index(year) - 1, 400)
    return Date(rest + 1, month, day).toordinal() + cycles * _CYCLE - _EPOCH


def _nanos(hours: int, minutes: int, seconds: int, nanos: int) -> int:
    return (index(hours) * 3600 + index(minutes) * 60 + index(seconds)) * NANOS + index(nanos)


def _parts(match: Callable[[str], re.Match[str] | None], text: str) -> tuple[str, ...]:
    if not (found := match(text)):
        raise ValueError("it is not in ISO 8601 form")
    return found.groups("0")


def _parsed_nanos(hours: str, minutes: str, seconds: str, fraction: str) -> int:
    return _nanos(int(hours), int(minutes), int(seconds), int(fraction.ljust(9, "0")))


def _offset(zone: str) -> int:
    if zone in ("Z", "0"):
        return 0
    seconds = sum(int(part) * unit for part, unit in zip(zone[1:].split(":"), (3600, 60, 1), strict=False))
    return -seconds if zone[0] == "-" else seconds


@lru_cache(maxsize=8192)
def date(days: int) -> str:
    return _ENDLESS_DATES.get(days) or "".join(_calendar(days))


def clock(ticks: int, unit: int) -> str:
    """A time of day, or one of MySQL's times, which may be negative or longer than a day."""
    seconds, fraction = divmod(abs(ticks), unit)
    text = f"{'-' if ticks < 0 else ''}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{text}.{str(unit + fraction)[1:].rstrip('0')}" if fraction else text


def timestamp(unit: int, zone: str = "") -> Callable[[int], str]:
    def literal(ticks: int) -> str:
        if ticks in _ENDLESS_TICKS:
            return _ENDLESS_TICKS[ticks]
        seconds = ticks // unit
        day, era = _calendar(seconds // 86400)
        fraction = f".{str(unit + ticks % unit)[1:].rstrip('0')}" if ticks % unit else ""
        return f"{day} {_MINUTES[seconds // 60 % 1440]}{_SECONDS[seconds % 60]}{fraction}{zone}{era}"

    return literal


_local, _zoned = timestamp(NANOS), timestamp(NANOS, "+00")


def _zoned_time(nanos: int, offset: int) -> str:
    zone = clock(abs(offset), 1).removesuffix(":00").removesuffix(":00")
    return f"{clock(nanos, NANOS)}{'-' if offset < 0 else '+'}{zone}"


def interval(months: int, days: int, nanos: int) -> str:
    years = abs(months) // 12 * (-1 if months < 0 else 1)
    words, after_negative = [], False
    for count, unit in ((years, "year"), (months - years * 12, "mon"), (days, "day")):
        if count:
            words.append(f"{'+' if after_negative and count > 0 else ''}{count} {unit}{'' if count == 1 else 's'}")
            after_negative = count < 0
    if nanos or not words:
        words.append(f"{'+' if after_negative and nanos > 0 else ''}{clock(nanos, NANOS)}")
    return " ".join(words)


def iso_date(text: str) -> str:
    return _ENDLESS_WORDS.get(text) or date(_days(*map(int, _parts(_iso_date, text))))


def iso_time(text: str) -> str:
    return clock(_parsed_nanos(*_parts(_iso_time, text)[:4]), NANOS)


def iso_zoned_time(text: str) -> str:
    *time, zone = _parts(_iso_time, text)
    return _zoned_time(_parsed_nanos(*time), _offset(zone))


def _instant(text: str, *, zoned: bool) -> int:
    year, month, day, *time, zone = _parts(_iso_timestamp, text)
    if zone == "0" if zoned else _offset(zone):
        raise ValueError("it has no time zone" if zoned else "it has a time zone")
    return (_days(int(year), int(month), int(day)) * 86400 - _offset(zone)) * NANOS + _parsed_nanos(*time)


def iso_timestamp(text: str) -> str:
    return _ENDLESS_WORDS.get(text) or _local(_instant(text, zoned=False))


def iso_zoned_timestamp(text: str) -> str:
    if _in_utc(text):
        return f"{text[:10]} {text[11:19]}{text[19:].rstrip('.0Z')}+00"
    return _ENDLESS_WORDS.get(text) or _zoned(_instant(text, zoned=True))


def iso_interval(text: str) -> str:
    years, months, days, hours, minutes, sign, seconds, fraction = _parts(_iso_interval, text)
    nanos = _parsed_nanos("0", "0", seconds, fraction) * (-1 if sign else 1)
    return interval(int(years) * 12 + int(months), int(days), _nanos(int(hours), int(minutes), 0, nanos))


def _field_days(value: dict[str, Any]) -> int:
    return _days(value["year"], value["month"], value["day"])


def _field_nanos(value: dict[str, Any]) -> int:
    return _nanos(value["hour"], value["minute"], value["second"], value["nanos"])


def _special(value: dict[str, Any]) -> str | None:
    return _ENDLESS_WORDS[value["specialValue"]] if value.get("specialValue") else None


def structured_date(value: dict[str, Any]) -> str:
    return _special(value) or date(_field_days(value))


def structured_time(value: dict[str, Any]) -> str:
    return clock(_field_nanos(value), NANOS)


def structured_zoned_time(value: dict[str, Any]) -> str:
    return _zoned_time(_field_nanos(value), index(value["offsetSeconds"]))


def structured_timestamp(value: dict[str, Any]) -> str:
    return _special(value) or _local(_field_days(value) * 86400 * NANOS + _field_nanos(value))


def structured_zoned_timestamp(value: dict[str, Any]) -> str:
    if special := _special(value):
        return special
    return _zoned((_field_days(value) * 86400 - index(value["offsetSeconds"])) * NANOS + _field_nanos(value))


def structured_interval(value: dict[str, Any]) -> str:
    nanos = _nanos(value["hours"], value["minutes"], value["seconds"], value["nanos"])
    return interval(index(value["years"]) * 12 + index(value["months"]), index(value["days"]), nanos)
