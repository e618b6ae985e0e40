"""Holds child items to the budgets of their ancestors, and to the fences of those ancestors' runs."""

from collections.abc import Iterator

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation
from papayya._ledger.rows import item_rows, map_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow


def lineage(db: sa.Connection, run_id: str) -> Iterator[tuple[RunRow, ItemRow | None]]:
    """Yield a run with its parent item, then that item's run with its parent, and so on."""
    run = run_rows.get(db, run_id)
    while run is not None:
        parent = item_rows.get(db, run.parent_id) if run.parent_id else None
        yield run, parent
        run = run_rows.get(db, parent.run_id) if parent and parent.run_id != parent.id else None


def obstacle(db: sa.Connection, run_id: str, *, starting: bool) -> FenceViolation | None:
    """Return what stops the children of this run, as the violation that their parent pauses with.

    The rate fence stops only children that are `starting`.
    """
    for depth, (run, parent) in enumerate(lineage(db, run_id)):
        if (violation := run.violation) and (run.fence != Fence.RATE or (starting and depth == 0)):
            if depth == 0:
                return FenceViolation(violation.fence, violation.reason)
            return held(violation) if depth > 1 or parent else violation
        call = map_rows.get(db, run.id) if parent else None
        if parent and call and call.limit_nanos is not None and parent.cost_nanos >= call.limit_nanos:
            spent = FenceViolation(Fence.BUDGET, "budget")
            return held(spent) if depth else spent
    return None


def pause_if_budgeted(db: sa.Connection, run_id: str, reason: str) -> None:
    """Pause the nearest run of children whose parent has a budget, because a call's cost is unknown."""
    for run, parent in lineage(db, run_id):
        if parent and (call := map_rows.get(db, run.id)) and call.limit_nanos is not None:
            return run_rows.pause(db, run.id, Fence.UNPRICED, reason)
    return None


def held(violation: FenceViolation) -> FenceViolation:
    """The violation with which a child pauses for a limit that is not its own."""
    if violation.fence == Fence.PARENT:
        return violation
    return FenceViolation(Fence.PARENT, f"held with its parent: {violation.reason}", shared=True)
