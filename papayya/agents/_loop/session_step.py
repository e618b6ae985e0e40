"""Locks a run's session, reads its history, and saves the run's messages to it exactly once.

The history is read in each attempt, and not recorded. So a run that was parked sees the exchanges that other
runs saved meanwhile, which come before its own in the session.
"""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncIterator
from typing import Any

from papayya._ledger.ledger import Ledger, LedgerUnavailable
from papayya._ledger.open_databases import Database
from papayya.agents import _user_code
from papayya.agents._loop import last_agent
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for
from papayya.agents._loop.step_notes import StepNotes, notes_of
from papayya.agents._loop.trace_builder import trace_id
from papayya.agents._run.run_input import checked_history
from papayya.context._storage import database_sessions, locks, unsaved_turns
from papayya.context._storage.database_sessions import (
    Exchange,
    Owner,
    SQLiteSession,
    StoredSession,
    encode_messages,
)
from papayya.context.sessions import Session
from papayya.durable import item_links
from papayya.durable._records.call_notes import call_notes
from papayya.durable.types import TaskEntry
from papayya.errors import UnexpectedError, UserError
from papayya.models._wire import request_cleanup
from papayya.models.interface import ConversationItem


@contextlib.asynccontextmanager
async def lock_and_load(conversation: Conversation) -> AsyncIterator[int]:
    """Hold the session's lock, with its history added to the conversation. Yield the revision for `save`."""
    if (session := conversation.session) is None or was_saved(conversation):
        yield 0
        return
    ledger, id = await _ledger_of(session), getattr(session, "session_id", None)
    is_stored = isinstance(session, StoredSession)
    name = ["session", str(id)] if is_stored else [type(session).__qualname__, repr(id)]
    if _is_built_in(session):
        item, agent = conversation.journal.attempt.id, conversation.first_agent.name
        trace = trace_id(item, conversation.journal.group)
        await ledger.write_with_retry(unsaved_turns.add, str(id), trace, item, agent, conversation.question)
    async with locks.acquire(ledger, name, f"another turn on session {id!r}"):
        if _is_built_in(session):
            revision, history = await ledger.read_with_retry(database_sessions.load, str(id))
        else:
            revision, history = 0, checked_history(await session.get_items())
        conversation.prepend_history(history)
        yield revision


async def save(conversation: Conversation, reply: TaskEntry, revision: int) -> None:
    """Add the run's messages to the session or, after compaction, replace the session's messages."""
    journal, session, reply_id = conversation.journal, conversation.session, notes_of(reply).reply_id
    if session is None or journal.find(key := key_for(reply_id, "save")):
        return
    new, compacted = conversation.items[conversation.start :], conversation.compacted_history
    is_there = not _is_built_in(session) and await _is_there(conversation, key_for(reply_id, "saving"))

    async def write() -> None:
        if _is_built_in(session):
            exchange = Exchange(
                key=key_for(journal.attempt.id, reply_id),
                first_agent=conversation.first_agent.name,
                trace=trace_id(journal.attempt.id, journal.group),
                owner=Owner(conversation.shared.context.user_id, journal.attempt.checkpoint.partition_key),
                messages=encode_messages(new),
                agents=_agent_of_each(new, conversation.speakers),
                compacted=None if compacted is None else (revision, encode_messages(compacted)),
            )
            ledger = await _ledger_of(session)
            save_exchange = item_links.tied(ledger, database_sessions.save_exchange)
            await ledger.write_with_retry(save_exchange, session.session_id, exchange)
        elif not is_there:
            method, items = (session.add_items, new) if compacted is None else (session.set_items, compacted)
            with _user_code.wrap_errors():
                # A cancellation between clearing and adding would lose every message.
                await asyncio.shield(method(json.loads(json.dumps(items, ensure_ascii=False))))
                if items and conversation.first_agent.continue_with_last_agent:
                    await _check_name_is_kept(session, conversation.agent.name)

    notes = StepNotes(saves=[notes_of(reply).key, reply_id])
    await journal.internal_step(key, conversation.place, "save", write, notes=lambda: notes)


def _agent_of_each(messages: list[ConversationItem], speakers: list[str]) -> list[str | None]:
    """Return the agent that made each reply, or that called the tool. The user's message has none."""
    replies = itertools.accumulate(int(message["role"] == "assistant") for message in messages)
    return [speakers[count - 1] if count else None for count in replies]


async def _check_name_is_kept(session: Session, name: str) -> None:
    """Raise `UserError` if the session has dropped the name, or every turn would go to the first agent."""
    if last_agent.named_in(checked_history(await session.get_items())) != name:
        raise UserError(
            f"{type(session).__name__} saved the turn without the key {last_agent.KEY!r} of its last "
            "message, which continue_with_last_agent needs. Have the session keep every key of a message."
        )


async def _is_there(conversation: Conversation, key: str) -> bool:
    """Return whether an attempt that crashed had already written to a session of the user's own class.

    Such a session has nowhere to keep the exchange's id. So the first attempt records digests of the messages
    that it is about to write, and a later attempt looks for those messages in the session.
    """
    journal, start = conversation.journal, conversation.start

    async def intent() -> list[Any]:
        kept = conversation.compacted_history
        return [start, _digests(conversation.items[start:])] if kept is None else [0, _digests(kept)]

    if (entry := journal.find(key)) is None:
        await journal.internal_step(key, conversation.place, "saving", intent)
        return False
    since, meant = journal.result(entry)
    found = _digests(conversation.items[since:start])
    return any(found[n : n + len(meant)] == meant for n in range(len(found)))


def _digests(items: list[ConversationItem]) -> list[str]:
    return [key_for(item["role"], request_cleanup.text_of(item.get("content"))) for item in items]


def was_saved(conversation: Conversation) -> bool:
    """Return whether the run's current answer is in the session.

    An earlier answer does not count if a fence has since had the model asked again.
    """
    if conversation.session is None:
        return False
    journal = conversation.journal
    saves = filter(None, (notes_of(entry).saves for entry in journal.entries if not call_notes(entry).error))
    return any((reply := journal.find(key)) and notes_of(reply).reply_id == id for key, id in saves)


def _is_built_in(session: Session) -> bool:
    """Return whether its tables can be used directly. A subclass may have changed what is stored."""
    return type(session) in (StoredSession, SQLiteSession)


async def _ledger_of(session: Session) -> Ledger:
    try:
        return await (session._database if isinstance(session, StoredSession) else Database()).open()
    except LedgerUnavailable as error:
        raise UnexpectedError(error) from error
