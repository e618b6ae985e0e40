"""Gathers a run's stored requests into batches, and records what became of each request."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.limits import batch_budget, parent_limits, run_budget
from papayya._ledger.limits.run_budget import UNMADE, Bill
from papayya._ledger.ownership import hosts
from papayya._ledger.provider_tables import batch_bodies, batch_requests, destinations
from papayya._ledger.rows import batch_rows, item_rows, run_rows, step_rows
from papayya._ledger.rows.batch_rows import IS_SENDABLE, Batch, Destination, RequestRow
from papayya._ledger.tables import items
from papayya._statuses import BatchState, ItemStatus, RequestState

_QUIET_SECONDS = 2
"""Requests are sent once none has been stored for this long, and no item is about to store one."""
_PATIENT_SECONDS = 15
"""They are sent after this long without a new one, whatever the other items are doing."""
_OLDEST_SECONDS = 600
_PAGE = 500


@dataclass(frozen=True)
class Backlog:
    """What a run has for providers' batches."""

    run: run_rows.RunRow
    now: float
    batches: list[Batch]
    destinations: dict[str, Destination]
    stored: dict[str, int]
    """How many requests are ready for each destination."""
    is_gathered: bool
    """Whether no more requests are expected soon."""
    has_news: bool
    is_past_deadline: bool

    @property
    def must_stop(self) -> bool:
        """Whether the batches that are out are to be cancelled."""
        return self.run.cancelled or self.is_past_deadline


def review(db: sa.Connection, run_id: str) -> Backlog | None:
    """Drop the requests that nobody waits for, hand back those that must go live, and count the rest."""
    if (run := run_rows.get(db, run_id)) is None:
        return None
    is_stored = batch_requests.c.run_id == run_id, batch_requests.c.state == RequestState.STORED
    db.execute(batch_requests.delete().where(*is_stored, ~batch_rows.IS_WANTED))
    if not batch_rows.takes_requests(db, run):
        db.execute(batch_requests.update().where(*is_stored), {"state": RequestState.RETURNED})
    times = sa.func.min(batch_requests.c.stored_at), sa.func.max(batch_requests.c.stored_at)
    query = sa.select(batch_requests.c.destination, sa.func.count(), *times).where(*is_stored, IS_SENDABLE)
    found, now = db.execute(query.group_by(batch_requests.c.destination)).all(), hosts.now(db)
    oldest, newest = (
        min((each[2] for each in found), default=now),
        max((each[3] for each in found), default=now),
    )
    has_news = batch_rows.any_request(db, run_id, batch_rows.IS_NEWS)
    is_gathered = now - newest > _PATIENT_SECONDS or now - oldest > _OLDEST_SECONDS
    if not is_gathered and now - newest > _QUIET_SECONDS and not has_news:
        is_active = items.c.status.in_((ItemStatus.QUEUED, ItemStatus.RUNNING)) & items.c.fence.is_(None)
        is_woken = (items.c.status == ItemStatus.PAUSED) & (items.c.pause_reason == item_rows.DETACHED)
        is_gathered = not item_rows.exist(
            db, (items.c.run_id == run_id) & ~items.c.superseded & (is_active | is_woken)
        )
    return Backlog(
        run,
        now,
        batch_rows.of_run(db, run_id),
        batch_rows.destinations_of(db, run_id),
        {each[0]: each[1] for each in found},
        is_gathered,
        has_news,
        batch_rows.is_past_deadline(db, run),
    )


def form(
    db: sa.Connection, place: Destination, max_requests: int, max_size: int, max_inputs: int
) -> Batch | None:
    """Put the oldest stored requests in a new batch, as far as the limits and the caps allow."""
    chosen, size, inputs = list[RequestRow](), 0, 0
    stored = batch_rows.requests(
        db, IS_SENDABLE, run_id=place.run_id, destination=place.id, limit=max_requests
    )
    for request in stored:
        size, inputs = size + request.size, inputs + request.inputs
        if chosen and (size > max_size or inputs > max_inputs):
            break
        chosen.append(request)
    run = run_rows.get(db, place.run_id)
    if (
        run is None
        or not batch_rows.takes_requests(db, run)
        or run_rows.check_start_fences(db, run.id, run.agent)
    ):
        return None
    id = uuid.uuid4().hex
    chosen, held = batch_budget.reserve(db, id, chosen, place.answered)
    batch_rows.update_requests(db, [each.id for each in held], state=RequestState.RETURNED)
    if not chosen:
        return None
    # The run is locked now. Another process may have taken the same requests before that.
    own = batch_requests.update().where(batch_requests.c.state == RequestState.STORED)
    for start in range(0, len(chosen), _PAGE):
        numbers = [each.number for each in chosen[start : start + _PAGE]]
        taken = db.execute(
            own.where(batch_requests.c.number.in_(numbers)), {"state": RequestState.OUT, "batch_id": id}
        )
        if taken.rowcount != len(numbers):
            raise Overtaken
    batch = Batch(
        id=id,
        run_id=run.id,
        destination=place.id,
        state=BatchState.FORMED,
        size=len(chosen),
        changed_at=hosts.now(db),
    )
    batch_rows.add(db, batch)
    return batch


class Overtaken(Exception):
    """Another process has changed the same requests, so nothing was written."""


class Settlement(NamedTuple):
    """What became of one request. With only `request` set, it never ran, and goes in another batch."""

    request: RequestRow
    bill: Bill = UNMADE
    receipt: step_rows.StepRow | None = None
    error: tuple[int, str] | None = None
    """The status and the body of the provider's error."""
    may_pass: bool = False
    """The error may not come again, so the request is sent again while it has retries."""


def settle(db: sa.Connection, batch: Batch, settlements: Sequence[Settlement]) -> None:
    """Record each request's cost and its reply or error, and close its reservation. It is safe to repeat."""
    rows = {id: item_rows.lock(db, id) for id in sorted({each.request.item for each in settlements})}
    answered = 0
    for request, bill, receipt, error, may_pass in settlements:
        changes: dict[str, object] = {"state": RequestState.STORED, "batch_id": None}
        if bill.answered:
            changes["state"] = RequestState.ANSWERED
        elif error is not None and may_pass and request.retries_left:
            changes["retries_left"] = request.retries_left - 1
        elif error is not None:
            changes |= {"state": RequestState.FAILED, "error": json.dumps(error)}
        if not db.execute(
            batch_requests.update().filter_by(id=request.id, batch_id=batch.id), changes
        ).rowcount:
            continue
        if changes["state"] != RequestState.STORED:
            db.execute(batch_bodies.delete().filter_by(id=request.id))
        run_budget.close_reservation(db, batch_budget.reservation_of(request, batch.id), bill)
        if receipt is not None:
            row = rows[request.item] = step_rows.save(db, rows[request.item], receipt)
            if row.parent_id is not None and receipt.unpriced_reason is not None:
                parent_limits.pause_if_budgeted(db, row.run_id, receipt.unpriced_reason)
        answered += bill.answered
    if answered:
        total = destinations.c.answered + answered
        batch_rows.update_destination(db, batch.run_id, batch.destination, answered=total, refusals=0)


def note_refusal(db: sa.Connection, batch: Batch, *, is_too_large: bool) -> int:
    """Put off the destination's next batch, and return how many in a row it has turned down.

    If the batch was too large for the provider's queue, later ones are sent singly, and then made smaller.
    """
    place = batch_rows.destinations_of(db, batch.run_id)[batch.destination]
    changes: dict[str, float] = {"refusals": place.refusals + 1}
    changes["not_before"] = hosts.now(db) + min(2 ** min(place.refusals, 10), 60)
    if is_too_large:
        others = sum(
            each.id != batch.id and each.destination == place.id and each.state != BatchState.ENDED
            for each in batch_rows.of_run(db, batch.run_id)
        )
        changes |= {"max_out": others} if others else {"max_out": 1, "max_requests": max(batch.size // 2, 1)}
        if not others and batch.size > 1:
            changes["not_before"] = 0
    batch_rows.update_destination(db, batch.run_id, place.id, **changes)
    return place.refusals + 1


def pause(db: sa.Connection, run_id: str, fence: Fence, reason: str) -> None:
    """Pause the run. After a resume, its destinations get a fresh start."""
    run_rows.pause(db, run_id, fence, reason)
    db.execute(destinations.update().filter_by(run_id=run_id), {"refusals": 0, "not_before": 0})
