"""Reads sessions and traces a page at a time, which their public stores cannot do."""

import json
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._ledger.reports import listings
from papayya._ledger.rows.item_rows import ItemRow
from papayya._statuses import OPEN, ItemStatus
from papayya.client._dashboard.pagination import Page
from papayya.client._queries import item_reader
from papayya.client.resources.base import Resource, as_bad_request
from papayya.context._storage import database_sessions, unsaved_turns
from papayya.context._storage.unsaved_turns import UnsavedTurn
from papayya.errors import NotFound
from papayya.models._protocols.fields import field
from papayya.models._wire.request_cleanup import text_of
from papayya.tracing import Trace, trace_store

_PAGE_SIZE, _MESSAGES_PER_PAGE = 50, 100


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    agent: str | None = None
    """The agent that made the reply, if that is known."""
    tool: str | None = None
    """The tool whose result this is."""
    calls: tuple[str, ...] = ()
    """The tool calls that the reply makes, each with its arguments."""


@dataclass
class Turn:
    """A turn as the session's page shows it. The fields from `item` on are set only if it is not saved."""

    created_at: str
    messages: list[Message]
    agents: list[str]
    trace: str | None
    """The id of its trace, if that is stored."""
    item: ItemRow | None = None
    state: str | None = None
    """`waiting`, `failed` or `cancelled`."""
    reason: str | None = None
    tools: tuple[str, ...] = ()
    """The tools that its trace shows to have been called."""


@dataclass(frozen=True)
class SessionPage:
    turns: list[Turn]
    """They are oldest first. Those that wait come last, which is where they will be saved."""
    earlier: int | None
    """The `before` of the previous page, if there is one."""
    left_out: int
    """How many more unsaved turns belong on this page than it shows."""


class StoreViews(Resource):
    """Each page starts with the newest row that is older than `before`."""

    async def sessions(self, before: str | None) -> Page[dict[str, Any]]:
        """Sessions, each with its `id`, `updated_at`, `size`, `unsaved`, `agents` and `opening` text."""
        found = await self._read(listings.newest_sessions, before, _PAGE_SIZE + 1)
        for session in found:
            saved, unsaved = json.loads(session.pop("first_message") or "{}"), session.pop("first_unsaved")
            session["opening"] = text_of(saved.get("content")) or unsaved or ""
        return Page(found, _PAGE_SIZE)

    async def session(self, id: str, before: int | None) -> SessionPage:
        """A session's turns, saved or not. `before` is the position of a message."""
        if (page := await self._read(_session_page, id, before)) is None:
            raise NotFound(f"There is no session {id!r}.")
        # Only Temporal knows some of what an item waits for, such as another turn on the session.
        waiting = [(turn, turn.item) for turn in page.turns if turn.item and turn.state == "waiting"]
        readings = await self._call(item_reader.refresh(self._connections, [item for _, item in waiting]))
        reasons = {each.row.id: each.waiting or each.row.reason for each in readings}
        for turn, item in waiting:
            turn.reason = reasons[item.id]
        return page

    async def traces(self, before: str | None, filters: dict[str, str | None]) -> Page[Trace]:
        """The traces that match the filters `agent`, `status` and `session`. `before` is a start time."""
        with as_bad_request():
            started = None if before is None else float(before)
            found = await self._read(trace_store.search, _PAGE_SIZE + 1, before=started, **filters)
        return Page(found, _PAGE_SIZE)


def _session_page(db: sa.Connection, id: str, before: int | None) -> SessionPage | None:
    # The older half is not shown. It has the calls that the page's first results answer.
    found = listings.newest_messages(db, id, before, 2 * _MESSAGES_PER_PAGE)
    rows = Page(found or [], _MESSAGES_PER_PAGE)
    # A failed turn is on the page of the last message that was saved before the turn began.
    since = rows[-1].created_at if rows.has_more else None
    until = None if before is None else database_sessions.time_of_message(db, id, before)
    unsaved = unsaved_turns.of_session(db, id, since, until)
    if found is None and not unsaved:
        return None
    shown = sorted(unsaved, key=lambda turn: turn.item.status in OPEN)[-_PAGE_SIZE:]
    traces = trace_store.with_ids(db, [turn.trace for turn in shown if turn.trace])
    stored = trace_store.stored_among(db, {row.trace for row in rows if row.trace})
    turns = _saved_turns(rows[::-1], _tools_by_call((found or [])[len(rows) :][::-1]), stored)
    for each in shown:
        turn = _unsaved_turn(each, traces.get(each.trace or ""))
        later = (n for n, other in enumerate(turns) if other.created_at > turn.created_at)
        turns.insert(len(turns) if turn.state == "waiting" else next(later, len(turns)), turn)
    return SessionPage(turns, rows[-1].position if rows.has_more else None, len(unsaved) - len(shown))


def _saved_turns(rows: list[Any], tools: dict[str, str], stored_traces: set[str]) -> list[Turn]:
    """Group messages by the turn that saved them. Where that is unknown, a user's message starts a turn."""
    turns: list[Turn] = []
    for n, row in enumerate(rows):
        item = json.loads(row.item)
        role, text = str(item.get("role", "")), text_of(item.get("content"))
        if n == 0 or row.trace != rows[n - 1].trace or (row.trace is None and role == "user"):
            turns.append(Turn(row.created_at, [], [], row.trace if row.trace in stored_traces else None))
        tools |= _tools_by_call([row])  # Another turn may have used the same id for its call.
        functions = (field(call, "function") for call in item.get("tool_calls") or ())
        calls = tuple(f"{field(each, 'name')}({field(each, 'arguments')})" for each in functions)
        tool = tools.get(str(item.get("tool_call_id"))) if role == "tool" else None
        turns[-1].messages.append(Message(role, text, row.agent, tool, calls))
        if row.agent and row.agent not in turns[-1].agents:
            turns[-1].agents.append(row.agent)
    return turns


def _tools_by_call(rows: list[Any]) -> dict[str, str]:
    calls = (call for row in rows for call in json.loads(row.item).get("tool_calls") or ())
    return {str(field(call, "id")): str(field(field(call, "function"), "name")) for call in calls}


def _unsaved_turn(turn: UnsavedTurn, trace: Trace | None) -> Turn:
    item, spans = turn.item, trace.spans if trace else []
    agents = [span for span in spans if span.type == "agent" and span.parent_id is None]
    tools = (span.name for span in spans if span.type in ("tool", "handoff", "delegate"))
    state = "waiting" if item.status in OPEN else "failed"
    # A function that ran the agent may have gone on after the turn failed, so its item has no reason.
    error = next((span.error for span in agents if span.error), None)
    return Turn(
        turn.created_at,
        [Message("user", turn.message)],
        list(dict.fromkeys(span.name for span in agents)) or [turn.agent],
        trace.id if trace else None,
        item,
        "cancelled" if item.status == ItemStatus.CANCELLED else state,
        error if item.status == ItemStatus.COMPLETED else item.reason,
        tuple(dict.fromkeys(tools)),
    )
