"""Lifts what holds a run or an agent."""

import sqlalchemy as sa

from papayya._fences import NANOS, Fence
from papayya._ledger.limits import rate_fence, run_budget
from papayya._ledger.rows import run_rows
from papayya._ledger.tables import items
from papayya._ledger.tables import runs as runs_table
from papayya._statuses import (
    OPEN,
    ItemStatus,
)
from papayya.errors import (
    CapReached,
    WrongState,
)


def resume_run(db: sa.Connection, id: str, cap_nanos: int | None) -> None:
    """Lift the run's pause, with a new cap if one is given. Its items are resumed one by one."""
    run = run_rows.lock(db, id)
    if run.cancelled:
        raise WrongState(
            f"Cannot resume run {id!r}: it was cancelled. "
            "To run what it left, replay it with the outcome 'cancelled'.",
        )
    if (
        run.fence == Fence.CAP
        and run.cap_nanos is not None
        and (cap_nanos or 0) <= run.cap_nanos
        and run_budget.is_used_up(db, run)
    ):
        raise CapReached(id, run.cap_nanos / NANOS)
    paused = sa.exists().where(items.c.run_id == id, items.c.status == ItemStatus.PAUSED)
    unfinished = sa.exists().where(items.c.run_id == id, items.c.status.in_(OPEN))
    new_cap = cap_nanos is not None and (not run.exhausted or db.scalar(sa.select(unfinished)))
    if not (run.fence or new_cap or db.scalar(sa.select(paused))):
        raise WrongState(f"Nothing in run {id!r} is paused, so there is nothing to resume.")
    if cap_nanos is not None:
        run_rows.set_cap(db, run, cap_nanos)
    if run.fence:
        run_rows.clear_fence(db, id, run.fence)
    rate_fence.reset(db, run.agent)


def resume_agent(db: sa.Connection, agent: str) -> list[str]:
    """Start a fresh window, and lift the rate fence from the agent's runs. Gives their ids."""
    held = list(
        db.scalars(
            sa.select(runs_table.c.id).where(runs_table.c.agent == agent, runs_table.c.fence == Fence.RATE)
        )
    )
    for id in held:
        run_rows.clear_fence(db, id, Fence.RATE)
    rate_fence.reset(db, agent)
    return held
