"""What the host of an item may write, and what happens to the item when that host releases it.

Each claim raises the item's epoch. A host's `Lease` names that epoch, and every write checks it under
the item's lock, so a host that has been replaced can write nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation, RateRule
from papayya._ledger.limits import parent_limits, quick_budget, rate_fence, run_budget
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import (
    approval_rows,
    batch_rows,
    item_rows,
    map_rows,
    run_rows,
    step_rows,
    wait_rows,
)
from papayya._ledger.rows.item_rows import DETACHED, ItemRow, ItemValues, change_status
from papayya._ledger.tables import items
from papayya._statuses import FINISHED, RAN_TO_END, ItemStatus, Outcome

ALONE_AFTER_CRASHES = 2
"""An item whose host has died this many times, with no step recorded in between, is then run alone."""
WAITING_FOR_CRASH_RETRIES = "waiting while items that were cut off by a crash are retried first"


class LeaseLost(Exception):
    """A later attempt has claimed the item, so this attempt may write nothing."""


@dataclass(frozen=True)
class Lease:
    """One attempt's right to write to an item."""

    item: str
    host_id: str
    epoch: int

    def covers(self, row: ItemRow) -> bool:
        """Whether the item still belongs to this attempt."""
        return (row.epoch, row.host_id) == (self.epoch, self.host_id)


@dataclass(frozen=True, kw_only=True)
class Release:
    """How an attempt ended."""

    status: ItemStatus | None = None
    """The item's next status. With `None`, the item is left for its next host."""
    reason: str | None = None
    pause_reason: str | None = None
    violation: FenceViolation | None = None
    """The fence that pauses the item, if one does."""
    error_code: str | None = None
    root_cause: tuple[str, str] | None = None
    """For a failure that a model's bad reply led to, that step's numbered label and what was wrong."""
    wake_at: float | None = None
    """When a sleeping item is to be claimed again."""
    result: ItemValues | None = None
    amended: Sequence[step_rows.StepRow] = ()
    """Recorded steps whose entries the ending has changed."""
    requests: Sequence[approval_rows.Approval] = ()
    """The requests for approval that the item parks on."""
    waits: Sequence[str] | None = None
    """If the item parks to wait, the ids of its waits and of its steps' requests for approval."""
    keep_from_workers: bool = False
    """Only the item's caller may continue it, as after Ctrl-C. A submitted item ignores this."""
    batch_run: str | None = None
    """The run that has asked for providers' batches, if the item belongs to one."""
    waits_for_batch: bool = False
    batch_objection: str | None = None
    """Why that run is to pause."""
    active_ms: int = 0
    rate_rule: RateRule = field(default_factory=RateRule)


def still_running(db: sa.Connection, host_id: str) -> dict[str, tuple[int, int]]:
    """Return the epoch and the revision of each item that this host holds and that nobody has stopped."""
    query = sa.select(items.c.id, items.c.epoch, items.c.revision)
    found = db.execute(query.filter_by(host_id=host_id, status=ItemStatus.RUNNING))
    return {id: (epoch, revision) for id, epoch, revision in found}


def lock_for_lease(db: sa.Connection, lease: Lease) -> ItemRow:
    """Lock and return the lease's item. The caller must then check `lease.covers`.

    A host that was wrongly evicted as dead gets the item back here, unless another host has claimed it.
    """
    row = item_rows.lock(db, lease.item)
    if row.epoch == lease.epoch and row.host_id is None and (row.status == ItemStatus.QUEUED or row.detached):
        crashes = max(row.crashes - 1, 0)
        return change_status(db, row, ItemStatus.RUNNING, host_id=lease.host_id, crashes=crashes)
    return row


def lock_own(db: sa.Connection, lease: Lease) -> ItemRow:
    """Lock and return the lease's item. Raises `LeaseLost` if it no longer belongs to that attempt."""
    row = lock_for_lease(db, lease)
    if not lease.covers(row):
        raise LeaseLost
    return row


def commit_step(
    db: sa.Connection,
    lease: Lease,
    step: step_rows.StepRow,
    active_ms: int,
    owed: Sequence[tuple[run_budget.Reservation, run_budget.Bill]],
) -> ItemRow:
    """Record a step, and close the reservations of the model calls that have ended.

    Raises `LeaseLost` if the item no longer belongs to this attempt.
    """
    row = lock_own(db, lease)
    row = step_rows.save(db, row, step, active_ms=active_ms, crashes=0 if step.outcome else row.crashes)
    for reservation, bill in owed:
        quick_budget.close(db, reservation, bill)
    if row.parent_id is not None and step.unpriced_reason is not None:
        parent_limits.pause_if_budgeted(db, row.run_id, step.unpriced_reason)
    return row


def release(db: sa.Connection, lease: Lease, ending: Release) -> ItemRow:
    """End an attempt, and return the item as it then is.

    If an operator changed the item's status during the attempt, that status stays and the ending's is
    dropped. If the item no longer belongs to this attempt, nothing is written.
    """
    row = lock_for_lease(db, lease)
    if not lease.covers(row):
        return row
    for step in ending.amended:
        row = step_rows.save(db, row, step)
    if row.run_id != row.id:
        run_budget.mark_open_calls_lost(db, row)
    if row.status != ItemStatus.RUNNING:
        return clear_host(db, row)
    violation = ending.violation
    resumed_meanwhile = violation and violation.shared and not _is_fenced(db, row)
    if ending.status is None or resumed_meanwhile:
        call_style = None if ending.keep_from_workers and not row.submitted else row.call_style
        return requeue(db, item_rows.update(db, row, active_ms=ending.active_ms, call_style=call_style))
    if ending.result is not None:
        item_rows.set_result(db, row.id, ending.result)
        if row.child_run is not None:
            map_rows.close(db, row.id)
    label, cause = ending.root_cause or (None, None)
    blame: dict[str, Any] = {"outcome_step": label, "outcome_reason": cause, "cause": cause} if cause else {}
    row = change_status(
        db,
        row,
        ending.status,
        ending.reason,
        host_id=None,
        pause_reason=ending.pause_reason,
        fence=violation and violation.fence,
        error_code=ending.error_code,
        wake_at=ending.wake_at,
        active_ms=ending.active_ms,
        crashes=0,
        **blame,
    )
    if ending.requests:
        # One of the requests may have been decided since the body last looked.
        row = sync_with_approvals(db, row, answered=approval_rows.add_requests(db, row, ending.requests))
    if ending.waits is not None:  # One of them may have ended since the body last looked.
        if row.approvals and approval_rows.keep_only_steps(db, row.id, ending.waits):
            row = sync_with_approvals(db, row, answered=False)
        is_decided = approval_rows.any_decided(db, row.id, ending.waits)
        row = sync_with_waits(db, row, answered=wait_rows.keep_only(db, row.id, ending.waits) or is_decided)
    if row.fence == Fence.CREDIT:
        run_rows.pause(db, row.run_id, Fence.CREDIT, "credit")
    if ending.batch_run is not None and row.status in FINISHED:
        batch_rows.forget_failures(db, row.id)
    if ending.batch_run is not None and ending.batch_objection is not None:
        run_rows.pause(db, ending.batch_run, Fence.BATCH, ending.batch_objection)
    if not row.direct and (row.status in RAN_TO_END or row.fence == Fence.STREAK or ending.waits_for_batch):
        # Items that go wrong finish rounds ahead of the rest. So an item that waits for a batch counts too.
        rate_fence.record_outcome(db, row.agent, ending.rate_rule, worked=row.outcome == Outcome.OK)
    return row


def _is_fenced(db: sa.Connection, row: ItemRow) -> bool:
    """Whether the item's run is paused or, for a child, a limit of its ancestors holds."""
    if row.parent_id is not None:
        return parent_limits.obstacle(db, row.run_id, starting=False) is not None
    return run_rows.lock(db, row.run_id).fence is not None


def clear_host(db: sa.Connection, row: ItemRow) -> ItemRow:
    """Free an item from its host, and keep the status that an operator gave it."""
    return item_rows.update(db, row, host_id=None, revision=row.revision + 1)


def requeue(db: sa.Connection, row: ItemRow, why: str = "its caller has gone") -> ItemRow:
    """Leave an item for its next host. A submitted item is queued, and a caller's item is detached."""
    if row.submitted:
        return change_status(db, row, ItemStatus.QUEUED, host_id=None)
    worker = ", or start a worker" if row.call_style is not None else ""
    reason = f"detached: {why}; run it again with the same run_id{worker}"
    return change_status(db, row, ItemStatus.PAUSED, reason, pause_reason=DETACHED, host_id=None)


def sync_with_waits(db: sa.Connection, row: ItemRow, *, answered: bool) -> ItemRow:
    """Update a locked item after its waits have changed. If one was `answered`, a parked item goes on."""
    summary = wait_rows.summary(wait_rows.pending(db, row.id))
    row = item_rows.update(db, row, waits=summary, revision=row.revision + 1)
    if answered and row.fence in (Fence.WAIT, Fence.QUESTION):
        return requeue(db, row, "its wait is over")
    return sync_with_approvals(db, row, answered=True) if answered and row.fence == Fence.APPROVAL else row


def sync_with_approvals(db: sa.Connection, row: ItemRow, *, answered: bool) -> ItemRow:
    """Update a locked item after its requests for approval have changed.

    An item that is parked for approval is requeued once no request is open. While some are open it
    stays paused, but `answered` offers it to workers so that the calls that were decided can run.
    """
    pending = approval_rows.pending(db, row.id)
    row = item_rows.update(db, row, approvals=approval_rows.summary(pending), revision=row.revision + 1)
    if answered and row.fence in (Fence.WAIT, Fence.QUESTION):  # Another of its calls has parked it.
        return requeue(db, row, "one of its calls has been decided")
    if row.fence != Fence.APPROVAL:
        return row
    if not pending:
        return requeue(db, row, "its calls have been decided")
    wake_at = hosts.now(db) if answered and row.call_style is not None else row.wake_at
    parked = {"pause_reason": "approval", "fence": Fence.APPROVAL, "wake_at": wake_at}
    return change_status(db, row, ItemStatus.PAUSED, approval_rows.waiting_reason(pending), **parked)


def crash_wait_reason(crashes: int) -> str:
    """Explain why an item whose host has died this many times may have to wait before it starts again."""
    if crashes < ALONE_AFTER_CRASHES:
        return "waiting for its turn: the items that were cut off by a crash are retried a few at a time"
    return f"waiting to run alone, because its host died {crashes} times in a row while running it"


def defer_start(db: sa.Connection, lease: Lease) -> ItemRow:
    """Record that a claimed item's body has to wait, so that a death of its host is not blamed on it."""
    row = lock_for_lease(db, lease)
    if not lease.covers(row) or row.status != ItemStatus.RUNNING:
        return row
    return change_status(db, row, ItemStatus.RUNNING, WAITING_FOR_CRASH_RETRIES, fence=Fence.NOT_STARTED)


def start_deferred(db: sa.Connection, lease: Lease) -> ItemRow:
    """Record that the body of an item that had to wait is about to run."""
    row = lock_for_lease(db, lease)
    if not lease.covers(row) or row.fence != Fence.NOT_STARTED:
        return row
    if row.crashes >= ALONE_AFTER_CRASHES and row.parent_run_id is not None:
        # The item's parent has to run beside it, and is not to blame if the host dies again.
        parents = items.update().filter_by(run_id=row.parent_run_id, host_id=lease.host_id, fence=None)
        db.execute(parents, {"crashes": 0})
    return change_status(db, row, ItemStatus.RUNNING)
