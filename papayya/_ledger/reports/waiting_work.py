"""Finds items and runs that are waiting for a process to take them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, run_rows, wait_rows
from papayya._ledger.tables import items, runs
from papayya._statuses import ItemStatus


@dataclass(frozen=True)
class UnhostedItems:
    """Items of one agent, and of one run or of none, that could go on if a process took them."""

    agent: str
    task_queue: str
    run_id: str | None
    is_for_workers: bool
    count: int
    example: str


def unhosted_items(db: sa.Connection, alive: list[str]) -> list[UnhostedItems]:
    """Group the items that are due to run but have no live host, the oldest group first."""
    is_due = item_rows.HAS_NO_WAIT | (items.c.wake_at <= hosts.now(db)) | wait_rows.is_overdue(hosts.now(db))
    has_no_host = items.c.host_id.is_(None) | items.c.host_id.not_in(alive)
    states = [
        items.c.status == ItemStatus.QUEUED,
        (items.c.status == ItemStatus.RUNNING) & has_no_host & is_due,
        (items.c.fence == Fence.APPROVAL) & items.c.wake_at.is_not(None),  # Some of its calls are decided.
    ]
    keys = [items.c.agent, items.c.task_queue, sa.func.nullif(items.c.run_id, items.c.id)]
    keys.append(items.c.submitted | items.c.call_style.is_not(None))
    query = sa.select(*keys, sa.func.count(), sa.func.min(items.c.id)).where(
        sa.or_(*states), item_rows.unindexed(items.c.task_queue.is_not(None)), ~items.c.superseded
    )
    # A child that no worker can run goes on when its parent does.
    query = query.where(items.c.parent_id.is_(None) | items.c.submitted)
    found: Iterable[Any] = db.execute(query.group_by(*keys).order_by(sa.func.min(items.c.number)))
    return [UnhostedItems(*group) for group in found]


def is_not_waiting(overdue_at: float) -> sa.ColumnElement[bool]:
    """Selects all items but those that are parked on waits whose deadlines are not before this time."""
    is_parked = sa.func.coalesce(items.c.fence, "").in_((Fence.WAIT, Fence.QUESTION))
    return ~is_parked | (items.c.wake_at < overdue_at) | wait_rows.is_overdue(overdue_at)


def runs_without_caller(db: sa.Connection, alive: list[str]) -> list[run_rows.RunRow]:
    """Find the unpaused runs that lack some of their items and have no live caller, newest first."""
    found = run_rows.newest(db, ~runs.c.exhausted, ~runs.c.cancelled, runs.c.fence.is_(None))
    # A run on a checkpoint store has no host, so only its items show that it is moving.
    on_a_store = (items.c.status == ItemStatus.RUNNING) & items.c.task_queue.is_(None)
    unhosted = (run for run in found if run.host_id not in alive)
    return [run for run in unhosted if not item_rows.exist(db, (items.c.run_id == run.id) & on_a_store)]


def count_by_agent(db: sa.Connection, task_queue: str, *, left_by_callers: bool) -> dict[str, int]:
    """Count each agent's queued items, or else those that their callers have left to workers."""
    which = item_rows.LEFT_TO_WORKERS if left_by_callers else items.c.status == ItemStatus.QUEUED
    query = sa.select(items.c.agent, sa.func.count()).filter_by(task_queue=task_queue).where(which)
    return dict(db.execute(query.group_by(items.c.agent)).all())
