"""Runs an agent's compactor, and builds the model's input from what the compactor kept."""

import contextlib
import copy
import json
from typing import Any

from papayya._serialization import digests
from papayya.agents import _user_code
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for, returning
from papayya.agents._loop.step_notes import notes_of, recorded_usage
from papayya.agents._run.run_input import is_message
from papayya.context.compaction import default_compactor, repair_tool_pairs
from papayya.durable.types import TaskEntry
from papayya.errors import UserError
from papayya.models.interface import ConversationItem

_GAP = {"role": "user", "content": "(Earlier messages have been left out.)"}


def model_input(conversation: Conversation) -> list[ConversationItem]:
    """Return the messages to send, with what memory and knowledge found placed before the run's message."""
    items, message = conversation.window, conversation.items[conversation.start]
    if conversation.session is not None or conversation.first_agent.compactor is not None:
        items = repair_tool_pairs(items)
        # Providers require that the user speaks first, and that the assistant does not speak last.
        spoken = [item for item in items if item.get("role") != "system"]
        if not spoken or spoken[-1].get("role") == "assistant":
            items.append(message)
        if spoken and spoken[0].get("role") != "user":
            items.insert(items.index(spoken[0]), _GAP if message in items else message)
    at = next((n for n in reversed(range(len(items))) if items[n] == message), 0)
    return [*items[:at], *conversation.retrieved, *items[at:]]


async def compact_input(conversation: Conversation, reply: TaskEntry, *, records_only: bool) -> None:
    """Compact what the model is sent next, once the calls of this reply have their results."""
    kept = await _compacted(conversation, conversation.window, reply, "input", records_only)
    if kept is not None:
        conversation.compaction = kept, len(conversation.items)


async def compact_history(conversation: Conversation, reply: TaskEntry, *, records_only: bool) -> None:
    """Compact the history that the run leaves behind, once this reply has answered.

    What was compacted during the run stays compacted, or the next run's input would be too long again.
    """
    kept = await _compacted(conversation, conversation.items, reply, "history", records_only)
    conversation.compacted_history = conversation.window if kept is None and conversation.compaction else kept


async def _compacted(
    conversation: Conversation, items: list[ConversationItem], reply: TaskEntry, what: str, records_only: bool
) -> list[ConversationItem] | None:
    """Return what the compactor keeps of the items, or `None` if it changes nothing.

    A user's compactor may be expensive or random, so its result is recorded, as positions where possible.
    """
    compactor, journal = conversation.first_agent.compactor, conversation.journal
    tokens = recorded_usage(reply).total_tokens
    if compactor is None or compactor is default_compactor:
        return compactor and default_compactor(items, tokens)
    given_digests = [digests.digest(item) for item in items]
    if entry := journal.find(key := key_for(key_for(notes_of(reply).reply_id, what), given_digests)):
        return [items[part] if isinstance(part, int) else part for part in journal.result(entry)]
    if records_only or (given := await _user_code.call(compactor, copy.deepcopy(items), tokens)) is None:
        return None
    kept = repair_tool_pairs(_checked(given), items)
    positions = {digest: n for n, digest in enumerate(given_digests)}
    record = [positions.get(digests.digest(item), item) for item in kept]
    await journal.internal_step(key, conversation.place, "compact", returning(record))
    return kept


def _checked(given: Any) -> list[ConversationItem]:
    if isinstance(given, list | tuple) and all(map(is_message, given)):
        with contextlib.suppress(TypeError, ValueError):
            return list(json.loads(json.dumps(given)))
    raise UserError("A compactor must return a list of messages, as JSON data, or None to change nothing.")
