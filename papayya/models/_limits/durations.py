"""Reads the ways in which providers say how long to wait."""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Mapping
from datetime import datetime

_NUMBER = r"\d{1,15}(?:\.\d{1,15})?"
DURATION = rf"(?:{_NUMBER} ?(?:ms|[hms])[a-z]*)+"
"""Matches Go's durations, such as `2m59.56s`, and words such as `20 seconds`."""
_UNITS = {"ms": 0.001, "mil": 0.001, "h": 3600, "m": 60, "s": 1}


def seconds_until(text: str, headers: Mapping[str, str]) -> float | None:
    """Read a duration, a number of seconds, a Unix time or a date. `headers` may give the server's time."""
    text = text.strip()
    if re.fullmatch(DURATION, text):
        parts = re.findall(rf"({_NUMBER}) ?(ms|mil|[hms])[a-z]*", text)
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    moment = _moment(text)
    with contextlib.suppress(ValueError):
        if not math.isfinite(number := float(text)):
            return None
        if number < 1e9:
            return max(number, 0.0)
        moment = number / 1000 if number > 1e12 else number
    return None if moment is None else max(moment - _server_time(headers), 0.0)


def _server_time(headers: Mapping[str, str]) -> float:
    """This machine's time, unless the `Date` header, which has only whole seconds, shows it to be off."""
    now, stated = time.time(), _moment(headers.get("date", ""))
    return now if stated is None or abs(now - stated) < 5 else stated


def _moment(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(text):
            return email.utils.mktime_tz(date)
        return datetime.fromisoformat(text).timestamp()
    return None
