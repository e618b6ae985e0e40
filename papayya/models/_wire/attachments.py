"""The images and files in a tool's result, which a model must never be sent as base64 text.

The result's text has a marker in the place of each. Its message may also have `attachments`, a list of
`{"marker", "media_type", "data"}`. A model that can take one is sent it in the place of its marker.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from papayya.models.interface import ConversationItem, ModelRequest

Attachment = dict[str, str]

KEY = "attachments"
PDF = "application/pdf"

_SENDABLE = ("image/png", "image/jpeg", "image/gif", "image/webp", PDF)
_MAX_BASE64_CHARACTERS = 5 * 2**20
_DATA_URI = re.compile(
    r"data:([\w.+-]{1,50}/[\w.+-]{1,100})(?:;[\w-]+=[\w.-]+){0,5};base64,([\w+/-]+=*)", re.A | re.I
)


class Attachments:
    """Collects the images and files in one tool result."""

    def __init__(self, earlier: Sequence[Attachment] = ()) -> None:
        self.sendable = list(earlier)
        """The attachments whose type and size let them be sent to a model that accepts any."""

    def mark(self, media_type: str | None, data: str, name: str | None = None) -> str:
        """Collect this base64 data, and return the marker that stands for it in the text."""
        media_type = (media_type or "unknown type").partition(";")[0].strip().lower()
        kind = media_type.partition("/")[0] if media_type.startswith(("image/", "audio/")) else "file"
        size = len(data.rstrip("=")) * 3 // 4
        marker = f"[{kind}{f' {name}' if name else ''} ({media_type}, {size:,} bytes) left out]"
        if media_type in _SENDABLE and 0 < len(data) <= _MAX_BASE64_CHARACTERS:
            self.sendable.append({"marker": marker, "media_type": media_type, "data": data})
        return marker

    def without_data_uris(self, text: str) -> str:
        """The text, with a marker for each base64 data URI."""
        return _DATA_URI.sub(lambda found: self.mark(found[1], found[2]), text)


def tool_message(call_id: str, text: str, attached: Sequence[Attachment] = ()) -> ConversationItem:
    """The message that gives a model a tool's result."""
    found = Attachments(attached)
    message = {"role": "tool", "tool_call_id": call_id, "content": found.without_data_uris(text)}
    return {**message, KEY: found.sendable} if found.sendable else message


def left_out_of(request: ModelRequest) -> ModelRequest:
    """The request without its attachments. Their markers stay in the text."""
    return dataclasses.replace(request, input=with_markers_only(request.input))


def with_markers_only(messages: Sequence[ConversationItem]) -> list[ConversationItem]:
    """The messages for a model that takes only text as a tool's result."""
    return [
        {name: part for name, part in each.items() if name != KEY} if each.get("role") == "tool" else each
        for each in messages
    ]


def any_in(messages: Sequence[ConversationItem]) -> bool:
    """Whether any of the messages has an attachment."""
    return any(map(_attached_to, messages))


def interleaved(message: ConversationItem) -> list[str | Attachment]:
    """A result's text and attachments, in order. An attachment whose marker was cut out is dropped."""
    parts: list[str | Attachment] = [message["content"]]
    for attachment in _attached_to(message):
        for at, part in enumerate(parts):
            if isinstance(part, str) and attachment["marker"] in part:
                before, marker, after = part.partition(attachment["marker"])
                label = marker.removesuffix(" left out]")
                parts[at : at + 1] = [f"{before}{label}]", attachment, after]
                break
    return parts


def _attached_to(message: ConversationItem) -> Any:
    is_text_result = message.get("role") == "tool" and isinstance(message.get("content"), str)
    return message.get(KEY, ()) if is_text_result else ()
