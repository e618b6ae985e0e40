"""Gives an item to a host, unless a fence has paused it or there is no capacity for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from papayya import errors
from papayya._fences import Fence, FenceViolation
from papayya._ledger.commands import decisions, replays
from papayya._ledger.limits import capacity, parent_limits, rate_fence, run_budget
from papayya._ledger.ownership import eviction, hosts, leases
from papayya._ledger.rows import approval_rows, batch_rows, item_rows, reply_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow, ItemValues, change_status
from papayya._ledger.tables import items
from papayya._statuses import FINISHED, PARKED, RAN_TO_END, ItemStatus

_WAITS_FOR_PERSON = (Fence.APPROVAL, Fence.QUESTION)
"""A caller may open such an item again. It then meets the same wait."""
_LIFTED_BY_CALLER = (Fence.CAP, Fence.OUTAGE, Fence.BATCH)
"""The fences of a run that its caller clears by making another pass."""


@dataclass(frozen=True)
class Claim:
    """The item after a host has asked for it. The host has it only if `row.host_id` is the host's own."""

    row: ItemRow
    created: bool = False
    uses_capacity: bool = False
    """The item counts against a limit, so other items may be waiting for it to be released."""
    batches: batch_rows.BatchUse | None = None
    takes_replies: bool = False
    """Earlier items may have replies for the item's requests."""


def for_caller(
    db: sa.Connection,
    new: ItemRow,
    input: str | None,
    host_id: str,
    limits: capacity.TenantLimits,
    resuming: Sequence[str],
) -> Claim | FenceViolation | capacity.AtCapacity:
    """Create or reopen an item for the process that calls it. An item that may not start is not created.

    `resuming` has the ids of the tool calls that an agent's paused state waits on, if that state is
    what reopens the item. An item that has crashed too many callers is quarantined and returned
    without a host. Raises `ItemBusy`, `ItemCancelled` or `WorkloadPaused` if the item cannot be reopened.
    """
    if new.root_id is not None:
        item_rows.lock(db, new.root_id)
    if resuming:
        paused = _lock_for_resume(db, new.id, resuming)
        new = replace(new, call_style=new.call_style and paused.call_style)
    limited = limits != capacity.TenantLimits()
    run = run_rows.get(db, new.run_id) if new.run_id != new.id else None
    if (new.run_id != new.id or limited) and (refusal := _check_caller_may_start(db, new, run, limits)):
        return refusal
    row, created = item_rows.get_or_create(db, replace(new, host_id=host_id, epoch=1), input)
    if created:
        return _granted(db, row, run, uses_capacity=limited, created=True)
    if row.host_id not in (None, host_id) and hosts.is_alive(db, row.host_id):
        remedy = "Wait for it to finish, or stop that process."
        raise errors.ItemBusy(f"Item {row.id!r} is being run by {row.host_id}. {remedy}")
    if row.status == ItemStatus.CANCELLED:
        raise errors.ItemCancelled(f"Item {row.id!r} was cancelled. Use a new run_id to do its work again.")
    # Whoever opens a single item again means to run it, so its crashes are forgotten. A run counts
    # them, because it has to get past an element that kills its process.
    if row.run_id == row.id or row.direct:
        row = replace(row, crashes=0)
    elif row.status == ItemStatus.RUNNING and row.host_id != host_id:
        row = eviction.evict(db, row)
        if row.status == ItemStatus.QUARANTINE:
            return Claim(row)
    # A caller whose run is still at such a fence was refused above.
    was_lifted = row.fence in _LIFTED_BY_CALLER and row.run_id == new.run_id
    if row.status in PARKED and not (row.detached or was_lifted or row.fence in _WAITS_FOR_PERSON):
        raise errors.WorkloadPaused(row.reason or str(row.status), row.id)
    call_style = row.call_style if row.submitted else new.call_style
    version = row.agent_version or new.agent_version
    row = _assign(db, row, host_id, agent_version=version, call_style=call_style, task_queue=new.task_queue)
    return _granted(db, row, run, uses_capacity=limited)


def _granted(
    db: sa.Connection,
    row: ItemRow,
    run: run_rows.RunRow | None,
    *,
    uses_capacity: bool,
    created: bool = False,
) -> Claim:
    batches, takes_replies = batch_rows.use_by(db, run), reply_rows.may_take(db, row, run)
    return Claim(row, created, uses_capacity, batches, takes_replies)


def _check_caller_may_start(
    db: sa.Connection, new: ItemRow, run: run_rows.RunRow | None, limits: capacity.TenantLimits
) -> FenceViolation | capacity.AtCapacity | None:
    found = item_rows.lock_if_exists(db, new.id)
    if run is not None and run.cancelled and not _may_finish(db, found, run):
        raise errors.RunCancelled(f"Run {run.id!r} was cancelled. Use a new run id to do its work again.")
    row = found or new
    unstarted = found is None or found.epoch == 0
    starts_work = (
        unstarted or row.status == ItemStatus.FAILED or row.fence in (*_LIFTED_BY_CALLER, Fence.RATE)
    )
    violation = _check_start_fences(db, row, run) if starts_work else None
    return violation or capacity.claim_capacity(db, row, limits, None, starting=unstarted)


def _may_finish(db: sa.Connection, row: ItemRow | None, cancelled_run: run_rows.RunRow) -> bool:
    """Whether the item has a reply from a batch, or may get one, that it can still finish with."""
    if row is None or row.status in FINISHED or cancelled_run.batch_since is None:
        return False
    return item_rows.exist(db, (items.c.id == row.id) & batch_rows.MAY_HAVE_REPLY)


def _lock_for_resume(db: sa.Connection, id: str, call_ids: Sequence[str]) -> ItemRow:
    """Lock the item, and refuse a second resume of the same state, unless the first was cut off."""
    row = eviction.evict(db, item_rows.lock(db, id))
    asked = [request for request in approval_rows.of_item(db, id) if request.call_id in call_ids]
    if len(asked) != len(set(call_ids)):
        raise errors.NotFound(f"Item {id!r} never asked about this state's calls. Use its own state.")
    acted_on = next((request for request in asked if request.taken), None)
    if row.host_id is not None or (acted_on and (row.status in RAN_TO_END or row.fence == Fence.APPROVAL)):
        raise errors.DuplicateToolCallError((acted_on or asked[0]).call_id, (acted_on or asked[0]).tool)
    return row


def for_worker(
    db: sa.Connection, id: str, host_id: str, version: str, limits: capacity.TenantLimits, *, again: bool
) -> Claim | FenceViolation:
    """Claim an item for a worker, if it is on offer or asleep. With `again`, a failed item is claimed too."""
    row = item_rows.lock(db, id)
    if row.host_id == host_id and row.status == ItemStatus.RUNNING:
        # An earlier claim was committed, but its answer was lost.
        return _granted(db, _assign(db, row, host_id), run_rows.get(db, row.run_id), uses_capacity=True)
    row = eviction.evict(db, row)
    is_available = row.offered or row.wake_at is not None or (again and row.status == ItemStatus.FAILED)
    if row.host_id or not is_available:
        return Claim(row)
    run = run_rows.get(db, row.run_id) if row.run_id != row.id else None
    if run is not None and run.cancelled and not _may_finish(db, row, run):
        return Claim(decisions.cancel(db, row, decisions.RUN_CANCELLED))
    if row.epoch == 0 and (violation := _check_start_fences(db, row, run)):
        return violation
    run_cap = run.concurrency_cap if run else None
    if full := capacity.claim_capacity(db, row, limits, run_cap, starting=row.epoch == 0):
        waiting = {"fence": full.limit, "wake_at": hosts.now(db) + full.retry_seconds, "queue_position": None}
        return Claim(change_status(db, row, ItemStatus.QUEUED, full.reason, **waiting))
    row = _assign(db, row, host_id, agent_version=row.agent_version or version)
    uses_capacity = run_cap is not None or limits != capacity.TenantLimits()
    return _granted(db, row, run, uses_capacity=uses_capacity)


def park_if_fenced(db: sa.Connection, id: str) -> ItemRow:
    """Pause a queued item, if the fence that refused its claim has not been cleared since."""
    row = item_rows.lock(db, id)
    # A resume must come wholly before this, or find the item parked.
    run = run_rows.lock(db, row.run_id) if row.run_id != row.id else None
    rate_fence.lock(db, row.agent)
    if row.status != ItemStatus.QUEUED or (violation := _check_start_fences(db, row, run)) is None:
        return row
    parked = {"pause_reason": violation.reason, "fence": violation.fence, "queue_position": None}
    return change_status(db, row, ItemStatus.PAUSED, violation.reason, **parked)


def _check_start_fences(
    db: sa.Connection, row: ItemRow, run: run_rows.RunRow | None
) -> FenceViolation | None:
    """Return why the item may not start. The agent's rate fence does not apply to a direct item."""
    if (run.id if run else row.id) != row.run_id:  # A caller may open another run's item.
        run = run_rows.get(db, row.run_id)
    if row.parent_id is not None:
        violation = parent_limits.obstacle(db, row.run_id, starting=True)
        violation = violation or run_rows.check_agent_fence(db, row.run_id, row.agent)
        return violation and parent_limits.held(violation)
    violation = run.violation if run else None
    return violation if violation or row.direct else run_rows.check_agent_fence(db, row.run_id, row.agent)


def _assign(db: sa.Connection, row: ItemRow, host_id: str, **fields: object) -> ItemRow:
    """Give a locked item to a host, under a new epoch."""
    if row.status in FINISHED or (row.parent_id and row.status == ItemStatus.QUEUED and row.epoch):
        item_rows.set_result(db, row.id, ItemValues())
        fields.update(dlq_disposition=None, replayed_by=None)
        if row.replayed_by is not None:
            replays.dismiss_replays(db, row.id)
    if row.host_id is not None:
        run_budget.mark_open_calls_lost(db, row)
    fields.update(host_id=host_id, epoch=row.epoch + 1, queue_position=None, crashes=row.crashes)
    reason = leases.crash_wait_reason(row.crashes) if row.crashes else None
    fields.update(fence=Fence.NOT_STARTED if row.crashes else None)
    return change_status(db, row, ItemStatus.RUNNING, reason, **fields)
