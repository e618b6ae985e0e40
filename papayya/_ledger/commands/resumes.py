"""Clears the fence that has paused a run or an agent. The caller then resumes the items one by one."""

import sqlalchemy as sa

from papayya._fences import NANOS, Fence
from papayya._ledger.limits import rate_fence, run_budget
from papayya._ledger.rows import item_rows, notification_rows, run_rows
from papayya._ledger.tables import items, runs
from papayya._statuses import OPEN, ItemStatus
from papayya.errors import CapReached, WrongState


def resume_run(db: sa.Connection, id: str, cap_nanos: int | None, *, goes_live: bool = False) -> None:
    """Clear the run's fence, and set a new cap if one is given. With `goes_live`, it forms no more batches.

    Raises `CapReached` if the run needs a higher cap, and `WrongState` if there is nothing to resume.
    """
    run = run_rows.lock(db, id)
    if run.cancelled:
        remedy = "To run what it left, replay it with the outcome 'cancelled'."
        raise WrongState(f"Cannot resume run {id!r}: it was cancelled. {remedy}")
    cap = run.cap_nanos
    if run.fence == Fence.CAP and cap and (cap_nanos or 0) <= cap and run_budget.is_used_up(db, run):
        raise CapReached(id, cap / NANOS)
    own = items.c.run_id == id
    paused, unfinished = own & (items.c.status == ItemStatus.PAUSED), own & items.c.status.in_(OPEN)
    cap_matters = cap_nanos is not None and (not run.exhausted or item_rows.exist(db, unfinished))
    if goes_live:
        run_rows.set_batching(db, run, batch=False, seconds=run.batch_seconds)
    if not (run.fence or cap_matters or (goes_live and run.batch) or item_rows.exist(db, paused)):
        raise WrongState(f"Nothing in run {id!r} is paused, so there is nothing to resume.")
    if cap_nanos is not None:
        run_rows.set_cap(db, run, cap_nanos)
    if run.fence:
        run_rows.clear_fence(db, id, run.fence)
    rate_fence.reset(db, run.agent)
    notification_rows.forget_run(db, id)


def resume_agent(db: sa.Connection, agent: str) -> list[str]:
    """Reset the agent's rate fence, and return the ids of the runs that it had paused."""
    paused = list(db.scalars(sa.select(runs.c.id).filter_by(agent=agent, fence=Fence.RATE)))
    for id in paused:
        run_rows.clear_fence(db, id, Fence.RATE)
        notification_rows.forget_run(db, id)
    rate_fence.reset(db, agent)
    return paused
