"""Reads and writes providers' batches, the requests that are meant for them, and their destinations."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from papayya._ledger.limits import parent_limits
from papayya._ledger.ownership import hosts
from papayya._ledger.provider_tables import batch_bodies, batch_requests, batches, destinations
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import items, runs, steps
from papayya._ledger.wait_tables import waits
from papayya._statuses import OPEN, BatchState, ItemStatus, RequestState, WaitState

RECEIPT_PREFIX = "papayya.receipts/batch-"
"""A reply's receipt has this label, followed by the id of its request."""


@dataclass(frozen=True, kw_only=True)
class RequestRow:
    """A model request without its body. Its id is also that of its item's wait."""

    number: int = 0
    id: str
    run_id: str
    """The run that asked for batches. For a child item, that is an ancestor's run."""
    item: str
    destination: str
    state: RequestState = RequestState.STORED
    is_announced: bool = False
    """Its item has been woken to learn of its failure."""
    batch_id: str | None = None
    size: int
    inputs: int = 0
    """How many texts it embeds."""
    retries_left: int
    terms: str
    """JSON with what is needed to reserve, price and record it. See `Terms`."""
    error: str | None = None
    """The status and the body of its failure, as JSON."""
    stored_at: float = 0


@dataclass(frozen=True, kw_only=True)
class Batch:
    id: str
    run_id: str
    destination: str
    state: BatchState
    size: int
    finished: int = 0
    provider_id: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    changed_at: float
    """When its state last changed."""


@dataclass(frozen=True, kw_only=True)
class Destination:
    """A batch address, with what a run has learned about how much it takes."""

    run_id: str
    id: str
    address: str
    max_requests: int | None = None
    max_out: int | None = None
    """The most batches that fit in the provider's queue at once."""
    refusals: int = 0
    """How many batches in a row it has turned down."""
    not_before: float = 0
    answered: int = 0


_HAS_OPEN_WAIT = sa.exists().where(
    waits.c.item == batch_requests.c.item, waits.c.id == batch_requests.c.id, waits.c.state == WaitState.OPEN
)
_OF_ITEM = items.c.id == batch_requests.c.item
IS_WANTED = _HAS_OPEN_WAIT & sa.exists().where(_OF_ITEM, items.c.status.in_(OPEN))
"""Selects the requests that their items still wait for."""
IS_SENDABLE = (batch_requests.c.state == RequestState.STORED) & sa.exists().where(
    _OF_ITEM, items.c.status != ItemStatus.QUARANTINE, ~items.c.superseded
)
IS_NEWS = ~batch_requests.c.is_announced & batch_requests.c.state.in_(
    (RequestState.ANSWERED, RequestState.FAILED, RequestState.RETURNED)
)
"""Selects the requests whose items are to be woken."""

HAS_REQUEST = sa.exists().where(_OF_ITEM)
"""Selects the items that have a request stored or out."""
_IS_PAID_FOR = batch_requests.c.state.in_((RequestState.OUT, RequestState.ANSWERED))
IS_WOKEN = (items.c.status == ItemStatus.QUEUED) | (items.c.pause_reason == item_rows.DETACHED)
"""Selects the items that are looking for a host."""
_HAS_RECEIPT = sa.exists().where(
    steps.c.item == items.c.id, item_rows.starts_with(steps.c.label, RECEIPT_PREFIX)
)
MAY_HAVE_REPLY = items.c.host_id.is_(None) & (
    sa.exists().where(_OF_ITEM, _IS_PAID_FOR) | (sa.func.coalesce(IS_WOKEN, False) & _HAS_RECEIPT)
)
"""Selects the items that the cancellation of their run leaves open, so that they can finish with a reply."""


@dataclass(frozen=True, kw_only=True)
class BatchUse:
    """How an item's run uses batches, at the moment that the item is claimed."""

    run_id: str
    """The run that asked for batches. For a child item, that is an ancestor's run."""
    runs: list[str]
    """The item's run, and then those of its ancestors."""
    is_on: bool
    is_cancelled: bool
    """The run is cancelled, so the item may only finish with the replies that it has paid for."""


def use_by(db: sa.Connection, run: RunRow | None) -> BatchUse | None:
    """Returns `None` unless this run, or that of an ancestor, has ever asked for batches."""
    if run is None:
        return None
    chain = [each for each, _ in parent_limits.lineage(db, run.id)] if run.parent_id else [run]
    if (asking := chain[-1]).batch_since is None:
        return None
    ids = [each.id for each in chain]
    return BatchUse(
        run_id=asking.id, runs=ids, is_on=takes_requests(db, asking), is_cancelled=asking.cancelled
    )


def is_past_deadline(db: sa.Connection, run: RunRow) -> bool:
    return run.batch_seconds is not None and hosts.now(db) >= (run.batch_since or 0) + run.batch_seconds


def takes_requests(db: sa.Connection, run: RunRow) -> bool:
    return run.batch and not run.cancelled and not is_past_deadline(db, run)


def requests(
    db: sa.Connection, /, *conditions: sa.ColumnElement[bool], limit: int | None = None, **equal: Any
) -> list[RequestRow]:
    """Return the requests that match, oldest first."""
    query = sa.select(batch_requests).filter_by(**equal).where(*conditions)
    found = db.execute(query.order_by(batch_requests.c.number).limit(limit))
    return [RequestRow(**each) for each in found.mappings()]


def any_request(db: sa.Connection, run_id: str, condition: sa.ColumnElement[bool]) -> bool:
    return item_rows.exist(db, (batch_requests.c.run_id == run_id) & condition)


def forget_failures(db: sa.Connection, item: str) -> None:
    """Delete the item's failed requests, so that they are sent again if the item is tried again."""
    db.execute(batch_requests.delete().filter_by(item=item, state=RequestState.FAILED))


def bodies(db: sa.Connection, batch_id: str, after: int, limit: int) -> list[tuple[int, str]]:
    """Return the number and the body of each request in one page of a batch."""
    query = sa.select(batch_requests.c.number, batch_bodies.c.body).join(batch_bodies)
    page = query.where(batch_requests.c.batch_id == batch_id, batch_requests.c.number > after)
    return [
        (number, body) for number, body in db.execute(page.order_by(batch_requests.c.number).limit(limit))
    ]


def update_requests(db: sa.Connection, ids: Sequence[str], **fields: Any) -> None:
    if ids:
        own = batch_requests.update().where(batch_requests.c.id == sa.bindparam("key"))
        db.execute(own, [{"key": id, **fields} for id in ids])


def of_run(db: sa.Connection, run_id: str) -> list[Batch]:
    found = db.execute(sa.select(batches).filter_by(run_id=run_id).order_by(batches.c.changed_at)).mappings()
    return [Batch(**{**each, "notes": json.loads(each["notes"])}) for each in found]


def add(db: sa.Connection, batch: Batch) -> None:
    db.execute(batches.insert(), {**vars(batch), "notes": json.dumps(batch.notes)})


def change(db: sa.Connection, batch: Batch, /, **fields: Any) -> Batch | None:
    """Change a batch, unless another process has changed its state since it was read."""
    if fields.get("state", batch.state) != batch.state:
        fields["changed_at"] = hosts.now(db)
    changed = dataclasses.replace(batch, **fields)
    own = batches.update().filter_by(id=batch.id, state=batch.state)
    return changed if db.execute(own, {**fields, "notes": json.dumps(changed.notes)}).rowcount else None


def delete(db: sa.Connection, batch: Batch) -> None:
    db.execute(batches.delete().filter_by(id=batch.id))


def destinations_of(db: sa.Connection, run_id: str) -> dict[str, Destination]:
    found = db.execute(sa.select(destinations).filter_by(run_id=run_id)).mappings()
    return {each["id"]: Destination(**each) for each in found}


def update_destination(db: sa.Connection, run_id: str, id: str, /, **fields: Any) -> None:
    db.execute(destinations.update().filter_by(run_id=run_id, id=id).values(fields))


def is_moving(db: sa.Connection, run_id: str) -> bool:
    """Whether a batch is under way, or its items are still to be woken. A pause does not stop either."""
    return item_rows.exist(db, batches.c.run_id == run_id) or any_request(db, run_id, IS_NEWS)


def runs_with_work(db: sa.Connection, task_queue: str) -> list[str]:
    """The ids of the runs that need a workflow for their batches."""
    own = batch_requests.c.run_id == runs.c.id
    has_work = sa.exists().where(batches.c.run_id == runs.c.id) | sa.exists().where(own, IS_NEWS)
    has_work |= runs.c.fence.is_(None) & sa.exists().where(own, IS_SENDABLE)
    on_queue = sa.exists().where(items.c.run_id == runs.c.id, items.c.task_queue == task_queue)
    return list(db.scalars(sa.select(runs.c.id).where(runs.c.batch_since.is_not(None), has_work, on_queue)))
