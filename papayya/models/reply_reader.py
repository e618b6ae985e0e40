"""Reads usage and content from a provider's response, whether an SDK object or a dict."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Literal

_UNFINISHED = {
    *("length", "max_tokens", "max_output_tokens", "model_length", "token_limit", "incomplete"),
    *("model_context_window_exceeded", "schema_enforcement_failed", "insufficient_system_resource"),
    *("content_filter", "content_filtered", "guardrail_intervened", "safety", "image_safety", "recitation"),
    *("blocklist", "prohibited_content", "spii", "language", "malformed_function_call", "other"),
    *("error", "error_toxic", "error_limit", "failed", "cancelled", "abort", "refusal"),
    *("malformed_tool_use", "malformed_model_output", "unexpected_tool_call", "too_many_tool_calls"),
    *("max_messages", "reasoning_deadline_exceeded", "repetition", "sensitive", "network_error"),
}


Shape = Literal[
    "unknown", "openai", "openai-responses", "anthropic", "gemini", "dict-openai", "dict-anthropic"
]
"""The API that a response has the form of. `dict-` marks a plain dict, as opposed to an SDK's object."""
_AS_DICT: dict[Shape, Shape] = {"openai": "dict-openai", "anthropic": "dict-anthropic"}


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a model's response reports about itself, in the same form for every provider."""

    shape: Shape = "unknown"
    model: str | None = None
    stop_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    extra_input_tokens: int = 0
    """Billed as input, but left out of `prompt_tokens` by the provider."""
    extra_output_tokens: int = 0
    """Billed as output, but left out of `completion_tokens` by the provider."""
    text: str = ""
    refused: bool = False
    empty: bool = False
    """Whether the response has a field for content, but neither text nor a tool call in it."""


def field(value: Any, *path: str | int) -> Any:
    """Follow attributes, keys and indexes, giving `None` wherever the path ends early."""
    for part in path:
        # A DataFrame has its columns as attributes, but is not a reply.
        if hasattr(type(value), "__array__"):
            return None
        try:
            if isinstance(part, int):
                value = value[part]
            else:
                value = value.get(part) if isinstance(value, Mapping) else getattr(value, part, None)
        except Exception:  # A property of a foreign object may raise anything.
            return None
    return value


def is_unfinished(stop_reason: object) -> bool:
    """Whether a reply that stopped for this reason was cut off, filtered, refused or withdrawn."""
    # Gemini's chat endpoint joins two reasons, as in "function_call_filter: MALFORMED_FUNCTION_CALL".
    return any(part.strip() in _UNFINISHED for part in (_label(stop_reason) or "").lower().split(":"))


def read_reply(response: Any) -> Reply:
    """Read a response from any provider, recognising it by its shape. This never raises."""
    if type(response) in (str, int, float, bool, type(None)):
        return Reply()
    has_input_tokens = _has_tokens(response, "input")
    has_gemini_usage = field(response, "usage_metadata", "prompt_token_count") is not None
    if has_gemini_usage or _has_list(response, "candidates"):
        reply = _gemini(response)
    elif field(response, "object") == "response" or (_has_list(response, "output") and has_input_tokens):
        reply = _responses(response)
    elif _has_list(response, "choices") or _has_tokens(response, "prompt"):
        reply = _chat(response)
    elif has_input_tokens or (_has_list(response, "content") and field(response, "stop_reason")):
        reply = _anthropic(response)
    else:
        return Reply()
    total = reply.total_tokens
    if total is None and (reply.prompt_tokens, reply.completion_tokens) != (None, None):
        total = (reply.prompt_tokens or 0) + (reply.completion_tokens or 0)
    shape = _AS_DICT.get(reply.shape, reply.shape) if isinstance(response, Mapping) else reply.shape
    model = reply.model or _label(field(response, "model"))
    return replace(reply, shape=shape, model=model, total_tokens=total)


def _chat(response: Any) -> Reply:
    usage, choice = field(response, "usage"), field(response, "choices", 0)
    message = field(choice, "message")
    content = field(message, "content") or field(choice, "text")
    text = content if isinstance(content, str) else _join(_list(content))
    has_action = any(field(message, name) for name in ("tool_calls", "function_call", "audio", "images"))
    has_place = message is not None or field(response, "choices") == [] or field(choice, "text") is not None
    return Reply(
        shape="openai",
        stop_reason=_label(field(choice, "finish_reason")) or _label(field(response, "stop_reason")),
        prompt_tokens=_count(usage, "prompt_tokens"),
        completion_tokens=_count(usage, "completion_tokens"),
        total_tokens=_count(usage, "total_tokens"),
        cache_read_tokens=_count(usage, "prompt_tokens_details", "cached_tokens") or 0,
        cache_write_tokens=_count(usage, "prompt_tokens_details", "cache_write_tokens") or 0,
        text=text,
        refused=bool(_label(field(message, "refusal"))),
        empty=has_place and not has_action and not text.strip(),
    )


def _responses(response: Any) -> Reply:
    usage, output = field(response, "usage"), _list(field(response, "output"))
    parts = [part for item in output if _kind(item) == "message" for part in _list(field(item, "content"))]
    text = _join(parts)
    has_action = any(_kind(item) not in ("message", "reasoning") for item in output)
    return Reply(
        shape="openai-responses",
        stop_reason=_label(field(response, "incomplete_details", "reason") or field(response, "status")),
        prompt_tokens=_count(usage, "input_tokens"),
        completion_tokens=_count(usage, "output_tokens"),
        total_tokens=_count(usage, "total_tokens"),
        cache_read_tokens=_count(usage, "input_tokens_details", "cached_tokens") or 0,
        cache_write_tokens=_count(usage, "input_tokens_details", "cache_write_tokens") or 0,
        text=text,
        refused=any(_kind(part) == "refusal" for part in parts),
        empty=not has_action and not text.strip(),
    )


def _anthropic(response: Any) -> Reply:
    usage, blocks = field(response, "usage"), _list(field(response, "content"))
    text = _join(blocks)
    has_action = any(_kind(block) not in (None, "text", "thinking", "redacted_thinking") for block in blocks)
    read = _count(usage, "cache_read_input_tokens") or 0
    written = _count(usage, "cache_creation_input_tokens") or 0
    return Reply(
        shape="anthropic",
        stop_reason=_label(field(response, "stop_reason")),
        prompt_tokens=_count(usage, "input_tokens"),
        completion_tokens=_count(usage, "output_tokens"),
        total_tokens=_count(usage, "total_tokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        extra_input_tokens=read + written,
        text=text,
        refused=any(_kind(block) == "refusal" for block in blocks),
        empty=_has_list(response, "content") and not has_action and not text.strip(),
    )


def _gemini(response: Any) -> Reply:
    usage, candidate = field(response, "usage_metadata"), field(response, "candidates", 0)
    content = field(candidate, "content")
    parts = [part for part in _list(field(content, "parts")) if not field(part, "thought")]
    text = _join(parts)
    actions = ("function_call", "inline_data", "executable_code")
    has_action = any(field(part, name) for part in parts for name in actions)
    has_place = content is not None or field(response, "candidates") == []
    blocked = field(response, "prompt_feedback", "block_reason")
    return Reply(
        shape="gemini",
        model=_label(field(response, "model_version")),
        stop_reason=_label(field(candidate, "finish_reason") or blocked),
        prompt_tokens=_count(usage, "prompt_token_count"),
        completion_tokens=_count(usage, "candidates_token_count"),
        total_tokens=_count(usage, "total_token_count"),
        cache_read_tokens=_count(usage, "cached_content_token_count") or 0,
        extra_input_tokens=_count(usage, "tool_use_prompt_token_count") or 0,
        extra_output_tokens=_count(usage, "thoughts_token_count") or 0,
        text=text,
        empty=has_place and not has_action and not text.strip(),
    )


def _has_list(response: Any, name: str) -> bool:
    return isinstance(field(response, name), list | tuple)


def _has_tokens(response: Any, prefix: str) -> bool:
    return _count(response, "usage", f"{prefix}_tokens") is not None


def _list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _kind(block: Any) -> str | None:
    return _label(field(block, "type"))


def _join(parts: list[Any]) -> str:
    return "".join(text for part in parts if isinstance(text := field(part, "text"), str))


def _count(value: Any, *path: str) -> int | None:
    number = field(value, *path)
    return number if type(number) is int and 0 <= number < 2**40 else None


def _label(value: Any) -> str | None:
    """A non-empty string, or the text of an SDK's enum member. Anything else gives `None`."""
    if isinstance(value, Enum):
        return str(value.value) if isinstance(value.value, str) else value.name
    return value if isinstance(value, str) and value else None
