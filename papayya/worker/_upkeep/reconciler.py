"""Checks open items and runs against Temporal, which can close or lose a workflow without telling us."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from temporalio.service import RPCError

from papayya._control import child_workflows, operator_actions
from papayya._control.workflow_client import WorkflowClient, is_open, stopped_from_outside
from papayya._ledger.commands import decisions, submissions
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.ownership import eviction, fleet, hosts
from papayya._ledger.reports import summaries, waiting_work
from papayya._ledger.rows import approval_rows, batch_rows, item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._statuses import OPEN
from papayya._util.clock import timestamp
from papayya._util.log import logger
from papayya.workflows import messages

if TYPE_CHECKING:  # It is slow to import, and a command that only reads the ledger never needs it.
    from temporalio.client import WorkflowExecutionDescription as Description


_SWEEP_PAGE = 100
_FULL_PASS_SECONDS = 24 * 3600
_STARTING_SECONDS = 10
"""The sweep skips an item that changed this recently, because its workflow may still be starting."""


async def reconcile(workflows: WorkflowClient, row: ItemRow) -> tuple[ItemRow, Description | None]:
    """Bring an open item's row up to date. Returns the row, and the item's open workflow if it has one."""
    ledger = workflows.ledger
    workflow = await workflows.describe(row.id)
    if reason := stopped_from_outside(workflow):
        row = await ledger.write(operator_actions.record_cancellation, row.id, reason)
        await child_workflows.follow_up(workflows, row)
        return row, None
    if row.host_id is not None and not await ledger.read(hosts.is_alive, row.host_id):
        row = await ledger.write(eviction.evict_dead_host, row.id)
        await workflows.send_snapshot(row)
    # The workflow's timer also expires approvals, but only while a process is up to run it.
    if bool(row.approvals) and await ledger.read(approval_rows.any_overdue, row.id):
        row = await ledger.write(decisions.expire_approvals, row.id)
    return row, workflow if is_open(workflow) else None


async def reconcile_run(workflows: WorkflowClient, run: run_rows.RunRow, *, wakes: bool = False) -> None:
    """Cancel a submitted run whose workflow was stopped, and start a workflow for a run that has none.

    With `wakes`, also signal an idle workflow if the run has moved on since the workflow last looked.
    """
    if run.host_id is not None and await workflows.ledger.read(hosts.is_alive, run.host_id):
        return  # A caller is hosting the run, and will start its workflow afterwards.
    workflow = await workflows.describe(run.id)
    if stopped_from_outside(workflow):
        await operator_actions.cancel_run(workflows, run.id)
    elif not is_open(workflow):
        latest = await workflows.ledger.read(run_rows.get, run.id)
        if latest is not None and not latest.delivered:
            await workflows.start_run(latest)
    elif wakes and workflow is not None and await _is_behind(workflows, run, workflow):
        await workflows.wake_run(run.id, with_batches=False)


async def _is_behind(workflows: WorkflowClient, run: run_rows.RunRow, workflow: Description) -> bool:
    raw, read = workflow.raw_description, workflows.ledger.read
    if raw.pending_activities or raw.HasField("pending_workflow_task"):
        return False
    queue = messages.agent_queue(run.task_queue or "", run.agent)
    if (await read(submissions.plan_admissions, run.id, queue)).active:
        return True
    summary = await read(summaries.summary, run.id)
    shown = await workflow.memo_value("Outcome", messages.RunProgress().state)
    return summary is not None and (run.cancelled or shown.partition(":")[0] != summary.status)


async def sweep_forever(workflows: WorkflowClient, host_id: str) -> None:
    """In each round, send the unsent decisions, and check every open run and one page of open items.

    An item that is parked on a wait needs nothing until that wait ends. Such items are checked only in
    the first pass over the pages, and then in one pass a day, unless they are overdue.
    """
    read, queue = workflows.ledger.read, workflows.task_queue
    open_items = functools.partial(item_rows.search, statuses=OPEN, task_queue=queue, admitted=True)
    before, is_first_round, full_pass_at = None, True, -math.inf
    is_full_pass, lapsed = True, set[str]()
    while True:
        with contextlib.suppress(RPCError, LedgerUnavailable):  # Outages are logged where items wait on them.
            await operator_actions.send_unsent(workflows)
            # A host that has lost only the ledger still sends heartbeats, so no workflow suspects it. It
            # gets one round's grace, since every lease has lapsed just after an outage of the ledger itself.
            lapsed, lapsed_last_round = await read(eviction.lapsed_hosts), lapsed
            for host in lapsed & lapsed_last_round:
                for row in await read(open_items, host_id=host):
                    await _log_errors(row.id, _repair_item(workflows, row))
            # Looking at an idle run reads all of its items, so only one of the workers does it.
            wakes = all(host_id <= each.host for each in (await read(fleet.roster, queue)).workers)
            for run in await read(run_rows.with_workflows, queue):
                await _log_errors(run.id, reconcile_run(workflows, run, wakes=wakes))
                if is_first_round:  # The run may have been waiting for this very worker.
                    await workflows.wake_run(run.id)
            for run_id in await read(batch_rows.runs_with_work, queue):
                await workflows.start_batches(run_id, wake=is_first_round)
            is_first_round = False
            if before is None and (is_full_pass := time.monotonic() - full_pass_at > _FULL_PASS_SECONDS):
                full_pass_at = time.monotonic()
            where = None if is_full_pass else waiting_work.is_not_waiting(time.time() - _STARTING_SECONDS)
            page = await read(open_items, before=before, limit=_SWEEP_PAGE, where=where)
            before = page[-1].number if len(page) == _SWEEP_PAGE else None
            repaired = [await _log_errors(row.id, _repair_item(workflows, row)) for row in page]
            if any(repaired) and not is_full_pass:
                full_pass_at = -math.inf  # Whatever lost one workflow may have lost those that wait too.
            if any(repaired) and before is not None:
                continue  # Temporal may have lost every workflow, so go straight to the next page.
        await asyncio.sleep(workflows.timings.sweep_seconds)


async def _log_errors(id: str, check: Awaitable[bool | None]) -> bool | None:
    """Check one item or run. An error, such as its being deleted meanwhile, must not stop the worker."""
    try:
        return await check
    except (RPCError, LedgerUnavailable):
        raise
    except Exception:
        logger.exception("Could not check %s against Temporal. It will be checked again.", id)
        return False


async def _repair_item(workflows: WorkflowClient, row: ItemRow) -> bool:
    """Restart a missing workflow, or wake one that should be looking for a host. Returns whether it did."""
    a_while_ago = time.time() - min(_STARTING_SECONDS, workflows.timings.sweep_seconds)
    if row.updated_at > timestamp(a_while_ago):
        return False
    row, workflow = await reconcile(workflows, row)
    if row.status not in OPEN or row.host_id is not None:
        return False
    if workflow is None:
        await workflows.restart_workflow(row.id)
        return True
    is_due = row.offered if row.wake_at is None else row.wake_at < a_while_ago
    if is_idle := is_due and not workflow.raw_description.pending_activities:
        await workflows.send_snapshot(row)
    return is_idle
