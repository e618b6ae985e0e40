"""Compares the ledger with Temporal, to find the signs of a ledger that is older than its workflows."""

import json
from dataclasses import dataclass, field

from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status

from papayya._control import operator_actions
from papayya._control.workflow_client import WorkflowClient, ledger_of
from papayya._ledger.rows import item_rows, run_rows
from papayya._statuses import OPEN
from papayya._util.clock import timestamp
from papayya.workflows import messages

_WORKFLOWS_CHECKED = 1000
_ITEMS_CHECKED = 200
_FINISHED = (Status.WORKFLOW_EXECUTION_STATUS_COMPLETED, Status.WORKFLOW_EXECUTION_STATUS_FAILED)


@dataclass
class Audit:
    """The ids on which Temporal and the ledger disagree, among a task queue's newest workflows and items."""

    foreign: list[str] = field(default_factory=list)
    """Open workflows that belong to another ledger."""
    unknown: list[str] = field(default_factory=list)
    """Open workflows of this ledger whose item or run it does not have."""
    finished: list[str] = field(default_factory=list)
    """Items that are open in the ledger, although their workflows have finished since."""


async def audit(workflows: WorkflowClient) -> Audit:
    found, ledger, queue = Audit(), workflows.ledger, workflows.task_queue
    query = f"TaskQueue = {json.dumps(queue)} AND ExecutionStatus = 'Running'"
    async for workflow in workflows.temporal.list_workflows(query, limit=_WORKFLOWS_CHECKED):
        owner = await ledger_of(workflow)
        if owner not in (None, ledger.id):
            found.foreign.append(workflow.id)
        elif owner is not None:
            get = run_rows.get if workflow.workflow_type == messages.RUN_WORKFLOW else item_rows.get
            if await ledger.read(get, workflow.id) is None:
                found.unknown.append(workflow.id)

    async def check(row: item_rows.ItemRow) -> None:
        workflow = await workflows.describe(row.id)
        if workflow is None or workflow.raw_info.status not in _FINISHED or workflow.close_time is None:
            return
        # Skip an item that finished just now, or that was opened again after its workflow had closed.
        latest = await ledger.read(item_rows.get, row.id)
        if latest == row and row.updated_at < timestamp(workflow.close_time.timestamp()):
            found.finished.append(row.id)

    rows = await ledger.read(item_rows.search, statuses=OPEN, task_queue=queue, limit=_ITEMS_CHECKED)
    await operator_actions.for_each(rows, check)
    return found
