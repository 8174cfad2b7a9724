"""What one cell can mean. A spelling that depends on a convention gives a literal for each one that allows it."""

import re
from datetime import date, datetime, time
from decimal import Decimal

Readings = str | dict[str, str]

_MONTHS = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "января февраля марта апреля мая июня июля августа сентября октября ноября декабря",
)
MONTHS = {
    name[:length]: number
    for names in _MONTHS
    for number, name in enumerate(names.split(), 1)
    for length in (3, 4, len(name))
}
TRUTH = dict.fromkeys(["true", "t", "yes", "y", "1", "wahr", "ja", "истина", "да"], "t") | dict.fromkeys(
    ["false", "f", "no", "n", "0", "falsch", "nein", "ложь", "нет"], "f"
)
CURRENCY = re.compile(r"[$€£¥₽₴₸₹]")
_PLAIN = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u2009": " ", "’": "'", "−": "-", "–": "-"}) | {
    wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)
}
_SIGNED = re.compile(r"\((?P<a>.+)\)|-(?P<b>.+)|(?P<c>.+)-|\+?(?P<positive>.+)")
_NUMBERS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?P<by>[{other} '])(?:\d{{2,3}}(?P=by))*\d{{3}})(?:[{mark}](\d*))?([eE][-+]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_TIME = r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)? ?([ap]m)?"
_CLOCK = re.compile(_TIME, re.ASCII)
_MOMENT = re.compile(rf"(.+?)(?:(?:t|,? +){_TIME} ?(z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?")
_NUMERIC_DAY = re.compile(r"(\d{1,4})([-./]) ?(\d\d?)\2 ?(\d{1,4})\.?", re.ASCII)
_NAMED_DAY = re.compile(
    r"(?:[^\W\d]+, )?(\w+?)(?:st|nd|rd|th)?[-./ ]+(\w+?)(?:st|nd|rd|th)?[-./, ]+(\d\d|\d{4})(?: ?г\.?)?"
)


def agreed(readings: dict[str, str], conventions: int) -> Readings:
    return (
        next(iter(readings.values())) if len(readings) == conventions and len({*readings.values()}) == 1 else readings
    )


def plain(number: Decimal) -> str:
    text = f"{number:f}" if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def number(text: str) -> Readings:
    """By decimal mark."""
    signed = _SIGNED.fullmatch(CURRENCY.sub("", text.translate(_PLAIN)).strip())
    if not signed:
        return {}
    digits, sign = signed[signed.lastgroup or 0].strip(), "" if signed["positive"] else "-"
    readings = {}
    for mark, pattern in _NUMBERS.items():
        if (found := pattern.fullmatch(digits)) and (found[1] or found[3]):
            whole = found[1].replace(found["by"], "") if found["by"] else found[1]
            readings[mark] = plain(Decimal(f"{sign}{whole}.{found[3] or ''}{found[4] or ''}"))
    return agreed(readings, 2)


def clock(text: str) -> time:
    if not (found := _CLOCK.fullmatch(text.translate(_PLAIN).lower())):
        raise ValueError
    return _time(*found.groups())


def _time(hours: str, minutes: str, seconds: str | None, fraction: str | None, half: str | None) -> time:
    if half and int(hours) > 12:
        raise ValueError
    hour = int(hours) % 12 + 12 * (half == "pm") if half else int(hours)
    return time(hour, int(minutes), int(seconds or 0), int((fraction or "").ljust(6, "0")[:6]))


def _day(year: str, month: str | int, day: str) -> date | None:
    try:
        century = {2: 2000 if int(year) < 69 else 1900, 4: 0}[len(year)]
        return date(century + int(year), int(month), int(day))
    except (KeyError, ValueError):
        return None


def _days(text: str, declared: str | None) -> dict[str, date | None]:
    """By order, which is "" for a spelling that has only one."""
    if found := _NUMERIC_DAY.fullmatch(text):
        a, mark, b, c = found.groups()
        if len(a) == 4:
            return {"": _day(a, b, c)}
        if mark == "." and not declared:  # nowhere does the month come first with dots
            return {"": _day(c, b, a)}
        return {"dmy": _day(c, b, a), "mdy": _day(c, a, b), "ymd": _day(a, b, c) if len(c) <= 2 else None}
    if len(text) == 8 and text.isdecimal():
        return {"": _day(text[:4], text[4:6], text[6:])}
    if found := _NAMED_DAY.fullmatch(text):
        a, b, c = found.groups()
        if a in MONTHS:
            return {"": _day(c, MONTHS[a], b)}
        if b in MONTHS:
            return {"": _day(a, MONTHS[b], c) if len(a) == 4 or declared == "ymd" else _day(c, MONTHS[b], a)}
    return {}


def moments(text: str, declared: str | None) -> dict[str, datetime]:
    """By the order of day, month and year."""
    if not (found := _MOMENT.fullmatch(text.translate(_PLAIN).lower())):
        return {}
    at = _time(*found.groups()[1:6]) if found[2] else time()
    if offset := found[7]:
        at = time.fromisoformat(at.isoformat() + ("Z" if offset.isalpha() else offset))
    return {order: datetime.combine(day, at) for order, day in _days(found[1], declared).items() if day}
