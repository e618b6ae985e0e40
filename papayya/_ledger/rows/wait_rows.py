"""Stores what items wait for, and the events that answer those waits. Callers lock the item first.

An event is *kept* until a wait of its name takes it. It then names that wait, so an attempt that comes after
a crash gets the same event for the same wait.
"""

import dataclasses
import json
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, notification_rows, stream_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.schema_check import schema_problem
from papayya._ledger.tables import decisions, items, steps
from papayya._ledger.wait_tables import events, waits
from papayya._statuses import FINISHED, OPEN, WaitState
from papayya._util.clock import timestamp
from papayya.errors import BadArgument, NotFound, WrongState

_SHOWN = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wait:
    """A wait for an event. Without a `name`, its id is that of a run of children or of a batched request."""

    id: str
    name: str | None = None
    step: str | None = None
    """The numbered label of the step that records the answer."""
    question: str | None = None
    preview: str | None = None
    """The question, short and redacted."""
    schema: str | None = None
    """The JSON schema that the event's data must fit."""
    expires_at: float | None = None
    state: WaitState = WaitState.OPEN
    refusal: str | None = None
    """Why the latest event that the wait was given did not fit."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    """An event that someone has sent. With a `question_id`, it is for that wait alone."""

    name: str | None
    data: str
    """JSON text."""
    question_id: str | None = None


_FIELDS = [waits.c[field.name] for field in dataclasses.fields(Wait)]
_OPEN = waits.c.state == WaitState.OPEN
_KEPT = events.c.wait.is_(None)
ASKS_QUESTION = items.c.status.in_(OPEN) & items.c.id.in_(
    sa.select(waits.c.item).where(_OPEN, waits.c.question.is_not(None))
)
"""Selects the items that have an open question."""


def of_item(db: sa.Connection, id: str, *conditions: sa.ColumnElement[bool]) -> list[Wait]:
    """Return the item's waits, in the order in which they began."""
    query = sa.select(*_FIELDS).where(waits.c.item == id, *conditions).order_by(waits.c.position)
    return [Wait(**found) for found in db.execute(query).mappings()]


def get(db: sa.Connection, id: str, wait_id: str) -> Wait | None:
    return next(iter(of_item(db, id, waits.c.id == wait_id)), None)


def pending(db: sa.Connection, id: str) -> list[Wait]:
    return of_item(db, id, _OPEN)


def summary(waiting: list[Wait]) -> str | None:
    """Encode `ItemRow.waits`: the first few open waits for events, and the one that expires first."""
    named = [each for each in waiting if each.name is not None]
    soonest = min((each for each in named if each.expires_at), key=lambda e: e.expires_at or 0, default=None)
    shown = [
        {"id": each.id, "name": each.name, "question": each.preview, "expires_at": each.expires_at}
        for number, each in enumerate(named)
        if number < _SHOWN or each is soonest
    ]
    return json.dumps(shown) if shown else None


def described(wait: Wait) -> dict[str, Any]:
    """The wait as its item's stream shows it."""
    return {
        "question_id": wait.id,
        "name": wait.name,
        "question": wait.question,
        "schema": wait.schema and json.loads(wait.schema),
        "expires_at": wait.expires_at and timestamp(wait.expires_at),
        "refusal": wait.refusal,
    }


def open_wait(db: sa.Connection, row: ItemRow, wait: Wait, timeout: float | None = None) -> bool:
    """Store the wait, or note that this attempt has reached it again. Returns whether anything changed."""
    if (known := get(db, row.id, wait.id)) is not None:
        _change(db, row.id, wait.id, epoch=row.epoch, schema=wait.schema)
        return known.state == WaitState.OPEN and _match(db, row.id, wait.name)
    wait = dataclasses.replace(wait, expires_at=None if timeout is None else hosts.now(db) + timeout)
    last = db.scalar(sa.select(sa.func.max(waits.c.position)).where(waits.c.item == row.id)) or 0
    db.execute(waits.insert(), {**vars(wait), "item": row.id, "position": last + 1, "epoch": row.epoch})
    if wait.name is not None:
        if wait.question is not None:
            stream_rows.append(db, row.id, {"type": "question", **described(wait)})
        _free_stranded_events(db, row, wait.name)
        _match(db, row.id, wait.name)
    if wait.question is not None and (now := get(db, row.id, wait.id)) and now.state == WaitState.OPEN:
        asked = {"question_id": wait.id, "name": wait.name, "question": wait.preview}
        notification_rows.add_for_item(db, "question.waiting", row, asked, wait.expires_at)
    return True


def _free_stranded_events(db: sa.Connection, row: ItemRow, name: str) -> None:
    """Take back the events of earlier attempts' waits that recorded none, as the code may have changed.

    The answer to a question is never given to another wait.
    """
    was_recorded = sa.exists().where(
        steps.c.item == row.id,
        steps.c.label == waits.c.step,
        steps.c.execution == waits.c.id,
        steps.c.outcome.is_not(None),
    )
    answered = waits.c.item == row.id, waits.c.name == name, waits.c.state == WaitState.ANSWERED
    db.execute(waits.update().where(*answered, was_recorded), {"state": WaitState.RECORDED})
    for wait in of_item(db, row.id, *answered, waits.c.epoch < row.epoch, waits.c.question.is_(None)):
        db.execute(events.update().filter_by(item=row.id, wait=wait.id), {"wait": None})
        _change(db, row.id, wait.id, state=WaitState.OPEN)


def withdraw(db: sa.Connection, id: str, wait_id: str) -> None:
    """Close a wait that the body has left. An event that it was given is kept for the next wait."""
    if (wait := get(db, id, wait_id)) is None or wait.state == WaitState.WITHDRAWN:
        return
    own = events.c.item == id, events.c.wait == wait_id
    if wait.question is None:
        db.execute(events.update().where(*own), {"wait": None})
    elif wait.state == WaitState.OPEN:
        stream_rows.append(db, id, {"type": "question_closed", "question_id": wait_id, "state": "withdrawn"})
    else:
        db.execute(events.delete().where(*own))
    _change(db, id, wait_id, state=WaitState.WITHDRAWN)
    _match(db, id, wait.name)


def delete(db: sa.Connection, id: str, wait_id: str) -> None:
    """Withdraw a wait and forget it, so that it begins afresh if the body reaches it again."""
    withdraw(db, id, wait_id)
    db.execute(waits.delete().filter_by(item=id, id=wait_id))


def keep_only(db: sa.Connection, id: str, wait_ids: Collection[str]) -> bool:
    """Delete the open waits that the item does not park on. Returns whether any other has ended."""
    for wait in pending(db, id):
        if wait.id not in wait_ids:
            delete(db, id, wait.id)
    return item_rows.exist(db, (waits.c.item == id) & waits.c.id.in_(wait_ids) & ~_OPEN)


def add_event(db: sa.Connection, row: ItemRow, event: Event, request_id: str) -> bool:
    """Give an event to its wait, or keep it. Returns whether a wait took it. Raises a `Refusal`."""
    wait = _asked(db, row, event.question_id) if event.name is None or event.question_id else None
    if wait is not None and event.name not in (None, wait.name):
        raise BadArgument(f"Question {wait.id!r} waits for the event {wait.name!r}, not {event.name!r}.")
    name = wait.name if wait else event.name
    if row.status in FINISHED:
        raise WrongState(f"Item {row.id!r} is {row.status}, so it takes no more events.")
    wait = wait or _next_open(db, row.id, name)
    if wait is not None and (problem := _misfit(wait, event.data)):
        raise BadArgument(problem)
    last = db.scalar(sa.select(sa.func.max(events.c.position)).where(events.c.item == row.id)) or 0
    stored = {"item": row.id, "position": last + 1, "request_id": request_id, "name": name}
    db.execute(events.insert(), {**stored, "data": event.data, "wait": wait and wait.id})
    if wait is not None:
        end(db, row.id, wait, WaitState.ANSWERED)
    return wait is not None


def _asked(db: sa.Connection, row: ItemRow, question_id: str | None) -> Wait:
    """Return the open question that an answer is for. Without an id, the item must have only one."""
    asked = of_item(db, row.id, waits.c.question.is_not(None))
    still_open = [each for each in asked if each.state == WaitState.OPEN and row.status not in FINISHED]
    choices = f"It asks: {', '.join(each.id for each in still_open[:_SHOWN]) or 'nothing now'}."
    if question_id is None:
        if not still_open:
            raise WrongState(f"Item {row.id!r} has no open question. It is {row.status}.")
        if len(still_open) > 1:
            raise BadArgument(f"Item {row.id!r} has several open questions, so give an id. {choices}")
        return still_open[0]
    if (wait := next((each for each in asked if each.id == question_id), None)) is None:
        raise NotFound(f"Item {row.id!r} has no question {question_id!r}. {choices}")
    if wait.state in (WaitState.EXPIRED, WaitState.WITHDRAWN):
        raise WrongState(f"Question {wait.id!r} is no longer asked: it is {wait.state}.")
    if wait.state != WaitState.OPEN:
        raise WrongState(f"Question {wait.id!r} was already answered. The first answer stands.")
    return wait


def _next_open(db: sa.Connection, id: str, name: str | None) -> Wait | None:
    """The oldest open wait of this name, among those that the latest attempt has reached."""
    query = sa.select(*_FIELDS).where(waits.c.item == id, waits.c.name == name, _OPEN)
    found = db.execute(query.order_by(waits.c.epoch.desc(), waits.c.position).limit(1)).mappings().first()
    return Wait(**found) if found else None


def _match(db: sa.Connection, id: str, name: str | None) -> bool:
    """Give kept events to open waits, oldest first. Returns whether any event was given or refused."""
    kept = sa.select(events).where(events.c.item == id, events.c.name == name, _KEPT)
    has_changed = False
    while name and (event := db.execute(kept.order_by(events.c.position).limit(1)).first()):
        if (wait := _next_open(db, id, name)) is None:
            break
        db.execute(events.update().filter_by(item=id, position=event.position), {"wait": wait.id})
        if problem := _misfit(wait, event.data):
            refuse(db, id, wait, problem)
        else:
            end(db, id, wait, WaitState.ANSWERED)
        has_changed = True
    return has_changed


def _misfit(wait: Wait, data: str) -> str | None:
    problem = wait.schema and schema_problem(json.loads(data), json.loads(wait.schema))
    return refusal_of(wait, problem) if problem else None


def refusal_of(wait: Wait, problem: str) -> str:
    return f"The data of event {wait.name!r} was refused, and the item still waits for it: {problem}."


def refuse(db: sa.Connection, id: str, wait: Wait, refusal: str) -> None:
    """Delete the event that a wait was given, and record why with the decision that sent it."""
    taken = events.delete().filter_by(item=id, wait=wait.id).returning(events.c.request_id)
    for request_id in db.scalars(taken).all():
        db.execute(decisions.update().filter_by(item=id, request_id=request_id), {"refusal": refusal})
    _change(db, id, wait.id, state=WaitState.OPEN, refusal=refusal)
    if wait.question is not None and wait.state != WaitState.OPEN:
        stream_rows.append(db, id, {"type": "question", **described(wait), "refusal": refusal})


def answer_of(db: sa.Connection, id: str, wait_id: str) -> tuple[str, str] | None:
    """The request id and the data of the event that a wait was given."""
    query = sa.select(events.c.request_id, events.c.data).filter_by(item=id, wait=wait_id)
    found = db.execute(query).first()
    return (found.request_id, found.data) if found else None


def was_taken(db: sa.Connection, id: str, request_id: str) -> bool:
    return item_rows.exist(db, (events.c.item == id) & (events.c.request_id == request_id) & ~_KEPT)


def end(db: sa.Connection, id: str, wait: Wait, state: WaitState) -> None:
    _change(db, id, wait.id, state=state)
    if wait.question is not None:
        stream_rows.append(db, id, {"type": "question_closed", "question_id": wait.id, "state": state})


def expire(db: sa.Connection, id: str) -> bool:
    """End the waits that are overdue. Returns False if there are none."""
    overdue = of_item(db, id, _OPEN, waits.c.expires_at <= hosts.now(db))
    for wait in overdue:
        end(db, id, wait, WaitState.EXPIRED)
    return bool(overdue)


def copy_unused_events(db: sa.Connection, source: str, replay: ItemRow) -> None:
    """Keep for a replay the events that its reused steps will not give it. Questions are asked again."""
    is_reused = sa.exists().where(
        steps.c.item == source,
        steps.c.execution == events.c.wait,
        steps.c.outcome.is_not(None),
        steps.c.position < replay.reuse_before,
    )
    is_answer = sa.exists().where(
        waits.c.item == source, waits.c.id == events.c.wait, waits.c.question.is_not(None)
    )
    unused = db.execute(sa.select(events).where(events.c.item == source, ~is_reused, ~is_answer)).mappings()
    if copies := [{**event, "item": replay.id, "wait": None} for event in unused]:
        db.execute(events.insert(), copies)


def is_overdue(before: float) -> sa.ColumnElement[bool]:
    """Selects the items that have an open wait whose deadline was before this time."""
    return items.c.id.in_(sa.select(waits.c.item).where(_OPEN, waits.c.expires_at < before))


def _change(db: sa.Connection, id: str, wait_id: str, /, **fields: object) -> None:
    db.execute(waits.update().filter_by(item=id, id=wait_id), fields)
