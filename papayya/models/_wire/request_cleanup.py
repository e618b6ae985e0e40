"""Prepares messages and JSON schemas for the built-in models' requests."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from papayya._util.display_text import SURROGATE
from papayya.models.interface import ConversationItem

WRAPPER_KEY = "value"
"""Providers take only an object as an output schema, so any other type is asked for under this key."""

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_STRICT_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_DATA = ("const", "default", "enum", "examples")

Schema = dict[str, Any]


def without_surrogates(value: Any) -> Any:
    """The same JSON data, without the lone surrogates that UTF-8 cannot carry."""
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(part) for key, part in value.items()}
    return [without_surrogates(part) for part in value] if isinstance(value, list | tuple) else value


def sendable_body(body: dict[str, Any]) -> dict[str, Any]:
    """A request's body without its `None` fields or any lone surrogates."""
    return {name: without_surrogates(value) for name, value in body.items() if value is not None}


def with_extra_body(body: dict[str, Any], extra: dict[str, Any] | None) -> dict[str, Any]:
    """The body with `ModelSettings.extra_body` applied."""
    merged = dict(body)
    for name, value in (extra or {}).items():
        if isinstance(value, dict) and isinstance(body.get(name), dict):
            value = with_extra_body(body[name], value)
        elif name in ("tools", "include") and isinstance(value, list):
            value = [*(body.get(name) or ()), *value]
        merged[name] = value
    return merged


def with_valid_call_ids(
    messages: Sequence[ConversationItem], fits: Callable[[str], object]
) -> Iterator[ConversationItem]:
    """Replace each tool call id that fails the `fits` test, or that an earlier call has already used."""
    seen: set[str] = set()
    sent_as: dict[str, str] = {}

    def renamed(call: dict[str, Any]) -> dict[str, Any]:
        id = call["id"]
        while id in seen or not fits(id):
            id = hashlib.blake2b(ascii([id, len(seen)]).encode()).hexdigest()[:9]
        seen.add(id)
        sent_as[call["id"]] = id
        return {**call, "id": id}

    for message in messages:
        if message.get("tool_calls"):
            yield {**message, "tool_calls": [renamed(call) for call in message["tool_calls"]]}
        elif (id := message.get("tool_call_id")) is not None:
            yield {**message, "tool_call_id": sent_as.get(id, id)}
        else:
            yield message


def text_of(content: Any) -> str:
    """The text of a message's content, which may be a list of parts."""
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
        return "\n".join(str(part.get("text", "")) for part in parts)
    return content if isinstance(content, str) else ""


def rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Apply a change to the schema and to each one inside it, outermost first."""
    if isinstance(schema, list):
        return [rewrite(part, change) for part in schema]
    if not isinstance(schema, dict):
        return schema
    rewritten = {}
    for key, part in change(schema).items():
        if key in _NAMED_SCHEMAS and isinstance(part, dict):
            rewritten[key] = {name: rewrite(inner, change) for name, inner in part.items()}
        else:
            rewritten[key] = part if key in _DATA else rewrite(part, change)
    return rewritten


def inline_refs(schema: Schema) -> Schema:
    """Expand each `$ref`, since several servers refuse them. A recursive schema is left as it is."""
    definitions = {f"#/$defs/{name}": part for name, part in schema.get("$defs", {}).items()}

    def expand(part: Schema, within: tuple[str, ...]) -> Schema:
        if "$ref" not in part:
            return part
        if (reference := part["$ref"]) in within:
            raise KeyError(reference)
        expanded = rewrite(definitions[reference], lambda inner: expand(inner, (*within, reference)))
        return {**expanded, **{key: value for key, value in part.items() if key != "$ref"}}

    if not definitions:
        return schema
    try:
        bare = {key: part for key, part in schema.items() if key != "$defs"}
        return dict(rewrite(bare, lambda part: expand(part, ())))
    except (KeyError, TypeError):
        return schema


def as_object(schema: Schema) -> Schema:
    """An output schema with an object at its top, as providers require. Any other type is wrapped in one."""
    schema = inline_refs(schema)
    rest, definitions = top_of(schema), {key: part for key, part in schema.items() if key == "$defs"}
    if rest.get("type") != "object":
        rest = {"type": "object", "properties": {WRAPPER_KEY: rest}, "required": [WRAPPER_KEY]}
    return {**rest, **definitions}


def top_of(schema: Schema) -> Schema:
    """The schema without its definitions. If it only refers to one of them, it is that one."""
    if isinstance(schema.get("$ref"), str):
        return dict(schema["$defs"][schema["$ref"].rpartition("/")[2]])
    return {key: part for key, part in schema.items() if key != "$defs"}


def subschemas(schema: Schema) -> list[Schema]:
    """The schema and each one inside it."""
    found: list[Schema] = []

    def collect(part: Schema) -> Schema:
        found.append(part)
        return part

    rewrite(schema, collect)
    return found


def is_closed(schema: Schema) -> bool:
    """Whether every value has a type and every object lists its keys, as constrained decoding needs."""
    return all(
        part.keys() & {"type", "anyOf", "oneOf", "allOf", "$ref", "enum", "const"}
        and not part.keys() & {"prefixItems", "propertyNames", "patternProperties"}
        and (part.get("type") != "object" or ("properties" in part and not part.get("additionalProperties")))
        for part in subschemas({key: part for key, part in schema.items() if key != "discriminator"})
    )


def as_strict(schema: Schema) -> Schema | None:
    """The schema in the form that OpenAI's strict mode takes, or `None` if that mode cannot express it."""
    fits = is_closed(schema) and all(
        set(part.get("required", ())) == set(part.get("properties", ()))
        and not part.keys() & {"oneOf", "allOf", "uniqueItems"}
        and part.get("format", "date") in _STRICT_FORMATS
        for part in subschemas(schema)
    )
    closed = {"additionalProperties": False}
    return rewrite(schema, lambda part: part | closed if "properties" in part else part) if fits else None


def schema_instruction(schema: Schema) -> str:
    """Text for the system prompt that asks for the schema, for a server that cannot enforce it."""
    return f"Give your final answer as JSON that fits this schema, and nothing else:\n{json.dumps(schema)}"
