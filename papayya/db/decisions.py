"""Applies what operators decide about an item, once each, and remembers what became of it."""

from typing import Any

import sqlalchemy as sa

from papayya.clock import timestamp
from papayya.db import approvals, items, leases, rates, runs
from papayya.db.approvals import Ruling
from papayya.db.items import ItemRow
from papayya.db.tables import decisions
from papayya.errors import PapayyaAPIError
from papayya.fences import APPROVAL, CAP, CREDIT, RATE, UNPRICED, to_nanos

RUN_CANCELLED = "its run was cancelled"

_ALLOWED_FROM = {
    "cancel": items.OPEN,
    "resume": ("paused",),
    "quarantine": ("queued", "running", "paused"),
    "release": ("quarantine",),
    "discard": ("quarantine",),
}
_REMEDIES = {
    "failed": " To try it again, start it again with the same id.",
    "paused": " Resume it instead.",
    "quarantine": " Release it instead.",
}


def decide(
    db: sa.Connection,
    id: str,
    *,
    action: str,
    request_id: str,
    reason: str | None = None,
    by: str | None = None,
    budget_usd: float | None = None,
    ruling: Ruling | None = None,
    malformed: str | None = None,
) -> tuple[ItemRow, str | None]:
    """The item after the decision, and why the decision was refused, if it was.

    The client and the workflow both call this with one `request_id`. The first applies the decision,
    and the second learns the result.
    """
    row = expire(db, id)
    query = sa.select(decisions.c.refusal).where(decisions.c.item == id, decisions.c.request_id == request_id)
    if earlier := db.execute(query).first():
        return row, earlier.refusal
    refusal, call_id = malformed, ruling.call_id if ruling else None
    if refusal is None and ruling is not None:
        try:
            call_id = approvals.settle(db, row, ruling, by, request_id)
            row = leases.move_on(db, row, answered=True)
        except PapayyaAPIError as error:
            refusal = error.message
    elif refusal is None and (refusal := refusal_of(db, row, action)) is None:
        if budget_usd is not None:
            row = items.update(db, row, budget_nanos=to_nanos("budget_usd", budget_usd))
        row = _apply(db, row, action, reason)
    record = {"item": id, "request_id": request_id, "action": action, "decided_by": by, "refusal": refusal}
    db.execute(decisions.insert(), {**record, "call_id": call_id, "created_at": timestamp()})
    return row, refusal


def expire(db: sa.Connection, id: str) -> ItemRow:
    """The item, locked, once its requests for approval that are overdue have been rejected."""
    row = items.lock(db, id)
    return leases.move_on(db, row, answered=True) if row.approvals and approvals.expire(db, id) else row


def take(db: sa.Connection, id: str, call_id: str, problem: str | None) -> ItemRow:
    """The body acts on a decision or, with a `problem`, finds that its edit will not do after all."""
    row = items.lock(db, id)
    if problem is None:
        approvals.mark_taken(db, id, call_id)
        return row
    request_id = approvals.reopen(db, id, call_id)
    refusal = approvals.bad_edit(call_id, problem)
    db.execute(decisions.update().filter_by(item=id, request_id=request_id), {"refusal": refusal})
    return leases.move_on(db, row, answered=False)


def of_item(db: sa.Connection, id: str) -> list[dict[str, Any]]:
    """Oldest first."""
    query = sa.select(decisions).where(decisions.c.item == id).order_by(decisions.c.created_at)
    return [dict(found) for found in db.execute(query).mappings()]


def refusal_of(db: sa.Connection, row: ItemRow, action: str) -> str | None:
    if row.status not in _ALLOWED_FROM[action]:
        allowed = " or ".join(_ALLOWED_FROM[action])
        remedy = _REMEDIES.get(row.status, "") if action in ("resume", "release") else ""
        return f"Cannot {action} item {row.id!r}: its status is {row.status}, not {allowed}.{remedy}"
    if action == "resume" and row.fence == APPROVAL:
        return f"Item {row.id!r} is {row.reason}. Approve or reject that instead."
    if action == "resume" and row.detached and not row.offered:
        return f"Only its caller can continue item {row.id!r}. Run that code again with the same run_id."
    if action == "resume" and row.fence == CAP and (run := runs.get(db, row.run_id)) and run.fence == CAP:
        return f"Item {row.id!r} is held by the cap of run {run.id!r}. Resume that run with a higher budget."
    return None


def _apply(db: sa.Connection, row: ItemRow, action: str, reason: str | None) -> ItemRow:
    # A host that still holds the item keeps it until its steps in flight are recorded.
    if action == "cancel":
        return items.move(db, row, "cancelled", reason or "cancelled by an operator", turn=None)
    if action == "discard":
        return items.move(db, row, "cancelled", "discarded", quarantine_disposition="discarded", turn=None)
    if action == "quarantine":
        return items.move(db, row, "quarantine", reason, quarantine_disposition=None)
    if action == "release":
        row = items.update(db, row, quarantine_disposition="released", crashes=0)
    if row.fence in (CREDIT, UNPRICED, RATE):  # These hold its whole run, and would park it again at once.
        runs.lift(db, row.run_id, row.fence)
    if row.fence == RATE:
        rates.reset(db, row.agent)
    return items.move(db, row, "running") if row.host_id else leases.requeue(db, row)
