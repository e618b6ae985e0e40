"""Reads the JSON in a provider's HTTP response, whether that is one document or a stream of events."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from papayya.models._protocols import error_bodies, event_stream
from papayya.models._wire.stream_assembly import BrokenReply


async def payloads(response: Any, *, stream: bool) -> AsyncGenerator[tuple[Any, bool], None]:
    """Yield each piece of JSON, and whether it is the whole reply. The response is closed afterwards."""
    splitter = event_stream.EventSplitter()
    async with contextlib.aclosing(response):
        # A server may ignore `stream`, and a proxy may mislabel what it passes on.
        may_be_whole = not stream or "json" in response.headers.get("content-type", "")
        if may_be_whole and not event_stream.is_event_stream(body := await response.aread()):
            yield _checked(event_stream.parse_json(body), body), True
            return
        async with contextlib.aclosing(response.aiter_bytes()) as chunks:
            is_over = False
            while not is_over:
                is_over = (chunk := await anext(chunks, None)) is None
                for event in splitter.finish() if chunk is None else splitter.feed(chunk):
                    if event.data == event_stream.DONE:
                        return
                    if event.data is not None or event.raw.partition(b"data:")[2].strip():
                        yield _checked(event.data, event.raw), False


def _checked(data: Any, raw: bytes) -> Any:
    if data is None:
        shown = raw[:200].decode(errors="replace")
        raise BrokenReply(f"the reply is not JSON, so check the base URL: {shown!r}")
    return data


def raise_if_error(payload: Any, *, is_error: bool = False) -> None:
    """Raise `BrokenReply` for an error in the body, which is how one is reported under status 200."""
    if is_error or error_bodies.has_error(payload):
        error = error_bodies.read_error(payload)
        raise BrokenReply(error.message or str(payload)[:500], error.status, payload)
