"""Gives an item to a host, unless a fence holds it or there is no room for it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation
from papayya._ledger.commands import decisions, replays
from papayya._ledger.limits import capacity, rate_fence, run_budget
from papayya._ledger.limits.capacity import AtCapacity, TenantLimits
from papayya._ledger.ownership import hosts, leases
from papayya._ledger.rows import approval_rows, item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._statuses import (
    FINISHED,
    PARKED,
    RAN_TO_END,
    ItemStatus,
)
from papayya.errors import (
    DuplicateToolCallError,
    ItemBusy,
    ItemCancelled,
    NotFound,
    RunCancelled,
    WorkloadPaused,
)


@dataclass(frozen=True)
class Claim:
    row: ItemRow
    created: bool = False
    uses_capacity: bool = False
    """Others may be waiting for its place."""


def for_caller(
    db: sa.Connection,
    new: ItemRow,
    input: str | None,
    host_id: str,
    limits: TenantLimits,
    resuming: Sequence[str],
) -> Claim | FenceViolation | AtCapacity:
    """Create or reopen an item in the process that calls it. One that may not start is not created.

    `resuming` are the calls that a paused run's state waits on, if that is what reopens it. An item that
    has killed too many callers is quarantined instead, and is returned without a host.
    """
    if resuming:
        paused = _resumable(db, new.id, resuming)
        new = dataclasses.replace(new, call_style=new.call_style and paused.call_style)
    limited = limits != TenantLimits()
    if new.run_id != new.id or limited:
        found, run = item_rows.lock_if_exists(db, new.id), run_rows.get(db, new.run_id)
        if run is not None and run.cancelled:
            raise RunCancelled(f"Run {run.id!r} was cancelled. Use a new run id to do its work again.")
        unstarted = found is None or found.epoch == 0
        starting = unstarted or (
            found and (found.status == ItemStatus.FAILED or found.fence in (Fence.CAP, Fence.RATE))
        )
        if trip := _hold_on(db, found or new) if starting else None:
            return trip
        if no_room := capacity.claim_capacity(db, found or new, limits, None, starting=unstarted):
            return no_room
    row, created = item_rows.get_or_create(db, dataclasses.replace(new, host_id=host_id, epoch=1), input)
    if created:
        return Claim(row, created=True, uses_capacity=limited)
    if row.host_id not in (None, host_id) and hosts.is_alive(db, row.host_id):
        raise ItemBusy(
            f"Item {row.id!r} is being run by {row.host_id}. Wait for it to finish, or stop that process."
        )
    if row.status == ItemStatus.CANCELLED:
        raise ItemCancelled(f"Item {row.id!r} was cancelled. Use a new run_id to do its work again.")
    # Whoever opens a single item again means to run it, but a run has to get past a row that kills it.
    is_row = row.run_id != row.id and not row.direct
    if is_row and row.status == ItemStatus.RUNNING and row.host_id != host_id:
        row = leases.evict(db, row)
        if row.status == ItemStatus.QUARANTINE:
            return Claim(row)
    outgrown = row.fence == Fence.CAP and row.run_id == new.run_id  # Its run has been given a new cap.
    if row.status in PARKED and not (row.detached or outgrown or row.fence == Fence.APPROVAL):
        raise WorkloadPaused(row.reason or row.status, row.id)
    call_style = row.call_style if row.submitted else new.call_style
    version = row.agent_version or new.agent_version
    row = row if is_row else dataclasses.replace(row, crashes=0)
    taken = _take(db, row, host_id, agent_version=version, call_style=call_style, task_queue=new.task_queue)
    return Claim(taken, uses_capacity=limited)


def _resumable(db: sa.Connection, id: str, call_ids: Sequence[str]) -> ItemRow:
    """Only one resume of a state wins. One that was cut off may be made again."""
    row = leases.evict(db, item_rows.lock(db, id))
    asked = [request for request in approval_rows.of_item(db, id) if request.call_id in call_ids]
    if len(asked) != len(set(call_ids)):
        raise NotFound(f"Item {id!r} never asked about this state's calls. Use its own state.")
    acted_on = next((request for request in asked if request.taken), None)
    moved_on = row.status in RAN_TO_END or row.fence == Fence.APPROVAL
    if row.host_id is not None or (acted_on and moved_on):
        raise DuplicateToolCallError((acted_on or asked[0]).call_id, (acted_on or asked[0]).tool)
    return row


def for_worker(
    db: sa.Connection, id: str, host_id: str, version: str, limits: TenantLimits, *, again: bool
) -> Claim | FenceViolation:
    """Take an item that is on offer, and return it either way. `again` also takes a failed one."""
    row = item_rows.lock(db, id)
    if row.host_id == host_id and row.status == ItemStatus.RUNNING:
        # An earlier claim was committed, but its answer was lost.
        return Claim(_take(db, row, host_id), uses_capacity=True)
    row = leases.evict(db, row)
    if row.host_id or not (
        row.offered or row.wake_at is not None or (again and row.status == ItemStatus.FAILED)
    ):
        return Claim(row)
    run = run_rows.get(db, row.run_id) if row.run_id != row.id else None
    if run is not None and run.cancelled:
        return Claim(
            item_rows.change_status(db, row, ItemStatus.CANCELLED, decisions.RUN_CANCELLED, turn=None)
        )
    if trip := _hold_on(db, row) if row.epoch == 0 else None:
        return trip
    run_cap = run.concurrency_cap if run else None
    if no_room := capacity.claim_capacity(db, row, limits, run_cap, starting=row.epoch == 0):
        waiting = {"fence": no_room.limit, "wake_at": hosts.now(db) + no_room.retry_seconds, "turn": None}
        return Claim(item_rows.change_status(db, row, ItemStatus.QUEUED, no_room.reason, **waiting))
    taken = _take(db, row, host_id, agent_version=row.agent_version or version)
    return Claim(taken, uses_capacity=run_cap is not None or limits != TenantLimits())


def park_if_fenced(db: sa.Connection, id: str) -> ItemRow:
    """Park an item that has not started, if the fence that refused it still stands."""
    row = item_rows.lock(db, id)
    if row.run_id != row.id:  # A resume must come wholly before this, or find the item parked.
        run_rows.lock(db, row.run_id)
    rate_fence.lock(db, row.agent)
    if row.status != ItemStatus.QUEUED or (trip := _hold_on(db, row)) is None:
        return row
    return item_rows.change_status(
        db, row, ItemStatus.PAUSED, trip.reason, pause_reason=trip.reason, fence=trip.fence, turn=None
    )


def _hold_on(db: sa.Connection, row: ItemRow) -> FenceViolation | None:
    if not row.direct:
        return run_rows.check_start_fences(db, row.run_id, row.agent)
    run = run_rows.get(db, row.run_id)
    return run.violation if run else None


def _take(db: sa.Connection, row: ItemRow, host_id: str, **fields: object) -> ItemRow:
    if row.status in FINISHED:
        item_rows.set_result(db, row.id, ItemValues())
        fields.update(dlq_disposition=None, replayed_by=None)
        if row.replayed_by is not None:
            replays.dismiss_replays(db, row.id)
    if row.host_id is not None:
        run_budget.mark_open_calls_lost(db, row)
    fields.update(host_id=host_id, epoch=row.epoch + 1, turn=None, crashes=row.crashes)
    if row.crashes:
        return item_rows.change_status(
            db,
            row,
            ItemStatus.RUNNING,
            leases.crash_wait_reason(row.crashes),
            fence=Fence.NOT_STARTED,
            **fields,
        )
    return item_rows.change_status(db, row, ItemStatus.RUNNING, None, **fields)
