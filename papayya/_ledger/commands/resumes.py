"""Lifts what holds a run or an agent."""

import sqlalchemy as sa

from papayya._fences import CAP, NANOS, RATE
from papayya._ledger.limits import rate_fence, run_budget
from papayya._ledger.rows import run_rows
from papayya._ledger.rows.item_rows import OPEN
from papayya._ledger.tables import items
from papayya._ledger.tables import runs as runs_table
from papayya.errors import PapayyaAPIError


def resume_run(db: sa.Connection, id: str, cap_nanos: int | None) -> None:
    """Lift the run's pause, with a new cap if one is given. Its items are resumed one by one."""
    run = run_rows.lock(db, id)
    if run.cancelled:
        raise PapayyaAPIError(
            409,
            f"Cannot resume run {id!r}: it was cancelled. "
            "To run what it left, replay it with the outcome 'cancelled'.",
        )
    if (
        run.fence == CAP
        and run.cap_nanos is not None
        and (cap_nanos or 0) <= run.cap_nanos
        and run_budget.is_used_up(db, run)
    ):
        raise PapayyaAPIError(
            409,
            f"Run {id!r} has reached its cap of ${run.cap_nanos / NANOS:g}. "
            "Resume it with a higher one: budget_usd=, or --budget.",
        )
    paused = sa.exists().where(items.c.run_id == id, items.c.status == "paused")
    unfinished = sa.exists().where(items.c.run_id == id, items.c.status.in_(OPEN))
    new_cap = cap_nanos is not None and (not run.exhausted or db.scalar(sa.select(unfinished)))
    if not (run.fence or new_cap or db.scalar(sa.select(paused))):
        raise PapayyaAPIError(409, f"Nothing in run {id!r} is paused, so there is nothing to resume.")
    if cap_nanos is not None:
        run_rows.set_cap(db, run, cap_nanos)
    if run.fence:
        run_rows.clear_fence(db, id, run.fence)
    rate_fence.reset(db, run.agent)


def resume_agent(db: sa.Connection, agent: str) -> list[str]:
    """Start a fresh window, and lift the rate fence from the agent's runs. Gives their ids."""
    held = list(
        db.scalars(sa.select(runs_table.c.id).where(runs_table.c.agent == agent, runs_table.c.fence == RATE))
    )
    for id in held:
        run_rows.clear_fence(db, id, RATE)
    rate_fence.reset(db, agent)
    return held
