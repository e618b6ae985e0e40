"""Carries out what operators decide, whether they use the client or a signal."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from temporalio.service import RPCError

from papayya._control.workflow_client import WorkflowClient
from papayya._fences import RATE
from papayya._ledger.commands import decisions, resumes, submissions
from papayya._ledger.commands.decisions import UnsentDecision
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.approval_rows import Ruling
from papayya._ledger.rows.item_rows import ItemRow
from papayya._util.clock import timestamp
from papayya._util.threads import result_of
from papayya.errors import PapayyaAPIError

logger = logging.getLogger("papayya")

T = TypeVar("T")

_AT_ONCE = 20
_PAGE = 200
_SENDING_SECONDS = 2
"""How long a decision is left for its own sender to signal. Signalling it twice is harmless."""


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
    workflows: WorkflowClient,
    id: str,
    action: str,
    *,
    reason: str | None = None,
    budget_usd: float | None = None,
    ruling: Ruling | None = None,
    by: str | None = None,
) -> ItemRow:
    """Apply a decision in the ledger, which needs no worker, and then signal the item's workflow.

    Raises `PapayyaAPIError` if the ledger refuses it. Once it is written it stands, so a signal that
    cannot be sent is only logged, and `send_unsent` sends it later.
    """
    recorded = workflows.ledger.write(
        decisions.record, id, action=action, reason=reason, budget_usd=budget_usd, ruling=ruling, by=by
    )
    row, signal = await result_of(recorded)
    if isinstance(signal, str):
        raise PapayyaAPIError(409, signal)
    try:
        await _send(workflows, row, signal)
    except (RPCError, LedgerUnavailable) as error:
        logger.warning(
            "The decision to %s item %s is recorded and stands. Its workflow may not have been told (%s), "
            "so a worker will tell it.",
            action,
            id,
            error,
        )
    return row


async def send_unsent(workflows: WorkflowClient) -> None:
    """Signal the decisions whose senders could not reach Temporal, or died before they did."""
    before = timestamp(time.time() - _SENDING_SECONDS)
    found = await result_of(workflows.ledger.read(decisions.unsent, workflows.task_queue, before))
    await for_each(found, lambda pair: _send(workflows, *pair))


async def _send(workflows: WorkflowClient, row: ItemRow, signal: UnsentDecision) -> None:
    """The signal holds only ids. What a person typed stays in the ledger, out of Temporal's history."""
    if signal.action == "cancel":
        heard = await workflows.cancel(row.id)
    else:
        call = {} if signal.call_id is None else {"call_id": signal.call_id}
        heard = await workflows.signal(row.id, signal.action, {"request_id": signal.request_id, **call})
    if not heard and row.task_queue and row.host_id is None:
        await workflows.restart_workflow(row.id)
    await result_of(workflows.ledger.write(decisions.mark_sent, signal))


async def wake_run(workflows: WorkflowClient, id: str) -> None:
    """Tell a run about a change that is already in the ledger. If that fails, its own timer finds it."""
    with contextlib.suppress(RPCError, LedgerUnavailable):
        await workflows.wake_run(id)


async def resume_run(workflows: WorkflowClient, id: str, cap_nanos: int | None) -> None:
    """Lift the run's pause, and resume its paused items."""
    await result_of(workflows.ledger.write(resumes.resume_run, id, cap_nanos))
    await wake_run(workflows, id)
    await _decide_all(workflows, "resume", statuses=["paused"], run_id=id)
    await wake_run(workflows, id)


async def resume_agent(workflows: WorkflowClient, agent: str) -> int:
    """Lift the rate fence, and let the items that it held start. Gives how many there were."""
    held = await result_of(workflows.ledger.write(resumes.resume_agent, agent))
    resumed = await _decide_all(workflows, "resume", statuses=["paused"], agent=agent, fence=RATE)
    await for_each(held, lambda id: wake_run(workflows, id))
    return resumed


async def cancel_run(workflows: WorkflowClient, id: str) -> None:
    """No model call or item starts once the first write is committed. It is safe to repeat."""
    await result_of(workflows.ledger.write(run_rows.update, id, cancelled=True))
    await _decide_all(workflows, "cancel", statuses=item_rows.OPEN, run_id=id)
    while not await result_of(
        workflows.ledger.write(submissions.cancel_waiting, id, decisions.RUN_CANCELLED)
    ):
        pass
    await _decide_all(
        workflows, "cancel", statuses=item_rows.OPEN, run_id=id
    )  # Any that were let in meanwhile.
    await result_of(workflows.ledger.write(run_rows.update, id, delivered=True))


async def _decide_all(
    workflows: WorkflowClient, action: str, *, statuses: Iterable[str], **equal: str
) -> int:
    decided, before = 0, None

    async def act(row: ItemRow) -> None:
        nonlocal decided
        if action == "cancel" or not row.detached:
            with contextlib.suppress(PapayyaAPIError):  # It has moved on by itself.
                await decide(
                    workflows, row.id, action, reason=decisions.RUN_CANCELLED if action == "cancel" else None
                )
                decided += 1

    while page := await result_of(
        workflows.ledger.read(
            item_rows.search, statuses=[*statuses], admitted=True, before=before, limit=_PAGE, **equal
        )
    ):
        await for_each(page, act)
        before = page[-1].number
    return decided
