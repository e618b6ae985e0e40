"""Squares open items and runs with Temporal, which can close a workflow without running our code."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from temporalio.service import RPCError

from papayya._control import operator_actions
from papayya._control.workflow_client import WorkflowClient, is_open, stopped_from_outside
from papayya._ledger.commands import decisions
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.ownership import hosts, leases
from papayya._ledger.rows import approval_rows, item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._util.clock import timestamp
from papayya._util.threads import result_of

if TYPE_CHECKING:
    from temporalio.client import WorkflowExecutionDescription

logger = logging.getLogger("papayya")

_SWEEP_PAGE = 100
_STARTING_SECONDS = 10


async def reconcile(
    workflows: WorkflowClient, row: ItemRow
) -> tuple[ItemRow, WorkflowExecutionDescription | None]:
    """An open item as it truly stands, and its open workflow if it has one."""
    ledger = workflows.ledger
    workflow = await workflows.describe(row.id)
    if reason := stopped_from_outside(workflow):
        decided = ledger.write(
            decisions.apply_signal, row.id, action="cancel", request_id=reason, reason=reason
        )
        return (await result_of(decided))[0], None
    if row.host_id is not None and not await result_of(ledger.read(hosts.is_alive, row.host_id)):
        row = await result_of(ledger.write(leases.evict_dead_host, row.id))
        await workflows.send_snapshot(row)
    is_overdue = await result_of(ledger.read(approval_rows.any_overdue, row.id)) if row.approvals else False
    if is_overdue:
        row = await result_of(
            ledger.write(decisions.expire_approvals, row.id)
        )  # Its timer needs a process to fire.
    return row, workflow if is_open(workflow) else None


async def reconcile_run(workflows: WorkflowClient, run: RunRow) -> None:
    """Cancel a submitted run whose workflow was stopped, and give a workflow to one that has none."""
    if run.host_id is not None and await result_of(workflows.ledger.read(hosts.is_alive, run.host_id)):
        return  # A caller is hosting it, and starts its workflow afterwards.
    workflow = await workflows.describe(run.id)
    if stopped_from_outside(workflow):
        await operator_actions.cancel_run(workflows, run.id)
    elif not is_open(workflow):
        latest = await result_of(workflows.ledger.read(run_rows.get, run.id))
        if latest is not None and not latest.delivered:
            await workflows.start_run(latest)


async def sweep_forever(workflows: WorkflowClient) -> None:
    """Go round the open runs, and the open items a page at a time."""
    before, is_new = None, True
    while True:
        with contextlib.suppress(RPCError, LedgerUnavailable):  # Both are reported where items wait on them.
            await operator_actions.send_unsent(workflows)
            for run in await result_of(workflows.ledger.read(run_rows.with_workflows, workflows.task_queue)):
                await _apart(run.id, reconcile_run(workflows, run))
                if is_new:  # It may have been waiting for this very worker.
                    await workflows.wake_run(run.id)
            is_new = False
            search = workflows.ledger.read(
                item_rows.search,
                statuses=item_rows.OPEN,
                task_queue=workflows.task_queue,
                admitted=True,
                before=before,
                limit=_SWEEP_PAGE,
            )
            page = await result_of(search)
            before = page[-1].number if len(page) == _SWEEP_PAGE else None
            if any([await _apart(row.id, _sweep(workflows, row)) for row in page]) and before is not None:
                continue  # Temporal may have lost them all.
        await asyncio.sleep(workflows.timings.sweep_seconds)


async def _apart(id: str, check: Awaitable[bool | None]) -> bool | None:
    """Check one item or run. A fault in it, such as its being deleted meanwhile, must not stop the worker."""
    try:
        return await check
    except (RPCError, LedgerUnavailable):
        raise
    except Exception:
        logger.exception("Could not check %s against Temporal. It will be checked again.", id)
        return False


async def _sweep(workflows: WorkflowClient, row: ItemRow) -> bool:
    """Whether its workflow was missing, or was not asking for the host that the ledger says it needs."""
    a_while_ago = time.time() - min(_STARTING_SECONDS, workflows.timings.sweep_seconds)
    if row.updated_at > timestamp(a_while_ago):
        return False
    row, workflow = await reconcile(workflows, row)
    if row.status not in item_rows.OPEN or row.host_id is not None:
        return False
    if workflow is None:
        await workflows.restart_workflow(row.id)
        return True
    is_due = row.offered if row.wake_at is None else row.wake_at < a_while_ago
    if is_idle := is_due and not workflow.raw_description.pending_activities:
        await workflows.send_snapshot(row)
    return is_idle
