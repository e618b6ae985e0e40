"""What a host does for its workflows: steps, `drive` and `settle`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from papayya._control.workflow_client import WorkflowClient
from papayya._fences import FenceViolation
from papayya._ledger.commands import decisions
from papayya._ledger.ownership import claims, leases
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.approval_rows import Ruling
from papayya._ledger.rows.item_rows import ItemRow
from papayya._redaction import credentials
from papayya._serialization import digests, values
from papayya._util.threads import result_of
from papayya.activities._bridge.report_sender import LINGER_SECONDS
from papayya.activities._bridge.temporal_backend import Summary, TemporalBackend
from papayya.activities.heartbeat import heartbeating
from papayya.durable._attempt.backend import Retry
from papayya.errors import EncodingError, PapayyaAPIError
from papayya.workflows import messages
from papayya.workflows.messages import (
    AttemptInput,
    Origin,
    Report,
    StepInput,
    StepResult,
    SyncInput,
    SyncResult,
)

logger = logging.getLogger("papayya")

Claimer = Callable[[str, str, bool], Awaitable[FenceViolation | None]]
"""Takes an item if it is on offer, and starts its body: id, agent, and whether to take a failed one.

It gives the ledger's refusal, if a fence keeps the item from starting.
"""

_EXPECTED = ApplicationErrorCategory.BENIGN
_RECORDED_EARLIER = Summary({"reason": "this step had already ended; `papayya logs` shows it"})


class ItemActivities:
    def __init__(self, workflows: WorkflowClient, host_id: str, links: Mapping[str, TemporalBackend]) -> None:
        self._workflows, self._host_id, self._links = workflows, host_id, links
        self._refused: set[str | None] = set()

    @activity.defn(dynamic=True)
    async def step(self, arguments: Sequence[RawValue]) -> dict[str, Any]:
        """Let the body run one attempt of a step, and return its summary with whatever comes next.

        It is `park` too, where a fence has objected to the step.
        """
        order = StepInput.model_validate(activity.payload_converter().from_payload(arguments[0].payload))
        link = self._link(order.epoch)
        if link is None:
            return StepResult(**_RECORDED_EARLIER.shown, workflow_report=await self._from_ledger()).to_wire()
        step = link.steps.get(order.number)
        with heartbeating(lambda: step.waiting if step else None), link.reports.attached(order.seen):
            earlier = link.summaries.get(order.number, _RECORDED_EARLIER)
            ended = await link.let_go(step, order.trip) if step else earlier
            if isinstance(ended, FenceViolation):
                report = (await link.reports.carry(0)).model_copy(update={"refusal": ended})
                return StepResult(outcome="refused", reason=ended.reason, workflow_report=report).to_wire()
            if isinstance(ended, Retry):
                raise ApplicationError(
                    credentials.shorten(ended.message, 500),
                    type=ended.error_type,
                    next_retry_delay=timedelta(seconds=max(ended.delay, 0.001)),
                    category=_EXPECTED,
                )
            report = await link.reports.carry(LINGER_SECONDS)
            link.reports.answered(order.number)
        result = StepResult(**ended.shown, workflow_report=report).to_wire()
        if ended.failure is None:
            return result
        kind, _, message = ended.failure.partition(": ")
        raise ApplicationError(message or kind, result, type=kind, non_retryable=True, category=_EXPECTED)

    async def take(self, wire: dict[str, Any], claim: Claimer) -> dict[str, Any]:
        """`drive` on an agent's queue: become the item's host, and report its first move."""
        order, info = AttemptInput.model_validate(wire), activity.info()
        id = await self._find(order.origin)
        # A workflow started anew under the id of a failed item is a request to try it again.
        again = order.origin.ledger is None and info.attempt == 1
        # A claim that has begun must be seen through, even if this activity is cancelled.
        with heartbeating():
            refusal = await asyncio.shield(claim(id, str(info.workflow_type), again))
            link = self._link()
            if link is None:
                return (await self._from_ledger()).model_copy(update={"refusal": refusal}).to_wire()
        with heartbeating(), link.reports.attached(0):
            link.reports.rewind(0, None)
            return (await link.reports.carry(LINGER_SECONDS, with_standing=True)).to_wire()

    @activity.defn(name=messages.DRIVE)
    async def attempt(self, wire: dict[str, Any]) -> dict[str, Any]:
        """`drive` on the host's own queue: wait for the body's next move."""
        order = AttemptInput.model_validate(wire)
        link = self._link(order.epoch)
        if link is None:
            return (await self._from_ledger()).to_wire()
        with heartbeating(lambda: order.note), link.reports.attached(order.seen):
            link.reports.rewind(order.seen, order.note)
            return (await link.reports.carry(None)).to_wire()

    @activity.defn(name=messages.PARK)
    async def park(self, wire: dict[str, Any]) -> dict[str, Any]:
        """`park` on the shared queue, for an item that has not started."""
        id = await self._find(AttemptInput.model_validate(wire).origin)
        row = await result_of(self._workflows.ledger.write(claims.park_if_fenced, id))
        return (await self._workflows.report_from_ledger(row)).to_wire()

    @activity.defn(name=messages.SETTLE)
    async def settle(self, wire: dict[str, Any]) -> dict[str, Any]:
        """Apply a signal in the ledger, free the item if its host is dead, and say how it stands."""
        order, ledger = SyncInput.model_validate(wire), self._workflows.ledger
        id = await self._find(order.origin)
        row, refusal = await result_of(ledger.write(leases.evict_dead_host, id, self._host_id)), None
        if (decision := order.decision) is not None:
            ruling = Ruling(**decision.ruling.model_dump()) if decision.ruling else None
            fields = {**decision.model_dump(), "ruling": ruling}
            row, refusal = await result_of(ledger.write(decisions.apply_signal, id, **fields))
            if refusal is None and row.run_id != row.id and decision.action != "cancel":
                await self._workflows.wake_run(row.run_id)
        elif row.approvals:
            row = await result_of(ledger.write(decisions.expire_approvals, id))
        if order.known is not None and order.known.is_ahead_of(self._workflows.snapshot(row)):
            row = await result_of(ledger.write(item_rows.raise_revision_above, id, order.known.revision))
            logger.warning(
                "The ledger is older than the workflow of item %s, as after a restore from a backup. "
                "The item goes on from what the ledger has.",
                id,
            )
        report = await self._workflows.report_from_ledger(row)
        return SyncResult(report=report, refusal=refusal and credentials.shorten(refusal)).to_wire()

    def _link(self, epoch: int | None = None) -> TemporalBackend | None:
        link = self._links.get(str(activity.info().workflow_id))
        return link if link and link.bound and epoch in (None, link.lease.epoch) else None

    async def _from_ledger(self) -> Report:
        id, ledger = str(activity.info().workflow_id), self._workflows.ledger
        unlinked = id not in self._links
        row = await result_of(ledger.write(item_rows.lock, id))
        if row.host_id == self._host_id and unlinked and id not in self._links:
            # A claim was committed, but the answer was lost and no body started.
            lease = leases.Lease(id, self._host_id, row.epoch)
            row = await result_of(ledger.write(leases.release, lease, leases.Release()))
        return await self._workflows.report_from_ledger(row)

    async def _find(self, origin: Origin) -> str:
        """The item's id, once it is known to be in this ledger. One started from outside is created."""
        info, ledger = activity.info(), self._workflows.ledger
        id = str(info.workflow_id)
        try:
            self._workflows.check_ledger(origin.ledger, id)
        except ApplicationError as error:
            if origin.ledger not in self._refused:
                self._refused.add(origin.ledger)
                logger.warning("%s", error.message)
            raise
        try:
            if origin.ledger is None:
                tree = values.encode(origin.input, "The item's input")
                row = ItemRow(
                    id=id,
                    run_id=id,
                    agent=str(info.workflow_type),
                    partition_key=origin.tenant,
                    status="queued",
                    submitted=True,
                    call_style="input",
                    task_queue=origin.task_queue,
                    input_fingerprint=digests.fingerprint(tree),
                )
                await result_of(ledger.write(item_rows.get_or_create, row, values.write(tree)))
            elif info.attempt > 1 and await result_of(ledger.read(item_rows.get, id)) is None:
                raise self._workflows.missing_from_ledger("item", id)
        except (PapayyaAPIError, EncodingError) as error:
            raise ApplicationError(
                str(error), type="InputError", non_retryable=True, category=_EXPECTED
            ) from None
        return id
