"""A process's connections, and how it tells a workflow what the ledger says."""

import asyncio
import json
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.common import Priority, TypedSearchAttributes
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from papayya.db import items
from papayya.db.items import ItemRow, ItemValues
from papayya.db.ledger import Ledger
from papayya.durable.previews import digest, plain, shorten
from papayya.threads import result_of
from papayya.workflows import display, messages
from papayya.workflows.messages import Origin, Report, Standing, Totals
from papayya.workflows.state import ItemState

MAX_RESULT_CHARACTERS = 64 * 1024
RPC_TIMEOUT = timedelta(seconds=10)

_TURNS = 64
_FAIRNESS_KEY_BYTES = 64
_STOPPED_FROM_OUTSIDE = {
    WorkflowExecutionStatus.TERMINATED: "its workflow was terminated",
    WorkflowExecutionStatus.TIMED_OUT: "its workflow timed out",
    WorkflowExecutionStatus.CANCELED: "its workflow was cancelled",
}


def totals_of(row: ItemRow) -> Totals:
    return Totals(
        steps=row.step_count,
        tokens=row.tokens,
        cost_usd=row.cost_usd,
        cost_priced=not row.unpriced_steps,
        outcome=row.outcome,
        outcome_reason=_short(row.outcome_reason),
    )


def stopped_from_outside(workflow: WorkflowExecutionDescription | None) -> str | None:
    """How the workflow was closed without the ledger hearing of it, if it was."""
    return _STOPPED_FROM_OUTSIDE.get(workflow.status) if workflow and workflow.status else None


def _short(text: str | None, limit: int = 300) -> str | None:
    return None if text is None else shorten(text, limit)


@dataclass(frozen=True, kw_only=True)
class Site:
    ledger: Ledger
    temporal: Client
    task_queue: str
    indexed: bool
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_TURNS))
    """One is held from asking something of a workflow until it answers, so a burst cannot swamp Temporal."""

    def standing(self, row: ItemRow, result: ItemValues | None = None) -> Standing:
        standing = Standing(
            ledger=self.ledger.id,
            revision=row.revision,
            epoch=row.epoch,
            status=row.status,
            reason=_short(row.reason, 2500),
            host=row.host_id and messages.host_queue(row.task_queue or self.task_queue, row.host_id),
            offered=row.offered,
            wake_at=row.wake_at,
            run=_short(row.run_id),
            item_id=_short(row.item_id),
            tenant=_short(row.partition_key),
            indexed=self.indexed,
            error_code=row.error_code,
        )
        if result is not None:
            standing.error = _short(result.error, 2000)
            standing.output = _workflow_result(row.id, result.output)
        return standing

    async def report(self, row: ItemRow) -> Report:
        """A report on an item that no drive in this process can speak for."""
        result = None
        if row.status in items.FINISHED:
            result = await result_of(self.ledger.read(items.values_of, row.id))
        return Report(epoch=row.epoch, totals=totals_of(row), standing=self.standing(row, result))

    def check_ledger(self, origin: Origin, item: str) -> None:
        """Refuse another ledger's item, leaving it for a process that has that ledger."""
        if origin.ledger not in (None, self.ledger.id):
            raise ApplicationError(
                f"Item {item!r} is in a different ledger from this process's ({self.ledger.location}). "
                "Give every worker and client of this task queue the same PAPAYYA_DATABASE_URL.",
                type="WrongLedger",
                category=ApplicationErrorCategory.BENIGN,
            )

    async def start_workflow(self, row: ItemRow, input: Any, report: Report, *, eager: bool = False) -> None:
        """Raises `WorkflowAlreadyStartedError` if the item has an open workflow."""
        state = ItemState()
        state.hear(report)
        tenant = state.standing.tenant
        if tenant is not None and len(tenant.encode()) > _FAIRNESS_KEY_BYTES:
            tenant = digest(tenant)
        await self.temporal.start_workflow(
            row.agent,
            args=[input, {messages.ENVELOPE: state.wire()}],
            id=row.id,
            task_queue=row.task_queue or self.task_queue,
            memo={"Ledger": self.ledger.id},
            search_attributes=TypedSearchAttributes(display.search_attributes(state)),
            static_summary=display.code(shorten(" ".join(filter(None, (row.agent, row.item_id))), 80)),
            priority=Priority(fairness_key=tenant),
            request_eager_start=eager,
            rpc_timeout=RPC_TIMEOUT,
        )

    async def describe(self, id: str) -> WorkflowExecutionDescription | None:
        try:
            return await self.temporal.get_workflow_handle(id).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None

    async def tell(self, id: str, signal: str, body: Any) -> bool:
        """Signal the item's workflow. False if it has no open one."""
        try:
            await self.temporal.get_workflow_handle(id).signal(signal, body, rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return False
        return True


def _workflow_result(id: str, output: str | None) -> Any:
    if output is None:
        return None
    if len(output) <= MAX_RESULT_CHARACTERS:
        return plain(json.loads(output))
    return {"papayya_item": id, "characters": len(output), "read_with": "client.items.get(papayya_item)"}
