"""Collects the body of a model's response, and decides how much of it the caller may have so far."""

import contextlib
import dataclasses
from typing import Any

from papayya.models._protocols import chat, error_bodies, event_stream, readings
from papayya.models._protocols.fields import label
from papayya.models._protocols.readings import Reply, Request, WireProtocol
from papayya.models._protocols.recognition import read_with

_SNIFFED_BYTES = 10


class ReplyBody:
    """A stream's events are passed on as they arrive, except for its last ones.

    Those wait until the reply is committed, so a caller that has seen a call finish never has to repeat it.
    """

    def __init__(self, protocol: WireProtocol, request: Request, *, is_ok: bool, hides_usage: bool) -> None:
        self._protocol, self._request, self._hides_usage = protocol, request, hides_usage
        self._is_live = is_ok and request.is_stream
        self._splitter: event_stream.EventSplitter | None = None
        self._has_sniffed = False
        self._events: list[Any] = []
        self._shown = bytearray()
        self._passed = 0
        self._has_ended = False
        self.is_done = False
        """The stream has said that nothing more will come."""
        self._texts_taken = 0
        self.progress = 0
        """It rises with each part of the reply, but not with what only keeps the connection open."""

    @property
    def content(self) -> bytes:
        """All that the caller is to receive."""
        return bytes(self._shown)

    @property
    def is_object(self) -> bool:
        """Whether the body is one JSON object, as far as its start shows."""
        return self._shown[:100].lstrip().startswith(b"{")

    def feed(self, chunk: bytes) -> bytes:
        """Take the next chunk, and return what may be passed on now."""
        if not self._has_sniffed:
            self._shown += chunk
            if len(self._shown.lstrip()) < _SNIFFED_BYTES:
                return b""
            self._has_sniffed, chunk, self._shown = True, bytes(self._shown), bytearray()
            if event_stream.is_event_stream(chunk):
                self._splitter = event_stream.EventSplitter()
            elif chunk.lstrip().startswith(b"{"):
                self._is_live = False
        if self._splitter is None:
            self._shown += chunk
            self.progress += bool(chunk.strip())
            return self.take_rest() if self._is_live else b""
        passable = self._passed
        for event in self._splitter.feed(chunk):
            self._add(event)
            passable = len(self._shown) if self._is_live else passable
        passed, self._passed = bytes(self._shown[self._passed : passable]), passable
        return passed

    def take_rest(self) -> bytes:
        """Return what has not been passed on yet."""
        rest, self._passed = bytes(self._shown[self._passed :]), len(self._shown)
        return rest

    def take_text(self) -> str:
        """Return the text that a stream has added to the reply since this was last called."""
        texts = list(map(self._protocol.new_text, self._events[self._texts_taken :]))
        self._texts_taken = len(self._events)
        return "".join(text for text in texts if isinstance(text, str))

    @property
    def is_stream(self) -> bool:
        return self._splitter is not None

    def _add(self, event: event_stream.Event) -> None:
        data = event.data
        if data == event_stream.DONE:
            self.is_done = self._has_ended = True
        elif data is not None:
            self._events.append(data)
            self.progress += label(data, "type") not in ("ping", "keepalive")
            self._has_ended |= self._protocol.ends_reply(data)
        # With several replies in one stream, the end of the first is not the end of the stream.
        if self.is_done or (self._has_ended and self._request.replies == 1) or error_bodies.has_error(data):
            self._is_live = False
        if not (self._hides_usage and chat.has_only_usage(data)):
            self._shown += event.raw

    def finish(self) -> tuple[Any, Reply]:
        """The response as one JSON document, and what it says. A body that makes no sense gives `None`."""
        for event in self._splitter.finish() if self._splitter else ():
            self._add(event)
        request, response, reply = self._request, None, Reply()
        with contextlib.suppress(Exception):  # A reply that cannot be read must still reach its caller.
            parsed = self._events if self._splitter else event_stream.parse_json(self.content)
            if isinstance(parsed, list) and parsed and not error_bodies.has_error(parsed):
                parsed = self._protocol.assemble(parsed)
            if parsed or parsed == {}:
                response, reply = parsed, read_with(self._protocol, parsed)
        if self.was_cut_off and response is not None:
            reply = dataclasses.replace(reply, stop_reason=readings.CUT_OFF)
        # Only a tier that was asked for by name tells the price of a reply that does not say.
        where: dict[str, Any] = {"asked_model": request.model, "endpoint": request.endpoint}
        return response, dataclasses.replace(reply, **where, tier=reply.tier or _tier_if_sold(request))

    @property
    def has_ended(self) -> bool:
        """Whether this is a stream whose reply has come to its end."""
        return self._has_ended

    @property
    def was_cut_off(self) -> bool:
        """Whether this is a stream whose reply has begun, and has not come to its end."""
        return bool(self._events) and not self._has_ended


def _tier_if_sold(request: Request) -> str | None:
    return request.tier if request.tier in ("flex", "priority", "fast", "ultrafast") else None
