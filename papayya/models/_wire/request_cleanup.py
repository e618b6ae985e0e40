"""What both protocols do to a request before it is sent."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from papayya._util.display_text import SURROGATE
from papayya.models.interface import ConversationItem

WRAPPER_KEY = "value"
"""Providers take only an object as an output schema, so any other type is asked for under this key."""

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "default", "enum", "examples")

Schema = dict[str, Any]


def without_surrogates(value: Any) -> Any:
    """The same JSON data, without the lone surrogates that UTF-8 cannot carry."""
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(part) for key, part in value.items()}
    return [without_surrogates(part) for part in value] if isinstance(value, list | tuple) else value


def with_valid_call_ids(
    messages: Sequence[ConversationItem], fits: Callable[[str], object]
) -> Iterator[ConversationItem]:
    """Replace each call id that does not fit, or that an earlier run of the conversation has used."""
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
        return "\n".join(
            str(p.get("text", "")) for p in content if isinstance(p, dict) and p.get("type") == "text"
        )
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
    """Without `$ref`, which several servers refuse. A schema that refers to itself is left as it is."""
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
    """An output schema as providers take it."""
    schema = inline_refs(schema)
    rest = {key: part for key, part in schema.items() if key != "$defs"}
    definitions = {key: part for key, part in schema.items() if key == "$defs"}
    if isinstance(rest.get("$ref"), str):
        rest = schema["$defs"][rest["$ref"].rpartition("/")[2]]
    if rest.get("type") != "object":
        rest = {"type": "object", "properties": {WRAPPER_KEY: rest}, "required": [WRAPPER_KEY]}
    return {**rest, **definitions}


def subschemas(schema: Schema) -> list[Schema]:
    """The schema and each one inside it."""
    found: list[Schema] = []

    def note(part: Schema) -> Schema:
        found.append(part)
        return part

    rewrite(schema, note)
    return found


def is_closed(schema: Schema) -> bool:
    """Whether every value has a type and every object lists its keys, as constrained decoding needs."""
    return all(
        part.keys() & {"type", "anyOf", "oneOf", "allOf", "$ref", "enum", "const"}
        and not part.keys() & {"prefixItems", "propertyNames", "patternProperties"}
        and (part.get("type") != "object" or ("properties" in part and not part.get("additionalProperties")))
        for part in subschemas({key: part for key, part in schema.items() if key != "discriminator"})
    )


def schema_instruction(schema: Schema) -> str:
    """For the system prompt, where a provider cannot be held to a schema."""
    return f"Give your final answer as JSON that fits this schema, and nothing else:\n{json.dumps(schema)}"
