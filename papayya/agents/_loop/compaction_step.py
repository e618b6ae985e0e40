"""Runs an agent's compactor, and builds the model's input from what the compactor kept."""

import contextlib
import copy
import json
import math
from typing import Any

from papayya._serialization import digests
from papayya.agents import _user_code
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for, returning
from papayya.agents._loop.last_agent import without_names
from papayya.agents._loop.step_notes import notes_of, recorded_usage
from papayya.agents._run.run_input import is_message
from papayya.context.compaction import DEFAULT_COMPACTION_TOKENS, default_compactor, repair_tool_pairs
from papayya.durable.types import TaskEntry
from papayya.errors import UserError
from papayya.models.interface import ConversationItem
from papayya.models.price_list import context_window

_FULL = 0.75
"""The share of a model's context window beyond which `compact=True` compacts."""
_GAP = {"role": "user", "content": "(Earlier messages have been left out.)"}


def model_input(conversation: Conversation, *, compacted: list[Any] | None = None) -> list[ConversationItem]:
    """Return the messages to send, with what memory and knowledge found placed before the run's message.

    `compacted` is what `compact_overflow` has returned.
    """
    items, message = conversation.window, conversation.items[conversation.start]
    items = items if compacted is None else _restored(compacted, items)
    if conversation.session is not None or conversation.first_agent.compactor is not None:
        items = repair_tool_pairs(items)
        # Providers require that the user speaks first, and that the assistant does not speak last.
        spoken = [item for item in items if item.get("role") != "system"]
        if not spoken or spoken[-1].get("role") == "assistant":
            items.append(message)
        if spoken and spoken[0].get("role") != "user":
            items.insert(items.index(spoken[0]), _GAP if message in items else message)
    at = next((n for n in reversed(range(len(items))) if items[n] == message), 0)
    return without_names([*items[:at], *conversation.retrieved, *items[at:]])


async def compact_input(conversation: Conversation, reply: TaskEntry, *, records_only: bool) -> None:
    """Compact what the model is sent next, once the calls of this reply have their results."""
    kept = await _compacted(conversation, conversation.window, reply, "input", records_only)
    if kept is not None:
        conversation.compaction = kept, len(conversation.items)


async def compact_overflow(conversation: Conversation, model: str) -> list[Any] | None:
    """Compact a conversation that the model has refused as too long. Returns a record of what is kept."""
    compactor, items = conversation.first_agent.compactor, conversation.window
    tokens = max(context_window(model) or 0, DEFAULT_COMPACTION_TOKENS) + 1
    given = None if compactor is None else await _user_code.call(compactor, copy.deepcopy(items), tokens)
    kept = items if given is None else repair_tool_pairs(_checked(given), items)
    return None if kept == items else _record(kept, list(map(digests.digest, items)))


def keep_overflow_compaction(conversation: Conversation, reply: TaskEntry) -> None:
    """If the conversation had to be compacted to get this reply, go on from what was kept."""
    if (record := notes_of(reply).compacted) is not None:
        conversation.compaction = _restored(record, conversation.window), len(conversation.items)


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
    tokens = notes_of(reply).last_tokens or recorded_usage(reply).total_tokens
    if compactor is None:
        return None
    if compactor is default_compactor:
        is_nearly_full = tokens > _FULL * (context_window(reply.llm_model or "") or math.inf)
        return default_compactor(items, DEFAULT_COMPACTION_TOKENS + 1 if is_nearly_full else tokens)
    given_digests = [digests.digest(item) for item in items]
    if entry := journal.find(key := key_for(key_for(notes_of(reply).reply_id, what), given_digests)):
        return _restored(journal.result(entry), items)
    if records_only or (given := await _user_code.call(compactor, copy.deepcopy(items), tokens)) is None:
        return None
    kept = repair_tool_pairs(_checked(given), items)
    await journal.internal_step(key, conversation.place, "compact", returning(_record(kept, given_digests)))
    return kept


def _record(kept: list[ConversationItem], given_digests: list[str]) -> list[Any]:
    positions = {digest: n for n, digest in enumerate(given_digests)}
    return [positions.get(digests.digest(item), item) for item in kept]


def _restored(record: list[Any], items: list[ConversationItem]) -> list[ConversationItem]:
    # A session may have been shortened since the record was made.
    return [
        items[part] if isinstance(part, int) else part
        for part in record
        if not isinstance(part, int) or part < len(items)
    ]


def _checked(given: Any) -> list[ConversationItem]:
    if isinstance(given, list | tuple) and all(map(is_message, given)):
        with contextlib.suppress(TypeError, ValueError):
            return list(json.loads(json.dumps(given)))
    raise UserError("A compactor must return a list of messages, as JSON data, or None to change nothing.")
