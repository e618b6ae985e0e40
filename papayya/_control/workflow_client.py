"""A process's connections, and how it tells a workflow what the ledger says."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from collections.abc import Awaitable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.common import Priority, SearchAttributePair, TypedSearchAttributes
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from papayya._control.worker_metrics import Metrics
from papayya._ledger.ledger import Ledger
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._ledger.rows.run_rows import RunRow
from papayya._redaction.active_policy import current_policy
from papayya._redaction.credentials import shorten
from papayya._redaction.policy import Policy
from papayya._serialization.digests import digest
from papayya._serialization.previews import plain
from papayya._timings import Timings
from papayya._util.threads import result_of
from papayya.workflows import messages, web_ui
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import ItemSnapshot, Report, RunWorkflowInput, Totals

if TYPE_CHECKING:
    from temporalio.client import Client, WorkflowExecutionDescription

logger = logging.getLogger("papayya")

IN_THE_LEDGER = "(in the ledger)"
MAX_RESULT_CHARACTERS = 64 * 1024
RPC_TIMEOUT = timedelta(seconds=10)

_TURNS = 64
_FAIRNESS_KEY_BYTES = 64
_DEFAULT_TASK_SECONDS = 10
_STOPPED_FROM_OUTSIDE = {
    Status.WORKFLOW_EXECUTION_STATUS_TERMINATED: "its workflow was terminated",
    Status.WORKFLOW_EXECUTION_STATUS_TIMED_OUT: "its workflow timed out",
    Status.WORKFLOW_EXECUTION_STATUS_CANCELED: "its workflow was cancelled",
}


def stopped_from_outside(workflow: WorkflowExecutionDescription | None) -> str | None:
    """How the workflow was closed without the ledger hearing of it, if it was."""
    return _STOPPED_FROM_OUTSIDE.get(workflow.raw_info.status) if workflow else None


def is_open(workflow: WorkflowExecutionDescription | None) -> bool:
    return workflow is not None and workflow.raw_info.status == Status.WORKFLOW_EXECUTION_STATUS_RUNNING


def _short(text: str | None, limit: int = 300) -> str | None:
    return None if text is None else shorten(text, limit)


@dataclass(frozen=True, kw_only=True)
class WorkflowClient:
    ledger: Ledger
    temporal: Client
    task_queue: str
    indexed: bool
    metrics: Metrics
    timings: Timings
    permits: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_TURNS))
    """One is held from asking something of a workflow until it answers, so a burst cannot swamp Temporal."""
    rules: Policy | None = None
    """One drive's `observe` policy, in place of the process's."""

    @property
    def _task_timeout(self) -> timedelta | None:
        """Temporal's default, unless that would let a frozen host keep a task for longer than an activity."""
        seconds = self.timings.heartbeat_seconds
        return timedelta(seconds=seconds) if seconds < _DEFAULT_TASK_SECONDS else None

    def totals(self, row: ItemRow) -> Totals:
        return Totals(
            steps=row.step_count,
            tokens=row.tokens,
            cost_usd=row.cost_usd,
            cost_priced=not row.unpriced_steps,
            outcome=row.outcome,
            outcome_reason=_short(row.outcome_reason),
        )

    def snapshot(self, row: ItemRow, result: ItemValues | None = None) -> ItemSnapshot:
        rules = self.rules or current_policy()
        # An operator types a quarantine's reason. Other reasons were cleaned where they were made.
        reason = rules.clean_text(row.reason) if row.reason and row.status == "quarantine" else row.reason
        standing = ItemSnapshot(
            ledger=self.ledger.id,
            revision=row.revision,
            epoch=row.epoch,
            status=row.status,
            reason=_short(reason, 2500),
            host=row.host_id and messages.host_queue(row.task_queue or self.task_queue, row.host_id),
            offered=row.offered,
            wake_at=row.wake_at,
            run=_short(row.run_id),
            item_id=_short(row.item_id),
            tenant=_short(row.partition_key),
            indexed=self.indexed,
            heartbeat_seconds=self.timings.heartbeat_seconds,
            pickup_seconds=self.timings.pickup_seconds,
            has_callback=row.callback_url is not None,
            approvals=json.loads(row.approvals) if row.approvals else [],
            error_code=row.error_code,
        )
        if result is not None:
            standing.error = _short(result.error and rules.clean_text(result.error), 2000)
            standing.output = _workflow_result(row.id, result.output, rules)
        return standing

    async def report_from_ledger(self, row: ItemRow) -> Report:
        """A report on an item that no drive in this process can speak for."""
        result = None
        if row.status in item_rows.FINISHED:
            result = await result_of(self.ledger.read(item_rows.values_of, row.id))
        return Report(epoch=row.epoch, totals=self.totals(row), standing=self.snapshot(row, result))

    def check_ledger(self, ledger: str | None, item: str) -> None:
        """Refuse another ledger's item, leaving it for a process that has that ledger."""
        if ledger not in (None, self.ledger.id):
            raise ApplicationError(
                f"Item {item!r} is in a different ledger from this process's ({self.ledger.location}). "
                "Give every worker and client of this task queue the same PAPAYYA_DATABASE_URL.",
                type="WrongLedger",
                category=ApplicationErrorCategory.BENIGN,
            )

    def missing_from_ledger(self, kind: str, id: str) -> ApplicationError:
        """Log that an item or a run has a workflow but is not in the ledger, and give the error to end it."""
        message = (
            f"The {kind} {id!r} has a workflow but is not in the ledger ({self.ledger.location}), which was "
            "probably restored from an older backup. Its input is lost, so submit it again."
        )
        logger.warning("%s", message)
        return ApplicationError(
            message, type="InputError", non_retryable=True, category=ApplicationErrorCategory.BENIGN
        )

    async def start_workflow(self, row: ItemRow, input: Any, report: Report, *, eager: bool = False) -> None:
        """Raises `WorkflowAlreadyStartedError` if the item has an open workflow."""
        state = ItemState()
        state.apply_report(report)
        tenant = state.standing.tenant
        if tenant is not None and len(tenant.encode()) > _FAIRNESS_KEY_BYTES:
            tenant = digest(tenant)
        await self.temporal.start_workflow(
            row.agent,
            args=[input, {messages.ENVELOPE: state.to_wire()}],
            id=row.id,
            task_queue=row.task_queue or self.task_queue,
            memo={"Ledger": self.ledger.id},
            search_attributes=TypedSearchAttributes(web_ui.search_attributes(state)),
            static_summary=web_ui.code(shorten(" ".join(filter(None, (row.agent, row.item_id))), 80)),
            priority=Priority(fairness_key=tenant),
            request_eager_start=eager,
            task_timeout=self._task_timeout,
            rpc_timeout=RPC_TIMEOUT,
        )

    async def ensure_workflow(self, row: ItemRow, input: Any) -> bool:
        """Start the workflow of an item that no drive holds. False if it already has an open one."""
        try:
            await self.start_workflow(row, input, await self.report_from_ledger(row))
        except WorkflowAlreadyStartedError:
            return False
        return True

    async def restart_workflow(self, id: str) -> None:
        """Give an open item a workflow: its submitter died before starting one, or Temporal has lost it."""
        row = await result_of(self.ledger.read(item_rows.get, id))
        if row is None or row.status not in item_rows.OPEN or row.turn is not None:
            return
        if await self.ensure_workflow(row, IN_THE_LEDGER):
            logger.info("Item %s had no workflow, so one was started.", row.id)

    async def start_run(self, run: RunRow) -> None:
        """Start the workflow of a submitted run, unless it has an open one."""
        attributes = [SearchAttributePair(messages.RUN, run.id)] if self.indexed else []
        with contextlib.suppress(WorkflowAlreadyStartedError):
            await self.temporal.start_workflow(
                messages.RUN_WORKFLOW,
                RunWorkflowInput(
                    ledger=self.ledger.id, heartbeat_seconds=self.timings.heartbeat_seconds
                ).to_wire(),
                id=run.id,
                task_queue=run.task_queue or self.task_queue,
                memo={"Ledger": self.ledger.id},
                search_attributes=TypedSearchAttributes(attributes),
                static_summary=web_ui.code(shorten(" ".join(filter(None, (run.agent, run.name))), 80)),
                rpc_timeout=RPC_TIMEOUT,
            )

    async def wake_run(self, id: str) -> None:
        """Have a submitted run look at its items now, rather than when its timer fires."""
        run = await result_of(self.ledger.read(run_rows.get, id))
        if run is not None and run.task_queue and not run.delivered:
            await self.signal(id, messages.WAKE, None)

    async def cancel(self, id: str) -> bool:
        """Ask for a workflow's cancellation. False if there is no open one."""
        return await _reached(self.temporal.get_workflow_handle(id).cancel(rpc_timeout=RPC_TIMEOUT))

    async def describe(self, id: str) -> WorkflowExecutionDescription | None:
        try:
            return await self.temporal.get_workflow_handle(id).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None

    async def send_snapshot(self, row: ItemRow) -> None:
        """Tell the item's workflow, if it has an open one, how the item stands in the ledger."""
        await self.signal(row.id, messages.REPORT, (await self.report_from_ledger(row)).to_wire())

    async def signal(self, id: str, signal: str, body: Any) -> bool:
        """Signal a workflow. False if there is no open one."""
        return await _reached(
            self.temporal.get_workflow_handle(id).signal(signal, body, rpc_timeout=RPC_TIMEOUT)
        )


async def _reached(request: Awaitable[None]) -> bool:
    try:
        await request
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return False
    return True


def _workflow_result(id: str, output: str | None, rules: Policy) -> Any:
    """Other programs read it, so it is the whole output or a reference, and never a redacted copy."""
    if output is None:
        return None
    if len(output) <= MAX_RESULT_CHARACTERS and rules.capture_outputs:
        data = plain(json.loads(output))
        if rules.clean(data) == data:
            return data
    return {"papayya_item": id, "characters": len(output), "read_with": "client.items.get(papayya_item)"}
