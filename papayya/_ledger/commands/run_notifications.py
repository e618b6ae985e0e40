"""Stores the notification that a run of items has paused or ended, once for each time that it does."""

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.reports import summaries
from papayya._ledger.rows import notification_rows
from papayya._ledger.rows.item_rows import DETACHED
from papayya._statuses import RUN_FINISHED, RunStatus

_TOLD_OTHERWISE = (Fence.APPROVAL, Fence.QUESTION, DETACHED)
"""Each approval and question has a notification of its own, and a caller knows that it has left."""


def note(db: sa.Connection, run_id: str) -> None:
    """Compare how the run stands with what was last stored."""
    if (summary := summaries.summary(db, run_id)) is None:
        return None
    type: notification_rows.Type
    if summary.status in RUN_FINISHED:
        type = "run.ended"
    elif (
        summary.status in (RunStatus.PAUSED, RunStatus.BUDGET_EXCEEDED)
        and summary.reason not in _TOLD_OTHERWISE
    ):
        type = "run.paused"
    else:
        return notification_rows.forget_run(db, run_id)
    run, total = summary.run, summary.total
    data = {
        "id": run.id,
        "agent": run.agent,
        "name": run.name,
        "status": summary.status,
        "reason": summary.reason,
    }
    figures = {"item_count": summary.size, "counts": summary.counts, "cost_usd": total.cost_usd}
    key = notification_rows.key_of(type, run.id)
    return notification_rows.add(
        db, type, run.id, {**data, **figures, "cost_priced": not total.unpriced_steps}, key
    )
