"""Claims items for a host, keeps them while they run, and hands them over when the host stops."""

import asyncio
import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from temporalio.service import RPCError

from papayya._control.workflow_client import WorkflowClient
from papayya._fences import Fence, FenceViolation
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.limits.capacity import TenantLimits, wake_next
from papayya._ledger.ownership import claims, leases
from papayya._ledger.rows.item_rows import ItemRow
from papayya._statuses import ItemStatus
from papayya._util.log import logger
from papayya._util.threads import done, result_of, spawn
from papayya.activities._bridge.quick_steps import QuickSteps
from papayya.activities._bridge.stream_writer import StreamWriter
from papayya.activities._bridge.temporal_backend import TemporalBackend
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.attempt_batches import AttemptBatches
from papayya.durable._attempt.backend import AttemptStatus, Ending, OpenedItem
from papayya.durable._records import ledger_rows, reusable_steps
from papayya.durable._steps.waiter import run_sync
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.types import RunCheckpoint, TaskEntry
from papayya.errors import ItemBusy, WorkloadPaused
from papayya.worker.crash_isolation import isolator_of

_WATCH_SECONDS = 1
_WATCH_WAITS_SECONDS = 0.2
"""How often the host looks while one of its items waits in place for others to act."""
_CAPACITY_SECONDS = 0.2


class ClaimedItems:
    """The items of one host. It runs on the host's loop."""

    def __init__(self, workflows: WorkflowClient, host_id: str) -> None:
        self._workflows, self._ledger, self._host_id = workflows, workflows.ledger, host_id
        self._write = workflows.ledger.write_with_retry
        self.backends: dict[str, TemporalBackend | None] = {}
        """By item id. It is `None` during the claim, which keeps others in this process from the item."""
        self.leaving: Ending | None = None
        """Once the host takes no more items, the ending for any that were still being claimed."""
        self._attempts: weakref.WeakSet[ItemAttempt] = weakref.WeakSet()
        """Unlike `backends`, it also has the attempts that are still being opened or reporting their end."""
        self._isolator = isolator_of(os.getpid())
        self._streams = StreamWriter(workflows.ledger)
        self.quick_steps = QuickSteps(workflows.timings)
        self._limits_logged: set[str] = set()

    async def claim_for_caller(
        self, attempt: ItemAttempt, new: ItemRow, input: str | None, shown: object, limits: TenantLimits
    ) -> OpenedItem:
        """Claim an item for code in this process, creating it from `new` and `input` if it does not exist.

        The item's workflow is then started, with `shown` as the preview of its input.
        """
        await self._replace_idle_attempt(new.id)
        self._attempts.add(attempt)
        with self._reserved(new.id):
            claim = await self._claim_when_free(attempt, new, input, limits)
            checkpoint = attempt.checkpoint if claim.created else await self._load(claim.row)
            reusable = await self._load_reusable(claim)
            backend = self._add(attempt, claim)
        backend.reports.start_workflow_soon(shown)
        if self.leaving is not None:
            attempt.stop(self.leaving)
        await self.wait_to_start(backend)
        return OpenedItem(backend, checkpoint, reusable, claim.row.active_ms)

    async def claim_for_worker(
        self, id: str, agent: AgentSpec, version: str, retry_failed: bool, on_release: Callable[[], None]
    ) -> TemporalBackend | FenceViolation | None:
        """Claim an item and open an attempt at it. Returns `None` if the item is not to be had now."""
        if id in self.backends:
            return None
        with self._reserved(id):
            terms = id, self._host_id, version, agent.tenant_limits
            claim = await self._write(claims.for_worker, *terms, again=retry_failed)
            if isinstance(claim, FenceViolation):
                return claim
            row = claim.row
            if row.host_id != self._host_id or row.status != ItemStatus.RUNNING:
                return None
            checkpoint, reusable = await self._load(row), await self._load_reusable(claim)

            def opener(attempt: ItemAttempt) -> Future[OpenedItem]:
                backend = self._add(attempt, claim, on_release)
                return done(OpenedItem(backend, checkpoint, reusable, row.active_ms))

            attempt = ItemAttempt(checkpoint, opener, limits=agent.limits, on_worker=True)
            attempt.is_row = row.run_id != row.id and not row.direct
            run_sync(attempt.open)
        if self.leaving is not None:
            attempt.stop(self.leaving)
        return self.backends[id]

    async def wait_to_start(self, backend: TemporalBackend) -> None:
        """Wait until crash isolation lets a claimed item's body start, or its attempt has been stopped.

        The ledger records that the item is only waiting, and does not count a death of the host against it.
        """
        row = backend.row
        if (permit := self._isolator.add(backend)) is not None:
            if row.crashes >= leases.ALONE_AFTER_CRASHES:
                logger.warning("Item %s is %s.", row.item_id or row.id, row.reason)
            backend.reports.set_wait_reason(row.reason or leases.WAITING_FOR_CRASH_RETRIES)
            with backend.attempt.clock.paused():  # The wait does not count towards `max_duration_seconds`.
                if not row.crashes:  # The claim of a suspect has already recorded the wait.
                    await backend.report_write(self._write(leases.defer_start, backend.lease))
                await permit
            backend.reports.set_wait_reason(None)
        if (permit is not None or row.crashes) and not backend.is_stopped:
            await backend.report_write(self._write(leases.start_deferred, backend.lease))

    def stop_claiming(self, ending: Ending) -> None:
        self.leaving = ending

    async def hand_over(self, ending: Ending, *, now: bool, quiet_on_workers: bool) -> None:
        """Stop every attempt, and wait until each has recorded its steps in flight and released its item."""
        self.stop_claiming(self.leaving or ending)
        attempts = [attempt for attempt in self._attempts if not attempt.released.done()]
        for attempt in attempts:
            is_quiet = quiet_on_workers and attempt.on_worker
            attempt.stop(dataclasses.replace(ending, raises=None) if is_quiet else ending, now=now)
        await asyncio.gather(*(result_of(attempt.released) for attempt in attempts), return_exceptions=True)

    async def watch(self) -> None:
        """Each second, check time limits, and find items that were stopped, claimed or answered."""
        while True:
            is_waiting = any(
                wait.id for each in self.backends.values() if each for wait in each.attempt.waits.snapshot()
            )
            await asyncio.sleep(_WATCH_WAITS_SECONDS if is_waiting else _WATCH_SECONDS)
            if not (backends := list(filter(None, self.backends.values()))):
                continue
            for backend in backends:
                backend.attempt.check_duration()
                backend.reports.resend_if_silent()
            with contextlib.suppress(LedgerUnavailable):  # The lease's renewal reports an outage.
                running = await self._ledger.read(leases.still_running, self._host_id)
                changed = (
                    each
                    for each in backends
                    if running.get(each.lease.item) != (each.lease.epoch, each.checked_revision)
                )
                await asyncio.gather(*(each.check_lease() for each in changed), return_exceptions=True)

    @contextlib.contextmanager
    def _reserved(self, id: str) -> Iterator[None]:
        self.backends[id] = None
        try:
            yield
        finally:
            if self.backends[id] is None:
                del self.backends[id]

    async def _replace_idle_attempt(self, id: str) -> None:
        """Let a new handle replace an idle one in the same process, as when a notebook cell is run again."""
        while id in self.backends:
            if (backend := self.backends[id]) is None or backend.attempt.is_in_use:
                raise ItemBusy(f"Item {id!r} is already being run in this process. Wait for it to finish.")
            backend.attempt.stop(Ending(status=AttemptStatus.LOST))
            await asyncio.gather(result_of(backend.attempt.released), return_exceptions=True)

    async def _claim_when_free(
        self, attempt: ItemAttempt, new: ItemRow, input: str | None, limits: TenantLimits
    ) -> claims.Claim:
        """Ask the ledger for a caller's item, again and again while its run or tenant is at capacity."""
        while not (ending := self.leaving or attempt.ending):
            asked = self._ledger.write(claims.for_caller, new, input, self._host_id, limits, attempt.resuming)
            answer = await asked
            if isinstance(answer, FenceViolation):
                raise WorkloadPaused(answer.reason, new.run_id)
            if isinstance(answer, claims.Claim):
                if answer.row.status == ItemStatus.QUARANTINE:
                    with contextlib.suppress(RPCError):  # The workflow also asks when its activity times out.
                        await self._workflows.send_snapshot(answer.row)
                    raise WorkloadPaused(answer.row.reason or str(answer.row.status), new.id)
                return answer
            if answer.limit not in self._limits_logged:
                self._limits_logged.add(answer.limit)
                logger.warning("Items of %s are %s.", new.agent, answer.reason)
            longest = 1 if answer.limit == Fence.TENANT_RATE else _CAPACITY_SECONDS
            await asyncio.sleep(min(answer.retry_seconds, longest))
        raise ending.error(new.id)

    async def _load(self, row: ItemRow) -> RunCheckpoint:
        """Read the checkpoint of an item that was just claimed. If that fails, the claim is undone."""
        try:
            if row.unpriced_steps:
                await self._ledger.write(ledger_rows.reprice_item, row.id)
            checkpoint = await self._ledger.read(ledger_rows.load_checkpoint, row.id)
        except BaseException:
            self._write(leases.release, leases.Lease(row.id, self._host_id, row.epoch), leases.Release())
            raise
        assert checkpoint is not None
        return checkpoint

    async def _load_reusable(self, claim: claims.Claim) -> Sequence[TaskEntry]:
        """Read the steps that a replay, or a row that has been in a sample, may take over."""
        row = claim.row
        may_have_any = row.reuse_before or row.kept_from or (row.parent_id and claim.takes_replies)
        return await self._write(reusable_steps.load, row) if may_have_any else ()

    def _add(
        self, attempt: ItemAttempt, claim: claims.Claim, on_release: Callable[[], None] = lambda: None
    ) -> TemporalBackend:
        """Build the backend of a claimed item, and keep it until the ledger has the attempt's ending."""
        row = claim.row

        def released() -> None:
            del self.backends[row.id]
            self._isolator.remove(backend)
            on_release()
            if claim.uses_capacity:
                spawn(self._wake_next(row))

        attempt.batches = AttemptBatches(claim.batches) if claim.batches else None
        attempt.takes_replies = claim.takes_replies
        own_limits = {"max_steps": row.max_steps, "budget_nanos": row.budget_nanos}
        attempt.override_limits(**{name: value for name, value in own_limits.items() if value})
        backend = self.backends[row.id] = TemporalBackend(
            self._workflows, attempt, row, self._streams, self.quick_steps, released
        )
        self._attempts.add(attempt)
        return backend

    async def _wake_next(self, released: ItemRow) -> None:
        """Wake the items that wait for the capacity that was just freed. Each also has a timer."""
        with contextlib.suppress(RPCError, LedgerUnavailable):
            for row in await self._ledger.write(wake_next, released):
                await self._workflows.send_snapshot(row)
