"""Starts the workflows of child items in turn, and tells a parent's workflow that its wait is over."""

from collections.abc import Sequence

from papayya._control import operator_actions
from papayya._control.workflow_client import IN_THE_LEDGER, WorkflowClient, stopped_from_outside
from papayya._ledger.commands import children, decisions
from papayya._ledger.rows.item_rows import ItemRow
from papayya._statuses import ItemStatus
from papayya._util.clock import timestamp


async def start(workflows: WorkflowClient, rows: Sequence[ItemRow]) -> None:
    """Give each child a workflow, or tell the one that it has what the ledger says."""

    async def start_one(row: ItemRow) -> None:
        if not await workflows.ensure_workflow(row, IN_THE_LEDGER):
            await workflows.send_snapshot(row)

    await operator_actions.for_each(rows, start_one)


async def follow_up(workflows: WorkflowClient, row: ItemRow, *, is_repeat: bool = False) -> None:
    """Do what follows for an item's family once the item has come to rest.

    With `is_repeat`, an earlier try may have admitted children without starting their workflows.
    """
    ledger = workflows.ledger
    if row.child_run is not None and row.status == ItemStatus.CANCELLED:
        unsent = await ledger.read(decisions.unsent, workflows.task_queue, timestamp(2**32), row.id)
        await operator_actions.for_each(unsent, lambda pair: operator_actions.send(workflows, *pair))
    if row.parent_id is None:
        return
    advance = await ledger.write(children.advance, row.id, is_repeat=is_repeat)
    await start(workflows, advance.next)
    if (
        (parent := advance.parent) is None
        or parent.host_id is not None
        or await workflows.send_snapshot(parent)
    ):
        return
    if reason := stopped_from_outside(await workflows.describe(parent.id)):
        await follow_up(
            workflows, await ledger.write(operator_actions.record_cancellation, parent.id, reason)
        )
    else:
        await workflows.restart_workflow(parent.id)
