"""Reserves money against runs' caps for all the requests of a batch at once.

Such a reservation belongs to its stored request, so it stays open while no process is up.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.limits import run_budget
from papayya._ledger.limits.run_budget import Reservation
from papayya._ledger.rows import run_rows
from papayya._ledger.rows.batch_rows import RequestRow
from papayya._ledger.tables import reservations

_GROWTH = 10
"""A batch of requests that have no upper bound may be this many times as large as all that was answered."""


def reservation_of(request: RequestRow, batch_id: str) -> Reservation:
    terms = json.loads(request.terms)
    run_id, *outer_runs = terms["runs"]
    return Reservation(
        id=f"{batch_id}/{request.number}",
        run_id=run_id,
        item="",
        host_id=run_budget.NO_HOST,
        label=terms["budget_label"],
        ceiling_nanos=terms["ceiling_nanos"],
        unbounded=terms["unbounded"],
        is_held=False,
        outer_runs=tuple(outer_runs),
    )


@dataclass
class _Cap:
    run: run_rows.RunRow
    free: int
    may_free_up: bool
    estimates: dict[str, int]


def reserve(
    db: sa.Connection, batch_id: str, wanted: Sequence[RequestRow], answered: int
) -> tuple[list[RequestRow], list[RequestRow]]:
    """Reserve for as many requests as the caps cover. A run whose cap can never cover its next is paused.

    Returns the requests that are covered, and those of children whose own runs are paused.
    """
    parts = [reservation_of(request, batch_id).parts for request in wanted]
    depths = {part.run_id: len(each) - n for each in parts for n, part in enumerate(each)}
    locked = [run_rows.lock(db, id) for id in sorted(depths, key=lambda id: (-depths[id], id))]
    paused = {run.id for run in locked if run.parent_id and run.fence and run.fence != Fence.RATE}
    caps = {run.id: _cap_of(db, run) for run in locked if run.cap_nanos is not None}
    covered, held, rows, full = list[RequestRow](), [], [], set[str]()
    for request, own in zip(wanted, parts, strict=True):
        capped = [(part, caps[part.run_id]) for part in own if part.run_id in caps]
        is_trusted = len(covered) < _GROWTH * answered
        costs = [_cost(part, cap, request, is_trusted=is_trusted) for part, cap in capped]
        for (part, cap), cost in zip(capped, costs, strict=True):
            if cost > cap.free and part.run_id not in full:
                full.add(part.run_id)
                if not cap.may_free_up:
                    run_rows.update(
                        db, part.run_id, fence=Fence.CAP, pause_reason="budget", refused_nanos=cost
                    )
                    paused |= {part.run_id} if cap.run.parent_id else set()
        if paused.intersection(part.run_id for part in own):
            held.append(request)
        elif not full.intersection(part.run_id for part in own):
            covered.append(request)
            for (part, cap), cost in zip(capped, costs, strict=True):
                cap.free, cap.may_free_up = cap.free - cost, True
                row = {name: value for name, value in vars(part).items() if name in reservations.c}
                rows.append(row | {"ceiling_nanos": cost, "stalled": False, "lost": False})
    if rows:
        db.execute(reservations.insert(), rows)
    return covered, held


def _cap_of(db: sa.Connection, run: run_rows.RunRow) -> _Cap:
    reserved = run_budget.reserved_money(db, run.id)
    free = run_budget.free_nanos(run, reserved)
    return _Cap(run, free, reserved.may_free_up, run_budget.estimates_of(db, run.id))


def _cost(part: Reservation, cap: _Cap, request: RequestRow, *, is_trusted: bool) -> int:
    """What to set aside. A request with no upper bound is taken at its worst until enough have been seen."""
    estimate = cap.estimates.get(part.label)
    if part.ceiling_nanos is not None:
        return max(part.ceiling_nanos, estimate or 0) if cap.run.exceeds_ceilings else part.ceiling_nanos
    if estimate is not None and is_trusted:
        return max(estimate, 1)
    worst = max(json.loads(request.terms)["worst_nanos"] or cap.free, estimate or 0, 1)
    # With nothing else in flight, one such request may take all that is left, as a live one does.
    return worst if cap.may_free_up else min(worst, max(cap.free, estimate or 0, 1))
