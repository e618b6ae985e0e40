"""Holds a run within its cap. Money is reserved before each model call, and settled after it.

A reservation is worth its call's ceiling if it has one, else the dearest call seen for its step. One
whose call may have been billed, but never reported a cost, is `lost`, and stays charged.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation, unpriced_reason
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import estimates, insert_new, reservations
from papayya._ledger.tables import runs as runs_table

_MAX_UNCOUNTED = 3


@dataclass(frozen=True, kw_only=True)
class Reservation:
    id: str
    run_id: str
    item: str
    host_id: str
    label: str
    ceiling_nanos: int | None = None


@dataclass(frozen=True, kw_only=True)
class Bill:
    """How a model call ended."""

    lost: bool = False
    answered: bool = False
    nanos: int | None = None
    model: str | None = None
    """Of one that was answered but has no price, if it named one."""


UNMADE, LOST = Bill(), Bill(lost=True)


class BudgetAnswer(enum.Enum):
    GO = enum.auto()
    WAIT = enum.auto()
    CANCEL = enum.auto()
    REPRICE = enum.auto()
    """The run was resumed, perhaps with prices that its earlier calls lacked."""


@dataclass
class ReservedMoney:
    """A run's money that is neither spent nor free."""

    open_calls: int = 0
    open_nanos: int = 0
    lost_calls: int = 0
    lost_nanos: int = 0
    may_free_up: bool = False
    """A call is out that is worth waiting for."""
    has_unestimated_call: bool = False
    """The same, of a step whose cost is not yet known."""


def answer_without_cap(run: RunRow) -> BudgetAnswer | FenceViolation | None:
    """The answer to a request for a model call, unless it takes a reservation."""
    if run.cancelled:
        return BudgetAnswer.CANCEL
    if run.violation and run.fence != Fence.RATE:
        return run.violation
    return BudgetAnswer.GO if run.cap_nanos is None else None


def reserve(db: sa.Connection, wanted: Reservation, stalled: Sequence[str]) -> BudgetAnswer | FenceViolation:
    """`stalled` cannot settle until this call is answered, so from now on nobody waits for them."""
    run = run_rows.lock(db, wanted.run_id)
    if answer := answer_without_cap(run):
        return answer
    assert run.cap_nanos is not None
    if run.needs_repricing:
        return BudgetAnswer.REPRICE
    if db.scalar(sa.select(sa.exists().where(reservations.c.id == wanted.id))):
        return BudgetAnswer.GO
    if stalled:
        marked = reservations.update().where(reservations.c.id.in_(stalled), ~reservations.c.stalled)
        db.execute(marked, {"stalled": True})
    held, known = reserved_money(db, run.id), wanted.ceiling_nanos
    if known is None:
        known = _estimate(db, run.id, wanted.label)
    cost = _estimate(db, run.id) or 0 if known is None else known
    left = run.cap_nanos - run.spent_nanos - held.lost_nanos - held.open_nanos
    if max(cost, 1) <= left and not (known is None and held.has_unestimated_call):
        db.execute(reservations.insert(), {**vars(wanted), "stalled": False, "lost": False})
        return BudgetAnswer.GO
    if held.may_free_up:
        return BudgetAnswer.WAIT
    run_rows.update(db, run.id, fence=Fence.CAP, pause_reason="budget")
    return FenceViolation(Fence.CAP, "budget", shared=True)


def is_used_up(db: sa.Connection, run: RunRow) -> bool:
    """Whether the cap cannot cover another of the run's dearest calls."""
    held = reserved_money(db, run.id)
    left = (run.cap_nanos or 0) - run.spent_nanos - held.lost_nanos - held.open_nanos
    return left < (_estimate(db, run.id) or 1)


def _estimate(db: sa.Connection, run_id: str, label: str | None = None) -> int | None:
    """The dearest call of this step, or of any."""
    query = sa.select(sa.func.max(estimates.c.nanos)).where(estimates.c.run_id == run_id)
    nanos = db.scalar(query if label is None else query.where(estimates.c.label == label))
    return None if nanos is None else int(nanos)


def reserved_money(db: sa.Connection, run_id: str) -> ReservedMoney:
    same_step = (estimates.c.run_id == reservations.c.run_id) & (estimates.c.label == reservations.c.label)
    each = sa.func.coalesce(reservations.c.ceiling_nanos, estimates.c.nanos)
    groups = reservations.c.lost, reservations.c.stalled, reservations.c.host_id, each
    query = sa.select(*groups, sa.func.count()).select_from(reservations.outerjoin(estimates, same_step))
    held = ReservedMoney()
    found = db.execute(query.where(reservations.c.run_id == run_id).group_by(*groups)).all()
    alive = hosts.alive(db) if found else []
    for lost, stalled, host_id, nanos, count in found:
        worth = count * (_estimate(db, run_id) or 0 if nanos is None else nanos)
        if lost or host_id not in alive:
            held.lost_calls, held.lost_nanos = held.lost_calls + count, held.lost_nanos + worth
        else:
            held.open_calls, held.open_nanos = held.open_calls + count, held.open_nanos + worth
            held.may_free_up = held.may_free_up or not stalled
            held.has_unestimated_call = held.has_unestimated_call or (nanos is None and not stalled)
    return held


def charge(db: sa.Connection, run_id: str, label: str, nanos: int) -> None:
    """Count a call against its run's cap, if it has one."""
    capped = runs_table.update().where(runs_table.c.id == run_id, runs_table.c.cap_nanos.is_not(None))
    if db.execute(capped.values(spent_nanos=runs_table.c.spent_nanos + nanos)).rowcount:
        step = {"run_id": run_id, "label": label}
        if not db.execute(insert_new(db, estimates), {**step, "nanos": nanos}).rowcount:
            cheaper = estimates.update().filter_by(**step).where(estimates.c.nanos < nanos)
            db.execute(cheaper, {"nanos": nanos})


def close_reservation(db: sa.Connection, reservation: Reservation, bill: Bill) -> None:
    """It is safe to repeat."""
    run_id, label, own = reservation.run_id, reservation.label, reservations.c.id == reservation.id
    run_rows.lock(db, run_id)
    if bill.lost:
        db.execute(reservations.update().where(own), {"lost": True})
        blind = reservation.ceiling_nanos is None and _estimate(db, run_id) is None
        if blind and (count := reserved_money(db, run_id).lost_calls) >= _MAX_UNCOUNTED:
            reason = (
                f"unpriced: {count} calls such as {label!r} may have been billed, but none has "
                "reported a cost, so the budget cannot count them; fix what makes them fail, then resume"
            )
            run_rows.pause(db, run_id, Fence.UNPRICED, reason)
    elif db.execute(reservations.delete().where(own)).rowcount and bill.answered:
        if bill.nanos is None:
            run_rows.pause(db, run_id, Fence.UNPRICED, unpriced_reason(label, bill.model))
        else:
            charge(db, run_id, label, bill.nanos)


def mark_open_calls_lost(db: sa.Connection, row: ItemRow) -> None:
    """The item's drive is over, so any call that it still had out is lost."""
    out = (reservations.c.item == row.id) & ~reservations.c.lost
    if db.scalar(sa.select(sa.exists().where(out))):
        run_rows.lock(db, row.run_id)
        db.execute(reservations.update().where(out), {"lost": True})
