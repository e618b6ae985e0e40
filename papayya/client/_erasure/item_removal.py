"""Stops a subject's items and deletes them, with the runs that have no other items."""

import json
from dataclasses import dataclass

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.commands import decisions
from papayya._ledger.limits import batch_budget
from papayya._ledger.ownership import eviction, hosts
from papayya._ledger.provider_tables import batch_requests, batches
from papayya._ledger.reuse_tables import source_rows
from papayya._ledger.rows import batch_rows, item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.store_tables import erasures, traces
from papayya._ledger.tables import insert_new, items, reservations, runs
from papayya._ledger.wait_tables import notifications
from papayya._statuses import OPEN, RequestState
from papayya.client._erasure import cost_totals
from papayya.client._erasure.cost_totals import ERASED, IS_ERASED
from papayya.client._erasure.survey import among


@dataclass(frozen=True)
class Work:
    """The items to delete, newest first so that a child comes before its parent, and the runs they empty."""

    items: list[ItemRow]
    runs: list[RunRow]


def find(db: sa.Connection, ids: set[str]) -> Work:
    rows = [item_rows.to_row(row) for row in among(db, sa.select(items), items.c.id, ids)]
    sizes = dict.fromkeys((row.run_id for row in rows if row.run_id != row.id), 0)
    for row in rows:
        sizes[row.run_id] = sizes.get(row.run_id, 0) + 1
    emptied = [
        run
        for run in map(run_rows.to_run, among(db, sa.select(runs), runs.c.id, sizes))
        if _size_of(db, run) == sizes[run.id] and (run.parent_id in ids or _is_over(db, run))
    ]
    return Work(sorted(rows, key=lambda row: -row.number), emptied)


def _size_of(db: sa.Connection, run: RunRow) -> int:
    return item_rows.count(db, items.c.run_id == run.id, ~IS_ERASED)


def _is_over(db: sa.Connection, run: RunRow) -> bool:
    """Whether a run can get no further items, and has no files left to delete at a provider."""
    if run.parent_id is not None:
        return item_rows.get(db, run.parent_id) is None
    has_batches = item_rows.exist(db, batches.c.run_id == run.id)
    return (run.exhausted or run.cancelled) and not (has_batches or _is_being_fed(db, run))


def _is_being_fed(db: sa.Connection, run: RunRow) -> bool:
    """Whether something that has the run's elements is still going over them."""
    if run.parent_id is not None:
        return (parent := item_rows.get(db, run.parent_id)) is not None and parent.status in OPEN
    return run.host_id is not None and hosts.is_alive(db, run.host_id)


def end_runs(db: sa.Connection, ids: list[str]) -> None:
    """Keep workers from giving these runs new workflows."""
    submitted = runs.update().where(runs.c.id.in_(ids), runs.c.task_queue.is_not(None))
    db.execute(submitted, {"cancelled": True, "delivered": True})


def stop(db: sa.Connection, ids: list[str], request: str) -> None:
    """Record that these items are to be erased, and cancel the open ones without telling anyone.

    The record lets a repeated erasure find an item after whatever tied it to the subject has been deleted.
    """
    is_moving = items.c.status.in_(OPEN) | items.c.host_id.is_not(None)
    found = dict(db.execute(sa.select(items.c.id, is_moving).where(items.c.id.in_(ids))).all())
    for id in sorted(filter(found.get, found)):
        if row := item_rows.lock_if_exists(db, id):
            row = decisions.cancel(db, row, ERASED, callback_url=None) if row.status in OPEN else row
            eviction.evict(db, row)
    db.execute(notifications.delete().where(notifications.c.subject.in_(ids)))
    if found:
        db.execute(insert_new(db, erasures), [{"item": id, "request": request} for id in found])


def hosted(db: sa.Connection, ids: list[str]) -> set[str]:
    """The items among these that a live host has not released."""
    query = sa.select(items.c.id).where(items.c.host_id.in_(hosts.alive(db)))
    return {id for (id,) in among(db, query, items.c.id, ids)}


def delete(db: sa.Connection, ids: list[str]) -> set[str]:
    """Delete items, and keep their costs. Returns those that were spared, being open or hosted."""
    locked = list(filter(None, (item_rows.lock_if_exists(db, id) for id in sorted(ids))))
    spared = {row.id for row in locked if row.host_id is not None or row.status in OPEN}
    rows = [row for row in locked if row.id not in spared]
    gone = [row.id for row in rows]
    of_children = db.scalars(sa.select(runs.c.id).where(runs.c.parent_id.in_(gone))).all()
    touched = sa.select(runs.c.id).where(runs.c.id.in_({*of_children, *(row.run_id for row in rows)}))
    own_runs = [run_rows.lock(db, id) for id in sorted(db.scalars(touched))]
    _give_up_reservations(db, gone)
    for column in (traces.c.item, source_rows.c.item, notifications.c.subject, items.c.id):
        db.execute(column.table.delete().where(column.in_(gone)))
    for run in own_runs:
        _leave_run(db, run, [row for row in rows if row.run_id == run.id])
    run_ids = {run.id for run in own_runs}
    cost_totals.add_to_agents(db, (row for row in rows if row.run_id not in run_ids))
    return spared


def _give_up_reservations(db: sa.Connection, ids: list[str]) -> None:
    """Keep the money for calls that will now never report a cost counted against their runs' caps."""
    out = batch_rows.requests(db, batch_requests.c.item.in_(ids), state=RequestState.OUT)
    lost = {"item": "", "lost": True}
    db.execute(reservations.update().where(reservations.c.item.in_(ids)), lost)
    for request in out:
        parts = batch_budget.reservation_of(request, request.batch_id or "").parts
        db.execute(reservations.update().where(reservations.c.id.in_([part.id for part in parts])), lost)


def _leave_run(db: sa.Connection, run: RunRow, rows: list[ItemRow]) -> None:
    """Settle a locked run whose items these were."""
    if _is_over(db, run) and not item_rows.exist(db, (items.c.run_id == run.id) & ~IS_ERASED):
        cost_totals.add_to_agents(db, [*rows, *item_rows.search(db, run_id=run.id)])
        for column in (items.c.run_id, notifications.c.subject, runs.c.id):
            db.execute(column.table.delete().where(column == run.id))
        return
    _forget_pauses(db, run)
    if _is_being_fed(db, run):
        for row in rows:
            cost_totals.leave_blank(db, row, run)
        return
    cost_totals.add_to_run(db, run, rows)
    if run.planned is not None:
        run_rows.update(db, run.id, planned=max(run.planned - sum(not row.superseded for row in rows), 0))


def _forget_pauses(db: sa.Connection, run: RunRow) -> None:
    """The reason for a run's pause may quote any of its items, or what a provider said about one."""
    if run.fence == Fence.BATCH:
        run_rows.update(db, run.id, pause_reason=f"{Fence.BATCH}: the reason has been {ERASED}")
    paused = sa.select(notifications.c.id, notifications.c.data).filter_by(subject=run.id, type="run.paused")
    for id, data in db.execute(paused).all():
        blanked = json.dumps({**json.loads(data), "reason": f"the reason has been {ERASED}"})
        db.execute(notifications.update().filter_by(id=id), {"data": blanked})


def forget_creators(db: sa.Connection, ids: list[str]) -> None:
    """Drop, from kept items, the id of the erased item or run that made them."""
    db.execute(items.update().where(items.c.id.in_(ids)), {"parent_run_id": None})
