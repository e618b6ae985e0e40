"""Writes a chat-completions request in the dialect of the server that it goes to."""

import re
from typing import Any

from papayya.models._openai.quirks import Quirk
from papayya.models._wire import request_cleanup
from papayya.models.interface import ConversationItem, ModelRequest, forced_tool

EXTRAS = "chat_extras"
"""The type of the provider block that holds fields which a server needs back with its own message."""

_OPENAI_MODEL = re.compile(r"(openai/)?(gpt-(?!oss)|o\d|chatgpt|codex)", re.I)
_MAX_ID_CHARACTERS = 40


def write_body(
    request: ModelRequest, model: str, server: str, quirks: set[Quirk], stream: bool
) -> dict[str, Any]:
    """The JSON body of a request to `server`, a host name, that avoids the given quirks."""
    settings, is_openai = request.model_settings, bool(_OPENAI_MODEL.match(model))
    # Servers that do not know the newer name ignore it silently, so only OpenAI's models get it first.
    newer = is_openai != (Quirk.OTHER_LENGTH_NAME in quirks)
    messages = request.messages
    body = {
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "max_completion_tokens" if newer else "max_tokens": settings.max_tokens,
        "reasoning_effort": settings.reasoning_effort,
        **(_tools(request, quirks) if request.tools else {}),
    }
    if stream and Quirk.NO_STREAM_OPTIONS not in quirks:
        body["stream_options"] = {"include_usage": True}
    if request.output_schema is not None:
        schema = request_cleanup.as_object(request.output_schema)
        # Given a response format, vLLM and Ollama silently stop calling tools.
        formats = Quirk.NO_RESPONSE_FORMAT not in quirks and (is_openai or not request.tools)
        if formats and Quirk.NO_JSON_SCHEMA not in quirks:
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema(schema, quirks)}
        else:
            body["response_format"] = {"type": "json_object"} if formats else None
            at = int(bool(request.system_instructions))
            messages.insert(at, {"role": "system", "content": request_cleanup.schema_instruction(schema)})
    body["messages"] = _messages(messages, server, quirks)
    return request_cleanup.sendable_body(request_cleanup.with_extra_body(body, settings.extra_body))


def _tools(request: ModelRequest, quirks: set[Quirk]) -> dict[str, Any]:
    settings, tools = request.model_settings, request.tools
    choice: Any = settings.tool_choice
    if (name := forced_tool(settings)) and Quirk.NO_NAMED_CHOICE in quirks:
        choice, tools = "required", [tool for tool in tools if tool.name == name]
    elif name:
        choice = {"type": "function", "function": {"name": name}}
    described = [{**vars(tool), "parameters": sendable_schema(tool.parameters, quirks)} for tool in tools]
    return {
        "tools": [{"type": "function", "function": function} for function in described],
        "tool_choice": choice,
        # Without the flag the turn loop still runs the calls one at a time.
        "parallel_tool_calls": None if Quirk.NO_PARALLEL_FLAG in quirks else settings.parallel_tool_calls,
    }


def sendable_schema(schema: request_cleanup.Schema, quirks: set[Quirk]) -> Any:
    schema = {"properties": {}, **request_cleanup.inline_refs(schema)}
    if Quirk.BARE_SCHEMAS not in quirks:
        return schema
    refused = ("additionalProperties", "$schema", "title", "exclusiveMinimum", "exclusiveMaximum")
    return request_cleanup.rewrite(schema, lambda part: {k: v for k, v in part.items() if k not in refused})


def json_schema(schema: request_cleanup.Schema, quirks: set[Quirk]) -> dict[str, Any]:
    """The fields of a response format, which is strict if the schema allows that."""
    strict = None if Quirk.NO_STRICT_SCHEMA in quirks else request_cleanup.as_strict(schema)
    return {
        "name": "output",
        "strict": strict is not None,
        "schema": sendable_schema(strict or schema, quirks),
    }


def _messages(messages: list[ConversationItem], server: str, quirks: set[Quirk]) -> list[ConversationItem]:
    """The messages as the server takes them, with valid call ids and one leading system message."""

    def fits(id: str) -> object:
        if Quirk.SHORT_IDS in quirks:
            return re.fullmatch("[a-zA-Z0-9]{9}", id)
        return 0 < len(id) <= _MAX_ID_CHARACTERS or "__thought__" in id  # LiteLLM keeps a signature there.

    system: list[str] = []
    rest: list[ConversationItem] = []
    for message in request_cleanup.with_valid_call_ids(messages, fits):
        if message["role"] == "system" and (not rest or Quirk.ONE_SYSTEM_MESSAGE in quirks):
            system.append(request_cleanup.text_of(message["content"]))
        else:
            rest.append(_assistant(message, server, quirks) if message["role"] == "assistant" else message)
    return [{"role": "system", "content": "\n\n".join(system)}, *rest] if system else rest


def _assistant(item: ConversationItem, server: str, quirks: set[Quirk]) -> ConversationItem:
    calls = [
        {**call, "function": {**call["function"], "arguments": call["function"]["arguments"] or "{}"}}
        for call in item.get("tool_calls") or ()
    ]
    blank = None if calls and Quirk.NO_NULL_CONTENT not in quirks else ""
    message = {"role": "assistant", "content": item.get("content") or blank}
    if Quirk.NEEDS_REASONING in quirks:
        message["reasoning_content"] = ""
    for block in item.get("provider_blocks") or ():
        if (block.get("type"), block.get("server")) == (EXTRAS, server) and Quirk.NO_REASONING not in quirks:
            message.update(block["message"])
            calls = [{**call, **extras} for call, extras in zip(calls, block["calls"], strict=False)]
    return {**message, "tool_calls": calls} if calls else message
