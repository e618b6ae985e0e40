"""Gemini's `generateContent`. Its JSON has names in camel case, and its SDK's objects in snake case."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.alias_generators import to_camel

from papayya.models._protocols import readings
from papayya.models._protocols.fields import as_dict, count, field, items, label
from papayya.models._protocols.readings import Message, Reply, Request, Unbounded

_PATH = re.compile(r"/([^/]+):(generateContent|streamGenerateContent)$")
_TIERS = {"ON_DEMAND_FLEX": "flex", "ON_DEMAND_PRIORITY": "priority"}


def is_request(path: str, body: dict[str, Any] | None) -> bool:
    return _PATH.search(path) is not None


def read_request(path: str, body: dict[str, Any]) -> Request:
    in_path, config = _PATH.search(path), _get(body, "generation_config")
    limit, replies = count(_get(config, "max_output_tokens")), count(_get(config, "candidate_count")) or 1
    system = [readings.message_of("system", items(_get(body, "system_instruction"), "parts"))]
    unbounded = None
    if not all(_get(tool, "function_declarations") for tool in items(body, "tools")):
        unbounded = Unbounded.HOSTED_TOOL
    elif _get(body, "cached_content"):
        unbounded = Unbounded.STORED_INPUT
    elif any(str(each).upper() != "TEXT" for each in items(_get(config, "response_modalities"))):
        unbounded = Unbounded.MEDIA
    turns = (each for content in items(body, "contents") for each in _messages(content))
    return Request(
        model=in_path[1] if in_path else None,
        messages=[*(each for each in system if each.text), *turns],
        is_stream="stream" in path.rpartition(":")[2],
        reply_limit=limit and limit * replies,
        replies=replies,
        tier=label(_get(body, "service_tier")),
        unbounded=unbounded,
    )


def _messages(content: Any) -> Iterator[Message]:
    parts = _visible(content)
    if field(content, "role") == "model":
        yield Message("assistant", readings.lines([readings.text_in(parts), *_calls(parts)]))
        return
    for result in filter(None, (_get(part, "function_response") for part in parts)):
        yield Message("tool", json.dumps(field(result, "response"), ensure_ascii=False))
    if rest := [part for part in parts if not _get(part, "function_response")]:
        yield readings.message_of("user", rest)


def has_shape(response: Any) -> bool:
    has_usage = _get(_get(response, "usage_metadata"), "prompt_token_count") is not None
    return has_usage or isinstance(field(response, "candidates"), list | tuple)


def read_reply(response: Any) -> Reply:
    usage, candidates = _get(response, "usage_metadata"), items(response, "candidates")
    content = field(candidates, 0, "content")
    parts = _visible(content)
    text = readings.text_in(parts)
    has_action = any(
        _get(part, name) for part in parts for name in ("function_call", "inline_data", "executable_code")
    )
    has_place = content is not None or field(response, "candidates") == []
    reason = readings.worst_reason([label(_get(each, "finish_reason")) for each in candidates])
    searches = sum(
        len(items(_get(_get(each, "grounding_metadata"), "web_search_queries"))) for each in candidates
    )
    thoughts = count(_get(usage, "thoughts_token_count")) or 0
    return Reply(
        shape="gemini",
        model=label(_get(response, "model_version")) or label(response, "model"),
        tier=label(_get(usage, "service_tier")) or _TIERS.get(label(_get(usage, "traffic_type")) or ""),
        stop_reason=reason or label(_get(_get(response, "prompt_feedback"), "block_reason")),
        prompt_tokens=count(_get(usage, "prompt_token_count")),
        completion_tokens=count(_get(usage, "candidates_token_count")),
        total_tokens=count(_get(usage, "total_token_count")),
        cache_read_tokens=count(_get(usage, "cached_content_token_count")) or 0,
        reasoning_tokens=thoughts,
        extra_input_tokens=count(_get(usage, "tool_use_prompt_token_count")) or 0,
        extra_output_tokens=thoughts,
        usage=as_dict(usage),
        tool_uses={"web_searches": searches} if searches else {},
        text=text,
        calls=_calls(parts),
        empty=has_place and not has_action and not text.strip(),
    )


def ends_reply(event: Any) -> bool:
    is_blocked = label(event, "promptFeedback", "blockReason") is not None
    return is_blocked or any(label(candidate, "finishReason") for candidate in items(event, "candidates"))


def new_text(event: Any) -> Any:
    return read_reply(event).text


def assemble(events: Sequence[Any]) -> dict[str, Any]:
    response: dict[str, Any] = {}
    candidates: dict[int, dict[str, Any]] = {}
    for event in events:
        response |= as_dict(event)
        for piece in items(event, "candidates"):
            earlier = candidates.get(index := count(piece, "index") or 0, {})
            parts = [*items(earlier, "content", "parts"), *items(piece, "content", "parts")]
            candidates[index] = {**earlier, **as_dict(piece), "content": {"role": "model", "parts": parts}}
    return {**response, "candidates": list(candidates.values())}


def _get(value: Any, name: str) -> Any:
    found = field(value, name)
    return field(value, to_camel(name)) if found is None and isinstance(value, dict) else found


def _visible(content: Any) -> list[Any]:
    return [part for part in items(content, "parts") if not field(part, "thought")]


def _calls(parts: Sequence[Any]) -> list[str]:
    made = filter(None, (_get(part, "function_call") for part in parts))
    return [readings.call_text(field(call, "name"), field(call, "args")) for call in made]
