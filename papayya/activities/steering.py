"""Carries out what operators decide, whether they use the client or a signal."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from papayya.activities.site import Site
from papayya.db import decisions, items, resumes, runs, submissions
from papayya.db.approvals import Ruling
from papayya.db.items import ItemRow
from papayya.durable import redaction
from papayya.errors import PapayyaAPIError
from papayya.fences import RATE
from papayya.threads import result_of

T = TypeVar("T")

_AT_ONCE = 20
_PAGE = 200


async def for_each(things: Iterable[T], act: Callable[[T], Awaitable[object]]) -> None:
    """Act on all of them, a few at a time."""
    waiting = iter(things)

    async def work() -> None:
        for thing in waiting:
            await act(thing)

    for ended in await asyncio.gather(*(work() for _ in range(_AT_ONCE)), return_exceptions=True):
        if ended is not None:
            raise ended


async def decide(
    site: Site,
    id: str,
    action: str,
    *,
    reason: str | None = None,
    budget_usd: float | None = None,
    ruling: Ruling | None = None,
    by: str | None = None,
) -> ItemRow:
    """Signal the item's workflow, then learn the result from the ledger, which needs no worker."""
    request_id = str(uuid.uuid4())
    if action == "cancel":
        heard = await site.cancel(id)
    elif ruling is not None:
        edit = None if ruling.edit is None else json.loads(ruling.edit)
        fields = {"call_id": ruling.call_id, "always": ruling.always, "message": ruling.message}
        heard = await site.tell(id, action, {**fields, "arguments": edit, "by": by, "request_id": request_id})
    else:
        shown = reason and redaction.shorten(reason, 1900)
        heard = await site.tell(
            id, action, {"request_id": request_id, "reason": shown, "budget_usd": budget_usd}
        )
    decided = site.ledger.write(
        decisions.decide,
        id,
        action=action,
        request_id=request_id,
        reason=reason,
        budget_usd=budget_usd,
        ruling=ruling,
        by=by,
    )
    row, refusal = await result_of(decided)
    # A cancellation carries no request id, so the workflow may have applied this very one.
    if refusal and not (action == "cancel" and row.status == "cancelled"):
        raise PapayyaAPIError(409, refusal)
    if not heard and row.task_queue and row.host_id is None:
        await site.restart_workflow(id)
    return row


async def resume_run(site: Site, id: str, cap_nanos: int | None) -> None:
    """Lift the run's pause, and resume its paused items."""
    await result_of(site.ledger.write(resumes.resume_run, id, cap_nanos))
    await site.wake_run(id)
    await _decide_all(site, "resume", statuses=["paused"], run_id=id)
    await site.wake_run(id)


async def resume_agent(site: Site, agent: str) -> int:
    """Lift the rate fence, and let the items that it held start. Gives how many there were."""
    held = await result_of(site.ledger.write(resumes.resume_agent, agent))
    resumed = await _decide_all(site, "resume", statuses=["paused"], agent=agent, fence=RATE)
    await for_each(held, site.wake_run)
    return resumed


async def cancel_run(site: Site, id: str) -> None:
    """No model call or item starts once the first write is committed. It is safe to repeat."""
    await result_of(site.ledger.write(runs.update, id, cancelled=True))
    await _decide_all(site, "cancel", statuses=items.OPEN, run_id=id)
    while not await result_of(site.ledger.write(submissions.cancel_waiting, id, decisions.RUN_CANCELLED)):
        pass
    await _decide_all(site, "cancel", statuses=items.OPEN, run_id=id)  # Any that were let in meanwhile.
    await result_of(site.ledger.write(runs.update, id, delivered=True))


async def _decide_all(site: Site, action: str, *, statuses: Iterable[str], **equal: str) -> int:
    decided, before = 0, None

    async def act(row: ItemRow) -> None:
        nonlocal decided
        if action == "cancel" or not row.detached:
            with contextlib.suppress(PapayyaAPIError):  # It has moved on by itself.
                await decide(
                    site, row.id, action, reason=decisions.RUN_CANCELLED if action == "cancel" else None
                )
                decided += 1

    while page := await result_of(
        site.ledger.read(
            items.search, statuses=[*statuses], admitted=True, before=before, limit=_PAGE, **equal
        )
    ):
        await for_each(page, act)
        before = page[-1].number
    return decided
