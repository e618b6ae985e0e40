"""Stores the items of a submitted run, and lets them in as there is room. Until then they have a `turn`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import insert_new, item_values
from papayya._ledger.tables import items as table
from papayya._ledger.tables import runs as runs_table
from papayya._statuses import (
    OPEN,
    ItemStatus,
)
from papayya._util.clock import timestamp
from papayya.errors import (
    UnknownRun,
    WrongState,
)

_PAGE = 500
_AT_ONCE = 100
_SHOWN_CHARACTERS = 20_000


def begin(db: sa.Connection, new: RunRow) -> bool:
    """Create the run, or join an earlier submission of it. False if that needs no more items."""
    if run_rows.create(db, new):
        return True
    earlier = run_rows.lock(db, new.id)
    run_rows.update(db, new.id, resubmitted=True)
    return not (earlier.exhausted or earlier.cancelled)


def add(db: sa.Connection, run_id: str, new: Sequence[tuple[ItemRow, str | None]]) -> None:
    """Store items with their inputs. Those already there, from an earlier try, are left alone."""
    if run_rows.lock(db, run_id).cancelled:
        raise WrongState(f"Run {run_id!r} was cancelled while its items were being submitted.")
    if new:
        db.execute(insert_new(db, table), [item_rows.fields_of(row) for row, _ in new])
        db.execute(insert_new(db, item_values), [{"item": row.id, "input": input} for row, input in new])


def withdraw(db: sa.Connection, run_id: str) -> bool:
    """Delete some of a run whose submission failed. True once nothing is left to delete."""
    run = run_rows.get(db, run_id) and run_rows.lock(db, run_id)
    if run is None or run.exhausted or run.cancelled or run.resubmitted:
        return True
    page = sa.select(table.c.id).where(table.c.run_id == run_id).limit(_PAGE)
    if db.execute(table.delete().where(table.c.id.in_(page))).rowcount:
        return False
    db.execute(runs_table.delete().where(runs_table.c.id == run_id))
    return True


@dataclass(frozen=True)
class AdmissionPlan:
    run: RunRow
    active: bool
    """Items are hosted, or about to be."""
    rate_fenced: bool = False
    """Items are left, and the agent's rate fence has tripped."""
    next: list[tuple[ItemRow, str | None]] = field(default_factory=list)
    """The items to let in now, each with its input unless that is long."""


def plan_admissions(db: sa.Connection, run_id: str, agent_queue: str) -> AdmissionPlan:
    run = run_rows.get(db, run_id)
    if run is None:
        raise UnknownRun(run_id)
    queued = (table.c.run_id == run_id) & (table.c.status == ItemStatus.QUEUED)
    waiting, admitted = queued & table.c.turn.is_not(None), queued & table.c.turn.is_(None)
    running = (table.c.run_id == run_id) & (table.c.status == ItemStatus.RUNNING)
    active = sum(item_rows.count(db, each, table.c.wake_at.is_(None)) for each in (admitted, running))
    slots = hosts.served_queues(db).get(agent_queue, 0)
    if run.cancelled or run.fence or not slots:
        return AdmissionPlan(run, active=bool(active and slots))
    if rate_fence.pause_reason(db, run.agent) and item_rows.exist(db, waiting):
        return AdmissionPlan(run, active=True, rate_fenced=True)
    # A few more than the workers can take, so that none of them waits for the next look.
    room = min(run.concurrency_cap or 2 * slots + 2, slots + slots // 4 + 2) - active
    if room <= 0:
        return AdmissionPlan(run, active=True)
    tenant = sa.func.coalesce(table.c.partition_key, "")
    limited = admitted & table.c.fence.in_((Fence.TENANT_FULL, Fence.TENANT_RATE))
    full = list(db.scalars(sa.select(tenant).where(limited).distinct().limit(_PAGE)))
    first = sa.select(table).where(waiting, tenant.not_in(full)).order_by(table.c.turn, table.c.number)
    rows = [item_rows.to_row(found) for found in db.execute(first.limit(min(room, _AT_ONCE)))]
    short = sa.select(item_values.c.item, item_values.c.input).where(
        item_values.c.item.in_([row.id for row in rows]),
        sa.func.length(item_values.c.input) <= _SHOWN_CHARACTERS,
    )
    inputs: dict[str, str] = dict(db.execute(short).all()) if rows else {}
    return AdmissionPlan(run, bool(active or rows or full), next=[(row, inputs.get(row.id)) for row in rows])


def admit(db: sa.Connection, ids: Sequence[str]) -> None:
    """These items have workflows now."""
    for id in sorted(ids):
        db.execute(table.update().where(table.c.id == id), {"turn": None, "updated_at": timestamp()})


def cancel_waiting(db: sa.Connection, run_id: str, reason: str) -> bool:
    """Cancel some of the items that have not been let in. True once there are none."""
    waiting = (table.c.run_id == run_id) & table.c.status.in_(OPEN) & table.c.turn.is_not(None)
    page = sa.select(table.c.number).where(waiting).limit(10 * _PAGE)
    cancel = table.update().where(table.c.number.in_(page), table.c.turn.is_not(None))
    changes = {"status": "cancelled", "reason": reason, "turn": None, "cluster": None, "cause": None}
    return not db.execute(
        cancel.values(**changes, revision=table.c.revision + 1, updated_at=timestamp())
    ).rowcount
