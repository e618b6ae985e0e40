"""Submits an item's children, admits them a few at a time, and wakes the item once they have ended.

Every operation here first locks the parent, and with it the whole family.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation
from papayya._ledger.limits import parent_limits
from papayya._ledger.ownership import leases
from papayya._ledger.ownership.leases import Lease, lock_own
from papayya._ledger.rows import batch_rows, item_rows, map_rows, run_rows, wait_rows
from papayya._ledger.rows.item_rows import ADMITTED, ItemRow
from papayya._ledger.rows.map_rows import MapRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import insert_new, item_values, items
from papayya._statuses import ACTIVE, FINISHED, PARKED, ItemStatus, WaitState
from papayya.errors import TooDeep


@dataclass(frozen=True)
class Begun:
    """A call of `map`, as the ledger has it."""

    call: MapRow
    children: list[ItemRow]
    """The children that earlier attempts left."""
    resumed: list[ItemRow]
    """Those among them that can now go on. Their workflows must be told."""
    was_abandoned: bool
    """Whether an earlier attempt cancelled the call, and went on without its results."""


@dataclass(frozen=True)
class Advance:
    """What is to be done after a child has come to rest."""

    next: list[ItemRow] = field(default_factory=list)
    """The children whose workflows are to be started."""
    parent: ItemRow | None = None
    """The parent, if its wait is over. Its workflow must be told."""


def begin(
    db: sa.Connection, lease: Lease, new: RunRow, call: MapRow, agents_room: int | None
) -> tuple[ItemRow, Begun]:
    """Create the children's run, or take it up again. Raises `TooDeep`.

    `call.limit_nanos` is the parent's own budget. `agents_room` is what the agents that enclose the call
    may spend on it in all.
    """
    parent = lock_own(db, lease)
    depth = sum(run.parent_id is not None for run, _ in parent_limits.lineage(db, parent.run_id))
    if depth >= map_rows.MAX_DEPTH:
        raise TooDeep(
            f"Child items can be nested {map_rows.MAX_DEPTH} deep, and this map of {new.agent} would go "
            "deeper. Give the recursion an end, or call the function directly."
        )
    if not run_rows.create(db, dataclasses.replace(new, parent_id=parent.id, exhausted=True)):
        run_rows.update(db, new.id, delivered=False)
        run_rows.apply_given_cap(db, run_rows.lock(db, new.id), new.cap_nanos)
    earlier, children = map_rows.get(db, new.id), item_rows.search(db, run_id=new.id)
    if agents_room is not None:
        limit = parent.cost_nanos - sum(each.cost_nanos for each in children) + agents_room
        call = dataclasses.replace(call, limit_nanos=min(limit, call.limit_nanos or limit))
    is_retry = earlier is not None and call.retried_for not in (None, earlier.retried_for)
    if earlier is not None:
        retried_for = call.retried_for or earlier.retried_for
        call = dataclasses.replace(call, retried_for=retried_for, on_workers=earlier.on_workers)
        call = call if is_retry else dataclasses.replace(call, elements=earlier.elements)
    map_rows.save(db, call)
    may_go_on, resumed = parent_limits.obstacle(db, new.id, starting=True) is None, {}
    for child in children:
        if may_go_on and child.fence in (Fence.PARENT, Fence.CREDIT):
            resumed[child.id] = leases.requeue(db, child, "its parent has been resumed")
        elif is_retry and child.status == ItemStatus.FAILED:
            resumed[child.id] = item_rows.update(db, child, queue_position=0)
    parent = item_rows.update(db, parent, child_run=new.id, revision=parent.revision + 1)
    wait = wait_rows.get(db, parent.id, new.id)
    was_abandoned = wait is not None and wait.state == WaitState.WITHDRAWN
    admitted = [each for each in resumed.values() if not each.awaits_admission]
    return parent, Begun(call, [resumed.get(each.id, each) for each in children], admitted, was_abandoned)


def submit(
    db: sa.Connection, lease: Lease, call: MapRow, page: Sequence[tuple[ItemRow, str]]
) -> tuple[ItemRow, None]:
    """Store the call, and children for workers to run. A child that is already open is handed over."""
    parent = lock_own(db, lease)
    map_rows.save(db, dataclasses.replace(call, on_workers=True))
    if not page:
        return parent, None
    db.execute(insert_new(db, items), [item_rows.fields_of(row) for row, _ in page])
    db.execute(insert_new(db, item_values), [{"item": row.id, "input": input} for row, input in page])
    own = (
        items.c.id.in_([row.id for row, _ in page]),
        ~items.c.submitted,
        items.c.status != ItemStatus.COMPLETED,
    )
    for child in item_rows.fetch(db, sa.select(items).where(*own)):
        child = item_rows.update(db, child, submitted=True, call_style="element")
        if child.detached:
            leases.requeue(db, child)
    return parent, None


def check(db: sa.Connection, lease: Lease, run_id: str) -> tuple[ItemRow, list[ItemRow] | None]:
    """Have the parent wait for its children. Returns the children to start, or `None` if the wait is over."""
    parent = lock_own(db, lease)
    wait_rows.delete(db, parent.id, run_id)
    if _admit(db, parent, run_id) is None:
        return parent, None
    wait_rows.open_wait(db, parent, wait_rows.Wait(id=run_id))
    return parent, _unclaimed(db, run_id)


def _unclaimed(db: sa.Connection, run_id: str) -> list[ItemRow]:
    """The children that have been admitted and have no host yet, so that they may lack workflows."""
    return item_rows.search(db, run_id=run_id, statuses=[ItemStatus.QUEUED], admitted=True)[::-1]


def advance(db: sa.Connection, child_id: str, *, is_repeat: bool) -> Advance:
    """Find what follows from a child's coming to rest. It is safe to repeat."""
    child = item_rows.lock_if_exists(db, child_id)
    parent = child and child.parent_id and item_rows.get(db, child.parent_id)
    if not child or not parent or (wait := wait_rows.get(db, parent.id, child.run_id)) is None:
        return Advance()
    if wait.state == WaitState.OPEN:
        if (starting := _admit(db, parent, child.run_id)) is not None:
            return Advance(_unclaimed(db, child.run_id) if is_repeat else starting)
        wait_rows.end(db, parent.id, wait, WaitState.ANSWERED)
        parent = leases.sync_with_waits(db, parent, answered=True)
    return Advance(parent=parent)


def _admit(db: sa.Connection, parent: ItemRow, run_id: str) -> list[ItemRow] | None:
    """Admit and return the children whose turn it is. Returns `None` if the parent's wait is over."""
    call, own = map_rows.get(db, run_id), (items.c.run_id == run_id) & ~items.c.superseded
    if call is None or parent.status in FINISHED:
        return None

    def any_is(*statuses: ItemStatus) -> bool:
        return item_rows.exist(db, own & items.c.status.in_(statuses) & ADMITTED)

    if not call.on_workers:  # The parent has to run a child itself, once a person or a batch lets that go on.
        may_go_on = item_rows.exist(db, own & (items.c.pause_reason == item_rows.DETACHED))
        return None if may_go_on or not any_is(*PARKED, ItemStatus.RUNNING) else []
    active = own & items.c.status.in_(ACTIVE) & ADMITTED
    if not call.keeps_going and any_is(ItemStatus.FAILED, ItemStatus.CANCELLED):
        return [] if item_rows.exist(db, active) else None
    if obstacle(db, run_id) is not None:
        return [] if item_rows.exist(db, active & items.c.fence.is_distinct_from(Fence.WAIT)) else None
    in_turn = sa.select(items).where(map_rows.is_unstarted(run_id)).order_by(items.c.queue_position)
    running = item_rows.count(db, active)
    # A child that waits for a provider's batch leaves its place to the next, so that they share the batch.
    in_batches = item_rows.count(db, active, items.c.fence == Fence.WAIT, batch_rows.HAS_REQUEST)
    starting = item_rows.fetch(db, in_turn.limit(max(call.concurrency - running + in_batches, 0)))
    is_held = own & (items.c.status == ItemStatus.PAUSED) & (items.c.fence == Fence.PARENT)
    if not (starting or running) and (item_rows.exist(db, is_held) or not any_is(*PARKED)):
        return None
    return [item_rows.change_status(db, each, ItemStatus.QUEUED, queue_position=None) for each in starting]


def obstacle(db: sa.Connection, run_id: str, *, always: bool = False) -> FenceViolation | None:
    """Return the limit that keeps some of the run's children from starting or going on, if one does.

    With `always`, it is returned even if no child is stored that it stops.
    """
    if (violation := parent_limits.obstacle(db, run_id, starting=True)) is None or always:
        return violation
    stopped = (items.c.run_id == run_id) & (items.c.status == ItemStatus.PAUSED)
    stopped &= items.c.fence.in_((Fence.PARENT, Fence.CREDIT))
    is_stopped = item_rows.exist(db, stopped) or item_rows.exist(db, map_rows.is_unstarted(run_id))
    return violation if is_stopped else None


def set_superseded(db: sa.Connection, lease: Lease, flags: dict[str, bool]) -> tuple[ItemRow, None]:
    """Leave children out of their run, or take them back. One that has not started is deleted."""
    parent = lock_own(db, lease)
    for id, flag in flags.items():
        if not (flag and item_rows.lock(db, id).awaits_admission and item_rows.delete_unstarted(db, id)):
            db.execute(items.update().filter_by(id=id), {"superseded": flag})
    return parent, None


def leave(
    db: sa.Connection, lease: Lease, run_id: str, *, is_abandoned: bool = False
) -> tuple[ItemRow, None]:
    """Start no more of the run's children, because the call has ended."""
    parent = lock_own(db, lease)
    wait_rows.delete(db, parent.id, run_id)
    if is_abandoned:
        wait_rows.open_wait(db, parent, wait_rows.Wait(id=run_id, state=WaitState.WITHDRAWN))
    map_rows.drop_unstarted(db, run_id)
    run_rows.update(db, run_id, delivered=True)
    return parent, None
