"""Writes a request to the Responses API. It holds the whole conversation, and the provider stores nothing."""

from collections.abc import Iterator
from typing import Any

from papayya.models._openai.chat_requests import json_schema, sendable_schema
from papayya.models._openai.quirks import Quirk
from papayya.models._wire import attachments, reply_layout, request_cleanup
from papayya.models.interface import ConversationItem, ModelRequest, forced_tool

LAYOUT = "responses_layout"
"""The type of the provider block that holds a response's reasoning, and the order of its items."""

_MAX_ID_CHARACTERS = 64


def write_body(
    request: ModelRequest, model: str, server: str, quirks: set[Quirk], stream: bool
) -> dict[str, Any]:
    """The JSON body of a request to `server`, a host name, that avoids the given quirks."""
    settings, system = request.model_settings, [request.system_instructions or ""]
    keeps_reasoning = Quirk.NO_EARLIER_REASONING not in quirks
    messages = request_cleanup.with_valid_call_ids(
        request.input, lambda id: 0 < len(id) <= _MAX_ID_CHARACTERS
    )
    body: dict[str, Any] = {
        "input": [item for each in messages for item in _items(each, (server, model), keeps_reasoning)],
        "store": False,
        "include": ["reasoning.encrypted_content"] if keeps_reasoning else None,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "max_output_tokens": settings.max_tokens,
        "reasoning": settings.reasoning_effort and {"effort": settings.reasoning_effort},
    }
    if request.tools:
        # Without `strict`, the API would make every optional parameter required.
        described = ({**vars(t), "parameters": sendable_schema(t.parameters, quirks)} for t in request.tools)
        body["tools"] = [{"type": "function", **function, "strict": False} for function in described]
        name = forced_tool(settings)
        body["tool_choice"] = {"type": "function", "name": name} if name else settings.tool_choice
        body["parallel_tool_calls"] = (
            None if Quirk.NO_PARALLEL_FLAG in quirks else settings.parallel_tool_calls
        )
    if request.output_schema is not None:
        schema = request_cleanup.as_object(request.output_schema)
        if Quirk.NO_JSON_SCHEMA not in quirks:
            body["text"] = {"format": {"type": "json_schema", **json_schema(schema, quirks)}}
        # Other servers that speak this protocol, such as llama.cpp's, ignore the format silently.
        if "text" not in body or not model.lower().rpartition("/")[2].startswith(("gpt-5", "gpt-6")):
            system.append(request_cleanup.schema_instruction(schema))
    body["instructions"] = "\n\n".join(filter(None, system)) or None
    return request_cleanup.sendable_body(request_cleanup.with_extra_body(body, settings.extra_body))


def _items(message: ConversationItem, source: tuple[str, str], keeps_reasoning: bool) -> Iterator[Any]:
    role, content = message["role"], message.get("content") or ""
    if role == "tool":
        output: Any = request_cleanup.text_of(content)
        if attachments.any_in([message]):
            output = [_result_part(part) for part in attachments.interleaved(message) if part]
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}
    elif role != "assistant":
        yield {"role": role, "content": content if isinstance(content, str) else list(map(_part, content))}
    else:
        layout = reply_layout.block_of(message, LAYOUT)
        is_usable = keeps_reasoning and (layout.get("server"), layout.get("model")) == source
        if is_usable and (parts := reply_layout.filled(layout["slots"], message)):
            yield from (_as_written(slot, part) for slot, part in parts)
            return
        # An item's id may not be sent without the reasoning that came with it.
        if text := request_cleanup.text_of(content):
            yield {"type": "message", "role": "assistant", "content": text}
        yield from map(_call, message.get("tool_calls") or ())


def _result_part(part: str | attachments.Attachment) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    address = f"data:{part['media_type']};base64,{part['data']}"
    if part["media_type"] == attachments.PDF:
        return {"type": "input_file", "filename": "result.pdf", "file_data": address}
    return {"type": "input_image", "image_url": address, "detail": "auto"}


def _as_written(slot: reply_layout.Slot, part: Any) -> Any:
    if "call" in slot:
        return {**slot["item"], **_call(part)}
    if "text" in slot:
        return {**slot["item"], "content": [{"type": "output_text", "text": part, "annotations": []}]}
    return slot["item"]


def _call(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"]["arguments"] or "{}"
    return {"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}


def _part(part: dict[str, Any]) -> dict[str, Any]:
    """A part of a message, converted from the form that chat completions give it."""
    if part["type"] == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    return {"type": "input_text", "text": part["text"]} if part["type"] == "text" else part
