"""Applies what operators decide about an item, once each, and remembers what became of it."""

import sqlalchemy as sa

from papayya.clock import timestamp
from papayya.db import items, leases
from papayya.db.items import ItemRow
from papayya.db.tables import decisions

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
    malformed: str | None = None,
) -> tuple[ItemRow, str | None]:
    """The item after the decision, and why the decision was refused, if it was.

    The client and the workflow both call this with one `request_id`. The first applies the decision,
    and the second learns the result.
    """
    row = items.lock(db, id)
    query = sa.select(decisions.c.refusal).where(decisions.c.item == id, decisions.c.request_id == request_id)
    if earlier := db.execute(query).first():
        return row, earlier.refusal
    refusal = malformed or refusal_of(row, action)
    if refusal is None:
        row = _apply(db, row, action, reason)
    record = {"item": id, "request_id": request_id, "action": action, "decided_by": by, "refusal": refusal}
    db.execute(decisions.insert(), {**record, "created_at": timestamp()})
    return row, refusal


def refusal_of(row: ItemRow, action: str) -> str | None:
    if row.status not in _ALLOWED_FROM[action]:
        allowed = " or ".join(_ALLOWED_FROM[action])
        remedy = _REMEDIES.get(row.status, "") if action in ("resume", "release") else ""
        return f"Cannot {action} item {row.id!r}: its status is {row.status}, not {allowed}.{remedy}"
    if action == "resume" and row.detached and not row.offered:
        return f"Only its caller can continue item {row.id!r}. Run that code again with the same run_id."
    return None


def _apply(db: sa.Connection, row: ItemRow, action: str, reason: str | None) -> ItemRow:
    # A host that still holds the item keeps it until its steps in flight are recorded.
    if action == "cancel":
        return items.move(db, row, "cancelled", reason or "cancelled by an operator")
    if action == "discard":
        return items.move(db, row, "cancelled", "discarded", quarantine_disposition="discarded")
    if action == "quarantine":
        return items.move(db, row, "quarantine", reason, quarantine_disposition=None)
    if action == "release":
        row = items.update(db, row, quarantine_disposition="released", crashes=0)
    return items.move(db, row, "running") if row.host_id else leases.requeue(db, row)
