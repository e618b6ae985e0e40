"""The turns that a session does not have, because they failed or have yet to answer.

A turn gets a row when it begins, and loses the row in the transaction that saves it. The row says only which
item the turn is in. How the turn stands is read from that item.
"""

import json
from dataclasses import dataclass

import sqlalchemy as sa

from papayya._ledger.rows import item_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.store_tables import unsaved_turns
from papayya._ledger.tables import insert_new, item_values, items
from papayya._statuses import FINISHED, OPEN
from papayya._util.clock import timestamp
from papayya._util.message_key import is_message_key
from papayya.models._wire.request_cleanup import text_of

_OPEN_ITEMS_SEARCHED = 2000
"""How many of the newest items in each open status are searched for turns that have not begun."""

_TURNS = unsaved_turns.c


@dataclass(frozen=True)
class UnsavedTurn:
    item: ItemRow
    agent: str
    """The turn's first agent."""
    message: str
    """The text of the user's message."""
    created_at: str
    trace: str | None
    """The id that the turn's trace has once it is exported, or `None` if the turn has not begun."""


def add(db: sa.Connection, session: str, trace: str, item: str, agent: str, message: str) -> None:
    """Note that a turn has begun. This does nothing if it is noted, or if its item is in another store."""
    if item_rows.exist(db, items.c.id == item):
        turn = {"trace": trace, "session": session, "item": item, "agent": agent, "message": message}
        db.execute(insert_new(db, unsaved_turns), {**turn, "created_at": timestamp()})


def remove(db: sa.Connection, trace: str) -> None:
    db.execute(unsaved_turns.delete().filter_by(trace=trace))


def remove_finished(db: sa.Connection, session: str) -> None:
    """Forget a session's failed turns. Those that wait are kept, since they may yet be saved."""
    is_finished = sa.exists().where(items.c.id == _TURNS.item, items.c.status.in_(FINISHED))
    db.execute(unsaved_turns.delete().where(_TURNS.session == session, is_finished))


def of_session(db: sa.Connection, session: str, since: str | None, before: str | None) -> list[UnsavedTurn]:
    """The turns that failed in a period, oldest first. If the period has no end, also all that wait."""
    has_ended = items.c.status.in_(FINISHED) & (_TURNS.created_at >= (since or ""))
    wanted = (
        has_ended | items.c.status.in_(OPEN) if before is None else has_ended & (_TURNS.created_at < before)
    )
    query = sa.select(items, _TURNS.agent, _TURNS.message, _TURNS.created_at, _TURNS.trace)
    query = query.join_from(unsaved_turns, items).where(
        _TURNS.session == session, item_rows.unindexed(wanted)
    )
    found = []
    for row in db.execute(query).all():
        item, (agent, message, created_at, trace) = item_rows.to_row(row), row[-4:]
        if message is None:  # The migration added the row.
            message = _turn_in(item_rows.values_of(db, item.id).input)[1]
        found.append(UnsavedTurn(item, agent, message, created_at, trace))
    if before is None:
        begun = {turn.item.id for turn in found}
        found += [turn for turn in _not_begun(db, session) if turn.item.id not in begun]
    return sorted(found, key=lambda turn: turn.created_at)


def _not_begun(db: sa.Connection, session: str) -> list[UnsavedTurn]:
    """The submitted turns that no host has begun. Only their items' inputs say which session they are on."""
    # Other characters may be escaped in the stored JSON.
    text = session if json.dumps(session) == f'"{session}"' else "session_id"
    found = []
    for status in OPEN:
        newest = sa.select(items.c.number).filter_by(status=status).order_by(items.c.number.desc())
        query = sa.select(items, item_values.c.input).join(item_values)
        query = query.where(items.c.number.in_(newest.limit(_OPEN_ITEMS_SEARCHED).correlate(None)))
        query = query.where(items.c.last_position == 0, item_values.c.input.contains(text, autoescape=True))
        for row in db.execute(query):
            item, (named, message) = item_rows.to_row(row), _turn_in(row[-1])
            if named == session:
                found.append(UnsavedTurn(item, item.agent, message, item.created_at, None))
    return found


def _turn_in(stored_input: str | None) -> tuple[str | None, str]:
    """The session that an item's input names, and the text of its message."""
    input = json.loads(stored_input or "null")
    if isinstance(input, dict) and input.get("session_id") is not None:
        for key, message in input.items():
            if is_message_key(key):
                return str(input["session_id"]), text_of(message)
    return None, ""
