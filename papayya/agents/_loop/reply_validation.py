"""Checks a model's reply, and puts it in the one form that the turn loop relies on."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from papayya._redaction.credentials import shorten
from papayya.errors import ModelBehaviorError
from papayya.models._protocols.fields import field, items, label
from papayya.models._protocols.readings import is_unfinished
from papayya.models._wire import request_cleanup
from papayya.models._wire.stream_assembly import assistant_item, tool_call
from papayya.models.interface import ConversationItem, ModelResponse, ToolSchema

MAX_CALLS = 1000
_MAX_DEPTH = 50


def checked_message(
    response: ModelResponse, schemas: Sequence[ToolSchema], claim: Callable[[object], str]
) -> ConversationItem:
    """Return the reply's message, with call ids from `claim`. Raises `ModelBehaviorError` if unusable."""
    given, tools = field(response, "output", 0), {tool.name: tool.parameters for tool in schemas}
    text, calls = request_cleanup.text_of(field(given, "content")), field(given, "tool_calls") or []
    stopped = f" It stopped for {shorten(str(response.stop_reason), 50)!r}." if response.stop_reason else ""
    if response.stop_reason == "refusal":
        raise ModelBehaviorError(f"The model refused to answer. {shorten(text)}".strip())
    if calls and is_unfinished(response.stop_reason):
        # Arguments that were cut short may still parse, and a call that was to follow may be missing.
        raise ModelBehaviorError(
            f"The model's response was cut off or withdrawn, so none of its tool calls ran.{stopped} "
            "If it reached its length limit, raise ModelSettings(max_tokens=...)."
        )
    if not isinstance(calls, list) or len(calls) > MAX_CALLS:
        raise ModelBehaviorError(f"The model's tool_calls is not a list of at most {MAX_CALLS:,} calls.")
    if not (calls or text.strip()):
        raise ModelBehaviorError(f"The model's response is empty.{stopped}")
    checked = []
    for call in calls:
        name, arguments = field(call, "function", "name"), field(call, "function", "arguments")
        if not isinstance(name, str) or name not in tools:
            has = shorten(", ".join(tools), 500) or "none"
            raise ModelBehaviorError(
                f"The model called an unknown tool, {shorten(str(name), 100)!r}. It has: {has}."
            )
        try:
            checked.append(
                (field(call, "id"), name, _with_decoded_values(_one_object(arguments), tools[name]))
            )
        except (ValueError, TypeError, RecursionError):
            raise ModelBehaviorError(
                f"The model's arguments for {name} are not a JSON object: "
                f"{shorten(str(arguments))!r}.{stopped}"
            ) from None
    made = [tool_call(claim(id), name, arguments) for id, name, arguments in checked]
    return assistant_item(text, made, field(given, "provider_blocks"))


def _one_object(arguments: Any) -> str:
    """Return the arguments as a JSON object that every parser reads alike, so with no repeated key.

    Otherwise a person could approve other values than those that the tool is given.
    """
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    repeats = False

    def pairs(found: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal repeats
        repeats = repeats or len(dict(found)) < len(found)
        return dict(found)

    parsed = json.loads(text := text.strip() or "{}", object_pairs_hook=pairs)
    if not isinstance(parsed, dict) or _is_deeper(parsed, _MAX_DEPTH):
        raise ValueError
    again = json.dumps(parsed, ensure_ascii=False, allow_nan=False)
    clean = request_cleanup.without_surrogates(again)
    return str(clean) if repeats or clean != again else text


def _with_decoded_values(arguments: str, schema: request_cleanup.Schema) -> str:
    """Decode each list or object that the model wrote as a string of JSON, where the tool takes no string."""
    parsed = json.loads(arguments)
    decoded = _decoded(parsed, schema, schema.get("$defs", {}))
    return arguments if decoded == parsed else _one_object(decoded)


def _decoded(value: Any, schema: Any, definitions: dict[str, Any]) -> Any:
    options = _options(schema, definitions, _MAX_DEPTH)
    types = {kind for each in options for kind in items(each, "type") or [each.get("type")]}
    if isinstance(value, str) and types & {"array", "object"} and not types & {"string", None}:
        with contextlib.suppress(ValueError, RecursionError):
            inner = json.loads(value)
            kind = "array" if isinstance(inner, list) else "object" if isinstance(inner, dict) else ""
            value = inner if kind in types else value
    if isinstance(value, list):
        elements = {"anyOf": [each["items"] for each in options if "items" in each]}
        return [_decoded(part, elements, definitions) for part in value]
    if not isinstance(value, dict):
        return value

    def schema_of(name: str) -> Any:
        found = (field(each, "properties", name) or each.get("additionalProperties") for each in options)
        return {"anyOf": list(filter(None, found))}

    return {name: _decoded(part, schema_of(name), definitions) for name, part in value.items()}


def _options(schema: Any, definitions: dict[str, Any], depth: int) -> list[dict[str, Any]]:
    """The schemas that a value may fit, with references followed and unions taken apart."""
    if not isinstance(schema, dict) or not depth:
        return [{}]
    if reference := label(schema, "$ref"):
        return _options(definitions.get(reference.rpartition("/")[2]), definitions, depth - 1)
    members = [*items(schema, "anyOf"), *items(schema, "oneOf")]
    return [each for member in members for each in _options(member, definitions, depth - 1)] or [schema]


def _is_deeper(value: Any, depth: int) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(depth == 0 or _is_deeper(part, depth - 1) for part in parts)
