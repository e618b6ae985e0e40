"""Holds a run within its cap. Money is reserved before each model call, and settled after it.

A reservation is worth the dearest call seen for its step. One whose call may have been billed, but
never reported a cost, is `lost`, and stays charged.
"""

import enum
from dataclasses import dataclass

import sqlalchemy as sa

from papayya.db import hosts, runs
from papayya.db.runs import RunRow
from papayya.db.tables import estimates, insert_new, reservations
from papayya.db.tables import runs as runs_table
from papayya.fences import CAP, RATE, Trip


@dataclass(frozen=True, kw_only=True)
class Reservation:
    id: str
    run_id: str
    item: str
    host_id: str
    label: str


class Answer(enum.Enum):
    GO = enum.auto()
    WAIT = enum.auto()
    REPRICE = enum.auto()
    """The run was resumed, perhaps with prices that its earlier calls lacked."""


@dataclass
class Held:
    """A run's money that is neither spent nor free."""

    open_calls: int = 0
    open_nanos: int = 0
    lost_calls: int = 0
    lost_nanos: int = 0
    guessing: bool = False
    """A call is out whose step has no known cost."""


def answer_without_cap(run: RunRow) -> Answer | Trip | None:
    """The answer to a request for a model call, unless it takes a reservation."""
    if run.cancelled:
        return Answer.WAIT  # The item is about to hear of it.
    if run.trip and run.fence != RATE:
        return run.trip
    return Answer.GO if run.cap_nanos is None else None


def reserve(db: sa.Connection, wanted: Reservation, *, may_wait: bool) -> Answer | Trip:
    run = runs.lock(db, wanted.run_id)
    if answer := answer_without_cap(run):
        return answer
    assert run.cap_nanos is not None
    if run.needs_repricing:
        return Answer.REPRICE
    if db.scalar(sa.select(sa.exists().where(reservations.c.id == wanted.id))):
        return Answer.GO
    held, known = held_by(db, run.id), _estimate(db, run.id, wanted.label)
    cost = _estimate(db, run.id) or 0 if known is None else known
    left = run.cap_nanos - run.spent_nanos - held.lost_nanos
    if max(cost, 1) <= left - held.open_nanos and not (known is None and held.guessing and may_wait):
        db.execute(reservations.insert(), {**vars(wanted), "lost": False})
        return Answer.GO
    if held.open_calls and may_wait:
        return Answer.WAIT
    runs.update(db, run.id, fence=CAP, pause_reason="budget")
    return Trip(CAP, "budget", shared=True)


def _estimate(db: sa.Connection, run_id: str, label: str | None = None) -> int | None:
    """The dearest call of this step, or of any."""
    query = sa.select(sa.func.max(estimates.c.nanos)).where(estimates.c.run_id == run_id)
    nanos = db.scalar(query if label is None else query.where(estimates.c.label == label))
    return None if nanos is None else int(nanos)


def held_by(db: sa.Connection, run_id: str) -> Held:
    same_step = (estimates.c.run_id == reservations.c.run_id) & (estimates.c.label == reservations.c.label)
    groups = reservations.c.lost, reservations.c.host_id, estimates.c.nanos
    query = sa.select(*groups, sa.func.count()).select_from(reservations.outerjoin(estimates, same_step))
    held = Held()
    found = db.execute(query.where(reservations.c.run_id == run_id).group_by(*groups)).all()
    alive = hosts.alive(db) if found else []
    for lost, host_id, nanos, count in found:
        worth = count * (_estimate(db, run_id) or 0 if nanos is None else nanos)
        if lost or host_id not in alive:
            held.lost_calls, held.lost_nanos = held.lost_calls + count, held.lost_nanos + worth
        else:
            held.open_calls, held.open_nanos = held.open_calls + count, held.open_nanos + worth
            held.guessing = held.guessing or nanos is None
    return held


def charge(db: sa.Connection, run_id: str, label: str, nanos: int) -> None:
    """Count a recorded call against its run's cap, if it has one."""
    capped = runs_table.update().where(runs_table.c.id == run_id, runs_table.c.cap_nanos.is_not(None))
    if db.execute(capped.values(spent_nanos=runs_table.c.spent_nanos + nanos)).rowcount:
        step = {"run_id": run_id, "label": label}
        if not db.execute(insert_new(db, estimates), {**step, "nanos": nanos}).rowcount:
            cheaper = estimates.update().filter_by(**step).where(estimates.c.nanos < nanos)
            db.execute(cheaper, {"nanos": nanos})


def close(db: sa.Connection, id: str, *, lost: bool) -> None:
    statement = reservations.update().values(lost=True) if lost else reservations.delete()
    db.execute(statement.where(reservations.c.id == id))


def abandon(db: sa.Connection, item: str) -> None:
    """The item's drive is over, so any call that it still had out is lost."""
    db.execute(reservations.update().where(reservations.c.item == item), {"lost": True})
