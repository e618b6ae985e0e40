"""Reserves and charges for an ordinary call of a capped run, without holding the run's lock for long.

`run_budget` locks the run's row for several round trips, which would limit a whole fleet to a few calls a
second. It is needed only near the cap, for a step's first call, and for calls that wait for one another.
"""

import functools
from dataclasses import replace

import sqlalchemy as sa

from papayya._ledger.limits import run_budget
from papayya._ledger.limits.run_budget import Bill, Reservation
from papayya._ledger.tables import AnyText, estimates, insert_new, reservations, runs

_RUN, _LABEL = sa.bindparam("run", type_=AnyText), sa.bindparam("step", type_=AnyText)
_CEILING = sa.bindparam("ceiling", type_=sa.BigInteger)
_OWN = reservations.c.id == sa.bindparam("key", type_=sa.Text)


def _estimate(*conditions: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
    return (
        sa.select(sa.func.max(estimates.c.nanos))
        .where(estimates.c.run_id == _RUN, *conditions)
        .scalar_subquery()
    )


_open = reservations.alias("open")
_WORTH = sa.func.coalesce(
    _open.c.ceiling_nanos, _estimate(estimates.c.label == _open.c.label), _estimate(), 0
)
_RESERVED = (
    sa.select(sa.func.coalesce(sa.func.sum(_WORTH), 0)).where(_open.c.run_id == _RUN).scalar_subquery()
)
_FREE = runs.c.cap_nanos - runs.c.spent_nanos - _RESERVED
_ESTIMATE = _estimate(estimates.c.label == _LABEL)
_COST = sa.func.coalesce(_CEILING, _ESTIMATE)
_NEW_ROW = {
    "id": sa.bindparam("key", type_=sa.Text),
    "run_id": runs.c.id,
    "item": sa.bindparam("of_item", type_=AnyText),
    "host_id": sa.bindparam("host", type_=sa.Text),
    "label": _LABEL,
    "stalled": sa.false(),
    "lost": sa.false(),
    "ceiling_nanos": _CEILING,
}
_IF_COVERED = (
    sa.select(*_NEW_ROW.values())
    .where(runs.c.id == _RUN, runs.c.fence.is_(None), ~runs.c.cancelled, ~runs.c.needs_repricing)
    .where(~runs.c.exceeds_ceilings, sa.case((_COST == 0, 1), else_=_COST) <= _FREE)
    .with_for_update(key_share=True, of=runs)
)
_CHECK = sa.select(_FREE, _ESTIMATE, runs.c.inexact_reason).where(runs.c.id == _RUN)
_DELETE = reservations.delete().where(_OWN)
_CHARGE = (
    runs.update()
    .where(runs.c.id == _RUN, sa.exists().where(_OWN))
    .values(spent_nanos=runs.c.spent_nanos + sa.bindparam("nanos", type_=sa.BigInteger))
)
_CHARGE_AND_DELETE = _CHARGE.add_cte(_DELETE.cte())


@functools.cache
def _insert(into: sa.Insert) -> sa.Insert:
    return into.from_select(list(_NEW_ROW), _IF_COVERED)


def reserve(db: sa.Connection, wanted: Reservation) -> Reservation | None:
    """Reserve money if the cap plainly covers the call. With `None`, nothing is held: ask `run_budget`.

    It is safe to repeat, and needs no transaction. The insert takes the run's lock, but may have added up
    the reservations before a rival's was committed. So they are added up again afterwards. Of two rivals
    that the cap cannot both cover, at least one then sees the other, and withdraws.
    """
    values = {"key": wanted.id, "run": wanted.run_id, "step": wanted.label}
    new = values | {"of_item": wanted.item, "host": wanted.host_id, "ceiling": wanted.ceiling_nanos}
    if db.execute(_insert(insert_new(db, reservations)), new).rowcount:
        free, estimate, inexact_reason = db.execute(_CHECK, values).one()
        if free is not None and free >= 0:
            is_noted = estimate is not None and (wanted.unbounded is None or inexact_reason is not None)
            usual = min(estimate, wanted.ceiling_nanos or estimate) if is_noted else None
            return replace(wanted, usual_nanos=usual)
    db.execute(_DELETE, values)
    return None


def close(db: sa.Connection, reservation: Reservation, bill: Bill) -> None:
    """Close a reservation of a locked item. The run stays locked, so make this a transaction's last act."""
    usual = reservation.usual_nanos
    if usual is None or bill.lost or not bill.answered or bill.nanos is None or bill.nanos > usual:
        return run_budget.close_reservation(db, reservation, bill)
    values = {"key": reservation.id, "run": reservation.run_id, "nanos": bill.nanos}
    for statement in (_CHARGE, _DELETE) if db.dialect.name == "sqlite" else (_CHARGE_AND_DELETE,):
        db.execute(statement, values)
    return None
