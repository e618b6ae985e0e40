"""Remembers the order of a reply's parts, which providers need back as they wrote them.

A message keeps a reply's text and its tool calls in two fields. Its layout is a list of *slots*, one for each
part: `{"text": length}`, `{"call": True}`, or anything else for a part that only the provider understands.
A slot holds no copy of the message's text or arguments, since those may be edited or removed later.
"""

from collections.abc import Sequence
from typing import Any

from papayya.models.interface import ConversationItem

Slot = dict[str, Any]


def block_of(message: ConversationItem, kind: str) -> dict[str, Any]:
    """The message's provider block of this type, or an empty dict."""
    return next((each for each in message.get("provider_blocks") or () if each.get("type") == kind), {})


def filled(slots: Sequence[Slot], message: ConversationItem) -> list[tuple[Slot, Any]] | None:
    """Each slot with its text or its call. It is `None` if the message no longer has those parts."""
    text, calls = message.get("content") or "", list(message.get("tool_calls") or ())
    sizes = sum(slot.get("text", 0) for slot in slots), sum("call" in slot for slot in slots)
    if not (slots and isinstance(text, str)) or sizes != (len(text), len(calls)):
        return None
    parts: list[tuple[Slot, Any]] = []
    for slot in slots:
        length = slot.get("text", 0)
        parts.append((slot, calls.pop(0) if "call" in slot else text[:length]))
        text = text[length:]
    return parts
