"""Runs an agent's compactor, and builds the model's input from what it kept."""

import copy
import json
from typing import Any

from papayya._serialization import digests
from papayya.agents import _user_code
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for, usage_noted
from papayya.context.compaction import default_compactor, repair_tool_pairs
from papayya.durable.types import TaskEntry
from papayya.errors import UserError
from papayya.models.interface import ConversationItem

_GAP = {"role": "user", "content": "(Earlier messages have been left out.)"}


def model_input(conversation: Conversation) -> list[ConversationItem]:
    items, message = conversation.window, conversation.items[conversation.start]
    if conversation.session is not None or conversation.starter.compactor is not None:
        items = repair_tool_pairs(items)
        # Providers want the user to speak first, and to be asked something last.
        spoken = [item for item in items if item.get("role") != "system"]
        if not spoken or spoken[-1].get("role") == "assistant":
            items.append(message)
        if spoken and spoken[0].get("role") != "user":
            items.insert(items.index(spoken[0]), _GAP if message in items else message)
    at = next((n for n in reversed(range(len(items))) if items[n] == message), 0)
    return [*items[:at], *conversation.retrieved, *items[at:]]


async def compact_input(conversation: Conversation, reply: TaskEntry, key: str, *, is_closed: bool) -> None:
    """Once a reply's calls have their results. `is_closed` means that the next reply is already recorded."""
    kept = await _compacted(conversation, conversation.window, reply, key_for(key, "input"), is_closed)
    if kept is not None:
        conversation.cut = kept, len(conversation.items)


async def compact_history(conversation: Conversation, reply: TaskEntry, key: str, *, is_closed: bool) -> None:
    """At the end. A history that was cut on the way stays cut, or the next run would overflow again."""
    kept = await _compacted(conversation, conversation.items, reply, key_for(key, "history"), is_closed)
    conversation.compacted = conversation.window if kept is None and conversation.cut else kept


async def _compacted(
    conversation: Conversation, items: list[ConversationItem], reply: TaskEntry, key: str, is_closed: bool
) -> list[ConversationItem] | None:
    """A user's compactor may be dear or random, so what it keeps is recorded, mostly as positions."""
    compactor, journal, tokens = (
        conversation.starter.compactor,
        conversation.journal,
        usage_noted(reply).total_tokens,
    )
    if compactor is None or compactor is default_compactor:
        return compactor and default_compactor(items, tokens)
    given_digests = [digests.digest(item) for item in items]
    if entry := journal.find(key := key_for(key, given_digests)):
        return [items[part] if isinstance(part, int) else part for part in journal.result(entry)]
    if is_closed or (given := await _user_code.call(compactor, copy.deepcopy(items), tokens)) is None:
        return None
    kept, positions = (
        repair_tool_pairs(_checked(given), items),
        {digest: n for n, digest in enumerate(given_digests)},
    )

    async def record() -> Any:
        return [positions.get(digests.digest(item), item) for item in kept]

    await journal.note(key, conversation.place, "compact", record)
    return kept


def _checked(given: Any) -> list[ConversationItem]:
    try:
        if isinstance(given, list | tuple) and all(
            isinstance(item, dict) and "role" in item for item in given
        ):
            return list(json.loads(json.dumps(given)))
    except (TypeError, ValueError):
        pass
    raise UserError("A compactor must return a list of messages, as JSON data, or None to change nothing.")
