"""What the host of an item may write, and what becomes of the item when that host lets go or dies."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from papayya.db import approvals, hosts, items, rates, runs, spend, steps
from papayya.db.items import DETACHED, ItemRow, ItemValues
from papayya.db.tables import items as items_table
from papayya.fences import APPROVAL, CREDIT, STREAK, RateRule, Trip

MAX_CRASHES = 3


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
    trip: Trip | None = None
    error_code: str | None = None
    wake_at: float | None = None
    result: ItemValues | None = None
    amended: Sequence[steps.StepRow] = ()
    requests: Sequence[approvals.Approval] = ()
    keep_from_workers: bool = False
    active_ms: int = 0
    rate_rule: RateRule = field(default_factory=RateRule)


def still_running(db: sa.Connection, host_id: str) -> dict[str, int]:
    """The epoch of each item that this host holds and that nobody has stopped."""
    held = items_table.c.host_id == host_id, items_table.c.status == "running"
    return dict(db.execute(sa.select(items_table.c.id, items_table.c.epoch).where(*held)).all())


def evict_dead_host(db: sa.Connection, id: str, asking_host: str | None = None) -> ItemRow:
    """The item, freed from its host if that has died."""
    row = items.lock(db, id)
    return row if row.host_id == asking_host else evict(db, row)


def evict(db: sa.Connection, row: ItemRow) -> ItemRow:
    if row.host_id is None or hosts.is_alive(db, row.host_id):
        return row
    spend.abandon(db, row)
    row = items.update(db, row, crashes=row.crashes + 1)
    if row.crashes >= MAX_CRASHES and row.status == "running":
        reason = f"its host died {row.crashes} times in a row before another step was recorded"
        return items.move(db, row, "quarantine", reason, host_id=None, quarantine_disposition=None)
    return requeue(db, row) if row.status == "running" else _unhost(db, row)


def _unhost(db: sa.Connection, row: ItemRow) -> ItemRow:
    return items.update(db, row, host_id=None, revision=row.revision + 1)


def requeue(db: sa.Connection, row: ItemRow, why: str = "its caller has gone") -> ItemRow:
    """Leave an item for its next host: a worker if it was submitted, else its caller."""
    if row.submitted:
        return items.move(db, row, "queued", host_id=None)
    worker = ", or start a worker" if row.call_style is not None else ""
    reason = f"detached: {why}; run it again with the same run_id{worker}"
    return items.move(db, row, "paused", reason, pause_reason=DETACHED, host_id=None)


def move_on(db: sa.Connection, row: ItemRow, *, answered: bool) -> ItemRow:
    """Bring an item into line with its requests for approval. `answered` means that it has work to do."""
    pending = approvals.pending(db, row.id)
    row = items.update(db, row, approvals=approvals.summary(pending), revision=row.revision + 1)
    if row.fence != APPROVAL:
        return row
    if not pending:
        return requeue(db, row, "its calls have been decided")
    wake_at = hosts.now(db) if answered and row.call_style is not None else row.wake_at
    reason = approvals.reason(pending)
    return items.move(db, row, "paused", reason, pause_reason=APPROVAL, fence=APPROVAL, wake_at=wake_at)


def hold(db: sa.Connection, lease: Lease) -> ItemRow:
    """The item, locked. A host that was given up for dead gets it back if no other drive has begun."""
    row = items.lock(db, lease.item)
    if row.epoch == lease.epoch and row.host_id is None and (row.status == "queued" or row.detached):
        return items.move(db, row, "running", host_id=lease.host_id)
    return row


def commit_step(
    db: sa.Connection,
    lease: Lease,
    step: steps.StepRow,
    active_ms: int,
    owed: tuple[spend.Reservation, spend.Bill] | None,
) -> ItemRow:
    """Record a step on behalf of the drive that holds the item, and settle its cost with its run."""
    row = hold(db, lease)
    if not lease.covers(row):
        raise LeaseLost
    if owed is not None:
        spend.settle(db, *owed)
    return steps.save(db, row, step, active_ms=active_ms, crashes=0 if step.outcome else row.crashes)


def release(db: sa.Connection, lease: Lease, ending: Release) -> ItemRow:
    """End a drive, and return the item as it then stands. What an operator decided meanwhile wins."""
    row = hold(db, lease)
    if not lease.covers(row):
        return row
    for step in ending.amended:
        row = steps.save(db, row, step)
    if row.run_id != row.id:
        spend.abandon(db, row)
    if row.status != "running":
        return _unhost(db, row)
    trip = ending.trip
    resumed_meanwhile = trip is not None and trip.shared and runs.lock(db, row.run_id).fence is None
    if ending.status is None or resumed_meanwhile:
        call_style = None if ending.keep_from_workers and not row.submitted else row.call_style
        return requeue(db, items.update(db, row, active_ms=ending.active_ms, call_style=call_style))
    if ending.result is not None:
        items.set_result(db, row.id, ending.result)
    row = items.move(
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
        quarantine_disposition=None if ending.status == "quarantine" else row.quarantine_disposition,
    )
    if ending.requests:
        # One of them may have been decided since the body last looked.
        row = move_on(db, row, answered=approvals.ask(db, row.id, ending.requests))
    if row.fence == CREDIT:
        runs.pause(db, row.run_id, CREDIT, CREDIT)
    if not row.direct and (row.status in items.FINISHED or row.fence == STREAK):
        rates.count(db, row.agent, ending.rate_rule, worked=row.outcome == "ok")
    return row
