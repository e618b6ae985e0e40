"""The activities of the item workflow, other than its steps."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, cast

from temporalio import activity
from temporalio.exceptions import ApplicationError

from papayya._control import child_workflows
from papayya._control.workflow_client import WorkflowClient
from papayya._fences import FenceViolation
from papayya._ledger.commands import decisions, waits
from papayya._ledger.ownership import claims, eviction, leases
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.approval_rows import Ruling
from papayya._ledger.rows.wait_rows import Event
from papayya._redaction.active_policy import current_policy
from papayya._redaction.credentials import shorten
from papayya._serialization import digests, values
from papayya._statuses import Action, ItemStatus
from papayya._util.log import logger
from papayya.activities._bridge.temporal_backend import TemporalBackend
from papayya.activities.expected_errors import check_ledger, expected_error, missing_from_ledger
from papayya.activities.heartbeat import heartbeating
from papayya.errors import EncodingError, PapayyaAPIError
from papayya.workflows import messages
from papayya.workflows.messages import AttemptInput, Report, SyncInput, SyncResult

Claimer = Callable[[str, str, bool], Awaitable[FenceViolation | None]]
"""Claims an item if it is on offer, and starts its body. Returns the fence that refused it, if one did.

Its arguments are the item's id, the agent's name, and whether to claim an item that has failed.
"""


def submitted_row(id: str, agent: str, task_queue: str, **fields: Any) -> item_rows.ItemRow:
    """The row of a new item that belongs to no run, and waits for a worker."""
    row = item_rows.ItemRow(id=id, run_id=id, agent=agent, task_queue=task_queue, **fields)
    return dataclasses.replace(row, status=ItemStatus.QUEUED, submitted=True, call_style="input")


class ItemActivities:
    """`backends` is the host's own table of its items. It maps an item that is being claimed to `None`."""

    def __init__(
        self, workflows: WorkflowClient, host_id: str, backends: Mapping[str, TemporalBackend | None]
    ) -> None:
        self._workflows, self._ledger = workflows, workflows.ledger
        self._host_id, self._backends = host_id, backends
        self._other_ledgers: set[str | None] = set()

    async def claim_item(self, input: AttemptInput, claim: Claimer) -> Report:
        """Become the item's host, and return the body's first report. `ItemWorker` registers this."""
        id, info = await self._find_or_create(input.origin), activity.info()
        # A workflow that is started from outside under the id of a failed item asks to try it again.
        retry_failed = input.origin.ledger is None and info.attempt == 1
        with heartbeating():
            try:
                async with asyncio.timeout(2 * self._workflows.timings.lease_seconds):
                    # A claim that has begun must finish, even if this activity is cancelled.
                    refusal = await asyncio.shield(claim(id, str(info.workflow_type), retry_failed))
            except TimeoutError:  # Temporal tries again, perhaps on a worker that can reach the ledger.
                raise expected_error("The ledger has not answered this worker's claim.") from None
            if backend := self._backends.get(id):
                return await backend.reports.first_report()
            return (await self.report_from_ledger()).model_copy(update={"refusal": refusal})

    @activity.defn(name=messages.POLL_ITEM)
    async def poll_item(self, input: AttemptInput) -> Report:
        """Wait until the body has something to report."""
        if (backend := self.backend(input.epoch)) is None:
            return await self.report_from_ledger()
        backend.steps.stretch.end()
        with heartbeating(lambda: input.wait_reason):
            return await backend.reports.poll(input.last_request, input.wait_reason)

    @activity.defn(name=messages.PARK)
    async def park_item(self, input: AttemptInput) -> Report:
        """Pause an item that a fence has kept from starting. Any process may run this."""
        id = await self._find_or_create(input.origin)
        row = await self._ledger.write(claims.park_if_fenced, id)
        return await self._workflows.report_from_ledger(row)

    @activity.defn(name=messages.SYNC_WITH_LEDGER)
    async def sync_with_ledger(self, input: SyncInput) -> SyncResult:
        """Evict the item's host if it is dead, apply a signal, and report. Any process may run this."""
        id, write = await self._find_or_create(input.origin), self._ledger.write
        row, refusal = await write(eviction.evict_dead_host, id, self._host_id), None
        if (signal := input.decision) is not None:
            ruling = Ruling(**signal.ruling.model_dump()) if signal.ruling else None
            action = cast(Action, signal.action)  # The ledger only records the action of a malformed signal.
            event = Event(**signal.event.model_dump()) if signal.event else None
            decision = decisions.Decision(action, signal.reason, signal.by, signal.budget_usd, ruling, event)
            applied = write(decisions.apply_from_signal, id, decision, signal.request_id, signal.malformed)
            row, refusal = await applied
            if refusal is None and row.run_id != row.id and action != "cancel":
                await self._workflows.wake_run(row.run_id)
        else:  # So an event that was signalled while no process was up comes before its wait's deadline.
            row = await write(decisions.expire_approvals, id) if row.approvals else row
            row = await write(waits.expire, id) if row.waits else row
        if input.known and input.known.is_ahead_of(self._workflows.snapshot(row, current_policy())):
            row = await write(item_rows.raise_revision_above, id, input.known.revision)
            logger.warning(
                "The ledger is older than the workflow of item %s, as after a restore from a backup. "
                "The item goes on from what the ledger has.",
                id,
            )
        report = await self._workflows.report_from_ledger(row)
        return SyncResult(report=report, refusal=refusal and shorten(refusal))

    @activity.defn(name=messages.FOLLOW_UP)
    async def follow_up(self, origin: messages.Origin) -> None:
        """Start the item's next sibling, wake its parent, or cancel its children. Any process can."""
        if row := await self._ledger.read(item_rows.get, await self._find_or_create(origin)):
            with heartbeating():
                await child_workflows.follow_up(self._workflows, row, is_repeat=activity.info().attempt > 1)

    def backend(self, epoch: int) -> TemporalBackend | None:
        """The backend of this activity's item, if this host is running that attempt at it."""
        backend = self._backends.get(str(activity.info().workflow_id))
        return backend if backend and backend.lease.epoch == epoch else None

    async def report_from_ledger(self) -> Report:
        id = str(activity.info().workflow_id)
        was_here = id in self._backends
        row = await self._ledger.write(item_rows.lock, id)
        if row.host_id == self._host_id and not was_here and id not in self._backends:
            # This host's claim was committed, but the ledger's answer was lost and no body started.
            lease = leases.Lease(id, self._host_id, row.epoch)
            row = await self._ledger.write(leases.release, lease, leases.Release())
        return await self._workflows.report_from_ledger(row)

    async def _find_or_create(self, origin: messages.Origin) -> str:
        """Check that the item is this ledger's, and return its id. Create one that came from outside."""
        info, ledger = activity.info(), self._ledger
        id = str(info.workflow_id)
        try:
            check_ledger(ledger, origin.ledger, id)
            if origin.ledger is None:
                tree = values.encode(origin.input, "The item's input")
                fields = {"partition_key": origin.tenant, "input_fingerprint": digests.fingerprint(tree)}
                row = submitted_row(id, str(info.workflow_type), origin.task_queue, **fields)
                await ledger.write(item_rows.get_or_create, row, values.write(tree))
        except ApplicationError as error:
            if origin.ledger not in self._other_ledgers:  # Warn once for each ledger.
                self._other_ledgers.add(origin.ledger)
                logger.warning("%s", error.message)
            raise
        except (PapayyaAPIError, EncodingError) as error:
            raise expected_error(str(error), type="InputError", non_retryable=True) from None
        # A missing row fails the activity's first try, so only a retry pays for this read.
        if origin.ledger and info.attempt > 1 and await ledger.read(item_rows.get, id) is None:
            raise missing_from_ledger(ledger, "item", id)
        return id
