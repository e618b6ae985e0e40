"""Stores who decided what about an item, a run or an agent. `commands.decisions` applies the decisions."""

import uuid
from typing import Any

import sqlalchemy as sa

from papayya._ledger.people_tables import decisions, run_decisions
from papayya._ledger.tables import AnyText, items
from papayya._ledger.wait_tables import events
from papayya._util.clock import timestamp


def add(db: sa.Connection, id: str, action: str, by: str | None, **fields: Any) -> None:
    """Record a decision about an item. `fields` are any other columns."""
    row = {"item": id, "request_id": str(uuid.uuid4()), "action": action, "decided_by": by, **fields}
    db.execute(decisions.insert(), {**row, "created_at": timestamp()})


def add_for_all(db: sa.Connection, which: sa.ColumnElement[bool], action: str, by: str | None) -> None:
    """Record the same decision about every item that matches."""
    same = {"request_id": str(uuid.uuid4()), "action": action, "decided_by": by, "created_at": timestamp()}
    rows = sa.select(items.c.id, *(sa.literal(value, AnyText()) for value in same.values())).where(which)
    db.execute(decisions.insert().from_select(["item", *same], rows))


def of_item(db: sa.Connection, id: str) -> list[dict[str, Any]]:
    """Return the item's decisions, oldest first, including those that were refused."""
    sent = (events.c.item == decisions.c.item) & (events.c.request_id == decisions.c.request_id)
    query = sa.select(decisions, events.c.name, events.c.data).outerjoin(events, sent)
    found = db.execute(query.where(decisions.c.item == id).order_by(decisions.c.created_at))
    return [dict(each) for each in found.mappings()]


def add_for_run(
    db: sa.Connection,
    agent: str,
    run_id: str | None,
    action: str,
    by: str | None,
    budget: float | None = None,
) -> str:
    """Record a decision about a run or, without a `run_id`, about an agent. Returns its request id."""
    id, about = str(uuid.uuid4()), {"agent": agent, "run_id": run_id}
    decided = {"action": action, "decided_by": by, "budget_usd": budget, "created_at": timestamp()}
    db.execute(run_decisions.insert(), {"request_id": id, **about, **decided})
    return id


def refuse_for_run(db: sa.Connection, request_id: str, refusal: str) -> None:
    db.execute(run_decisions.update().filter_by(request_id=request_id), {"refusal": refusal})


def of_run(db: sa.Connection, run_id: str | None) -> list[dict[str, Any]]:
    """Return the decisions about a run, oldest first. Without a `run_id`, return those about agents."""
    query = sa.select(run_decisions).filter_by(run_id=run_id).order_by(run_decisions.c.created_at)
    return [dict(each) for each in db.execute(query).mappings()]
