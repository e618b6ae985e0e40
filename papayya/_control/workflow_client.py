"""Starts, signals and queries papayya's workflows, and tells them what the ledger says."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.common import Priority, SearchAttributePair, TypedSearchAttributes
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from papayya._control.worker_metrics import Metrics
from papayya._ledger.ledger import Ledger
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._redaction.active_policy import current_policy
from papayya._redaction.credentials import shorten
from papayya._redaction.policy import Policy
from papayya._serialization import digests, previews
from papayya._statuses import FINISHED, OPEN, ItemStatus
from papayya._timings import Timings
from papayya._util.log import logger
from papayya._util.temporal_names import fitted
from papayya._util.threads import spawn
from papayya.workflows import messages, web_ui
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import (
    BatchWorkflowInput,
    ItemQueryResult,
    ItemSnapshot,
    Report,
    RunWorkflowInput,
)

if TYPE_CHECKING:  # It is slow to import, and a command that only reads the ledger never needs it.
    from temporalio import worker
    from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription

T = TypeVar("T")

IN_THE_LEDGER = "(in the ledger)"
"""What a workflow shows as its input when no preview is at hand."""
MAX_RESULT_CHARACTERS = 64 * 1024
RPC_TIMEOUT = timedelta(seconds=10)

_PERMITS = 64
_BATCHES_DELAY_SECONDS = 1
_FAIRNESS_KEY_BYTES = 64
_STOPPED_FROM_OUTSIDE = {
    Status.WORKFLOW_EXECUTION_STATUS_TERMINATED: "its workflow was terminated",
    Status.WORKFLOW_EXECUTION_STATUS_TIMED_OUT: "its workflow timed out",
    Status.WORKFLOW_EXECUTION_STATUS_CANCELED: "its workflow was cancelled",
}


@dataclass(frozen=True)
class WorkerExtensions:
    """The program's own interceptors and plugins for Temporal's workers, beyond those that its client has."""

    interceptors: Sequence[worker.Interceptor] = ()
    plugins: Sequence[worker.Plugin] = ()


@dataclass(frozen=True, kw_only=True)
class WorkflowClient:
    """A Temporal client together with the ledger that its workflows follow. It runs on the hosts' loop."""

    ledger: Ledger
    temporal: Client
    task_queue: str
    indexed: bool
    """Whether the namespace has papayya's search attributes."""
    metrics: Metrics
    timings: Timings
    encodes: bool = False
    """Whether the client has a codec that changes payloads."""
    worker_extensions: WorkerExtensions = WorkerExtensions()
    permits: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_PERMITS))
    """An attempt holds one while it starts or ends its workflow, so that a burst cannot swamp Temporal."""
    _starting_batches: set[str] = field(default_factory=set)

    def snapshot(self, row: ItemRow, policy: Policy, result: ItemValues | None = None) -> ItemSnapshot:
        """The row as a workflow may see it: shortened, and redacted by `policy`."""
        # An operator types a quarantine's reason. Other reasons were redacted where they were made.
        is_typed = row.status == ItemStatus.QUARANTINE
        return ItemSnapshot(
            ledger=self.ledger.id,
            revision=row.revision,
            epoch=row.epoch,
            status=row.status,
            reason=_short(policy.clean_text(row.reason) if row.reason and is_typed else row.reason, 2500),
            host=row.host_id and messages.host_queue(row.task_queue or self.task_queue, row.host_id),
            offered=row.offered,
            wake_at=row.wake_at,
            run=_attribute(row.run_id),
            # No codec reaches a search attribute, and an item's key defaults to its first argument.
            item_id=None if self.encodes else _attribute(row.item_id),
            tenant=_attribute(row.partition_key),
            indexed=self.indexed,
            heartbeat_seconds=self.timings.heartbeat_seconds,
            pickup_seconds=self.timings.pickup_seconds,
            has_callback=row.callback_url is not None,
            approvals=json.loads(row.approvals) if row.approvals else [],
            waits=json.loads(row.waits) if row.waits else [],
            parent=row.parent_id,
            child_run=row.child_run,
            needs_follow_up=_needs_follow_up(row),
            output=_workflow_result(row.id, result.output, policy) if result else None,
            error=_short(result.error and policy.clean_text(result.error), 2000) if result else None,
            error_code=row.error_code,
        )

    async def report_from_ledger(self, row: ItemRow) -> Report:
        """A report on an item that has no attempt in this process."""
        result = None
        if row.status in FINISHED:
            result = await self.ledger.read(item_rows.values_of, row.id)
        snapshot = self.snapshot(row, current_policy(), result)
        return Report(epoch=row.epoch, totals=totals_of(row), snapshot=snapshot)

    async def send_snapshot(self, row: ItemRow) -> bool:
        """Tell the item's workflow what the ledger says. Returns false if it has no open one."""
        return await self.signal(row.id, messages.REPORT, await self.report_from_ledger(row))

    async def start_workflow(self, row: ItemRow, input: Any, report: Report, *, eager: bool = False) -> None:
        """Start an item's workflow. Raises `WorkflowAlreadyStartedError` if it has an open one."""
        state = ItemState()
        state.apply_report(report)
        tenant = state.snapshot.tenant
        if tenant is not None and len(tenant.encode()) > _FAIRNESS_KEY_BYTES:
            tenant = digests.digest(tenant)
        starting = self.temporal.start_workflow(
            row.agent,
            args=[input, {messages.ENVELOPE: state.to_wire()}],
            priority=Priority(fairness_key=tenant),
            request_eager_start=eager,
            task_timeout=timedelta(seconds=self.timings.workflow_task_seconds),
            **self._start_options(row, row.item_id, web_ui.search_attributes(state)),
        )
        await in_time(starting)

    async def ensure_workflow(self, row: ItemRow, input: Any) -> bool:
        """Start the workflow of an item that has no host. Returns false if it already has an open one."""
        try:
            await self.start_workflow(row, input, await self.report_from_ledger(row))
        except WorkflowAlreadyStartedError:
            return False
        return True

    async def restart_workflow(self, id: str) -> None:
        """Give an open item a workflow: its submitter died before starting one, or Temporal has lost it."""
        row = await self.ledger.read(item_rows.get, id)
        if row is None or row.status not in OPEN or row.awaits_admission:
            return
        if await self.ensure_workflow(row, IN_THE_LEDGER):
            logger.info("Item %s had no workflow, so one was started.", row.id)

    async def start_run(self, run: run_rows.RunRow) -> None:
        """Start the workflow of a submitted run, unless it has an open one."""
        input = RunWorkflowInput(ledger=self.ledger.id, heartbeat_seconds=self.timings.heartbeat_seconds)
        options = self._start_options(run, run.name, self._run_attributes(run.id))
        with contextlib.suppress(WorkflowAlreadyStartedError):
            await in_time(self.temporal.start_workflow(messages.RUN_WORKFLOW, input, **options))

    def _run_attributes(self, run_id: str) -> list[SearchAttributePair[str]]:
        return [SearchAttributePair(messages.RUN_ATTRIBUTE, fitted(run_id))] if self.indexed else []

    def _start_options(
        self, row: ItemRow | run_rows.RunRow, name: str | None, attributes: list[SearchAttributePair[str]]
    ) -> dict[str, Any]:
        return {
            "id": row.id,
            "task_queue": row.task_queue or self.task_queue,
            "memo": {"Ledger": self.ledger.id} | ({"Parent": row.parent_id} if row.parent_id else {}),
            "search_attributes": TypedSearchAttributes(attributes),
            "static_summary": web_ui.code(shorten(" ".join(filter(None, (row.agent, name))), 80)),
            "rpc_timeout": RPC_TIMEOUT,
        }

    async def wake_run(self, id: str, *, with_batches: bool = True) -> None:
        """Have a submitted run look at its items now. Its batches too."""
        run = await self.ledger.read(run_rows.get, id)
        if run is not None and run.task_queue and not run.delivered:
            await self.signal(id, messages.WAKE, None)
        if run is not None and run.batch_since is not None and with_batches:
            await self.start_batches(id)

    async def start_batches(self, run_id: str, *, wake: bool = True) -> None:
        """Start the workflow for a run's batches. If it is open, `wake` has it look at the ledger now."""
        input = BatchWorkflowInput(
            ledger=self.ledger.id, run=run_id, heartbeat_seconds=self.timings.heartbeat_seconds
        )
        attributes = self._run_attributes(run_id)
        with contextlib.suppress(WorkflowAlreadyStartedError):
            starting = self.temporal.start_workflow(
                messages.BATCH_WORKFLOW,
                input,
                id=messages.batch_workflow_id(run_id),
                task_queue=self.task_queue,
                search_attributes=TypedSearchAttributes(attributes),
                start_signal=messages.WAKE if wake else None,
                rpc_timeout=RPC_TIMEOUT,
            )
            await in_time(starting)

    def start_batches_soon(self, run_id: str) -> None:
        """Like `start_batches`, but once for all the calls of a short time."""

        async def start() -> None:
            await asyncio.sleep(_BATCHES_DELAY_SECONDS)
            self._starting_batches.discard(run_id)
            with contextlib.suppress(RPCError):  # The run's caller, or a worker's sweep, tries again.
                await self.start_batches(run_id)

        if run_id not in self._starting_batches:
            self._starting_batches.add(run_id)
            spawn(start())

    async def signal(self, id: str, name: str, body: Any) -> bool:
        """Signal a workflow. Returns false if there is no open one."""
        return await _found(self.temporal.get_workflow_handle(id).signal(name, body, rpc_timeout=RPC_TIMEOUT))

    async def cancel(self, id: str) -> bool:
        """Ask for a workflow's cancellation. Returns false if there is no open one."""
        return await _found(self.temporal.get_workflow_handle(id).cancel(rpc_timeout=RPC_TIMEOUT))

    async def describe(self, id: str) -> WorkflowExecutionDescription | None:
        """The latest workflow with this id, open or closed, or `None` if Temporal has none."""
        with ignoring_status(RPCStatusCode.NOT_FOUND):
            return await in_time(self.temporal.get_workflow_handle(id).describe(rpc_timeout=RPC_TIMEOUT))
        return None

    async def has_foreign_workflow(self, row: ItemRow) -> bool:
        """Whether the workflow with this item's id belongs to another agent or another ledger."""
        if (workflow := await self.describe(row.id)) is None:
            return False
        owner = await ledger_of(workflow) or self.ledger.id
        return (workflow.workflow_type, owner) != (row.agent, self.ledger.id)

    async def wait_for_status(self, id: str, is_wanted: Callable[[ItemQueryResult], bool]) -> None:
        """Query an item's workflow until its answer is the one wanted. There is no time limit."""
        handle = self.temporal.get_workflow_handle(id)
        while not is_wanted(await handle.query("status", result_type=ItemQueryResult)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


def _needs_follow_up(row: ItemRow) -> bool:
    is_at_rest = row.status in FINISHED or (row.host_id is None and row.status != ItemStatus.QUEUED)
    cancels_children = row.child_run is not None and row.status == ItemStatus.CANCELLED
    # A parent that runs a child itself waits only for a person to act on it.
    is_awaited = is_at_rest if row.submitted else row.detached or row.status == ItemStatus.CANCELLED
    return cancels_children or (row.parent_id is not None and is_awaited)


def totals_of(row: ItemRow) -> messages.Totals:
    return messages.Totals(
        steps=row.step_count,
        tokens=row.tokens,
        cost_usd=row.cost_usd,
        cost_priced=not row.unpriced_steps,
        outcome=row.outcome,
        outcome_reason=_short(row.outcome_reason),
    )


def stopped_from_outside(workflow: WorkflowExecutionDescription | None) -> str | None:
    """The reason to cancel an item or a run, if its workflow was closed in a way that the ledger may miss."""
    return _STOPPED_FROM_OUTSIDE.get(workflow.raw_info.status) if workflow else None


UNREADABLE = "unreadable"
"""What `ledger_of` returns for a workflow whose memo this process's codec cannot decode."""


async def ledger_of(workflow: WorkflowExecution) -> str | None:
    """The id of the ledger that a workflow follows, or `None` if papayya did not start the workflow."""
    try:
        id: str | None = await workflow.memo_value("Ledger", None)
    except Exception:  # Another team's codec made the memo, and ours may refuse it in any way.
        return UNREADABLE
    return id


def is_open(workflow: WorkflowExecutionDescription | None) -> bool:
    return workflow is not None and workflow.raw_info.status == Status.WORKFLOW_EXECUTION_STATUS_RUNNING


@contextlib.contextmanager
def ignoring_status(*statuses: RPCStatusCode) -> Iterator[None]:
    """Like `contextlib.suppress`, for Temporal's errors with these status codes."""
    try:
        yield
    except RPCError as error:
        if error.status not in statuses:
            raise


async def in_time(request: Awaitable[T]) -> T:
    """Await a call to Temporal, and raise `RPCError` if it takes too long.

    The call's own `rpc_timeout` does not cover reconnecting, which takes minutes when packets are dropped.
    """
    try:
        async with asyncio.timeout(2 * RPC_TIMEOUT.total_seconds()):
            return await request
    except TimeoutError:
        raise RPCError("it did not answer in time", RPCStatusCode.DEADLINE_EXCEEDED, b"") from None


async def _found(request: Awaitable[None]) -> bool:
    with ignoring_status(RPCStatusCode.NOT_FOUND):
        await in_time(request)
        return True
    return False


def _short(text: str | None, limit: int = 300) -> str | None:
    return None if text is None else shorten(text, limit)


def _attribute(text: str | None) -> str | None:
    """The value for a search attribute."""
    return None if text is None else fitted(shorten(text))


def _workflow_result(id: str, output: str | None, policy: Policy) -> Any:
    """The whole output, or else a reference to it. Other programs read it, so it is never a redacted copy."""
    if output is None:
        return None
    if len(output) <= MAX_RESULT_CHARACTERS and policy.capture_outputs:
        data = previews.plain(json.loads(output))
        if policy.clean(data) == data:
            return data
    return {"papayya_item": id, "characters": len(output), "read_with": "client.items.get(papayya_item)"}
