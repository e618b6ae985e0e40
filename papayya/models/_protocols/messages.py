"""Anthropic's Messages API, which Vertex AI and Bedrock also serve under paths of their own."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from papayya.models._protocols import readings
from papayya.models._protocols.fields import as_dict, count, field, has_list, items, label
from papayya.models._protocols.readings import Message, Reply, Request, Unbounded

_CLOUD_PATH = re.compile(
    r"/models?/([^/]+)(?::rawPredict|:streamRawPredict|/invoke|/invoke-with-response-stream)$"
)
_CALLERS_TOOLS = ("custom", "bash", "text_editor", "memory", "computer")
_NO_ACTION = (None, "text", "thinking", "redacted_thinking")


def is_request(path: str, body: dict[str, Any] | None) -> bool:
    if body is None or not has_list(body, "messages"):
        return False
    if "anthropic_version" in body:
        return _CLOUD_PATH.search(path) is not None and "max_tokens" in body
    return path.endswith("/messages") and "model" in body


def read_request(path: str, body: dict[str, Any]) -> Request:
    system = [readings.message_of("system", body["system"])] if body.get("system") else []
    kinds = (label(tool, "type") or "custom" for tool in items(body, "tools"))
    is_hosted = body.get("mcp_servers") or not all(kind.startswith(_CALLERS_TOOLS) for kind in kinds)
    in_path = _CLOUD_PATH.search(path)
    return Request(
        model=label(body, "model") or (unquote(in_path[1]) if in_path else None),
        messages=[*system, *(each for message in items(body, "messages") for each in _messages(message))],
        is_stream=bool(body.get("stream")) or path.endswith("-stream"),
        reply_limit=count(body, "max_tokens"),
        tier="fast" if body.get("speed") == "fast" else "standard",
        unbounded=Unbounded.HOSTED_TOOL if is_hosted else None,
    )


def _messages(message: Any) -> Iterator[Message]:
    """One message, after a message of its own for each tool result in it."""
    role, content = field(message, "role"), field(message, "content")
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else items(content)
    if role == "assistant":
        yield Message(role, readings.lines([readings.text_in(blocks), *_calls(blocks)]))
        return
    results = [block for block in blocks if label(block, "type") == "tool_result"]
    yield from (readings.message_of("tool", field(block, "content")) for block in results)
    if rest := [block for block in blocks if label(block, "type") != "tool_result"]:
        yield readings.message_of(role, rest)


def has_shape(response: Any) -> bool:
    has_usage = count(response, "usage", "input_tokens") is not None
    return has_usage or (has_list(response, "content") and bool(field(response, "stop_reason")))


def read_reply(response: Any) -> Reply:
    usage, blocks = field(response, "usage"), items(response, "content")
    text = readings.text_in(blocks)
    has_action = any(label(block, "type") not in _NO_ACTION for block in blocks)
    read = count(usage, "cache_read_input_tokens") or 0
    written = count(usage, "cache_creation_input_tokens") or 0
    searches = count(usage, "server_tool_use", "web_search_requests")
    return Reply(
        shape="anthropic",
        model=label(response, "model"),
        tier="fast" if label(usage, "speed") == "fast" else label(usage, "service_tier"),
        stop_reason=label(response, "stop_reason"),
        prompt_tokens=count(usage, "input_tokens"),
        completion_tokens=count(usage, "output_tokens"),
        total_tokens=count(usage, "total_tokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=count(usage, "output_tokens_details", "thinking_tokens") or 0,
        extra_input_tokens=read + written,
        usage=as_dict(usage),
        tool_uses={"web_searches": searches} if searches else {},
        text=text,
        calls=_calls(blocks),
        empty=has_list(response, "content") and not has_action and not text.strip(),
    )


def ends_reply(event: Any) -> bool:
    return label(event, "type") == "message_stop" or label(event, "delta", "stop_reason") is not None


def new_text(event: Any) -> Any:
    return field(event, "delta", "text")


def assemble(events: Sequence[Any]) -> dict[str, Any]:
    message: dict[str, Any] = {}
    blocks: dict[int | None, tuple[dict[str, Any], list[Any]]] = {}
    for event in events:
        kind, index = label(event, "type"), count(event, "index")
        if kind == "message_start":
            message = dict(as_dict(field(event, "message")))
        elif kind == "content_block_start":
            blocks[index] = as_dict(field(event, "content_block")), []
        elif kind == "content_block_delta":
            blocks.setdefault(index, ({"type": "text"}, []))[1].append(field(event, "delta"))
        elif kind == "message_delta":
            counts = {name: part for name, part in as_dict(field(event, "usage")).items() if part}
            message |= as_dict(field(event, "delta")) | {"usage": as_dict(message.get("usage")) | counts}
        elif kind == "error":
            message["error"] = field(event, "error") or event
    return {**message, "content": [_whole_block(*each) for each in blocks.values()]}


def _whole_block(start: dict[str, Any], deltas: Sequence[Any]) -> dict[str, Any]:
    block = dict(start)
    for name in ("text", "thinking", "signature"):
        if more := "".join(label(delta, name) or "" for delta in deltas):
            block[name] = (label(start, name) or "") + more
    if citations := [each for delta in deltas if (each := field(delta, "citation"))]:
        block["citations"] = [*items(start, "citations"), *citations]
    with contextlib.suppress(ValueError, RecursionError):
        block["input"] = json.loads("".join(label(delta, "partial_json") or "" for delta in deltas))
    return block


def _calls(blocks: Sequence[Any]) -> list[str]:
    uses = (block for block in blocks if (label(block, "type") or "").endswith("tool_use"))
    return [readings.call_text(field(block, "name"), field(block, "input")) for block in uses]
