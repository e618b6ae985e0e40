"""Keeps a run within its spending cap. Money is reserved before each model call, and charged after it.

A reservation is worth its call's ceiling if it has one, and otherwise the most expensive call seen for
its step. If the call may have been billed but never reported a cost, the reservation is *lost*, and it
counts against the cap for good.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation, unpriced_reason
from papayya._ledger.limits import parent_limits
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.tables import estimates, insert_new, reservations, runs

NO_HOST = ""
"""The `host_id` of a reservation that belongs to a request in a provider's batch."""

_MAX_UNCOUNTED = 3
"""How many calls may be lost, while no call's cost is known, before the run pauses."""
_OPEN_OF_ITEM = (reservations.c.item == sa.bindparam("key")) & ~reservations.c.lost
_HAS_OPEN = sa.select(sa.exists().where(_OPEN_OF_ITEM))


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """A request to set money aside for one model call."""

    id: str
    run_id: str
    item: str
    host_id: str
    label: str
    ceiling_nanos: int | None = None
    """The most that the call can cost, if that is known in advance."""
    unbounded: str | None = None
    """Why it has no ceiling, in words that follow "the request"."""
    beside: str | None = None
    """The id of the estimate that the step reserved at its start. It does not count against this request."""
    takes_over: bool = False
    """This reservation replaces that estimate, because both stand for the same call."""
    is_held: bool = True
    """If false, the call was made without money being set aside, so closing only charges for it."""
    outer_runs: tuple[str, ...] = ()
    """For a child item, the runs of its ancestors, nearest first. The call counts against their caps too."""
    usual_nanos: int | None = None
    """If it is set, a call that costs no more changes nothing about its run but the total spent."""

    @property
    def parts(self) -> list["Reservation"]:
        """The reservation in each of its runs."""
        return [self, *(self._in(run_id) for run_id in self.outer_runs)]

    def _in(self, run_id: str) -> "Reservation":
        beside = self.beside and _part_id(self.beside, run_id)
        return replace(self, id=_part_id(self.id, run_id), run_id=run_id, beside=beside, outer_runs=())


def _part_id(id: str, run_id: str) -> str:
    return f"{id}@{run_id!a}"


@dataclass(frozen=True, kw_only=True)
class Bill:
    """How a model call ended."""

    lost: bool = False
    """The call may have been billed, but it reported no cost."""
    answered: bool = False
    nanos: int | None = None
    """The cost of an answered call, or `None` if it could not be priced."""
    model: str | None = None
    """The model that an unpriced call named, if any."""


UNMADE, LOST = Bill(), Bill(lost=True)


class BudgetAnswer(enum.Enum):
    """The answer to a request for a model call, unless that is a `FenceViolation`."""

    GO = enum.auto()
    WAIT = enum.auto()
    """Ask again later. A call that is in flight may free some money, or show what the step costs."""
    CANCEL = enum.auto()
    """The run was cancelled."""
    REPRICE = enum.auto()
    """Price the run's unpriced steps, and ask again. It was resumed, perhaps with prices that it lacked."""


@dataclass
class ReservedMoney:
    """The part of a run's cap that is neither spent nor free."""

    open_calls: int = 0
    open_nanos: int = 0
    lost_calls: int = 0
    lost_nanos: int = 0
    may_free_up: bool = False
    """A call is in flight that can end without waiting for another call."""
    has_unestimated_call: bool = False
    """Such a call belongs to a step whose cost is not yet known."""


@dataclass(frozen=True)
class RunLimits:
    """What the runs that an item's calls count against say to its next call."""

    answer: BudgetAnswer | FenceViolation | None
    """It is `None` if the call needs `reserve`."""
    is_capped: bool = False
    outer_runs: tuple[str, ...] = ()


def read_limits(db: sa.Connection, run_id: str) -> RunLimits:
    """Answer a request for a model call as far as that can be done without reserving anything."""
    chain = [run for run, _ in parent_limits.lineage(db, run_id)]
    is_capped, answer = any(run.cap_nanos is not None for run in chain), _refusal(db, chain)
    outer_runs = tuple(run.id for run in chain[1:])
    return RunLimits(answer or (None if is_capped else BudgetAnswer.GO), is_capped, outer_runs)


def _refusal(db: sa.Connection, chain: Sequence[run_rows.RunRow]) -> BudgetAnswer | FenceViolation | None:
    """Why no call may be made. `chain` has the item's run, and then the runs of its ancestors."""
    if any(run.cancelled for run in chain):
        return BudgetAnswer.CANCEL
    if not chain or chain[0].parent_id is None:
        return next((run.violation for run in chain if run.fence != Fence.RATE), None)
    violation = parent_limits.obstacle(db, chain[0].id, starting=False)
    return violation and parent_limits.held(violation)


def reserve(db: sa.Connection, wanted: Reservation, stalled: Sequence[str]) -> BudgetAnswer | FenceViolation:
    """Reserve money for one model call. If a cap can never cover it, pause that run. It is safe to repeat.

    `stalled` has the ids of reservations whose calls cannot end until this call does. From now on no
    request waits for those, because that would deadlock.
    """
    chain = [run_rows.lock(db, part.run_id) for part in wanted.parts]
    if answer := _refusal(db, chain):
        return answer
    capped = [(part, run) for part, run in zip(wanted.parts, chain, strict=True) if run.cap_nanos is not None]
    if any(run.needs_repricing for _, run in capped):
        return BudgetAnswer.REPRICE
    if not capped or item_rows.exist(db, reservations.c.id == capped[0][0].id):
        return BudgetAnswer.GO
    if (ancestors := [run.parent_id for run in chain if run.parent_id]) or stalled:
        ids = [*stalled, *(_part_id(id, run_id) for id in stalled for run_id in wanted.outer_runs)]
        # An ancestor's estimate for a step may enclose the call of `map` that waits for this item.
        enclosing = reservations.c.item.in_(ancestors) & reservations.c.ceiling_nanos.is_(None)
        marked = reservations.update().where(reservations.c.id.in_(ids) | enclosing, ~reservations.c.stalled)
        db.execute(marked, {"stalled": True})
    rows = []
    for part, run in capped:
        if not isinstance(found := _row_for(db, part, run), dict):
            return parent_limits.held(found) if ancestors and isinstance(found, FenceViolation) else found
        rows.append(found)
    db.execute(reservations.insert(), rows)
    if beside := [part.beside for part, _ in capped if part.beside]:
        change = reservations.delete() if wanted.takes_over else reservations.update().values(stalled=False)
        db.execute(change.where(reservations.c.id.in_(beside)))
    return BudgetAnswer.GO


def _row_for(
    db: sa.Connection, wanted: Reservation, run: run_rows.RunRow
) -> dict[str, object] | BudgetAnswer | FenceViolation:
    """Return the reservation's row if the run's cap covers it. Otherwise return the answer to give."""
    reserved, known = reserved_money(db, run.id, without=wanted.beside), wanted.ceiling_nanos
    if known is None:
        known = _estimate(db, run.id, wanted.label)
    elif run.exceeds_ceilings:
        known = max(known, _estimate(db, run.id, wanted.label) or 0)
    cost = _estimate(db, run.id) or 0 if known is None else known
    # Calls of unknown cost are made one at a time, so that the first gives an estimate for the rest.
    if max(cost, 1) <= free_nanos(run, reserved) and not (known is None and reserved.has_unestimated_call):
        row = {name: value for name, value in vars(wanted).items() if name in reservations.c}
        return row | {"ceiling_nanos": wanted.ceiling_nanos and known, "stalled": False, "lost": False}
    if reserved.may_free_up:
        return BudgetAnswer.WAIT
    run_rows.update(db, run.id, fence=Fence.CAP, pause_reason="budget", refused_nanos=cost)
    return FenceViolation(Fence.CAP, "budget", shared=True)


def is_used_up(db: sa.Connection, run: run_rows.RunRow) -> bool:
    """Whether the cap cannot cover another call as expensive as the run's most expensive so far."""
    return free_nanos(run, reserved_money(db, run.id)) < (_estimate(db, run.id) or 1)


def free_nanos(run: run_rows.RunRow, reserved: ReservedMoney) -> int:
    return (run.cap_nanos or 0) - run.spent_nanos - reserved.lost_nanos - reserved.open_nanos


def _estimate(db: sa.Connection, run_id: str, label: str | None = None) -> int | None:
    """Return the cost of the most expensive call of this step so far, or of any step without a `label`."""
    query = sa.select(sa.func.max(estimates.c.nanos)).where(estimates.c.run_id == run_id)
    nanos = db.scalar(query if label is None else query.where(estimates.c.label == label))
    return None if nanos is None else int(nanos)


def estimates_of(db: sa.Connection, run_id: str) -> dict[str, int]:
    """Return the cost of the most expensive call of each step so far."""
    return dict(db.execute(sa.select(estimates.c.label, estimates.c.nanos).filter_by(run_id=run_id)).all())


def reserved_money(db: sa.Connection, run_id: str, *, without: str | None = None) -> ReservedMoney:
    """Add up the run's reservations. Those of a dead host count as lost."""
    same_step = (estimates.c.run_id == reservations.c.run_id) & (estimates.c.label == reservations.c.label)
    each = sa.func.coalesce(reservations.c.ceiling_nanos, estimates.c.nanos)
    groups = reservations.c.lost, reservations.c.stalled, reservations.c.host_id, each
    query = sa.select(*groups, sa.func.count()).select_from(reservations.outerjoin(estimates, same_step))
    query = query if without is None else query.where(reservations.c.id != without)
    total = ReservedMoney()
    found = db.execute(query.where(reservations.c.run_id == run_id).group_by(*groups)).all()
    alive = [NO_HOST, *hosts.alive(db)] if found else []
    for lost, stalled, host_id, nanos, count in found:
        worth = count * (_estimate(db, run_id) or 0 if nanos is None else nanos)
        if lost or host_id not in alive:
            total.lost_calls, total.lost_nanos = total.lost_calls + count, total.lost_nanos + worth
        else:
            total.open_calls, total.open_nanos = total.open_calls + count, total.open_nanos + worth
            total.may_free_up |= not stalled
            total.has_unestimated_call |= nanos is None and not stalled
    return total


def charge(db: sa.Connection, run_id: str, label: str, nanos: int) -> None:
    """Count a call against its run's cap, if the run has one, and update the estimate for its step."""
    capped = runs.update().where(runs.c.id == run_id, runs.c.cap_nanos.is_not(None))
    if db.execute(capped.values(spent_nanos=runs.c.spent_nanos + nanos)).rowcount:
        step = {"run_id": run_id, "label": label}
        if not db.execute(insert_new(db, estimates), {**step, "nanos": nanos}).rowcount:
            cheaper = estimates.update().filter_by(**step).where(estimates.c.nanos < nanos)
            db.execute(cheaper, {"nanos": nanos})


def close_reservation(db: sa.Connection, reservation: Reservation, bill: Bill) -> None:
    """Replace a reservation with what its call cost. It is safe to repeat.

    The run pauses if the call has no price, or if too many calls are lost before any reports a cost.
    """
    for part in reservation.parts:
        if (run := run_rows.lock(db, part.run_id)).cap_nanos is not None:
            _close_part(db, run, part, bill)


def _close_part(db: sa.Connection, run: run_rows.RunRow, reservation: Reservation, bill: Bill) -> None:
    run_id, label, own = run.id, reservation.label, reservations.c.id == reservation.id
    if bill.lost:
        db.execute(reservations.update().where(own), {"lost": True})
        has_no_worth = reservation.ceiling_nanos is None and _estimate(db, run_id) is None
        if has_no_worth and (count := reserved_money(db, run_id).lost_calls) >= _MAX_UNCOUNTED:
            reason = (
                f"unpriced: {count} calls such as {label!r} may have been billed, but none has "
                "reported a cost, so the budget cannot count them; fix what makes them fail, then resume"
            )
            run_rows.pause(db, run_id, Fence.UNPRICED, reason)
    elif (db.execute(reservations.delete().where(own)).rowcount or not reservation.is_held) and bill.answered:
        if bill.nanos is None:
            run_rows.pause(db, run_id, Fence.UNPRICED, unpriced_reason(label, bill.model))
        else:
            charge(db, run_id, label, bill.nanos)
            _note_if_inexact(db, run, reservation, bill.nanos)


def _note_if_inexact(db: sa.Connection, run: run_rows.RunRow, reservation: Reservation, nanos: int) -> None:
    if nanos > (reservation.ceiling_nanos or nanos) and not run.exceeds_ceilings:
        why = inexact_reason(reservation.label, "was billed for more than its reply limit allows")
        run_rows.update(db, run.id, exceeds_ceilings=True, inexact_reason=why)
    elif reservation.unbounded and run.inexact_reason is None:
        run_rows.update(db, run.id, inexact_reason=inexact_reason(reservation.label, reservation.unbounded))


def inexact_reason(label: str, unbounded: str) -> str:
    """Explain why a run may exceed its cap."""
    return f"The last calls may overshoot the cap, because a request of step {label!r} {unbounded}."


def mark_open_calls_lost(db: sa.Connection, row: item_rows.ItemRow) -> None:
    """Mark the item's open reservations as lost, because the attempt that made them is over."""
    if db.scalar(_HAS_OPEN, {"key": row.id}):
        run_rows.lock(db, row.run_id)
        db.execute(reservations.update().where(_OPEN_OF_ITEM), {"key": row.id, "lost": True})
