"""Reads a provider's refusal of a request that came too soon."""

import re
import time
import zoneinfo
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple

from papayya.models._limits.durations import DURATION, seconds_until

_IN_BODY = re.compile(
    rf"""retry_?delay[\\"']*: *[\\"']*({DURATION})|(?:try again|retry) (?:in|after) ({DURATION})""", re.I
)
_RESET_IN_BODY = re.compile(r"""x-ratelimit-reset[\\"']*: *[\\"']*(\d+)""", re.I)
_DAILY = re.compile(r"per[ -]day|\((RPD|TPD)\)|daily (request |token )?(limit|quota)", re.I)
_GOOGLES_DAILY = re.compile(r"""quota_?id[\\"']*: *[\\"']*\w*PerDay""", re.I)
_TOO_LARGE = re.compile(r"request too large|tokens must be reduced", re.I)
_FIGURES = re.compile(r"Limit:? (\d{1,15}),(?: Used:? \d+,)? Requested:? ~?(\d{1,15})")
_NO_QUOTA = re.compile(r"""quota_?value[\\"']*: *[\\"']*0\b|, limit: 0\b""", re.I)
_SCANNED_CHARACTERS = 20_000


class Throttling(NamedTuple):
    """What a response with the status 429 says."""

    seconds: float | None = None
    """How long the provider asks to wait."""
    is_daily: bool = False
    """The limit is one per day. `seconds` is then the time until it resets."""
    never_fits: bool = False
    """The request is larger than the whole limit, so waiting cannot help."""


def asked_wait(headers: Mapping[str, str], body: str) -> float | None:
    """The seconds that an error's headers, or else its body, ask to wait. Header names are in lower case."""
    for name, unit in (("retry-after-ms", "ms"), ("retry-after", "")):
        if name in headers and (seconds := seconds_until(headers[name] + unit, headers)) is not None:
            return seconds
    said = _IN_BODY.findall(body[:_SCANNED_CHARACTERS])
    return max((seconds_until("".join(each).lower(), headers) or 0.0 for each in said), default=None)


def read_throttling(headers: Mapping[str, str], body: str) -> Throttling:
    body = body[:_SCANNED_CHARACTERS]
    seconds, figures = asked_wait(headers, body), _FIGURES.search(body)
    if _TOO_LARGE.search(body) or _NO_QUOTA.search(body) or (figures and int(figures[2]) > int(figures[1])):
        return Throttling(never_fits=True)
    if _GOOGLES_DAILY.search(body):  # Its `retryDelay` is that of a limit per minute.
        return Throttling(_until_midnight(_pacific_time()), is_daily=True)
    in_body = _RESET_IN_BODY.search(body)
    if seconds is None and (reset := headers.get("x-ratelimit-reset") or (in_body and in_body[1])):
        seconds = seconds_until(reset, headers)
    if not _DAILY.search(body):
        return Throttling(seconds)
    return Throttling(_until_midnight(UTC) if seconds is None else seconds, is_daily=True)


def _pacific_time() -> tzinfo:
    try:
        return zoneinfo.ZoneInfo("America/Los_Angeles")
    except zoneinfo.ZoneInfoNotFoundError:
        return timezone(timedelta(hours=-8))


def _until_midnight(zone: tzinfo) -> float:
    tomorrow = datetime.fromtimestamp(time.time(), zone) + timedelta(days=1)
    return tomorrow.replace(hour=0, minute=0, second=0, microsecond=0).timestamp() - time.time()
