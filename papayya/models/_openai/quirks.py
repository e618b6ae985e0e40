"""The ways in which servers depart from OpenAI's protocols, and the errors that show them."""

import enum
import re

_REFUSED = r"un(supported|known|recognized|expected)|not (supported|permitted|allowed)|extra_forbidden"
_FORMAT = r"response_format|text\.format|json_schema|json mode|json_object|response mime type"


class Quirk(enum.Enum):
    """A way in which a server departs from OpenAI's protocol. The value matches the error that shows it."""

    NO_STREAM_OPTIONS = r"stream_options|include_usage"
    OTHER_LENGTH_NAME = rf"^(?=.*max_(completion_)?tokens)(?=.*({_REFUSED}))"
    """It needs `max_tokens` where `max_completion_tokens` was sent, or the reverse."""
    NO_PARALLEL_FLAG = r"parallel_tool_calls"
    SHORT_IDS = r"with a length of 9"
    """Tool call ids must be nine letters or digits."""
    NEEDS_REASONING = r"missing .?reasoning_content|reasoning_content.* (must be passed back|is missing)"
    """Every assistant message must have `reasoning_content`."""
    NO_REASONING = rf"^(?=.*(reasoning_content|reasoning_details|extra_content))(?=.*({_REFUSED}))"
    NO_NULL_CONTENT = r"content.{0,60}(<nil>|\bnull\b|\bnone\b|nonetype|must be a string|is required)"
    NO_NAMED_CHOICE = r"invalid tool_choice|tool_choice.{0,60}(must be|expected) (a )?string"
    """`tool_choice` cannot name a tool."""
    ONE_SYSTEM_MESSAGE = r"system message must be at the beginning|one system message"
    BARE_SCHEMAS = r"unknown name .{0,2}(additionalproperties|\$schema|title|exclusive)"
    """Schemas cannot have keywords such as `additionalProperties` and `title`."""
    NO_EARLIER_REASONING = r"encrypted.content|type .?reasoning|required .?reasoning|item with id"
    """It refuses the reasoning items of its own earlier responses."""
    NO_STRICT_SCHEMA = r"invalid schema for response_format|strict"
    NO_JSON_SCHEMA = _FORMAT
    NO_RESPONSE_FORMAT = f"({_FORMAT})"
    """It refuses even `json_object`. The brackets keep this from being an alias of `NO_JSON_SCHEMA`."""


SCHEMA_QUIRKS = {Quirk.NO_STRICT_SCHEMA, Quirk.NO_JSON_SCHEMA, Quirk.NO_RESPONSE_FORMAT}
"""The quirks that may be due to one output schema, and so say nothing about other schemas."""


def quirks_shown_by(error: str) -> list[Quirk]:
    return [quirk for quirk in Quirk if re.search(quirk.value, error[:4000], re.I | re.S)]
