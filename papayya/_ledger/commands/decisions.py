"""Applies operators' decisions about an item, exactly once each, and records the result of each.

A decision arrives in one of two ways. A client writes it to the ledger and then signals only its id.
Anyone else sends it whole as a Temporal signal, and an activity applies it.
"""

import uuid
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence, to_nanos
from papayya._ledger.commands import waits
from papayya._ledger.limits import parent_limits, rate_fence
from papayya._ledger.ownership import leases
from papayya._ledger.people_tables import decisions
from papayya._ledger.rows import approval_rows, decision_rows, item_rows, map_rows, run_rows, wait_rows
from papayya._ledger.rows.item_rows import ItemRow, change_status
from papayya._ledger.tables import items, runs
from papayya._statuses import OPEN, QUARANTINABLE, Action, ItemStatus
from papayya.errors import BadArgument, Refusal

RUN_CANCELLED = "its run was cancelled"
_PARENT_CANCELLED = "its parent was cancelled"

_RECORDED = "recorded-"
"""The prefix of the request id of a decision that was written to the ledger before it was signalled."""
_ALLOWED_FROM = {
    "cancel": OPEN,
    "resume": (ItemStatus.PAUSED,),
    "quarantine": QUARANTINABLE,
    "release": (ItemStatus.QUARANTINE,),
    "discard": (ItemStatus.QUARANTINE,),
}
_REMEDIES = {
    ItemStatus.FAILED: " To try it again, start it again with the same id.",
    ItemStatus.PAUSED: " Resume it instead.",
    ItemStatus.QUARANTINE: " Release it instead.",
}


@dataclass(frozen=True)
class Decision:
    """What an operator has decided about an item."""

    action: Action
    reason: str | None = None
    by: str | None = None
    budget_usd: float | None = None
    """A new budget for the item, given with a resume."""
    ruling: approval_rows.Ruling | None = None
    """The details of an approval or a rejection."""
    event: wait_rows.Event | None = None


@dataclass(frozen=True)
class UnsentDecision:
    """A decision that has taken effect in the ledger, but has not been signalled to the item's workflow."""

    item: str
    request_id: str
    action: Action
    call_id: str | None


def apply_from_client(db: sa.Connection, id: str, decision: Decision) -> tuple[ItemRow, UnsentDecision | str]:
    """Apply a client's decision. Returns the item, and either the signal to send or the refusal."""
    request_id = f"{_RECORDED}{uuid.uuid4()}"
    row, refusal = _apply_and_record(db, expire_approvals(db, id), decision, request_id)
    if refusal is not None:
        return row, refusal
    own = decisions.update().filter_by(item=id, request_id=request_id)
    call_id = db.scalar(own.values(unsent=True).returning(decisions.c.call_id))
    return row, UnsentDecision(id, request_id, decision.action, call_id)


def send_event(
    db: sa.Connection, id: str, event: wait_rows.Event, by: str | None, key: str | None
) -> tuple[ItemRow, UnsentDecision, bool]:
    """Apply a client's event, once for each `key`. Raises a `Refusal`.

    Returns the item, the signal to send, and whether a wait has taken the event.
    """
    request_id, row = f"{_RECORDED}{key or uuid.uuid4()}", waits.expire(db, id)
    if (earlier := db.execute(_select_refusal(id, request_id)).first()) is None:
        row = _add_event(db, row, event, request_id)
        decision_rows.add(db, id, "event", by, request_id=request_id, call_id=event.question_id, unsent=True)
    elif earlier.refusal:
        raise BadArgument(earlier.refusal)
    return row, UnsentDecision(id, request_id, "event", None), wait_rows.was_taken(db, id, request_id)


def _add_event(db: sa.Connection, row: ItemRow, event: wait_rows.Event, request_id: str) -> ItemRow:
    is_taken = wait_rows.add_event(db, row, event, request_id)
    return leases.sync_with_waits(db, row, answered=True) if is_taken else row


def unsent(
    db: sa.Connection, task_queue: str, before: str, parent_id: str | None = None
) -> list[tuple[ItemRow, UnsentDecision]]:
    """Return the unsent decisions that were made before a time, for the items of one task queue.

    With a `parent_id`, only those about that item's children are returned.
    """
    due = [decisions.c.unsent, decisions.c.refusal.is_(None), decisions.c.created_at < before]
    if parent_id is not None:
        due.append(sa.exists().where(items.c.id == decisions.c.item, items.c.parent_id == parent_id))
    return [
        (row, UnsentDecision(each.item, each.request_id, each.action, each.call_id))
        for each in db.execute(sa.select(decisions).where(*due).order_by(decisions.c.created_at)).all()
        if (row := item_rows.get(db, each.item)) and row.task_queue == task_queue
    ]


def mark_sent(db: sa.Connection, signal: UnsentDecision) -> None:
    own = decisions.update().filter_by(item=signal.item, request_id=signal.request_id)
    db.execute(own, {"unsent": False})


def apply_from_signal(
    db: sa.Connection, id: str, decision: Decision, request_id: str, malformed: str | None = None
) -> tuple[ItemRow, str | None]:
    """Apply a signal, once for each `request_id`. Returns the item, and the refusal if there is one.

    For a decision that `apply_from_client` has applied, this only looks up the result. `malformed` says
    what is wrong with a signal that could not be read, and is recorded as its refusal.
    """
    row = expire_approvals(db, id)
    is_from_client = request_id.startswith(_RECORDED)
    if earlier := db.execute(_select_refusal(id, request_id)).first():
        if is_from_client and earlier.refusal:
            # The refusal goes into Temporal's history, and a validator's message may quote the edit.
            who = "The wait refused the data" if decision.action == "event" else "The tool refused the edit"
            return row, f"{who}. The reason is recorded with the item's decisions."
        return row, earlier.refusal
    if is_from_client:
        # The ledger was restored from before the decision. Its signal lacks the edit, the message or
        # the budget, so applying the signal would do something that nobody decided.
        action = decision.action
        malformed = f"This ledger has no record of the decision to {action}, so make the decision again."
    elif decision.action == "event" and decision.event is None:
        malformed = malformed or "Signal 'event' was ignored: it needs a name."
    return _apply_and_record(db, row, decision, request_id, malformed)


def _select_refusal(id: str, request_id: str) -> sa.Select[Any]:
    return sa.select(decisions.c.refusal).filter_by(item=id, request_id=request_id)


def _apply_and_record(
    db: sa.Connection, row: ItemRow, decision: Decision, request_id: str, refusal: str | None = None
) -> tuple[ItemRow, str | None]:
    """Apply the decision unless it is refused, and record it either way."""
    ruling, event = decision.ruling, decision.event
    call_id = ruling.call_id if ruling else event.question_id if event else None
    if refusal is None and decision.ruling is not None:
        try:
            call_id = approval_rows.apply_ruling(db, row, decision.ruling, decision.by, request_id)
            row = leases.sync_with_approvals(db, row, answered=True)
        except Refusal as error:
            refusal = error.message
    elif refusal is None and decision.event is not None:
        try:
            row = _add_event(db, row, decision.event, request_id)
        except Refusal as error:
            refusal = error.message
    elif refusal is None and (refusal := refusal_of(db, row, decision.action)) is None:
        row = _apply(db, row, decision)
    said: dict[str, Any] = {"message": decision.reason, "budget_usd": decision.budget_usd}
    if ruling is not None:
        said |= {"message": ruling.message, "edit": ruling.edit, "always": ruling.always}
    result = {"request_id": request_id, "refusal": refusal, "call_id": call_id}
    decision_rows.add(db, row.id, decision.action, decision.by, **result, **said)
    return row, refusal


def expire_approvals(db: sa.Connection, id: str) -> ItemRow:
    """Lock the item, reject its overdue requests for approval, and return it."""
    row = item_rows.lock(db, id)
    if row.approvals and approval_rows.expire(db, id):
        return leases.sync_with_approvals(db, row, answered=True)
    return row


def consume_verdict(db: sa.Connection, id: str, call_id: str, problem: str | None) -> ItemRow:
    """Record that the body has acted on a verdict.

    With a `problem`, the tool has refused the edited arguments, and the request is opened again.
    """
    row = item_rows.lock(db, id)
    if problem is None:
        approval_rows.mark_taken(db, id, call_id)
        return row
    request_id = approval_rows.reopen(db, id, call_id)
    refusal = approval_rows.edit_refusal(call_id, problem)
    db.execute(decisions.update().filter_by(item=id, request_id=request_id), {"refusal": refusal})
    return leases.sync_with_approvals(db, row, answered=False)


def refusal_of_edit(db: sa.Connection, id: str, request: approval_rows.Approval) -> str | None:
    """Return why the tool refused this request's latest edit, if that is why the request is open again."""
    if request.verdict is not None or request.request_id is None:
        return None
    return db.execute(_select_refusal(id, request.request_id)).scalar()


def refusal_of(db: sa.Connection, row: ItemRow, action: Action) -> str | None:
    """Return why the action cannot be taken on the item now, or `None` if it can."""
    if row.status not in _ALLOWED_FROM[action]:
        allowed = " or ".join(_ALLOWED_FROM[action])
        remedy = _REMEDIES.get(row.status, "") if action in ("resume", "release") else ""
        return f"Cannot {action} item {row.id!r}: its status is {row.status}, not {allowed}.{remedy}"
    if action != "resume":
        return None
    if row.fence == Fence.APPROVAL:
        return f"Item {row.id!r} is {row.reason}. Approve or reject that instead."
    if row.fence == Fence.QUESTION:
        return f"Item {row.id!r} waits for the answer to a question. Answer that instead."
    if row.fence == Fence.PARENT and parent_limits.obstacle(db, row.run_id, starting=True):
        return f"Item {row.id!r} is {row.reason}. Resume its parent {row.parent_id!r} instead."
    if row.detached and not row.offered:
        return f"Only its caller can continue item {row.id!r}. Run that code again with the same run_id."
    if row.fence == Fence.CAP and (run := run_rows.get(db, row.run_id)) and run.fence == Fence.CAP:
        return f"Item {row.id!r} is held by the cap of run {run.id!r}. Resume that run with a higher budget."
    return None


def _apply(db: sa.Connection, row: ItemRow, decision: Decision) -> ItemRow:
    """Change the item's status. A host that holds the item keeps it, to record its steps in flight."""
    if decision.budget_usd is not None:
        row = item_rows.update(db, row, budget_nanos=to_nanos("budget_usd", decision.budget_usd))
    match decision.action:
        case "cancel":
            return cancel(db, row, decision.reason or "cancelled by an operator", by=decision.by)
        case "discard":
            return cancel(db, row, "discarded", by=decision.by, quarantine_disposition="discarded")
        case "quarantine":
            return change_status(db, row, ItemStatus.QUARANTINE, decision.reason)
        case "release":
            row = item_rows.update(db, row, quarantine_disposition="released", crashes=0)
    # These fences pause the item's whole run, and would park the item again at once.
    if row.fence in (Fence.CREDIT, Fence.UNPRICED, Fence.RATE, Fence.OUTAGE, Fence.BATCH):
        run_rows.clear_fence(db, row.run_id, row.fence)
        for run in run_rows.newest(db, runs.c.parent_id == row.id, runs.c.fence == row.fence):
            run_rows.clear_fence(db, run.id, row.fence)
            if row.fence == Fence.RATE:
                rate_fence.reset(db, run.agent)
    if row.fence == Fence.RATE:
        rate_fence.reset(db, row.agent)
    return change_status(db, row, ItemStatus.RUNNING) if row.host_id else leases.requeue(db, row)


def cancel(db: sa.Connection, row: ItemRow, reason: str, *, by: str | None = None, **fields: Any) -> ItemRow:
    """Cancel a locked item and its descendants. Their cancellations are recorded as unsent decisions."""
    for call in map_rows.of_parent(db, row.id) if row.child_run else ():
        for child in item_rows.search(db, run_id=call.run_id, statuses=OPEN):
            if child.awaits_admission:
                cancel(db, child, _PARENT_CANCELLED, by=by)
            else:
                apply_from_client(db, child.id, Decision("cancel", _PARENT_CANCELLED, by))
        if (run := run_rows.get(db, call.run_id)) and not run.delivered:
            run_rows.update(db, run.id, cancelled=True, delivered=True)
    return item_rows.cancel(db, row, reason, **fields)
