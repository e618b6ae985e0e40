"""Stores the items of a submitted run, and admits them a few at a time as workers have capacity.

An item that is not yet admitted has a queue position and no workflow. Positions are counted for each
tenant, so ordering by them takes the tenants in rotation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import endpoint_rows, item_rows, run_rows
from papayya._ledger.rows.item_rows import ADMITTED, ItemRow
from papayya._ledger.tables import insert_new, item_values, items, runs
from papayya._statuses import OPEN, ItemStatus
from papayya._util.clock import timestamp
from papayya.errors import UnknownRun, WrongState

_PAGE = 500
_AT_ONCE = 100
_SHOWN_CHARACTERS = 20_000


def begin(db: sa.Connection, new: run_rows.RunRow) -> bool:
    """Create the run, or join an earlier submission of it. Returns False if it needs no more items."""
    if run_rows.create(db, new):
        return True
    earlier = run_rows.lock(db, new.id)
    run_rows.update(db, new.id, resubmitted=True)
    return not (earlier.exhausted or earlier.cancelled)


def add(db: sa.Connection, run_id: str, new: Sequence[tuple[ItemRow, str | None]]) -> None:
    """Store items with their inputs. Items that an earlier submission stored are left alone."""
    if run_rows.lock(db, run_id).cancelled:
        raise WrongState(f"Run {run_id!r} was cancelled while its items were being submitted.")
    if new:
        db.execute(insert_new(db, items), [item_rows.fields_of(row) for row, _ in new])
        db.execute(insert_new(db, item_values), [{"item": row.id, "input": input} for row, input in new])


def withdraw(db: sa.Connection, run_id: str) -> bool:
    """Delete one page of a run whose submission failed. Returns True once nothing is left to delete."""
    run = run_rows.get(db, run_id) and run_rows.lock(db, run_id)
    if run is None or run.exhausted or run.cancelled or run.resubmitted:
        return True
    page = sa.select(items.c.id).where(items.c.run_id == run_id).limit(_PAGE)
    if db.execute(items.delete().where(items.c.id.in_(page))).rowcount:
        return False
    db.execute(runs.delete().where(runs.c.id == run_id))
    return True


@dataclass(frozen=True)
class AdmissionPlan:
    """What a submitted run's workflow should do next."""

    run: run_rows.RunRow
    active: bool
    """Some of the run's items are hosted, or are about to be."""
    rate_fenced: bool = False
    """Items are left to admit, but the rate fence has paused the agent."""
    next: list[tuple[ItemRow, str | None]] = field(default_factory=list)
    """The items to admit now, each with its input unless that is long."""


def plan_admissions(db: sa.Connection, run_id: str, agent_queue: str) -> AdmissionPlan:
    """Choose the items to admit, going by the workers' slots, the run's cap and the tenants' limits."""
    if (run := run_rows.get(db, run_id)) is None:
        raise UnknownRun(run_id)
    queued = (items.c.run_id == run_id) & (items.c.status == ItemStatus.QUEUED)
    running = (items.c.run_id == run_id) & (items.c.status == ItemStatus.RUNNING)
    waiting, admitted = queued & ~ADMITTED, queued & ADMITTED
    active = sum(item_rows.count(db, each, item_rows.HAS_NO_WAIT) for each in (admitted, running))
    slots = hosts.served_queues(db).get(agent_queue, 0)
    delay = endpoint_rows.delay_of(db, run_id)
    if run.cancelled or run.fence or not slots or (delay and delay.stops_admission):
        return AdmissionPlan(run, active=bool(active and slots))
    if rate_fence.pause_reason(db, run.agent) and item_rows.exist(db, waiting):
        return AdmissionPlan(run, active=True, rate_fenced=True)
    # Admit a few more than the workers can run, so that no worker is idle until the next plan.
    wanted = min(run.concurrency_cap or 2 * slots + 2, slots + slots // 4 + 2) - active
    if wanted <= 0:
        return AdmissionPlan(run, active=True)
    tenant = sa.func.coalesce(items.c.partition_key, "")
    limited = admitted & items.c.fence.in_((Fence.TENANT_FULL, Fence.TENANT_RATE))
    full = list(db.scalars(sa.select(tenant).where(limited).distinct().limit(_PAGE)))
    next_in_queue = sa.select(items).order_by(items.c.queue_position, items.c.number)
    rows = item_rows.fetch(db, next_in_queue.where(waiting, tenant.not_in(full)).limit(min(wanted, _AT_ONCE)))
    short = sa.select(item_values.c.item, item_values.c.input).where(
        item_values.c.item.in_([row.id for row in rows]),
        sa.func.length(item_values.c.input) <= _SHOWN_CHARACTERS,
    )
    inputs: dict[str, str] = dict(db.execute(short).all()) if rows else {}
    return AdmissionPlan(run, bool(active or rows or full), next=[(row, inputs.get(row.id)) for row in rows])


def admit(db: sa.Connection, ids: Sequence[str]) -> None:
    """Record that these items' workflows have been started."""
    changes = [{"key": id, "queue_position": None, "updated_at": timestamp()} for id in sorted(ids)]
    if changes:
        db.execute(items.update().where(items.c.id == sa.bindparam("key")), changes)


def cancel_waiting(db: sa.Connection, run_id: str, reason: str) -> bool:
    """Cancel one page of the items that are not yet admitted. Returns True once there are none.

    This bypasses `item_rows.change_status` for speed. Every open status may change to cancelled.
    """
    page = sa.select(items.c.number).where(items.c.run_id == run_id, items.c.status.in_(OPEN), ~ADMITTED)
    cancel = items.update().where(items.c.number.in_(page.limit(10 * _PAGE)), ~ADMITTED)
    cancel = cancel.values(status=ItemStatus.CANCELLED, reason=reason, revision=items.c.revision + 1)
    cleared = dict.fromkeys(("queue_position", "cluster", "cause"))
    return not db.execute(cancel.values(**cleared, updated_at=timestamp())).rowcount
