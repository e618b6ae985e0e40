"""The host: what makes a process able to run items' bodies."""

import asyncio
import contextlib
import functools
import os
import secrets
import socket
import sys
from collections.abc import Awaitable, Callable, Collection, Coroutine
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from papayya._control.workflow_client import WorkflowClient
from papayya._ledger.ownership import hosts
from papayya._redaction import credentials
from papayya._util.log import logger
from papayya._util.recent import Recent
from papayya._util.threads import spawn
from papayya._webhooks import Webhook
from papayya.activities._bridge.quick_steps import MAX_LOCAL_STEPS
from papayya.activities.batch_activities import BatchActivities
from papayya.activities.callback_sender import CallbackSender
from papayya.activities.expected_errors import OutageInterceptor
from papayya.activities.item_activities import ItemActivities
from papayya.activities.notification_sender import NotificationSender
from papayya.activities.run_activities import RunActivities
from papayya.activities.step_activities import StepActivities
from papayya.durable._attempt.backend import AttemptStatus, Ending
from papayya.errors import message_of
from papayya.worker._upkeep.lease_renewer import LeaseRenewer
from papayya.worker.claimed_items import ClaimedItems
from papayya.worker.shared_queues import SharedQueues, Stop
from papayya.worker.shutdown import HAND_OVER_SECONDS, STOP_SECONDS, HostFailed
from papayya.workflows import messages
from papayya.workflows.batch_workflow import BatchWorkflow
from papayya.workflows.fence_interceptor import FenceInterceptor
from papayya.workflows.item_workflow import ItemWorkflow
from papayya.workflows.notification_workflow import NotificationWorkflow
from papayya.workflows.run_workflow import RunWorkflow, ScheduleWorkflow
from papayya.workflows.signal_menu import MenuInterceptor

_CACHED_WORKFLOWS = 1000
"""Parked workflows stay cached, at about 80 kB each. One that has been evicted is replayed when it wakes."""
_WORKFLOW_TASKS = MAX_LOCAL_STEPS + 100
_MANY_POLLERS = PollerBehaviorSimpleMaximum(32)
"""A task that finds no poll waiting is written to the server's database and read back, which is slow."""

OfferHandler = Callable[[messages.AttemptInput], Awaitable[messages.Report | None]]


class Host:
    """Holds a lease in the ledger, runs Temporal's workers, and keeps the items that it has claimed.

    It polls a task queue of its own, for its items' steps. If `SharedQueues` says so, it also polls for
    workflows and for the activities that any process may run. An `ItemWorker` adds the queues of its agents.
    """

    def __init__(self, workflows: WorkflowClient) -> None:
        self.workflows = workflows
        self.id = f"{os.getpid()}@{socket.gethostname()}-{secrets.token_hex(3)}"
        self.items = ClaimedItems(workflows, self.id)
        self.activities = ItemActivities(workflows, self.id, self.items.backends)
        self._steps = StepActivities(self.activities, self.items.quick_steps)
        self.failure: Future[None] = Future()
        """Resolved if an essential task ends, once the host has released its items and its lease."""
        self._renewer = LeaseRenewer(workflows.ledger, self.id, workflows.timings)
        self._notifier = NotificationSender(workflows, webhook) if (webhook := Webhook.load()) else None
        self._batches = BatchActivities(workflows, self.id)
        self._shared = SharedQueues(
            workflows, self.id, self._poll_shared_queue, self._poll_notifications if webhook else None
        )
        self._offer_handlers: dict[str, OfferHandler] = {}
        self._accepted_offers = Recent[str | None, messages.Report](1000)
        """If a workflow's first task fails, it gets the same answer, and goes through the same steps."""
        self._failure_message: str | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._workers: dict[Worker, asyncio.Task[None]] = {}
        self._supervised: set[asyncio.Task[None]] = set()
        """The tasks that must not end."""
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, *, is_worker: bool = False) -> None:
        await self._renewer.start()
        try:
            await self._shared.start(is_worker=is_worker)
        except BaseException:
            await self.stop()
            raise
        self.poll(
            messages.host_queue(self.workflows.task_queue, self.id),
            activities=[self._steps.run_step, self.activities.poll_item, self._batches.advance_batches],
            max_concurrent_activities=1_000_000,
            activity_task_poller_behavior=_MANY_POLLERS,
        )
        self._tasks.append(self.supervise(self._renewer.keep_renewing(), "the renewal of its lease"))
        self._tasks.append(self.supervise(self.items.watch(), "the watch over its items"))
        self._tasks.append(self.supervise(self._shared.keep_adjusting(), "the watch for workers"))

    async def become_worker(self) -> None:
        if not self._shared.is_worker:
            await self._shared.start(is_worker=True)

    def _poll_notifications(self) -> Stop:
        notifier = self._notifier
        assert notifier is not None
        stop = self._poll_workflows(notifier.task_queue, [NotificationWorkflow], [notifier.send_notification])
        self._tasks.append(
            starting := self.supervise(notifier.keep_starting(), "the sending of notifications")
        )

        async def stop_both() -> None:
            self._tasks.remove(starting)
            self._supervised.discard(starting)
            starting.cancel()
            await stop()

        return stop_both

    def _poll_shared_queue(self) -> Stop:
        items, runs = self.activities, RunActivities(self.workflows)
        callbacks = CallbackSender(self.workflows.ledger)
        stop = self._poll_workflows(
            self.workflows.task_queue,
            [ItemWorkflow, RunWorkflow, ScheduleWorkflow, BatchWorkflow],
            [
                *(items.sync_with_ledger, items.park_item, items.follow_up),
                *(self.offer_item, self._steps.run_step),
                *(runs.feed_run, runs.resume_run, runs.cancel_run, runs.submit_scheduled_item),
                callbacks.send_callback,
                self._batches.advance_batches,
            ],
            max_concurrent_activities=10_000,
            max_concurrent_workflow_tasks=_WORKFLOW_TASKS,
            max_concurrent_local_activities=_WORKFLOW_TASKS,
            max_cached_workflows=_CACHED_WORKFLOWS,
            workflow_task_poller_behavior=_MANY_POLLERS,
            nonsticky_to_sticky_poll_ratio=0.05,  # A frozen host's polls swallow tasks that others could do.
        )
        self.items.quick_steps.runs_workflows = True

        async def stop_polling() -> None:
            self.items.quick_steps.runs_workflows = False
            await stop()

        return stop_polling

    def _poll_workflows(
        self, task_queue: str, workflows: list[type], activities: list[Any], **options: Any
    ) -> Stop:
        breakpoint_hook = sys.breakpointhook
        worker = self.poll(
            task_queue,
            workflows=workflows,
            activities=activities,
            workflow_runner=UnsandboxedWorkflowRunner(),
            # This is the SDK's documented way to run workflow tasks on the event loop. Ours are short and
            # run no user code. A thread pool would cost two thread switches for each, and it refuses work
            # once the interpreter is exiting, which is when a caller's unfinished items are parked.
            debug_mode=True,
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
            patch_activation_callback=self._shared.may_patch,
            **options,
        )
        sys.breakpointhook = breakpoint_hook  # Debug mode replaces it, which would affect users' code.

        async def stop() -> None:
            self._supervised.discard(self._workers[worker])
            await worker.shutdown()
            del self._workers[worker]

        return stop

    def poll(self, task_queue: str, **options: Any) -> Worker:
        """Start a supervised Temporal worker. `options` are passed to `Worker`."""
        name = f"its Temporal worker on the task queue {task_queue!r}"

        async def fail(error: BaseException) -> None:  # `run` raises only after a shutdown, which can hang.
            self._fail(name, error)

        own = self.workflows.worker_extensions
        worker = Worker(
            self.workflows.temporal,
            task_queue=task_queue,
            interceptors=[*own.interceptors, FenceInterceptor(), MenuInterceptor(), OutageInterceptor()],
            plugins=own.plugins,
            build_id="papayya",  # The default is a hash of every loaded module, which is slow.
            max_heartbeat_throttle_interval=timedelta(seconds=self.workflows.timings.heartbeat_seconds / 4),
            on_fatal_error=fail,
            **options,
        )
        self._workers[worker] = self.supervise(worker.run(), name)
        return worker

    async def serve_agents(self, names: Collection[str], slots: int, on_offer: OfferHandler) -> None:
        """Advertise `slots` for each agent in the ledger, and accept offers of the agents' items."""
        queue = self.workflows.task_queue
        self._renewer.advertise({messages.agent_queue(queue, name): slots for name in names})
        await self._renewer.renew()
        self._offer_handlers |= dict.fromkeys(names, on_offer)

    @activity.defn(name=messages.OFFER_ITEM)
    async def offer_item(self, input: messages.AttemptInput) -> messages.Report | None:
        """Claim a new item whose first workflow task is running here. Returns `None` to decline."""
        info = activity.info()
        if report := self._accepted_offers.pop(info.workflow_run_id):
            return report
        handler = self._offer_handlers.get(str(info.workflow_type))
        if (report := await handler(input) if handler else None) and report.steps:
            self._accepted_offers.put(info.workflow_run_id, report)
        return report

    @property
    def is_cut_off(self) -> bool:
        """Whether the host has lost the ledger. It must then leave new items to others."""
        return self._renewer.is_cut_off

    def stop_claiming(self, ending: Ending) -> None:
        """Take no more items, and advertise no more slots."""
        self._renewer.advertise({})
        self.items.stop_claiming(ending)

    async def hand_over(self, ending: Ending, *, now: bool = False) -> None:
        """Take no more items, and release each as soon as its steps in flight are recorded."""
        # A failure is not raised into a worker's bodies: no caller waits for it, and they might catch it.
        await self.items.hand_over(ending, now=now, quiet_on_workers=self._failure_message is not None)

    async def stop(self) -> None:
        """Release every item at once, give up the lease, and stop polling."""
        if not self.failure.done():
            self._stopping = self._stopping or spawn(self._stop())
            await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        await self.hand_over(Ending(status=AttemptStatus.RELEASED), now=True)
        if self._notifier is not None and self._shared.sends_notifications:
            await self._notifier.finish()
        self._stop_tasks()
        retired = self.workflows.ledger.write(hosts.retire, self.id)
        await asyncio.gather(retired, *(each.shutdown() for each in self._workers), return_exceptions=True)
        self._shared.leave()

    def _stop_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._renewer.stop_standby()

    def supervise(self, work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        """Start a task that the host cannot do without. If the task ends unasked, the host fails."""

        def ended(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if error is not None or (self.items.leaving is None and task in self._supervised):
                self._fail(name, error)

        self._supervised.add(task := spawn(work))
        task.add_done_callback(ended)
        return task

    def raise_if_failed(self) -> None:
        if self._failure_message is not None:
            raise HostFailed(self._failure_message)

    def _fail(self, name: str, error: BaseException | None) -> None:
        if self._failure_message is not None or self._stopping is not None:
            return
        how = "stopped" if error is None else f"failed ({_describe(error)})"
        message = self._failure_message = (
            f"This process can run no more items, because {name} {how}. Its unfinished items were released, "
            "and keep their recorded steps. Correct the cause and start the process again."
        )
        logger.error("%s", message)
        raises = functools.partial(HostFailed, message)
        ending = Ending(status=AttemptStatus.RELEASED, reason="its host failed", raises=raises)
        self.stop_claiming(ending)
        spawn(self._stop_after_failure(ending))

    async def _stop_after_failure(self, ending: Ending) -> None:
        """Give the steps in flight some time to be recorded, and then stop whatever state things are in."""
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.hand_over(ending), HAND_OVER_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stop(), STOP_SECONDS)
        finally:
            self._stop_tasks()
            self.failure.set_result(None)


def _describe(error: BaseException) -> str:
    """The error and its cause, since Temporal's SDK says no more than that its worker failed."""
    chain = filter(None, (error, error.__cause__))
    return credentials.shorten(": ".join(message_of(each) or type(each).__name__ for each in chain), 300)
