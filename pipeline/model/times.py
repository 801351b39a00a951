"""Times and durations, both in whole milliseconds."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
LATEST = 253_402_300_799_000  # the end of the year 9999

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1}
_PART = r"(\d{1,9}(?:\.\d{1,9})?) ?(ms|[dhms]) ?"


@lru_cache(maxsize=4096)
def parse_time(text: str) -> int:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError(f"{text[:60]!r} is not a time; write it like 2027-01-02T13:57:09Z") from None
    if moment.tzinfo is None:
        raise ValueError(f"the time {text!r} has no zone; add Z or an offset such as +01:00")
    return (moment - _EPOCH) // timedelta(milliseconds=1)


@lru_cache(maxsize=4096)
def format_time(ms: int) -> str:
    moment = _EPOCH + timedelta(milliseconds=ms)
    return moment.isoformat(timespec="milliseconds" if ms % SECOND else "seconds").replace("+00:00", "Z")


def parse_duration(text: str) -> int:
    text = text.strip()
    if text != "0" and not re.fullmatch(f"(?:{_PART}){{1,5}}", text, re.ASCII):
        raise ValueError(f"{text[:60]!r} is not a duration; give it a unit, as in 30s, 10m or 1h30m")
    return int(sum(Decimal(number) * _UNITS[unit] for number, unit in re.findall(_PART, text)))


def format_duration(ms: int) -> str:
    """The two largest units, as kubectl shows ages."""
    for large, small in ("dh", "hm", "ms"):
        if ms >= _UNITS[large]:
            count, rest = divmod(ms, _UNITS[large])
            return f"{count}{large}" + (f"{rest // _UNITS[small]}{small}" if rest >= _UNITS[small] else "")
    return f"{max(ms, 0) // SECOND}s"
