"""Formats text and numbers for a terminal or a page."""

import json
import re
from typing import Any

SURROGATE = re.compile("[\ud800-\udfff]")
"""Matches half of a character pair. A Python string can hold one, but UTF-8 cannot."""
TIME_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def cut(text: str, limit: int) -> str:
    """Shorten text to `limit` characters, ending it with an ellipsis if anything was removed."""
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def printable(text: str, limit: int | None = None) -> str:
    """Put text on one line, and escape its control characters so that a terminal cannot act on them."""
    text = text if limit is None else cut(text, limit)
    return _CONTROL.sub(lambda match: " " if match[0] in "\r\n\t" else ascii(match[0])[1:-1], text)


def readable(text: str) -> str:
    """Escape control characters as `printable` does, but keep newlines and tabs."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in "\n\t" else printable(match[0]), text)


def dollars(amount: float | None, priced: bool = True) -> str:
    """Format a cost. `None` is a cost that is unknown, and `priced=False` one that is known in part."""
    if amount is None:
        return "unpriced"
    digits = 2 if amount >= 1 or amount == 0 else 4 if amount >= 0.001 else 6 if amount >= 1e-6 else 8
    return f"${amount:,.{digits}f}" + ("" if priced else " + unpriced")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for size, unit in (*TIME_UNITS, (1, "s")):
        if seconds >= size:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds * 1000:.0f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def visible_json(data: Any, indent: int | None) -> str:
    """Write JSON in which every control character inside a string is escaped."""
    text = json.dumps(data, ensure_ascii=False, indent=indent)
    return _CONTROL.sub(lambda match: "\n" if match[0] == "\n" else f"\\u{ord(match[0]):04x}", text)


def cut_bytes(text: str, limit: int) -> str:
    """The text, cut to `limit` bytes of UTF-8 with a note of its size, if it is longer than that."""
    encoded = text.encode(errors="replace")
    if len(encoded) <= limit:
        return text
    return f"{encoded[:limit].decode(errors='ignore')}… [truncated from {len(encoded):,} bytes]"
