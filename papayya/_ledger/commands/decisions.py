"""Applies what operators decide about an item, once each, and remembers what became of it."""

import uuid
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._fences import APPROVAL, CAP, CREDIT, RATE, UNPRICED, to_nanos
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import leases
from papayya._ledger.rows import approval_rows, item_rows, run_rows
from papayya._ledger.rows.approval_rows import Ruling
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.tables import decisions
from papayya._util.clock import timestamp
from papayya.errors import PapayyaAPIError

RUN_CANCELLED = "its run was cancelled"

_RECORDED = "recorded-"
"""Starts the request id of a decision that was written to the ledger before it was signalled."""
_ALLOWED_FROM = {
    "cancel": item_rows.OPEN,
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


@dataclass(frozen=True, kw_only=True)
class UnsentDecision:
    """A decision that has taken effect in the ledger, and that the item's workflow has yet to be sent."""

    item: str
    request_id: str
    action: str
    call_id: str | None


def record(
    db: sa.Connection,
    id: str,
    *,
    action: str,
    reason: str | None = None,
    by: str | None = None,
    budget_usd: float | None = None,
    ruling: Ruling | None = None,
) -> tuple[ItemRow, UnsentDecision | str]:
    """Apply a client's decision. Returns the item, and either the signal to send or the refusal."""
    request_id = f"{_RECORDED}{uuid.uuid4()}"
    row, refusal = _settle(
        db, expire_approvals(db, id), action, request_id, reason, by, budget_usd, ruling, None
    )
    if refusal is not None:
        return row, refusal
    own = decisions.update().filter_by(item=id, request_id=request_id)
    call_id = db.scalar(own.values(unsent=True).returning(decisions.c.call_id))
    return row, UnsentDecision(item=id, request_id=request_id, action=action, call_id=call_id)


def unsent(db: sa.Connection, task_queue: str, before: str) -> list[tuple[ItemRow, UnsentDecision]]:
    """The decisions on this task queue's items that were made before a time and are still to be sent."""
    query = sa.select(decisions).where(
        decisions.c.unsent, decisions.c.refusal.is_(None), decisions.c.created_at < before
    )
    found = []
    for each in db.execute(query.order_by(decisions.c.created_at)).all():
        if (row := item_rows.get(db, each.item)) and row.task_queue == task_queue:
            signal = UnsentDecision(
                item=each.item, request_id=each.request_id, action=each.action, call_id=each.call_id
            )
            found.append((row, signal))
    return found


def mark_sent(db: sa.Connection, signal: UnsentDecision) -> None:
    own = decisions.update().filter_by(item=signal.item, request_id=signal.request_id)
    db.execute(own, {"unsent": False})


def apply_signal(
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
    """Apply a signal, once for each `request_id`. Returns the item, and the refusal if there is one.

    The signal of a decision that `record` has applied only looks up its result.
    """
    row = expire_approvals(db, id)
    query = sa.select(decisions.c.refusal).where(decisions.c.item == id, decisions.c.request_id == request_id)
    earlier = db.execute(query).first()
    if not request_id.startswith(_RECORDED):
        if earlier:
            return row, earlier.refusal
    elif earlier:
        # The refusal goes into Temporal's history, and a validator's message may quote the edit.
        return row, earlier.refusal and "The tool refused the edit. `papayya status` gives the reason."
    else:
        # The ledger was restored from before the decision. Its signal lacks the edit, the message or
        # the budget, so applying the signal would do something that nobody decided.
        malformed = f"This ledger has no record of the decision to {action}, so make the decision again."
    return _settle(db, row, action, request_id, reason, by, budget_usd, ruling, malformed)


def _settle(
    db: sa.Connection,
    row: ItemRow,
    action: str,
    request_id: str,
    reason: str | None,
    by: str | None,
    budget_usd: float | None,
    ruling: Ruling | None,
    malformed: str | None,
) -> tuple[ItemRow, str | None]:
    refusal, call_id = malformed, ruling.call_id if ruling else None
    if refusal is None and ruling is not None:
        try:
            call_id = approval_rows.apply_ruling(db, row, ruling, by, request_id)
            row = leases.sync_with_approvals(db, row, answered=True)
        except PapayyaAPIError as error:
            refusal = error.message
    elif refusal is None and (refusal := refusal_of(db, row, action)) is None:
        if budget_usd is not None:
            row = item_rows.update(db, row, budget_nanos=to_nanos("budget_usd", budget_usd))
        row = _apply(db, row, action, reason)
    result = {"item": row.id, "request_id": request_id, "action": action, "decided_by": by}
    db.execute(
        decisions.insert(), {**result, "refusal": refusal, "call_id": call_id, "created_at": timestamp()}
    )
    return row, refusal


def expire_approvals(db: sa.Connection, id: str) -> ItemRow:
    """The item, locked, once its requests for approval that are overdue have been rejected."""
    row = item_rows.lock(db, id)
    return (
        leases.sync_with_approvals(db, row, answered=True)
        if row.approvals and approval_rows.expire(db, id)
        else row
    )


def consume_verdict(db: sa.Connection, id: str, call_id: str, problem: str | None) -> ItemRow:
    """The body acts on a decision or, with a `problem`, finds that its edit will not do after all."""
    row = item_rows.lock(db, id)
    if problem is None:
        approval_rows.mark_taken(db, id, call_id)
        return row
    request_id = approval_rows.reopen(db, id, call_id)
    refusal = approval_rows.edit_refusal(call_id, problem)
    db.execute(decisions.update().filter_by(item=id, request_id=request_id), {"refusal": refusal})
    return leases.sync_with_approvals(db, row, answered=False)


def of_item(db: sa.Connection, id: str) -> list[dict[str, Any]]:
    """Oldest first."""
    query = sa.select(decisions).where(decisions.c.item == id).order_by(decisions.c.created_at)
    return [dict(found) for found in db.execute(query).mappings()]


def refusal_of_edit(db: sa.Connection, id: str, request: approval_rows.Approval) -> str | None:
    """Why the tool refused the latest edit of this request, if the request is open again for that reason."""
    if request.verdict is not None or request.request_id is None:
        return None
    query = sa.select(decisions.c.refusal).filter_by(item=id, request_id=request.request_id)
    refusal: str | None = db.scalar(query)
    return refusal


def refusal_of(db: sa.Connection, row: ItemRow, action: str) -> str | None:
    if row.status not in _ALLOWED_FROM[action]:
        allowed = " or ".join(_ALLOWED_FROM[action])
        remedy = _REMEDIES.get(row.status, "") if action in ("resume", "release") else ""
        return f"Cannot {action} item {row.id!r}: its status is {row.status}, not {allowed}.{remedy}"
    if action == "resume" and row.fence == APPROVAL:
        return f"Item {row.id!r} is {row.reason}. Approve or reject that instead."
    if action == "resume" and row.detached and not row.offered:
        return f"Only its caller can continue item {row.id!r}. Run that code again with the same run_id."
    if action == "resume" and row.fence == CAP and (run := run_rows.get(db, row.run_id)) and run.fence == CAP:
        return f"Item {row.id!r} is held by the cap of run {run.id!r}. Resume that run with a higher budget."
    return None


def _apply(db: sa.Connection, row: ItemRow, action: str, reason: str | None) -> ItemRow:
    # A host that still holds the item keeps it until its steps in flight are recorded.
    if action == "cancel":
        return item_rows.change_status(db, row, "cancelled", reason or "cancelled by an operator", turn=None)
    if action == "discard":
        return item_rows.change_status(
            db, row, "cancelled", "discarded", quarantine_disposition="discarded", turn=None
        )
    if action == "quarantine":
        return item_rows.change_status(db, row, "quarantine", reason, quarantine_disposition=None)
    if action == "release":
        row = item_rows.update(db, row, quarantine_disposition="released", crashes=0)
    if row.fence in (CREDIT, UNPRICED, RATE):  # These hold its whole run, and would park it again at once.
        run_rows.clear_fence(db, row.run_id, row.fence)
    if row.fence == RATE:
        rate_fence.reset(db, row.agent)
    return item_rows.change_status(db, row, "running") if row.host_id else leases.requeue(db, row)
