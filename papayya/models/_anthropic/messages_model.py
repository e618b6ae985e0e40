"""A model behind Anthropic's Messages API."""

import dataclasses
import json
import re
from collections.abc import AsyncGenerator, Iterator
from typing import TYPE_CHECKING, Any

from papayya.errors import UserError
from papayya.models import interface
from papayya.models._wire import attachments, request_cleanup
from papayya.models._wire.stream_assembly import BrokenReply, check_size, collect
from papayya.models.interface import ConversationItem, ModelRequest, ModelResponse, StreamDelta
from papayya.models.provider_errors import status_of
from papayya.models.reply_reader import field

if TYPE_CHECKING:
    import anthropic

DEFAULT_MAX_TOKENS = 4096

_ID = re.compile("[a-zA-Z0-9_-]{1,64}")
_DATA_URI = re.compile(r"data:([^;,]+)[^,]*;base64,(.*)", re.S | re.I)
_THINKING = ("thinking", "redacted_thinking")
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class AnthropicModel:
    """A `Model` that calls Anthropic's Messages API through Anthropic's SDK."""

    def __init__(self, model: str, client: "anthropic.AsyncAnthropic") -> None:
        self.model, self._client = model, client

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        return await collect(self._deltas(request, stream=False))

    def stream_response(self, request: ModelRequest) -> AsyncGenerator[StreamDelta, None]:
        return self._deltas(request, stream=True)

    async def _deltas(self, request: ModelRequest, *, stream: bool) -> AsyncGenerator[StreamDelta, None]:
        reader = _Reader()
        try:
            answer = await self._send(request, stream)
            if stream:
                async with answer:
                    async for event in answer:
                        for delta in reader.read_event(event):
                            yield delta
            else:
                for delta in reader.read_whole(answer):
                    yield delta
        except json.JSONDecodeError as error:
            raise BrokenReply(f"the reply is not JSON, so check the base URL: {error.doc[:200]!r}") from error
        yield reader.finish()

    async def _send(self, request: ModelRequest, stream: bool) -> Any:
        try:
            # `extra_body` also carries the sampling settings, which the SDK no longer names.
            return await self._client.messages.create(
                model=self.model,
                max_tokens=request.model_settings.max_tokens or DEFAULT_MAX_TOKENS,
                messages=[],
                stream=stream,
                extra_body=_write_body(request, self.model),
                timeout=self._client.timeout,  # Without one, the SDK refuses a long unstreamed reply.
            )
        except Exception as error:
            if status_of(error) not in (400, 413) or not attachments.any_in(request.input):
                raise
        # Anthropic refuses a file that is damaged or too large, or too many files. Send only their markers.
        marked = dataclasses.replace(request, input=attachments.with_markers_only(request.input))
        return await self._send(marked, stream)


def _write_body(request: ModelRequest, model: str) -> dict[str, Any]:
    import anthropic

    settings = request.model_settings
    prompts = (item["content"] for item in request.messages if item["role"] == "system")
    system = list(map(request_cleanup.text_of, prompts))
    config: dict[str, Any] = {"effort": settings.reasoning_effort} if settings.reasoning_effort else {}
    if request.output_schema is not None:
        schema = request_cleanup.as_object(request.output_schema)
        if request_cleanup.is_closed(schema) and "$defs" not in schema:
            config["format"] = {"type": "json_schema", "schema": anthropic.transform_schema(schema)}
        # Other servers that speak this protocol, such as llama.cpp's, ignore the format silently.
        if "format" not in config or "claude" not in model.lower():
            system.append(request_cleanup.schema_instruction(schema))
    body = {
        "system": "\n\n".join(system) or None,
        "messages": _messages(request.input),
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "output_config": config or None,
    }
    if request.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
        kind = {"required": "any", None: "auto"}.get(settings.tool_choice, settings.tool_choice)
        is_named = interface.forced_tool(settings)
        choice: dict[str, Any] = {"type": "tool", "name": kind} if is_named else {"type": kind}
        if settings.parallel_tool_calls is not None and kind != "none":
            choice["disable_parallel_tool_use"] = not settings.parallel_tool_calls
        body["tool_choice"] = None if choice == {"type": "auto"} and not settings.tool_choice else choice
    return request_cleanup.sendable_body(body)


def _messages(items: list[ConversationItem]) -> list[dict[str, Any]]:
    """The conversation in Anthropic's form. Roles must alternate, so neighbours with one role are merged."""
    messages: list[dict[str, Any]] = []
    for item in request_cleanup.with_valid_call_ids(items, _ID.fullmatch):
        role = "assistant" if item["role"] == "assistant" else "user"
        if item["role"] == "system" or not (blocks := list(_blocks(item))):
            continue
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    return messages


def _blocks(item: ConversationItem) -> Iterator[dict[str, Any]]:
    content = item.get("content") or ""
    if item["role"] == "tool":
        if attachments.any_in([item]):
            content = list(_result_blocks(item))
        yield {"type": "tool_result", "tool_use_id": item["tool_call_id"], "content": content}
        return
    for block in item.get("provider_blocks") or ():
        if block.get("type") in _THINKING and (block.get("signature") or block.get("data")):
            yield block
    parts: list[Any] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for part in parts:
        if part["type"] == "image_url":
            yield {"type": "image", "source": _image(part["image_url"]["url"])}
        elif part["type"] != "text" or part["text"].strip():
            yield part
    for call in item.get("tool_calls") or ():
        arguments = json.loads(call["function"]["arguments"] or "{}")
        yield {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}


def _result_blocks(item: ConversationItem) -> Iterator[dict[str, Any]]:
    for part in attachments.interleaved(item):
        if not isinstance(part, str):
            source = {"type": "base64", "media_type": part["media_type"], "data": part["data"]}
            yield {"type": "document" if part["media_type"] == attachments.PDF else "image", "source": source}
        elif part.strip():
            yield {"type": "text", "text": part}


def _image(url: str) -> dict[str, Any]:
    if data := _DATA_URI.match(url):
        return {"type": "base64", "media_type": data[1], "data": data[2]}
    if url.startswith("data:"):
        raise UserError("Anthropic takes an image's data only in base64. Use content.image(path).")
    return {"type": "url", "url": url}


class _Reader:
    """Turns one response, whole or as events, into deltas."""

    def __init__(self) -> None:
        self._last = StreamDelta()
        self._counts = dict.fromkeys((*_COUNTS, "thinking"), 0)
        self._thinking: dict[int, dict[str, Any]] = {}
        self._calls: dict[int, int] = {}
        self._unsent: dict[int, str] = {}
        """The arguments that a call began with. They count only if no delta follows."""
        self._characters = 0

    def read_whole(self, message: Any) -> Iterator[StreamDelta]:
        if not isinstance(blocks := field(message, "content"), list):
            raise BrokenReply(f"the reply is no message, so check the base URL: {str(message)[:200]}")
        yield from self._begin(message)
        for index, block in enumerate(blocks):
            yield from self._open(index, block)
            yield from self._close(index)
        self._last.stop_reason = field(message, "stop_reason") or "end_turn"

    def read_event(self, event: Any) -> Iterator[StreamDelta]:
        kind, index, delta = (field(event, name) for name in ("type", "index", "delta"))
        if kind == "message_start":
            yield from self._begin(field(event, "message"))
        elif kind == "content_block_start":
            yield from self._open(index, field(event, "content_block"))
        elif kind == "content_block_delta":
            yield from self._extend(index, delta)
        elif kind == "content_block_stop":
            yield from self._close(index)
        elif kind == "message_delta":
            self._last.stop_reason = field(delta, "stop_reason") or self._last.stop_reason
            yield from self._count(field(event, "usage"))

    def finish(self) -> StreamDelta:
        if self._last.stop_reason is None:
            raise BrokenReply("the stream ended before the response did")
        self._last.provider_blocks = list(self._thinking.values()) or None
        return self._last

    def _begin(self, message: Any) -> Iterator[StreamDelta]:
        self._last.response_id, self._last.model = field(message, "id"), field(message, "model")
        yield from self._count(field(message, "usage"))

    def _count(self, usage: Any) -> Iterator[StreamDelta]:
        given = {name: field(usage, name) for name in _COUNTS}
        given["thinking"] = field(usage, "output_tokens_details", "thinking_tokens")
        self._counts.update({name: n for name, n in given.items() if type(n) is int and 0 < n < 2**40})
        fresh, output, read, written, thinking = self._counts.values()
        if (input := fresh + read + written) or output:
            counted = interface.usage_of([1, input, output, input + output, read, written, thinking])
            yield StreamDelta(usage=counted, model=self._last.model)

    def _open(self, index: int, block: Any) -> Iterator[StreamDelta]:
        kind = field(block, "type")
        if kind == "thinking":
            self._thinking[index] = {"type": kind, **{n: field(block, n) or "" for n in (kind, "signature")}}
        elif kind == "redacted_thinking":
            self._thinking[index] = {"type": kind, "data": field(block, "data")}
        elif kind == "tool_use":
            self._calls[index] = len(self._calls)
            self._unsent[index] = json.dumps(field(block, "input") or {}, ensure_ascii=False)
            yield StreamDelta(None, self._calls[index], field(block, "id"), field(block, "name"))
        elif text := field(block, "text"):
            yield StreamDelta(text=text)

    def _extend(self, index: int, delta: Any) -> Iterator[StreamDelta]:
        if text := field(delta, "text"):
            yield StreamDelta(text=text)
        elif (arguments := field(delta, "partial_json")) and index in self._calls:
            self._unsent.pop(index, None)
            yield StreamDelta(tool_call_index=self._calls[index], tool_call_arguments=arguments)
        for name in ("thinking", "signature"):
            if (more := field(delta, name)) and name in self._thinking.get(index, ()):
                self._thinking[index][name] += more
                self._characters += len(more)
                check_size(self._characters)

    def _close(self, index: int) -> Iterator[StreamDelta]:
        if index in self._unsent:
            yield StreamDelta(tool_call_index=self._calls[index], tool_call_arguments=self._unsent.pop(index))
