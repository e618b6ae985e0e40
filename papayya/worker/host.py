"""The host: what makes a process able to run items' bodies."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.service import RPCError
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from papayya._control.workflow_client import WorkflowClient
from papayya._fences import FenceViolation
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.limits import capacity
from papayya._ledger.limits.capacity import TenantLimits
from papayya._ledger.ownership import claims, hosts, leases
from papayya._ledger.ownership.claims import Claim
from papayya._ledger.rows.item_rows import ItemRow
from papayya._redaction import credentials
from papayya._util.threads import post, result_of, spawn
from papayya.activities._bridge.temporal_backend import TemporalBackend
from papayya.activities.callback_sender import CallbackSender
from papayya.activities.item_activities import ItemActivities
from papayya.activities.outage_interceptor import OutageInterceptor
from papayya.activities.run_activities import RunActivities
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Ending
from papayya.durable._records import ledger_rows
from papayya.durable.types import RunCheckpoint
from papayya.errors import ItemBusy, WorkloadPaused, message_of
from papayya.worker import crash_isolation
from papayya.worker._upkeep.lease_renewer import LeaseRenewer
from papayya.worker.shutdown import HAND_OVER_SECONDS, HostFailed
from papayya.workflows import messages
from papayya.workflows.fence_interceptor import FenceInterceptor
from papayya.workflows.item_workflow import ItemWorkflow
from papayya.workflows.run_workflow import RunWorkflow, ScheduleWorkflow
from papayya.workflows.signal_menu import MenuInterceptor

logger = logging.getLogger("papayya")

_TICK_SECONDS = 1
_SHUTDOWN_SECONDS = 15
_ROOM_SECONDS = 0.2
_CACHED_WORKFLOWS = 5000
_POLLERS = PollerBehaviorSimpleMaximum(32)
"""A task that finds no poll waiting is written to the server's database, and read back."""


class Host:
    """Holds a lease, polls the shared queue and one of its own, and keeps the items it has claimed."""

    def __init__(self, workflows: WorkflowClient) -> None:
        self.workflows = workflows
        self.id = f"{os.getpid()}@{socket.gethostname()}-{secrets.token_hex(3)}"
        self.backends: dict[str, TemporalBackend] = {}
        self.activities = ItemActivities(workflows, self.id, self.backends)
        self.agent_queues: dict[str, int] = {}
        """Those that it serves as a worker, with its slots for each."""
        self.on_offer: Callable[[dict[str, Any]], Awaitable[dict[str, Any] | None]] | None = None
        """A worker's answer when a workflow task in this process offers it a new item."""
        self.leaving: Ending | None = None
        """Set once the host takes no more items."""
        self.failure: Future[None] = Future()
        """Resolved if an essential task ends, once the host has released its items and its lease."""
        self.renewal = LeaseRenewer(workflows.ledger, self.id, workflows.timings, lambda: self.agent_queues)
        self._failed: str | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._parting: set[ItemAttempt] = set()
        """Released in the ledger, with their workflows yet to hear."""
        self._waits_told: set[str] = set()
        self._workers: list[Worker] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        workflows, runs = self.workflows, RunActivities(self.workflows)
        await self.renewal.start()
        self.poll(
            workflows.task_queue,
            workflows=[ItemWorkflow, RunWorkflow, ScheduleWorkflow],
            activities=[
                *(self.activities.settle, self.activities.park, self._offer, CallbackSender(workflows).send),
                *(runs.feed, runs.resume, runs.cancel, runs.submit),
            ],
            max_concurrent_activities=10_000,
            workflow_runner=UnsandboxedWorkflowRunner(),
            workflow_task_executor=_OnLoop(),
            max_cached_workflows=_CACHED_WORKFLOWS,
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            workflow_task_poller_behavior=_POLLERS,
            nonsticky_to_sticky_poll_ratio=0.05,  # A frozen host's polls swallow tasks that others could do.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        )
        self.poll(
            messages.host_queue(workflows.task_queue, self.id),
            activities=[self.activities.step, self.activities.attempt],
            max_concurrent_activities=1_000_000,
            activity_task_poller_behavior=_POLLERS,
        )
        self._tasks = [
            self.supervise(self.renewal.keep(), "the renewal of its lease"),
            self.supervise(self._watch_items(), "the watch over its items"),
        ]

    def supervise(self, work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        """Start a task that the host cannot do without. If the task ends unasked, the host fails."""

        def ended(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if error is not None or self.leaving is None:
                self._fail(name, error)

        task = spawn(work)
        task.add_done_callback(ended)
        return task

    def raise_if_failed(self) -> None:
        if self._failed is not None:
            raise HostFailed(self._failed)

    def _fail(self, name: str, error: BaseException | None) -> None:
        if self._failed is not None or self._stopping is not None:
            return
        how = "stopped" if error is None else f"failed ({_describe(error)})"
        self._failed = (
            f"This process can run no more items, because {name} {how}. Its unfinished items were released, "
            "and keep their recorded steps. Correct the cause and start the process again."
        )
        logger.error("%s", self._failed)
        self.leaving = self._ending_on_failure()
        spawn(self._wind_up())

    def _ending_on_failure(self) -> Ending:
        return Ending(status="released", reason="its host failed", raises=lambda: HostFailed(self._failed))

    async def _wind_up(self) -> None:
        """Give the steps in flight some time to be recorded, and then stop whatever state things are in."""
        self.agent_queues = {}
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.hand_over(self._ending_on_failure()), HAND_OVER_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stop(), _SHUTDOWN_SECONDS)
        finally:
            self._stop_tasks()
            self.failure.set_result(None)

    @activity.defn(name=messages.OFFER)
    async def _offer(self, order: dict[str, Any]) -> dict[str, Any] | None:
        return await self.on_offer(order) if self.on_offer else None

    def poll(self, task_queue: str, **options: Any) -> Worker:
        name = f"its Temporal worker on the task queue {task_queue!r}"

        async def fail(error: BaseException) -> None:  # `run` raises only after a shutdown, which can hang.
            self._fail(name, error)

        worker = Worker(
            self.workflows.temporal,
            task_queue=task_queue,
            interceptors=[FenceInterceptor(), MenuInterceptor(), OutageInterceptor()],
            build_id="papayya",  # The default is a hash of every loaded module, which is slow.
            max_heartbeat_throttle_interval=timedelta(seconds=self.workflows.timings.heartbeat_seconds / 4),
            on_fatal_error=fail,
            **options,
        )
        self._workers.append(worker)
        self.supervise(worker.run(), name)
        return worker

    async def open(
        self, link: TemporalBackend, new: ItemRow, input: str | None, shown: Any, limits: TenantLimits
    ) -> RunCheckpoint | None:
        """Claim an item for code in this process. Gives its checkpoint, or `None` if it is new."""
        await self._make_way(new.id)
        with self.reserve(new.id, link):
            claim = await self._claim(link.attempt, new, input, limits)
            checkpoint = None if claim.created else await self.load(claim.row)
            await self.offer_reuse(link.attempt, claim.row)
            self.bind(link, claim)
        link.reports.announce(shown)
        if self.leaving is not None:
            link.attempt.stop(self.leaving)
        await crash_isolation.wait_for_turn(self.workflows.ledger, link, claim.row)
        return checkpoint

    async def _claim(
        self, attempt: ItemAttempt, new: ItemRow, input: str | None, limits: TenantLimits
    ) -> Claim:
        while not (ending := self.leaving or attempt.ending):
            asked = self.workflows.ledger.write(
                claims.for_caller, new, input, self.id, limits, attempt.resuming
            )
            answer = await result_of(asked)
            if isinstance(answer, FenceViolation):
                raise WorkloadPaused(answer.reason, new.run_id)
            if isinstance(answer, Claim):
                if answer.row.status == "quarantine":
                    with contextlib.suppress(RPCError):  # The workflow also asks when its activity times out.
                        await self.workflows.send_snapshot(answer.row)
                    raise WorkloadPaused(answer.row.reason or answer.row.status, new.id)
                return answer
            if answer.limit not in self._waits_told:
                self._waits_told.add(answer.limit)
                logger.warning("Items of %s are %s.", new.agent, answer.reason)
            await asyncio.sleep(
                min(answer.retry_seconds, 1 if answer.limit == capacity.TENANT_RATE else _ROOM_SECONDS)
            )
        raise ending.error(new.id)

    @contextlib.contextmanager
    def reserve(self, id: str, link: TemporalBackend) -> Iterator[None]:
        """Keep others in this process from an item while it is being claimed."""
        self.backends[id] = link
        try:
            yield
        finally:
            if not link.bound:
                del self.backends[id]

    def bind(
        self, link: TemporalBackend, claim: Claim, on_release: Callable[[], None] = lambda: None
    ) -> None:
        row = claim.row

        def released() -> None:
            del self.backends[row.id]
            crash_isolation.lineup().leave(link)
            self._parting.add(link.attempt)
            loop = asyncio.get_running_loop()
            link.attempt.released.add_done_callback(lambda _: post(loop, self._parting.discard, link.attempt))
            on_release()
            if claim.uses_capacity:
                spawn(self._wake_next(row))

        link.bind(self.workflows, row, released)

    async def _wake_next(self, left: ItemRow) -> None:
        with contextlib.suppress(RPCError, LedgerUnavailable):  # Each waiting item has a timer too.
            for row in await result_of(self.workflows.ledger.write(capacity.wake_next, left)):
                await self.workflows.send_snapshot(row)

    async def load(self, row: ItemRow) -> RunCheckpoint:
        """The checkpoint of an item just claimed. The claim is undone if it cannot be read."""
        ledger = self.workflows.ledger
        try:
            if row.unpriced_steps:
                await result_of(ledger.write(ledger_rows.reprice_item, row.id))
            checkpoint = await result_of(ledger.read(ledger_rows.load_checkpoint, row.id))
        except BaseException:
            ledger.write_with_retry(
                leases.release, leases.Lease(row.id, self.id, row.epoch), leases.Release()
            )
            raise
        assert checkpoint is not None
        return checkpoint

    async def offer_reuse(self, attempt: ItemAttempt, row: ItemRow) -> None:
        """Give a replay's drive the steps that it may take over from its source."""
        if row.reuse_before:
            attempt.reusable = await result_of(
                self.workflows.ledger.write_with_retry(ledger_rows.load_reusable, row)
            )

    async def hand_over(self, ending: Ending, *, now: bool = False) -> None:
        """Take no more items, and let go of each as soon as its steps in flight are recorded."""
        self.leaving = self.leaving or ending
        attempts = [link.attempt for link in self.backends.values() if hasattr(link, "drive")]
        attempts += self._parting
        for attempt in attempts:
            # On a worker nobody is waiting for an error, and the body's own handlers should not see one.
            attempt.stop(
                dataclasses.replace(ending, raises=None) if self._failed and attempt.on_worker else ending,
                now=now,
            )
        await asyncio.gather(*(result_of(attempt.released) for attempt in attempts), return_exceptions=True)

    async def stop(self) -> None:
        """Let go of everything at once, and stop polling."""
        if not self.failure.done():
            self._stopping = self._stopping or spawn(self._stop())
            await asyncio.shield(self._stopping)

    def _stop_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.renewal.stop()

    async def _stop(self) -> None:
        await self.hand_over(Ending(status="released"), now=True)
        self._stop_tasks()
        retired = self.workflows.ledger.write(hosts.retire, self.id)
        await asyncio.gather(
            result_of(retired), *(w.shutdown() for w in self._workers), return_exceptions=True
        )

    async def _make_way(self, id: str) -> None:
        """A new handle replaces an idle one in the same process, as when a notebook cell is run again."""
        while (other := self.backends.get(id)) is not None:
            attempt = other.attempt if other.bound else None
            if attempt is None or (attempt.ending is None and (attempt.has_body or attempt.calls)):
                raise ItemBusy(f"Item {id!r} is already being run in this process. Wait for it to finish.")
            attempt.stop(Ending(status="lost"))
            await asyncio.gather(result_of(attempt.released), return_exceptions=True)

    async def _watch_items(self) -> None:
        """Notice what was decided elsewhere: a cancellation, a quarantine, or another host's claim."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            links = [link for link in self.backends.values() if link.bound]
            for link in links:
                link.attempt.check_duration()
                link.reports.watch()
            if not links:
                continue
            with contextlib.suppress(LedgerUnavailable):  # The lease's renewal reports that.
                running = await result_of(self.workflows.ledger.read(leases.still_running, self.id))
                changed = (link for link in links if running.get(link.lease.item) != link.lease.epoch)
                await asyncio.gather(*(link.check_lease() for link in changed), return_exceptions=True)


def _describe(error: BaseException) -> str:
    """The error and its cause, since Temporal's SDK says no more than that its worker failed."""
    chain = filter(None, (error, error.__cause__))
    return credentials.shorten(": ".join(message_of(each) or type(each).__name__ for each in chain), 300)


class _OnLoop(concurrent.futures.ThreadPoolExecutor):
    """Runs workflow tasks on the host's loop, between its other callbacks.

    They are short and run no user code. A thread pool would cost two thread switches for each, and
    refuses work once the interpreter is exiting, which is when a caller's items are parked.
    """

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        loop = asyncio.get_running_loop()
        future: Future[Any] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                try:
                    result = fn(*args, **kwargs)
                finally:
                    asyncio._set_running_loop(loop)  # A workflow installs its own loop, and then clears it.
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        loop.call_soon(run)
        return future
