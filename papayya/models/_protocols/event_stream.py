"""Splits a stream of server-sent events, and keeps each event's bytes so that they can be passed on."""

import json
import re
from typing import Any, NamedTuple

DONE = "[DONE]"
"""The data of the event with which chat completions end a stream."""

_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")
_BLANK_LINE = re.compile(rb"\r\n\r\n|\n\r?\n|\r\r")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Event(NamedTuple):
    raw: bytes
    data: Any
    """The event's JSON, or `DONE`. It is `None` for a comment, or for data that is not JSON."""


def is_event_stream(body: bytes) -> bool:
    """Whether a body starts as a stream of events does. Proxies mislabel them, so no header can tell."""
    return body[:100].removeprefix(_BYTE_ORDER_MARK).lstrip().startswith(_STARTS)


def parse_json(body: bytes) -> Any:
    """The body's JSON, or `None` if it is not JSON."""
    try:
        return json.loads(body.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None


class EventSplitter:
    """Turns the chunks of one body into events. Joined, the events' bytes are the body."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> list[Event]:
        """Return the events that this chunk completes."""
        searched, start, events = max(len(self._rest) - 3, 0), 0, []
        self._rest += chunk
        for end in [found.end() for found in _BLANK_LINE.finditer(self._rest, searched)]:
            events.append(_event(bytes(self._rest[start:end])))
            start = end
        del self._rest[:start]
        return events

    def finish(self) -> list[Event]:
        """Return the last event, if no blank line followed it."""
        rest, self._rest = bytes(self._rest), bytearray()
        return [_event(rest)] if rest else []


def _event(raw: bytes) -> Event:
    lines = raw.removeprefix(_BYTE_ORDER_MARK).splitlines()
    data = b"\n".join(line[5:] for line in lines if line.startswith(b"data:")).strip()
    return Event(raw, DONE if data == DONE.encode() else parse_json(data))
