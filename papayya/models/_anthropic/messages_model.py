"""A model behind Anthropic's Messages API."""

import contextlib
import json
import re
from collections.abc import AsyncGenerator, Iterator
from typing import TYPE_CHECKING, Any

from papayya.models import provider_errors
from papayya.models._anthropic.messages_requests import DEFAULT_MAX_TOKENS, LAYOUT, THINKING, write_body
from papayya.models._protocols import messages
from papayya.models._protocols.fields import field, has_list, items, label
from papayya.models._wire import attachments
from papayya.models._wire.payloads import payloads, raise_if_error
from papayya.models._wire.reply_layout import Slot
from papayya.models._wire.stream_assembly import BrokenReply, check_size, collect, usage_deltas
from papayya.models.interface import ModelRequest, ModelResponse, StreamDelta

if TYPE_CHECKING:
    import anthropic

_REFUSED_THINKING = re.compile("thinking|signature", re.I)

_without_caching: set[str] = set()
"""The addresses of gateways that have refused `cache_control`."""


class AnthropicModel:
    """A `Model` that calls Anthropic's Messages API through Anthropic's SDK."""

    def __init__(self, model: str, client: "anthropic.AsyncAnthropic") -> None:
        self.model, self._client = model, client

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        return await collect(self._deltas(request, stream=False))

    def stream_response(self, request: ModelRequest) -> AsyncGenerator[StreamDelta, None]:
        return self._deltas(request, stream=True)

    async def _deltas(self, request: ModelRequest, *, stream: bool) -> AsyncGenerator[StreamDelta, None]:
        response, prefix = await self._send(request, stream)
        reader = _Reader()
        async with contextlib.aclosing(payloads(response, stream=stream)) as pieces:
            async for payload, whole in pieces:
                raise_if_error(payload)
                for event in _as_events(payload) if whole else [payload]:
                    for delta in reader.read(event):
                        yield delta
        yield reader.finish(prefix)

    async def _send(self, request: ModelRequest, stream: bool) -> tuple[Any, str]:
        """Send the request, and send it again without any optional part that is refused."""
        address = str(self._client.base_url)
        thinking, caching = True, address not in _without_caching
        written = write_body(request, self.model, thinking=thinking, caching=caching)
        while True:
            try:
                # `extra_body` also carries the sampling settings, which the SDK no longer names.
                raw = await self._client.messages.with_raw_response.create(
                    model=self.model,
                    max_tokens=request.model_settings.max_tokens or DEFAULT_MAX_TOKENS,
                    messages=[],
                    stream=stream,
                    extra_body=written.body,
                    extra_headers=request.model_settings.extra_headers,
                    timeout=self._client.timeout,  # Without one, the SDK refuses a long unstreamed reply.
                )
            except Exception as error:
                if provider_errors.status_of(error) not in (400, 413):
                    raise
                if "cache_control" in (text := provider_errors.explanation_of(error)):
                    caching = False
                elif _REFUSED_THINKING.search(text):
                    thinking = False
                else:  # A file may be damaged or too large, or there may be too many. Send only markers.
                    request = attachments.left_out_of(request)
                refused, written = (
                    written,
                    write_body(request, self.model, thinking=thinking, caching=caching),
                )
                if written == refused:
                    raise
            else:
                # If it accepted marks of the user's own, the endpoint can cache, and ours were too many.
                if not (caching or address in _without_caching or "'cache_control'" in str(written.body)):
                    _without_caching.add(address)
                return raw.http_response, written.prefix


def _as_events(message: Any) -> Iterator[dict[str, Any]]:
    """A whole message, as the events that a stream would have for it."""
    if not has_list(message, "content"):
        raise BrokenReply(f"the reply is no message, so check the base URL: {str(message)[:200]}")
    yield {
        "type": "message_start",
        "message": {**message, "stop_reason": message.get("stop_reason") or "end_turn"},
    }
    for index, block in enumerate(message["content"]):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_stop", "index": index}


class _Reader:
    """Turns the events of one response into deltas."""

    def __init__(self) -> None:
        self._events: list[Any] = []
        self._calls: dict[int, int] = {}
        self._unsent: dict[int, str] = {}
        """The arguments that a call began with. They count only if no delta follows."""
        self._characters = 0

    def read(self, event: Any) -> Iterator[StreamDelta]:
        self._events.append(event)
        kind, index, delta, block = (
            field(event, name) for name in ("type", "index", "delta", "content_block")
        )
        self._characters += 1 + len(label(delta, "thinking") or "")
        check_size(self._characters)
        if kind in ("message_start", "message_delta"):
            yield from usage_deltas(messages.read_reply(messages.assemble(self._events)))
        elif label(block, "type") == "tool_use":
            self._calls[index] = len(self._calls)
            self._unsent[index] = json.dumps(field(block, "input") or {}, ensure_ascii=False)
            yield StreamDelta(None, self._calls[index], field(block, "id"), field(block, "name"))
        elif text := label(block, "text") or label(delta, "text"):
            yield StreamDelta(text=text)
        elif (arguments := label(delta, "partial_json")) and index in self._calls:
            self._unsent.pop(index, None)
            yield StreamDelta(tool_call_index=self._calls[index], tool_call_arguments=arguments)
        elif kind == "content_block_stop" and index in self._unsent:
            yield StreamDelta(tool_call_index=self._calls[index], tool_call_arguments=self._unsent.pop(index))

    def finish(self, prefix: str) -> StreamDelta:
        """The last delta. `prefix` is the digest of the request, which the reply's thinking is bound to."""
        message = messages.assemble(self._events)
        if (reason := label(message, "stop_reason")) is None:
            if not any(map(messages.ends_reply, self._events)):
                raise BrokenReply("the stream ended before the response did")
            reason = "end_turn"
        thoughts: list[dict[str, Any]] = []
        slots: list[Slot] = []
        for block in items(message, "content"):
            if (kind := label(block, "type")) in THINKING:
                slots.append({"thought": len(thoughts)})
                thoughts.append(block)
            elif kind == "text":
                slots.append({"text": len(label(block, "text") or "")})
            else:
                slots.append({"call": True} if kind == "tool_use" else {"block": block})
        needs_layout = thoughts or any("block" in slot for slot in slots)
        blocks = [*thoughts, {"type": LAYOUT, "prefix": prefix, "slots": slots}] if needs_layout else None
        id, model = label(message, "id"), label(message, "model")
        return StreamDelta(provider_blocks=blocks, response_id=id, model=model, stop_reason=reason)
