"""What the host of an item may write, and what becomes of the item when that host lets go or dies."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation, RateRule
from papayya._ledger.limits import rate_fence, run_budget
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import approval_rows, item_rows, run_rows, step_rows
from papayya._ledger.rows.item_rows import DETACHED, ItemRow, ItemValues
from papayya._ledger.tables import items as items_table
from papayya._statuses import (
    FINISHED,
    ItemStatus,
)

ALONE_AFTER_CRASHES = 2
"""An item whose host has died this many times, with no step recorded in between, is then run alone."""
WAITING_FOR_CRASH_RETRIES = "waiting while items that were cut off by a crash are retried first"


class LeaseLost(Exception):
    """Another drive has taken the item, so this one may write nothing."""


@dataclass(frozen=True)
class Lease:
    """One drive's right to write to an item."""

    item: str
    host_id: str
    epoch: int

    def covers(self, row: ItemRow) -> bool:
        return (row.epoch, row.host_id) == (self.epoch, self.host_id)


@dataclass(frozen=True, kw_only=True)
class Release:
    """How a drive ended. Without a status, the item goes on with whichever host takes it next."""

    status: str | None = None
    reason: str | None = None
    pause_reason: str | None = None
    violation: FenceViolation | None = None
    error_code: str | None = None
    wake_at: float | None = None
    result: ItemValues | None = None
    amended: Sequence[step_rows.StepRow] = ()
    requests: Sequence[approval_rows.Approval] = ()
    keep_from_workers: bool = False
    active_ms: int = 0
    rate_rule: RateRule = field(default_factory=RateRule)


def still_running(db: sa.Connection, host_id: str) -> dict[str, int]:
    """The epoch of each item that this host holds and that nobody has stopped."""
    held = items_table.c.host_id == host_id, items_table.c.status == ItemStatus.RUNNING
    return dict(db.execute(sa.select(items_table.c.id, items_table.c.epoch).where(*held)).all())


def evict_dead_host(db: sa.Connection, id: str, asking_host: str | None = None) -> ItemRow:
    """The item, freed from its host if that has died."""
    row = item_rows.lock(db, id)
    return row if row.host_id == asking_host else evict(db, row)


def evict(db: sa.Connection, row: ItemRow) -> ItemRow:
    if row.host_id is None or hosts.is_alive(db, row.host_id):
        return row
    run_budget.mark_open_calls_lost(db, row)
    if row.status != ItemStatus.RUNNING:
        return _unhost(db, row)
    if row.fence != Fence.NOT_STARTED:
        row = item_rows.update(db, row, crashes=row.crashes + 1)
        # People often kill their own commands, so a caller's item is given a second try alone.
        if row.crashes > ALONE_AFTER_CRASHES + (0 if row.submitted else 1):
            reason = (
                f"its host died {row.crashes} times in a row before another step was recorded, even when "
                "the item was run alone; it may use too much memory, or crash the interpreter"
            )
            return item_rows.change_status(
                db, row, ItemStatus.QUARANTINE, reason, host_id=None, quarantine_disposition=None
            )
    return requeue(db, row)


def crash_wait_reason(crashes: int) -> str:
    """Why an item that was cut off this many times may have to wait before it starts again."""
    if crashes < ALONE_AFTER_CRASHES:
        return "waiting for its turn: the items that were cut off by a crash are retried a few at a time"
    return f"waiting to run alone, because its host died {crashes} times in a row while running it"


def defer_start(db: sa.Connection, lease: Lease) -> ItemRow:
    """Note that the body of a claimed item has to wait, so that a death of its host is not its fault."""
    row = lock_for_lease(db, lease)
    if not lease.covers(row) or row.status != ItemStatus.RUNNING:
        return row
    return item_rows.change_status(
        db, row, ItemStatus.RUNNING, WAITING_FOR_CRASH_RETRIES, fence=Fence.NOT_STARTED
    )


def start_deferred(db: sa.Connection, lease: Lease) -> ItemRow:
    """Note that the body of an item that had to wait is about to run."""
    row = lock_for_lease(db, lease)
    if not lease.covers(row) or row.fence != Fence.NOT_STARTED:
        return row
    if row.crashes >= ALONE_AFTER_CRASHES and row.parent_run_id is not None:
        # Its parent has to run beside it, and is not to blame if the host dies again.
        parents = items_table.c.run_id == row.parent_run_id, items_table.c.host_id == lease.host_id
        db.execute(items_table.update().where(*parents, items_table.c.fence.is_(None)), {"crashes": 0})
    return item_rows.change_status(db, row, ItemStatus.RUNNING)


def _unhost(db: sa.Connection, row: ItemRow) -> ItemRow:
    return item_rows.update(db, row, host_id=None, revision=row.revision + 1)


def requeue(db: sa.Connection, row: ItemRow, why: str = "its caller has gone") -> ItemRow:
    """Leave an item for its next host: a worker if it was submitted, else its caller."""
    if row.submitted:
        return item_rows.change_status(db, row, ItemStatus.QUEUED, host_id=None)
    worker = ", or start a worker" if row.call_style is not None else ""
    reason = f"detached: {why}; run it again with the same run_id{worker}"
    return item_rows.change_status(db, row, ItemStatus.PAUSED, reason, pause_reason=DETACHED, host_id=None)


def sync_with_approvals(db: sa.Connection, row: ItemRow, *, answered: bool) -> ItemRow:
    """Bring an item into line with its requests for approval. `answered` means that it has work to do."""
    pending = approval_rows.pending(db, row.id)
    row = item_rows.update(db, row, approvals=approval_rows.summary(pending), revision=row.revision + 1)
    if row.fence != Fence.APPROVAL:
        return row
    if not pending:
        return requeue(db, row, "its calls have been decided")
    wake_at = hosts.now(db) if answered and row.call_style is not None else row.wake_at
    reason = approval_rows.waiting_reason(pending)
    return item_rows.change_status(
        db, row, ItemStatus.PAUSED, reason, pause_reason=Fence.APPROVAL, fence=Fence.APPROVAL, wake_at=wake_at
    )


def lock_for_lease(db: sa.Connection, lease: Lease) -> ItemRow:
    """The item, locked. A host that was given up for dead gets it back if no other drive has begun."""
    row = item_rows.lock(db, lease.item)
    if row.epoch == lease.epoch and row.host_id is None and (row.status == ItemStatus.QUEUED or row.detached):
        return item_rows.change_status(
            db, row, ItemStatus.RUNNING, host_id=lease.host_id, crashes=max(row.crashes - 1, 0)
        )
    return row


def commit_step(
    db: sa.Connection,
    lease: Lease,
    step: step_rows.StepRow,
    active_ms: int,
    owed: tuple[run_budget.Reservation, run_budget.Bill] | None,
) -> ItemRow:
    """Record a step on behalf of the drive that holds the item, and settle its cost with its run."""
    row = lock_for_lease(db, lease)
    if not lease.covers(row):
        raise LeaseLost
    if owed is not None:
        run_budget.close_reservation(db, *owed)
    return step_rows.save(db, row, step, active_ms=active_ms, crashes=0 if step.outcome else row.crashes)


def release(db: sa.Connection, lease: Lease, ending: Release) -> ItemRow:
    """End a drive, and return the item as it then stands. What an operator decided meanwhile wins."""
    row = lock_for_lease(db, lease)
    if not lease.covers(row):
        return row
    for step in ending.amended:
        row = step_rows.save(db, row, step)
    if row.run_id != row.id:
        run_budget.mark_open_calls_lost(db, row)
    if row.status != ItemStatus.RUNNING:
        return _unhost(db, row)
    trip = ending.violation
    resumed_meanwhile = trip is not None and trip.shared and run_rows.lock(db, row.run_id).fence is None
    if ending.status is None or resumed_meanwhile:
        call_style = None if ending.keep_from_workers and not row.submitted else row.call_style
        return requeue(db, item_rows.update(db, row, active_ms=ending.active_ms, call_style=call_style))
    if ending.result is not None:
        item_rows.set_result(db, row.id, ending.result)
    row = item_rows.change_status(
        db,
        row,
        ending.status,
        ending.reason,
        host_id=None,
        pause_reason=ending.pause_reason,
        fence=trip and trip.fence,
        error_code=ending.error_code,
        wake_at=ending.wake_at,
        active_ms=ending.active_ms,
        crashes=0,
        quarantine_disposition=None if ending.status == ItemStatus.QUARANTINE else row.quarantine_disposition,
    )
    if ending.requests:
        # One of them may have been decided since the body last looked.
        row = sync_with_approvals(db, row, answered=approval_rows.add_requests(db, row.id, ending.requests))
    if row.fence == Fence.CREDIT:
        run_rows.pause(db, row.run_id, Fence.CREDIT, Fence.CREDIT)
    if not row.direct and (row.status in FINISHED or row.fence == Fence.STREAK):
        rate_fence.record_outcome(db, row.agent, ending.rate_rule, worked=row.outcome == "ok")
    return row
