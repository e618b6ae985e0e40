"""OpenAI's chat completions, which most providers speak, and the older text completions."""

import re
from collections.abc import Sequence
from typing import Any

from papayya.models._protocols import readings
from papayya.models._protocols.fields import as_dict, count, field, has_list, items, label
from papayya.models._protocols.readings import Message, Reply, Request, Unbounded

_END_OF_THINKING = re.compile(r"^[ \t]*</think>|</think>[ \t]*$", re.M)


def is_request(path: str, body: dict[str, Any] | None) -> bool:
    is_legacy = path.endswith("/completions") and body is not None and {"model", "prompt"} <= body.keys()
    return is_legacy or path.endswith("/chat/completions")


def read_request(path: str, body: dict[str, Any]) -> Request:
    limit = count(body, "max_completion_tokens") or count(body, "max_tokens")
    prompt = body.get("prompt")
    replies = (count(body, "best_of") or count(body, "n") or 1) * max(len(items(prompt)), 1)
    has_hosted_tool = any(label(tool, "type") not in ("function", "custom") for tool in items(body, "tools"))
    searches = any(
        body.get(name) is not None for name in ("web_search_options", "search_parameters", "plugins")
    )
    unbounded = Unbounded.HOSTED_TOOL if has_hosted_tool or searches else None
    return Request(
        model=label(body, "model"),
        messages=[readings.message_of("user", prompt)] if prompt else read_messages(items(body, "messages")),
        is_stream=bool(body.get("stream")),
        # A prediction's rejected tokens are billed as output too.
        reply_limit=limit
        and (limit + len(str(body.get("prediction") or "").encode(errors="replace"))) * replies,
        replies=replies,
        tier=label(body, "service_tier"),
        unbounded=Unbounded.MEDIA if body.get("audio") else unbounded,
    )


def read_messages(messages: Sequence[Any]) -> list[Message]:
    return [readings.message_of(field(m, "role"), field(m, "content"), _calls(m)) for m in messages]


def asking_for_usage(body: dict[str, Any]) -> dict[str, Any] | None:
    """The body with a request for the stream's usage, or `None` if it needs none."""
    options = body.get("stream_options") or {}
    if (
        not body.get("stream")
        or not isinstance(options, dict)
        or options.get("include_usage")
        or body.get("usage")
    ):
        return None
    return {**body, "stream_options": {**options, "include_usage": True}}


def has_only_usage(event: Any) -> bool:
    """Whether this is the extra chunk that `asking_for_usage` brings."""
    said = (
        label(c, "finish_reason") or any(as_dict(field(c, "delta")).values()) for c in items(event, "choices")
    )
    return bool(field(event, "usage")) and not field(event, "error") and not any(said)


def has_shape(response: Any) -> bool:
    return has_list(response, "choices") or count(response, "usage", "prompt_tokens") is not None


def read_reply(response: Any) -> Reply:
    choices = items(response, "choices")
    choice = choices[0] if choices else None
    message = field(choice, "message")
    usage = field(response, "usage") or field(response, "x_groq", "usage") or field(choice, "usage")
    content = field(message, "content") or field(choice, "text")
    text = without_thinking(content if isinstance(content, str) else readings.text_in(items(content)))
    has_action = any(field(message, name) for name in ("tool_calls", "function_call", "audio", "images"))
    has_place = message is not None or field(response, "choices") == [] or field(choice, "text") is not None

    def first(*paths: str) -> int | None:
        return next((n for path in paths if (n := count(usage, *path.split("."))) is not None), None)

    prompt, completion = first("prompt_tokens", "input_tokens"), first("completion_tokens", "output_tokens")
    total, refusal = first("total_tokens"), label(message, "refusal")
    reasons = [label(each, "finish_reason") for each in choices]
    return Reply(
        shape="openai",
        model=label(response, "model"),
        tier=label(response, "service_tier"),
        stop_reason=readings.worst_reason(reasons) or label(response, "stop_reason"),
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=total,
        cache_read_tokens=first(
            "prompt_tokens_details.cached_tokens", "prompt_cache_hit_tokens", "cached_tokens"
        )
        or 0,
        cache_write_tokens=first("prompt_tokens_details.cache_write_tokens") or 0,
        reasoning_tokens=first("completion_tokens_details.reasoning_tokens", "reasoning_tokens") or 0,
        # xAI and Gemini count reasoning in the total alone, and bill it as output.
        extra_output_tokens=0 if prompt is None else max((total or 0) - prompt - (completion or 0), 0),
        usage=as_dict(usage),
        text=text or refusal or "",
        calls=_calls(message),
        refused=bool(refusal),
        empty=has_place and not has_action and not text.strip(),
    )


def without_thinking(text: str) -> str:
    """The answer that follows a model's reasoning, which some servers leave at the start of the text.

    A chat template may put the opening `<think>` in the prompt, so that the reply has only the closing tag.
    That tag must then begin or end a line, and be outside code. Otherwise the reply is about the tag.
    """
    if text.lstrip().startswith("<think>"):
        return text.partition("</think>")[2].lstrip()
    if "</think>" not in text or (end := _END_OF_THINKING.search(text)) is None:
        return text
    before = text[: end.start()]
    return text if "<think>" in before or before.count("```") % 2 else text[end.end() :].lstrip()


def ends_reply(event: Any) -> bool:
    return any(label(choice, "finish_reason") for choice in items(event, "choices"))


def new_text(event: Any) -> Any:
    return None if field(event, "choices", 0, "index") else field(event, "choices", 0, "delta", "content")


def assemble(events: Sequence[Any]) -> dict[str, Any]:
    response: dict[str, Any] = {}
    deltas: dict[int, list[Any]] = {}
    reasons: dict[int, str] = {}
    for event in events:
        response.update({name: part for name, part in as_dict(event).items() if part and name != "choices"})
        for choice in items(event, "choices"):
            index = count(choice, "index") or 0
            delta = field(choice, "delta") or field(choice, "message") or {"content": field(choice, "text")}
            if field(choice, "delta") or not field(choice, "message") or not deltas.get(index):
                deltas.setdefault(index, []).append(delta)  # Some servers end with the whole message again.
            response.update({name: part for name in ("usage", "error") if (part := field(choice, name))})
            if (reason := label(choice, "finish_reason")) and not readings.is_unfinished(reasons.get(index)):
                reasons[index] = reason  # A gateway may follow `length` with a `stop` of its own.
    choices = [
        {"index": index, "message": _joined(pieces), "finish_reason": reasons.get(index)}
        for index, pieces in sorted(deltas.items())
    ]
    return {**response, "object": "chat.completion", "choices": choices}


def _joined(deltas: Sequence[Any]) -> dict[str, Any]:
    def text(pieces: Sequence[Any], *path: str) -> str:
        parts = (field(piece, *path) for piece in pieces)
        return "".join(part if isinstance(part, str) else readings.text_in(items(part)) for part in parts)

    by_call: list[list[Any]] = []
    latest: dict[int | None, list[Any]] = {}
    for delta in deltas:
        legacy = [{"function": field(delta, "function_call")}] if field(delta, "function_call") else []
        for piece in items(delta, "tool_calls") or legacy:
            index, id = count(piece, "index"), field(piece, "id")
            if index not in latest or (id and id != field(latest[index][0], "id")):
                by_call.append([])
                latest[index] = by_call[-1]
            latest[index].append(piece)
    calls = [
        {
            "id": field(pieces[0], "id"),
            "type": "function",
            "function": {
                "name": field(pieces[0], "function", "name"),
                "arguments": text(pieces, "function", "arguments"),
            },
        }
        for pieces in by_call
    ]
    media = {name: True for name in ("audio", "images") if any(field(delta, name) for delta in deltas)}
    said = {name: text(deltas, name) or None for name in ("content", "refusal")}
    return {"role": "assistant", **said, "tool_calls": calls or None, **media}


def _calls(message: Any) -> list[str]:
    made = [field(call, "function") or field(call, "custom") for call in items(message, "tool_calls")]
    functions = filter(None, [*made, field(message, "function_call")])
    return [
        readings.call_text(field(f, "name"), field(f, "arguments") or field(f, "input")) for f in functions
    ]
