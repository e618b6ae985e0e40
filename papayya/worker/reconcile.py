"""Squares open items with Temporal, where a workflow can be closed without any of our code running."""

import asyncio
import contextlib
import logging
import time

from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from papayya.activities.site import Site, stopped_from_outside
from papayya.clock import timestamp
from papayya.db import decisions, items, leases
from papayya.db.items import ItemRow
from papayya.db.ledger import LedgerUnavailable
from papayya.threads import result_of
from papayya.workflows import messages

logger = logging.getLogger("papayya")

_SWEEP_SECONDS = 15
_SWEEP_PAGE = 100
_STARTING_SECONDS = 10


async def reconcile(site: Site, row: ItemRow) -> tuple[ItemRow, WorkflowExecutionDescription | None]:
    """An open item as it truly stands, and its open workflow if it has one."""
    ledger = site.ledger
    workflow = await site.describe(row.id)
    if reason := stopped_from_outside(workflow):
        decided = ledger.write(decisions.decide, row.id, action="cancel", request_id=reason, reason=reason)
        return (await result_of(decided))[0], None
    if row.host_id is not None and not await result_of(ledger.read(leases.is_alive, row.host_id)):
        row = await result_of(ledger.write(leases.evict_dead_host, row.id))
        await site.tell(row.id, messages.REPORT, (await site.report(row)).wire())
    return row, workflow if workflow and workflow.status == WorkflowExecutionStatus.RUNNING else None


async def sweep_forever(site: Site) -> None:
    """Go round the open items, a page at a time."""
    before = None
    while True:
        with contextlib.suppress(RPCError, LedgerUnavailable):  # Both are reported where items wait on them.
            search = site.ledger.read(
                items.search,
                statuses=items.OPEN,
                task_queue=site.task_queue,
                before=before,
                limit=_SWEEP_PAGE,
            )
            page = await result_of(search)
            before = page[-1].number if len(page) == _SWEEP_PAGE else None
            for row in page:
                await _sweep(site, row)
        await asyncio.sleep(_SWEEP_SECONDS)


async def _sweep(site: Site, row: ItemRow) -> None:
    if row.updated_at > timestamp(time.time() - _STARTING_SECONDS):
        return
    row, workflow = await reconcile(site, row)
    if workflow is None and row.status in items.OPEN and row.host_id is None:
        await restart_workflow(site, row.id)


async def restart_workflow(site: Site, id: str) -> None:
    """Give an open item a workflow: its submitter died before starting one, or Temporal has lost it."""
    row = await result_of(site.ledger.read(items.get, id))
    if row is not None and row.status in items.OPEN:
        with contextlib.suppress(WorkflowAlreadyStartedError):
            await site.start_workflow(row, "(in the ledger)", await site.report(row))
            logger.info("Item %s had no workflow, so one was started.", row.id)
