"""Finds and deletes workflows in Temporal. Every coroutine here runs on the connections' loop."""

import asyncio
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowExecution as Listed
from temporalio.service import RPCStatusCode

from papayya._control.operator_actions import for_each
from papayya._control.workflow_client import (
    RPC_TIMEOUT,
    UNREADABLE,
    WorkflowClient,
    ignoring_status,
    in_time,
    ledger_of,
)
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya.client._erasure.subject import Subject
from papayya.client._erasure.survey import pages
from papayya.workflows import messages

_IDS_IN_A_QUERY = 50
_SCHEDULER_PREFIX = "temporal-sys-scheduler:"


class Execution(NamedTuple):
    """One history. A workflow's id has several if it continued as new, or its item was opened again."""

    id: str
    run_id: str


class _Expected(NamedTuple):
    type: str
    task_queue: str


async def of_work(
    workflows: WorkflowClient, items: Iterable[ItemRow], runs: Iterable[RunRow]
) -> set[Execution]:
    """The histories of these items and runs. Another program's workflow that has the same id is left out."""
    wanted = {row.id: _Expected(row.agent, row.task_queue) for row in items if row.task_queue}
    for run in runs:
        if run.task_queue:
            wanted[run.id] = _Expected(messages.RUN_WORKFLOW, run.task_queue)
        if run.batch_since is not None:
            queue = run.task_queue or workflows.task_queue
            wanted[messages.batch_workflow_id(run.id)] = _Expected(messages.BATCH_WORKFLOW, queue)
    found = set[Execution]()

    async def consider(workflow: Listed | None) -> None:
        if workflow and workflow.id in wanted and await _is_ours(workflows, workflow, wanted[workflow.id]):
            found.add(Execution(workflow.id, workflow.run_id))

    async def look_up(page: Sequence[str]) -> None:
        for workflow in await _listed(workflows, _one_of("WorkflowId", page)):
            await consider(workflow)

    async def describe(id: str) -> None:
        await consider(await workflows.describe(id))

    await for_each(pages(wanted, _IDS_IN_A_QUERY), look_up)
    await for_each(wanted, describe)  # The listing lags behind, so it may lack an id's newest history.
    return found


async def of_pruned_items(workflows: WorkflowClient, subject: Subject) -> set[Execution]:
    """The histories that outlive their items. Search attributes have a tenant and a key, but no user."""
    if not workflows.indexed or subject.user_id is not None or subject.session_id is not None:
        return set()
    terms: Mapping[str, str | None] = {
        "TaskQueue": workflows.task_queue,
        "PapayyaTenant": subject.partition_key,
        "PapayyaItemId": subject.item_id,
    }
    query = " AND ".join(f"{name} = {_quoted(value)}" for name, value in terms.items() if value is not None)
    return {
        Execution(each.id, each.run_id)
        for each in await _listed(workflows, query)
        if await ledger_of(each) in (None, UNREADABLE, workflows.ledger.id)
        and await workflows.ledger.read(item_rows.get, each.id) is None
    }


async def of_schedule(workflows: WorkflowClient, id: str) -> set[Execution]:
    """The histories that have a schedule's input: one for each time that it fired, and its own."""
    fired = await _listed(workflows, f"TemporalScheduledById = {_quoted(id)}")
    with ignoring_status(RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.INVALID_ARGUMENT):
        own = f"WorkflowId = {_quoted(_SCHEDULER_PREFIX + id)} AND TemporalNamespaceDivision IS NOT NULL"
        fired += await _listed(workflows, own)
    return {Execution(each.id, each.run_id) for each in fired}


async def delete(workflows: WorkflowClient, executions: Iterable[Execution]) -> None:
    """Ask Temporal to delete histories. It terminates those that are open, and deletes in the background."""
    temporal, service = workflows.temporal, workflows.temporal.workflow_service

    async def delete_one(each: Execution) -> None:
        target = WorkflowExecution(workflow_id=each.id, run_id=each.run_id)
        request = DeleteWorkflowExecutionRequest(namespace=temporal.namespace, workflow_execution=target)
        with ignoring_status(RPCStatusCode.NOT_FOUND):
            await in_time(service.delete_workflow_execution(request, retry=True, timeout=RPC_TIMEOUT))

    await for_each(executions, delete_one)


async def delete_schedule(workflows: WorkflowClient, id: str) -> None:
    """The schedule may be gone already, if `delete` was given the workflow in which Temporal runs it."""
    with ignoring_status(RPCStatusCode.NOT_FOUND):
        await in_time(workflows.temporal.get_schedule_handle(id).delete(rpc_timeout=RPC_TIMEOUT))


async def wait_until_gone(workflows: WorkflowClient, executions: Iterable[Execution], deadline: float) -> int:
    """Return how many of these histories Temporal still has, once that is none or the deadline has passed."""
    pending, pause = 0, 0.05
    for left in pages(executions, _IDS_IN_A_QUERY):
        while (left := await _remaining(workflows, left)) and time.monotonic() < deadline:
            pause = min(pause * 1.5, 1)
            await asyncio.sleep(pause)
        pending += len(left)
    return pending


async def _remaining(workflows: WorkflowClient, page: list[Execution]) -> list[Execution]:
    """Temporal deletes a history apart from its entry in the listing, which has the memo."""
    listed = {each.run_id for each in await _listed(workflows, _one_of("RunId", (e.run_id for e in page)))}
    left = [each for each in page if each.run_id in listed]

    async def describe(each: Execution) -> None:
        with ignoring_status(RPCStatusCode.NOT_FOUND):
            handle = workflows.temporal.get_workflow_handle(each.id, run_id=each.run_id)
            await in_time(handle.describe(rpc_timeout=RPC_TIMEOUT))
            left.append(each)

    await for_each((each for each in page if each.run_id not in listed), describe)
    return left


async def _listed(workflows: WorkflowClient, query: str) -> list[Listed]:
    listing, found = workflows.temporal.list_workflows(query, rpc_timeout=RPC_TIMEOUT), []
    while (each := await in_time(anext(listing, None))) is not None:
        found.append(each)
    return found


async def _is_ours(workflows: WorkflowClient, workflow: Listed, expected: _Expected) -> bool:
    if workflow.workflow_type != expected.type:
        return False
    if (ledger := await ledger_of(workflow)) in (None, UNREADABLE):  # Our own earlier key may have been lost.
        return workflow.task_queue == expected.task_queue
    return ledger == workflows.ledger.id


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _one_of(attribute: str, texts: Iterable[str]) -> str:
    return f"{attribute} IN ({', '.join(map(_quoted, texts))})"
