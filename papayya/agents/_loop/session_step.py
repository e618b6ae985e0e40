"""A run's turn on its session: waiting for it, reading it, and saving to it exactly once.

What the session holds is read in each drive, and not recorded. So a run that was parked sees the turns
that were saved meanwhile, which is the order that they will be stored in.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

from papayya._ledger.ledger import Ledger, LedgerUnavailable
from papayya._ledger.open_databases import Database
from papayya._util.threads import result_of
from papayya.agents import _user_code
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for, notes_of
from papayya.agents._run.run_input import checked_history
from papayya.context._storage import database_sessions, locks
from papayya.context._storage.database_sessions import SQLiteSession, StoredSession
from papayya.context.sessions import Session
from papayya.durable._records.entries import noted
from papayya.durable.types import TaskEntry
from papayya.errors import UnexpectedError
from papayya.models._wire import request_cleanup
from papayya.models.interface import ConversationItem


@contextlib.asynccontextmanager
async def turn_on_session(conversation: Conversation) -> AsyncIterator[None]:
    if (session := conversation.session) is None or was_saved(conversation):
        yield
        return
    ledger, id = await _ledger_of(session), getattr(session, "session_id", None)
    name = (
        ["session", str(id)] if isinstance(session, StoredSession) else [type(session).__qualname__, repr(id)]
    )
    async with locks.acquire(ledger, name, f"another turn on session {id!r}"):
        if _is_plain(session):
            conversation.revision, history = await result_of(
                ledger.read_with_retry(database_sessions.load, session.session_id)
            )
        else:
            history = checked_history(await session.get_items())
        conversation.items[:0], conversation.start = history, len(history)
        yield


async def save(conversation: Conversation, reply: TaskEntry) -> None:
    journal, session, turn = conversation.journal, conversation.session, notes_of(reply)["turn"]
    if session is None or journal.find(key := key_for(turn, "save")):
        return
    new, compacted = conversation.items[conversation.start :], conversation.compacted
    is_there = not _is_plain(session) and await _is_there(conversation, key_for(turn, "saving"))

    async def write() -> None:
        if _is_plain(session):
            whole = (
                None
                if compacted is None
                else (conversation.revision, database_sessions.encode_messages(compacted))
            )
            written = (
                key_for(journal.attempt.id, turn),
                conversation.starter.name,
                database_sessions.encode_messages(new),
                whole,
            )
            await result_of(
                (await _ledger_of(session)).write_with_retry(
                    database_sessions.save_exchange, session.session_id, *written
                )
            )
        elif not is_there:
            writing = (
                session.add_items(_copy(new)) if compacted is None else session.set_items(_copy(compacted))
            )
            with _user_code.named_errors():
                # Cut off between clearing and adding, it would lose everything.
                await asyncio.shield(writing)

    await journal.note(
        key, conversation.place, "save", write, notes={"saves": [notes_of(reply)["key"], turn]}
    )


async def _is_there(conversation: Conversation, key: str) -> bool:
    """A user's session has nowhere to put the turn's id, so after a crash its messages are looked for."""
    journal, start = conversation.journal, conversation.start

    async def mark() -> list[Any]:
        kept = conversation.compacted
        return [start, _gist(conversation.items[start:])] if kept is None else [0, _gist(kept)]

    if (entry := journal.find(key)) is None:
        await journal.note(key, conversation.place, "saving", mark)
        return False
    since, meant = journal.result(entry)
    found = _gist(conversation.items[since:start])
    return any(found[n : n + len(meant)] == meant for n in range(len(found)))


def _gist(items: list[ConversationItem]) -> list[str]:
    return [key_for(item["role"], request_cleanup.text_of(item.get("content"))) for item in items]


def _copy(items: list[ConversationItem]) -> list[ConversationItem]:
    return list(json.loads(json.dumps(items, ensure_ascii=False)))


def was_saved(conversation: Conversation) -> bool:
    """Whether the answer that stands has been. A fence may have had a saved one asked for again."""
    if conversation.session is None:
        return False
    journal = conversation.journal
    saves = (
        notes_of(entry)["saves"]
        for entry in journal.entries
        if "saves" in notes_of(entry) and not noted(entry, "error")
    )
    return any((reply := journal.find(key)) and notes_of(reply)["turn"] == turn for key, turn in saves)


def _is_plain(session: Session) -> bool:
    """A subclass may have changed what is stored, so it is spoken to through its methods."""
    return type(session) in (StoredSession, SQLiteSession)


async def _ledger_of(session: Session) -> Ledger:
    try:
        return await (session._database if isinstance(session, StoredSession) else Database()).open()
    except LedgerUnavailable as error:
        raise UnexpectedError(error) from error
