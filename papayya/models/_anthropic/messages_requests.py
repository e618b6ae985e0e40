"""Writes a request to Anthropic's Messages API."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from papayya.errors import UserError
from papayya.models import interface
from papayya.models._wire import attachments, reply_layout, request_cleanup
from papayya.models.interface import ConversationItem, ModelRequest

DEFAULT_MAX_TOKENS = 4096
LAYOUT = "messages_layout"
"""The type of the provider block that holds the order of a reply's blocks, and the prefix that it follows."""
THINKING = ("thinking", "redacted_thinking")

_ID = re.compile("[a-zA-Z0-9_-]{1,64}")
_DATA_URI = re.compile(r"data:([^;,]+)[^,]*;base64,(.*)", re.S | re.I)
_UNBOUND_THINKING = re.compile(r"claude-(3|[a-z]+-4)")
_CACHE = {"type": "ephemeral"}
_CACHEABLE_CHARACTERS = 2000
"""No Claude model caches a prompt that is shorter than this."""


class Written(NamedTuple):
    body: dict[str, Any]
    prefix: str
    """A digest of the system prompt, the tools and the messages. The reply's thinking is bound to them."""


def write_body(request: ModelRequest, model: str, *, thinking: bool, caching: bool) -> Written:
    """The request's JSON body. Without `thinking`, no earlier thinking block is sent back."""
    import anthropic

    settings, is_claude = request.model_settings, "claude" in model.lower()
    prompts = (item["content"] for item in request.messages if item["role"] == "system")
    system = list(map(request_cleanup.text_of, prompts))
    config: dict[str, Any] = {"effort": settings.reasoning_effort} if settings.reasoning_effort else {}
    if request.output_schema is not None:
        schema = request_cleanup.as_object(request.output_schema)
        if request_cleanup.is_closed(schema) and "$defs" not in schema:
            config["format"] = {"type": "json_schema", "schema": anthropic.transform_schema(schema)}
        # Other servers that speak this protocol, such as llama.cpp's, ignore the format silently.
        if "format" not in config or not is_claude:
            system.append(request_cleanup.schema_instruction(schema))
    body = {
        "system": "\n\n".join(system) or None,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "output_config": config or None,
        **(_tools(request) if request.tools else {}),
    }
    if caching and is_claude:
        body |= _cache_marks(request, "\n\n".join(system))
    body = request_cleanup.with_extra_body(body, settings.extra_body)
    is_bound = is_claude and not _UNBOUND_THINKING.search(model.lower())
    body["messages"], prefix = _messages(
        request.input, [body["system"], body.get("tools")], thinking, is_bound
    )
    return Written(request_cleanup.sendable_body(body), prefix)


def _tools(request: ModelRequest) -> dict[str, Any]:
    settings = request.model_settings
    tools = [
        {"name": t.name, "description": t.description, "input_schema": t.parameters} for t in request.tools
    ]
    kind = {"required": "any", None: "auto"}.get(settings.tool_choice, settings.tool_choice)
    choice: dict[str, Any] = (
        {"type": "tool", "name": kind} if interface.forced_tool(settings) else {"type": kind}
    )
    if settings.parallel_tool_calls is not None and kind != "none":
        choice["disable_parallel_tool_use"] = not settings.parallel_tool_calls
    is_default = choice == {"type": "auto"} and not settings.tool_choice
    return {"tools": tools, "tool_choice": None if is_default else choice}


def _cache_marks(request: ModelRequest, system: str) -> dict[str, Any]:
    """Ask to cache what is likely to be sent again. Writing to the cache costs a quarter more than input."""
    marks: dict[str, Any] = {}
    is_single_turn = not request.tools and all(item["role"] != "assistant" for item in request.input)
    if not (is_single_turn and len(str(request.input)) > _CACHEABLE_CHARACTERS):
        marks["cache_control"] = _CACHE
    if len(system) > _CACHEABLE_CHARACTERS and "cache_control" not in (
        request.model_settings.extra_body or ()
    ):
        marks["system"] = [{"type": "text", "text": system, "cache_control": _CACHE}]  # Other runs share it.
    return marks


def _messages(items: list[ConversationItem], head: Any, thinking: bool, is_bound: bool) -> tuple[Any, str]:
    """The conversation in Anthropic's form, and its digest. Neighbours with one role are merged.

    From Claude 5.5, a thinking block is refused unless everything before it is as it was when the block was
    written. So a block is left out after a handoff, a compaction or a change of prompt.
    """
    messages: list[dict[str, Any]] = []
    prefix = hashlib.blake2b(json.dumps(head, sort_keys=True).encode(), digest_size=8)
    for item in request_cleanup.with_valid_call_ids(items, _ID.fullmatch):
        role = "assistant" if item["role"] == "assistant" else "user"
        is_intact = not is_bound or reply_layout.block_of(item, LAYOUT).get("prefix") == prefix.hexdigest()
        blocks = [each for each in _blocks(item) if each["type"] not in THINKING or (thinking and is_intact)]
        if item["role"] == "system" or not blocks:
            continue
        prefix.update(json.dumps([role, blocks], sort_keys=True).encode())
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    return messages, prefix.hexdigest()


def _blocks(item: ConversationItem) -> Iterator[dict[str, Any]]:
    content = item.get("content") or ""
    if item["role"] == "tool":
        if attachments.any_in([item]):
            content = list(_result_blocks(item))
        yield {"type": "tool_result", "tool_use_id": item["tool_call_id"], "content": content}
        return
    thoughts = [block for block in item.get("provider_blocks") or () if block.get("type") in THINKING]
    blocks: list[dict[str, Any]] = []
    if parts := reply_layout.filled(reply_layout.block_of(item, LAYOUT).get("slots", ()), item):
        for slot, part in parts:
            if "thought" in slot:
                blocks += thoughts[slot["thought"] :][:1]
            else:
                blocks.append(
                    _tool_use(part) if "call" in slot else slot.get("block", {"type": "text", "text": part})
                )
    else:
        said = [{"type": "text", "text": content}] if isinstance(content, str) else content
        blocks = [*thoughts, *said, *map(_tool_use, item.get("tool_calls") or ())]
    for block in blocks:
        is_unsigned = block["type"] in THINKING and not (block.get("signature") or block.get("data"))
        if block["type"] == "image_url":
            yield {"type": "image", "source": _image(block["image_url"]["url"])}
        elif not is_unsigned and (block["type"] != "text" or block["text"].strip()):
            yield block


def _tool_use(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.loads(call["function"]["arguments"] or "{}")
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}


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
