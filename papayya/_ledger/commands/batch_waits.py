"""Stores an item's request for a provider's batch, and wakes the item once there is news of it."""

from dataclasses import dataclass

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation
from papayya._ledger.commands import decisions
from papayya._ledger.limits import run_budget
from papayya._ledger.ownership import hosts, leases
from papayya._ledger.ownership.leases import Lease, lock_own
from papayya._ledger.provider_tables import batch_bodies, batch_requests, destinations
from papayya._ledger.rows import batch_rows, item_rows, run_rows, wait_rows
from papayya._ledger.rows.batch_rows import Destination, RequestRow
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.tables import insert_new, items, steps
from papayya._statuses import OPEN, ItemStatus, RequestState, WaitState

_MAX_QUEUED = 200
"""While this many of a run's items wait for a worker, no more are woken. Other runs then get a turn too."""


@dataclass(frozen=True)
class Standing:
    """How a request stands. With no field set, it is to be sent live."""

    destination: str | None = None
    """It is set while the request waits."""
    is_new: bool = False
    receipt: str | None = None
    """The encoded entry that has the reply."""
    error: str | None = None


def check(
    db: sa.Connection, lease: Lease, request: RequestRow, body: str, address: str
) -> tuple[ItemRow, Standing]:
    """Store the request if it is new, and return how it stands. It is safe to repeat."""
    row = lock_own(db, lease)
    found = next(iter(batch_rows.requests(db, id=request.id)), None)
    if found is not None and found.state in (RequestState.STORED, RequestState.OUT):
        _open_wait(db, row, request.id)
        return row, Standing(found.destination)
    wait_rows.delete(db, row.id, request.id)
    if found is not None and found.state == RequestState.FAILED:
        return row, Standing(error=found.error)
    receipt = sa.select(steps.c.entry).filter_by(item=row.id, label=batch_rows.RECEIPT_PREFIX + request.id)
    if (entry := db.scalar(receipt.order_by(steps.c.position).limit(1))) is not None:
        return row, Standing(receipt=entry)
    if found is not None:
        db.execute(batch_requests.delete().filter_by(id=request.id))
    run = run_rows.get(db, request.run_id)
    # A child whose own run is paused has to park for that, as it does on its way to a live request.
    is_held = row.parent_id and isinstance(run_budget.read_limits(db, row.run_id).answer, FenceViolation)
    if run is None or not batch_rows.takes_requests(db, run) or is_held:
        return row, Standing()
    place = Destination(run_id=run.id, id=request.destination, address=address)
    db.execute(insert_new(db, destinations), vars(place))
    fields = {name: value for name, value in vars(request).items() if name != "number"}
    db.execute(batch_requests.insert(), {**fields, "stored_at": hosts.now(db)})
    db.execute(batch_bodies.insert(), {"id": request.id, "body": body})
    _open_wait(db, row, request.id)
    return row, Standing(request.destination, is_new=True)


def _open_wait(db: sa.Connection, row: ItemRow, id: str) -> None:
    if (wait := wait_rows.get(db, row.id, id)) is not None and wait.state != WaitState.OPEN:
        wait_rows.delete(db, row.id, id)
    wait_rows.open_wait(db, row, wait_rows.Wait(id=id))


@dataclass(frozen=True)
class News:
    """One page of requests whose waits have been ended."""

    requests: list[RequestRow]
    to_signal: list[ItemRow]
    """The items whose workflows must be told. A run's live caller finds its own items."""
    cancelled: list[tuple[ItemRow, decisions.UnsentDecision]]


def announce(db: sa.Connection, run_id: str, limit: int) -> News:
    """End the waits of the oldest requests that have news. Until `forget`, it returns the same ones."""
    run = run_rows.get(db, run_id)
    queued = item_rows.count(
        db, items.c.run_id == run_id, items.c.status == ItemStatus.QUEUED, item_rows.ADMITTED
    )
    if run is None or queued >= _MAX_QUEUED:
        return News([], [], [])
    page = batch_rows.requests(db, batch_rows.IS_NEWS, run_id=run_id, limit=limit)
    has_caller = run.host_id is not None and hosts.is_alive(db, run.host_id)
    rows = {id: item_rows.lock(db, id) for id in sorted({each.item for each in page})}
    to_signal, cancelled = {}, []
    for request in page:
        if (row := rows[request.item]).status not in OPEN:
            continue
        may_have_reply = (items.c.id == row.id) & batch_rows.MAY_HAVE_REPLY
        if run.cancelled and row.host_id is None and not item_rows.exist(db, may_have_reply):
            rows[row.id], signal = decisions.apply_from_client(
                db, row.id, decisions.Decision("cancel", decisions.RUN_CANCELLED)
            )
            cancelled += [] if isinstance(signal, str) else [(rows[row.id], signal)]
            continue
        if (wait := wait_rows.get(db, row.id, request.id)) and wait.state == WaitState.OPEN:
            wait_rows.end(db, row.id, wait, WaitState.ANSWERED)
            row = rows[row.id] = leases.sync_with_waits(db, row, answered=True)
        if row.host_id is None and (row.submitted or row.parent_id or not has_caller):
            to_signal[row.id] = row
    return News(page, list(to_signal.values()), cancelled)


def forget(db: sa.Connection, announced: list[RequestRow]) -> None:
    """Delete requests whose items have been told. A failure is kept for its item to read, until that ends."""
    for request in announced:
        own = batch_requests.c.number == request.number, batch_requests.c.state == request.state
        if request.state == RequestState.FAILED:
            db.execute(batch_requests.update().where(*own), {"is_announced": True})
        else:
            db.execute(batch_requests.delete().where(*own))


def call_for_key(db: sa.Connection, run_id: str, destination: str) -> ItemRow | None:
    """Wake one item that waits for this destination. Its body then shows its key to the process that runs it.

    Nothing is woken while an item of the run is already looking for a host.
    """
    asking = sa.select(batch_requests.c.item).filter_by(run_id=run_id, destination=destination)
    if item_rows.exist(db, items.c.id.in_(asking) & batch_rows.IS_WOKEN):
        return None
    parked = item_rows.search(db, where=items.c.id.in_(asking), fence=Fence.WAIT, superseded=False, limit=1)
    if not parked or (row := item_rows.lock(db, parked[0].id)).fence != Fence.WAIT:
        return None
    return leases.requeue(db, row, "its batch needs the key that its code has")
