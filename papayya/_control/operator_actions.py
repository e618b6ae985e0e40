"""Carries out what operators decide: first in the ledger, and then by signalling the workflows."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from temporalio.service import RPCError

from papayya._control.workflow_client import WorkflowClient
from papayya._fences import Fence
from papayya._ledger.commands import decisions, resumes, submissions
from papayya._ledger.commands.decisions import RUN_CANCELLED, Decision
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.rows import batch_rows, item_rows, run_rows
from papayya._statuses import OPEN, ItemStatus
from papayya._util.clock import timestamp
from papayya._util.log import logger
from papayya.errors import CapReached, PapayyaAPIError, WrongState

T = TypeVar("T")

_RESUME = Decision("resume")
_AT_ONCE = 20
_PAGE = 200
_SENDING_SECONDS = 2
"""How long a decision is left for its own sender to signal. Signalling it twice is harmless."""


async def for_each(things: Iterable[T], act: Callable[[T], Awaitable[object]]) -> None:
    """Act on every thing, a few at a time. An error is raised only once no action is running."""
    waiting = iter(things)

    async def work() -> None:
        for thing in waiting:
            await act(thing)

    for error in await asyncio.gather(*(work() for _ in range(_AT_ONCE)), return_exceptions=True):
        if error is not None:
            raise error


def record_cancellation(db: sa.Connection, id: str, reason: str) -> item_rows.ItemRow:
    """Cancel an item in the ledger, without signalling. It does nothing to a finished item."""
    if (row := item_rows.lock(db, id)).status not in OPEN:
        return row
    return decisions.apply_from_signal(db, id, Decision("cancel", reason), f"{reason} ({row.revision})")[0]


async def apply_decision(workflows: WorkflowClient, id: str, decision: Decision) -> item_rows.ItemRow:
    """Apply a decision in the ledger, which needs no worker, and then signal the item's workflow.

    Raises `WrongState` if the ledger refuses it. Once it is written it stands, so a signal that cannot be
    sent is only logged, and `send_unsent` sends it later.
    """
    row, signal = await workflows.ledger.write(decisions.apply_from_client, id, decision)
    if isinstance(signal, str):
        raise WrongState(signal)
    await send_or_leave(workflows, row, signal)
    return row


async def send_or_leave(
    workflows: WorkflowClient, row: item_rows.ItemRow, signal: decisions.UnsentDecision
) -> None:
    try:
        await send(workflows, row, signal)
    except (RPCError, LedgerUnavailable) as error:
        logger.warning(
            "The %s item %s is recorded and stands. Its workflow may not have been told (%s), "
            "so a worker will tell it.",
            "event for" if signal.action == "event" else f"decision to {signal.action}",
            row.id,
            error,
        )


async def send_unsent(workflows: WorkflowClient) -> None:
    """Signal the decisions whose senders could not reach Temporal, or died before they did."""
    before = timestamp(time.time() - _SENDING_SECONDS)
    found = await workflows.ledger.read(decisions.unsent, workflows.task_queue, before)
    await for_each(found, lambda pair: send(workflows, *pair))


async def send(workflows: WorkflowClient, row: item_rows.ItemRow, signal: decisions.UnsentDecision) -> None:
    """Signal only the decision's ids. What a person typed stays in the ledger, out of Temporal's history."""
    if signal.action == "cancel":
        is_open = await workflows.cancel(row.id)
    else:
        call = {} if signal.call_id is None or signal.action == "event" else {"call_id": signal.call_id}
        is_open = await workflows.signal(row.id, signal.action, {"request_id": signal.request_id, **call})
    if not is_open and row.task_queue and row.host_id is None:
        await workflows.restart_workflow(row.id)
    await workflows.ledger.write(decisions.mark_sent, signal)


async def wake_run(workflows: WorkflowClient, id: str, *, with_batches: bool = True) -> None:
    """Tell a run about a change that is already in the ledger. If that fails, a worker's sweep finds it."""
    with contextlib.suppress(RPCError, LedgerUnavailable):
        await workflows.wake_run(id, with_batches=with_batches)


async def resume_run(
    workflows: WorkflowClient, id: str, cap_nanos: int | None, *, goes_live: bool = False
) -> None:
    """Lift the run's pause, and resume its paused items."""
    try:
        await workflows.ledger.write(resumes.resume_run, id, cap_nanos, goes_live=goes_live)
    except CapReached as error:
        raise error.with_remedy("Resume it with a higher one: budget_usd=.") from None
    await wake_run(workflows, id)
    await _apply_to_all(workflows, _RESUME, [ItemStatus.PAUSED], run_id=id)
    await _wake_run_or_parent(workflows, id)


async def _wake_run_or_parent(workflows: WorkflowClient, id: str) -> None:
    """A run of children has no workflow. Its parent has paused with it, and so is resumed with it."""
    await wake_run(workflows, id)
    if (run := await workflows.ledger.read(run_rows.get, id)) and run.parent_id is not None:
        with contextlib.suppress(PapayyaAPIError):
            parent = await apply_decision(workflows, run.parent_id, _RESUME)
            await wake_run(workflows, parent.run_id)


async def resume_agent(workflows: WorkflowClient, agent: str) -> int:
    """Lift an agent's rate fence, and resume the items that it paused. Returns how many were resumed."""
    runs = await workflows.ledger.write(resumes.resume_agent, agent)
    count = await _apply_to_all(workflows, _RESUME, [ItemStatus.PAUSED], agent=agent, fence=Fence.RATE)
    await for_each(runs, lambda id: _wake_run_or_parent(workflows, id))
    return count


async def cancel_run(workflows: WorkflowClient, id: str, *, keeps_replies: bool = True) -> None:
    """Cancel a run and its items. No model call or item starts after the first write. It can be repeated.

    With `keeps_replies`, an item whose request is in a provider's batch stays open until that has ended. It
    then finishes if it has its reply and needs no further step.
    """
    write, cancel = workflows.ledger.write, Decision("cancel", RUN_CANCELLED)
    await write(run_rows.update, id, cancelled=True)
    has_batches = (await write(run_rows.lock, id)).batch_since is not None
    which = ~batch_rows.MAY_HAVE_REPLY if has_batches and keeps_replies else None
    await _apply_to_all(workflows, cancel, OPEN, run_id=id, where=which)
    while not await write(submissions.cancel_waiting, id, RUN_CANCELLED):
        pass
    # More may have been admitted meanwhile.
    await _apply_to_all(workflows, cancel, OPEN, run_id=id, where=which)
    await write(run_rows.update, id, delivered=True)
    if has_batches:
        await wake_run(workflows, id)


async def _apply_to_all(
    workflows: WorkflowClient, decision: Decision, statuses: Sequence[ItemStatus], **equal: Any
) -> int:
    """Apply a decision to every admitted item that matches. Returns how many accepted it."""
    read, count, before = workflows.ledger.read, 0, None

    async def act(row: item_rows.ItemRow) -> None:
        nonlocal count
        if decision.action == "cancel" or not row.detached:  # Only its caller can resume a detached item.
            with contextlib.suppress(PapayyaAPIError):  # The item's status has changed meanwhile.
                await apply_decision(workflows, row.id, decision)
                count += 1

    matching = functools.partial(item_rows.search, statuses=statuses, admitted=True, limit=_PAGE, **equal)
    while page := await read(matching, before=before):
        await for_each(page, act)
        before = page[-1].number
    return count
