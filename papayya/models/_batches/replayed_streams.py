"""Turns a batch's whole reply into the stream of events that its caller had asked for."""

import json
from collections.abc import Iterator
from typing import Any

from papayya.models._protocols import event_stream
from papayya.models._protocols.fields import as_dict, items

_Events = Iterator[dict[str, Any]]


def stream_of(operation: str, response: dict[str, Any], *, with_usage: bool) -> bytes:
    """The body of the stream. `with_usage` is whether a caller of chat completions asked for that chunk."""
    if operation == "/messages":
        events = list(_of_message(response))
    elif operation == "/responses":
        events = [{**each, "sequence_number": n} for n, each in enumerate(_of_response(response))]
    else:
        chunks = (f"data: {json.dumps(each)}\n\n" for each in _of_completion(response, with_usage=with_usage))
        return f"{''.join(chunks)}data: {event_stream.DONE}\n\n".encode()
    return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events).encode()


def _of_completion(response: dict[str, Any], *, with_usage: bool) -> _Events:
    head = {**response, "object": "chat.completion.chunk", "usage": None}
    for choice in items(response, "choices"):
        delta = dict(as_dict(choice.get("message")))
        if calls := items(delta, "tool_calls"):
            delta["tool_calls"] = [{**call, "index": number} for number, call in enumerate(calls)]
        rest = {name: part for name, part in choice.items() if name != "message"}
        yield {**head, "choices": [{**rest, "delta": delta, "finish_reason": None}]}
        ending = {"index": choice.get("index", 0), "delta": {}, "finish_reason": choice.get("finish_reason")}
        yield {**head, "choices": [ending | ({"text": ""} if "text" in choice else {})]}
    if with_usage:
        yield {**head, "choices": [], "usage": response.get("usage")}


def _of_message(message: dict[str, Any]) -> _Events:
    ending = {name: part for name, part in message.items() if name.startswith("stop_")}
    yield {"type": "message_start", "message": {**message, **dict.fromkeys(ending), "content": []}}
    for index, block in enumerate(items(message, "content")):
        texts = [name for name in ("text", "thinking", "signature") if isinstance(block.get(name), str)]
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in texts]
        start = {**block, **dict.fromkeys(texts, "")}
        if "input" in block:
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
            start["input"] = {}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message.get("usage")}
    yield {"type": "message_stop"}


def _of_response(response: dict[str, Any]) -> _Events:
    begun: dict[str, Any] = {
        **response,
        "status": "in_progress",
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(items(response, "output")):
        at = {"output_index": index, "item_id": item.get("id")}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item.get("type"), {})
        yield {"type": "response.output_item.added", "output_index": index, "item": {**item, **empty}}  # type: ignore[dict-item]
        if item.get("type") == "function_call":
            arguments = item.get("arguments")
            yield {"type": "response.function_call_arguments.delta", **at, "delta": arguments}
            yield {
                "type": "response.function_call_arguments.done",
                **at,
                "name": item.get("name"),
                "arguments": arguments,
            }
        for number, part in enumerate(items(item, "content") if item.get("type") == "message" else ()):
            yield from _of_part(part, {**at, "content_index": number})
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response.get('status') or 'completed'}", "response": response}


def _of_part(part: dict[str, Any], at: dict[str, Any]) -> _Events:
    kind, name = part.get("type"), "refusal" if "refusal" in part else "text"
    yield {"type": "response.content_part.added", **at, "part": {**part, name: ""}}
    yield {"type": f"response.{kind}.delta", **at, "delta": part.get(name), "logprobs": []}
    yield {"type": f"response.{kind}.done", **at, name: part.get(name), "logprobs": []}
    yield {"type": "response.content_part.done", **at, "part": part}
