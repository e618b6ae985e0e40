"""OpenAI's Responses API."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from papayya.models._protocols import readings
from papayya.models._protocols.fields import as_dict, count, field, has_list, items, label
from papayya.models._protocols.readings import Message, Reply, Request, Unbounded

_CALLERS_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch")
_CHARGED_CALLS = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "x_search_call": "social_searches",
    "code_interpreter_call": "code_executions",
    "image_generation_call": "image_generations",
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def is_request(path: str, body: dict[str, Any] | None) -> bool:
    if body is None:
        return path.endswith("/v1/responses")
    has_input = bool(body.keys() & {"input", "previous_response_id", "conversation"})
    is_fitting = ("model" in body and has_input) or label(body, "prompt", "id") is not None
    return is_fitting and path.endswith(("/responses", "/responses/compact"))


def read_request(path: str, body: dict[str, Any]) -> Request:
    given = body.get("input")
    input = [{"role": "user", "content": given}] if isinstance(given, str) else items(given)
    system = [readings.message_of("system", body["instructions"])] if body.get("instructions") else []
    unbounded = None
    if any(label(tool, "type") not in _CALLERS_TOOLS for tool in items(body, "tools")):
        unbounded = Unbounded.HOSTED_TOOL
    elif any(body.get(name) for name in ("previous_response_id", "conversation", "prompt")) or any(
        map(_is_stored, input)
    ):
        unbounded = Unbounded.STORED_INPUT
    return Request(
        model=label(body, "model"),
        messages=[*system, *_messages(input)],
        is_stream=bool(body.get("stream")),
        reply_limit=count(body, "max_output_tokens"),
        tier=label(body, "service_tier"),
        unbounded=unbounded,
    )


def _is_stored(item: Any) -> bool:
    kind = label(item, "type")
    return kind == "item_reference" or (kind == "reasoning" and not field(item, "encrypted_content"))


def _messages(input: Sequence[Any]) -> Iterator[Message]:
    """The items as messages. The items of one reply, such as its text and its calls, become one message."""
    said: list[Any] = []
    for item in [*input, None]:
        role, is_result = label(item, "role"), (label(item, "type") or "").endswith("_output")
        if item is not None and not is_result and role in (None, "assistant"):
            said.append(item)
            continue
        if text := readings.lines([_text(said), *_calls(said)]):
            yield Message("assistant", text)
        said = []
        if item is not None:
            yield readings.message_of(role or "tool", field(item, "output" if is_result else "content"))


def has_shape(response: Any) -> bool:
    has_usage = count(response, "usage", "input_tokens") is not None
    return field(response, "object") == "response" or (has_list(response, "output") and has_usage)


def read_reply(response: Any) -> Reply:
    usage, output = field(response, "usage"), items(response, "output")
    text, calls = _text(output), _calls(output)
    refusals = [label(part, "refusal") or "" for part in _parts(output) if label(part, "type") == "refusal"]
    # Opening a page, or searching within one, is free.
    charged = (each for each in output if label(each, "action", "type") in (None, "search"))
    uses = collections.Counter(_CHARGED_CALLS.get(label(each, "type") or "", "") for each in charged)
    return Reply(
        shape="openai-responses",
        model=label(response, "model"),
        tier=label(response, "service_tier"),
        stop_reason=label(response, "incomplete_details", "reason") or label(response, "status"),
        prompt_tokens=count(usage, "input_tokens"),
        completion_tokens=count(usage, "output_tokens"),
        total_tokens=count(usage, "total_tokens"),
        cache_read_tokens=count(usage, "input_tokens_details", "cached_tokens") or 0,
        cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens") or 0,
        reasoning_tokens=count(usage, "output_tokens_details", "reasoning_tokens") or 0,
        usage=as_dict(usage),
        tool_uses={unit: times for unit, times in uses.items() if unit},
        text=text or "".join(refusals),
        calls=calls,
        refused=bool(refusals),
        empty=not (calls or text.strip() or label(response, "status") in ("queued", "in_progress")),
    )


def ends_reply(event: Any) -> bool:
    return label(event, "type") in _LAST_EVENTS


def new_text(event: Any) -> Any:
    return field(event, "delta") if field(event, "type") == "response.output_text.delta" else None


def assemble(events: Sequence[Any]) -> dict[str, Any]:
    response: dict[str, Any] = {}
    done: list[Any] = []
    text: list[str] = []
    for event in events:
        kind = label(event, "type")
        response = {**response, **as_dict(field(event, "response"))}
        if kind == "response.output_item.done":
            done.append(field(event, "item"))
            text.clear()
        elif kind == "response.output_text.delta":
            text.append(label(event, "delta") or "")
        elif kind == "error" or field(event, "error"):
            response["error"] = field(event, "error") or event
    if text:
        done.append({"type": "message", "content": [{"type": "output_text", "text": "".join(text)}]})
    return {**response, "object": "response", "output": response.get("output") or done}


def _is_message(item: Any) -> bool:
    return label(item, "type") in (None, "message")


def _parts(output: Sequence[Any]) -> list[Any]:
    contents = (field(item, "content") for item in output if _is_message(item))
    return [
        part for each in contents for part in ([{"text": each}] if isinstance(each, str) else items(each))
    ]


def _text(output: Sequence[Any]) -> str:
    return readings.text_in(_parts(output))


def _calls(output: Sequence[Any]) -> list[str]:
    actions = (item for item in output if not _is_message(item) and label(item, "type") != "reasoning")
    return [
        readings.call_text(
            field(item, "name") or field(item, "type"),
            field(item, "arguments") or field(item, "input") or as_dict(field(item, "action")),
        )
        for item in actions
    ]
