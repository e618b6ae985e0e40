"""The worker: it gives a host agents to run, for submitted items and for items whose callers have gone."""

import asyncio
import inspect
from collections.abc import Coroutine, Sequence
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from papayya._fences import FenceViolation
from papayya._redaction.credentials import shorten
from papayya._statuses import ItemStatus, Outcome
from papayya._util.introspection import is_async
from papayya._util.log import logger
from papayya._util.threads import BackgroundLoop, in_thread, program_context, result_of, spawn
from papayya.activities._bridge.temporal_backend import TemporalBackend
from papayya.activities.expected_errors import expected_error
from papayya.durable import active_context
from papayya.durable._attempt.backend import AttemptStatus, Ending
from papayya.durable._attempt.body_runner import run_body
from papayya.durable._steps.waiter import Waiter, run_sync
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item import Item
from papayya.errors import Suspended
from papayya.worker import temporal_schedules
from papayya.worker._upkeep.reconciler import sweep_forever
from papayya.worker.host import Host
from papayya.worker.slots import POLLS, ItemSlots
from papayya.workflows import messages

DEFAULT_CONCURRENCY = 50
_RETRY_SECONDS = 1


class ItemWorker:
    """Polls its agents' task queues, claims their items, and starts the bodies.

    It runs on the host's loop, where no user code may run. So each sync body gets a thread, and the async
    bodies share one other loop. `concurrency` is how many items of each agent run at once.
    """

    def __init__(
        self, host: Host, background: BackgroundLoop, agents: Sequence[AgentSpec], concurrency: int
    ) -> None:
        self._host, self._concurrency = host, concurrency
        self._agents = {agent.name: agent for agent in agents}
        self._slots = {name: ItemSlots(concurrency, background.loop) for name in self._agents}
        self._versions = {name: agent.version for name, agent in self._agents.items()}
        self._pollers: list[Worker] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._bodies = BackgroundLoop("papayya-bodies")
        self._bodies.loop.set_task_factory(_tracked_task)
        self._bodies.loop.set_exception_handler(_report_unless_suspended)

    async def start(self) -> None:
        host, workflows, polls = self._host, self._host.workflows, PollerBehaviorSimpleMaximum(POLLS)
        await temporal_schedules.declare(workflows, list(self._agents.values()))
        await host.serve_agents(self._agents, self._concurrency, self._claim_offered_item)
        for name, slots in self._slots.items():
            queue = messages.agent_queue(workflows.task_queue, name)
            options = {"tuner": slots.tuner(), "activity_task_poller_behavior": polls}
            self._pollers.append(host.poll(queue, activities=[self.claim_item], **options))
        sweep = sweep_forever(workflows, self._host.id)
        self._tasks.append(host.supervise(sweep, "the check of open items against Temporal"))

    async def stop(self) -> None:
        """Take no more items, finish the steps in flight, and hand the items over."""
        host = self._host
        ending = host.items.leaving or Ending(status=AttemptStatus.RELEASED, reason="the worker is stopping")
        host.stop_claiming(ending)
        for task in self._tasks:
            task.cancel()
        if not host.failure.done():
            stopped = asyncio.gather(host.hand_over(ending), *(poller.shutdown() for poller in self._pollers))
            failed = spawn(result_of(host.failure))
            await asyncio.wait((stopped, failed), return_when=asyncio.FIRST_COMPLETED)
            failed.cancel()

    @activity.defn(name=messages.CLAIM_ITEM)
    async def claim_item(self, input: messages.AttemptInput) -> messages.Report:
        info = activity.info()
        waited = info.started_time - info.current_attempt_scheduled_time
        self._slots[str(info.workflow_type)].note_queue_time(waited.total_seconds())
        return await self._host.activities.claim_item(input, self._claim_and_start)

    async def _claim_offered_item(self, input: messages.AttemptInput) -> messages.Report | None:
        """Claim a new item without the queue, if a slot is free and no other item is waiting there."""
        slots = self._slots[str(activity.info().workflow_type)]
        # An item on its own may have a person waiting for it, and another worker may be idle.
        if not await slots.take_for_offer(
            self._host.workflows.timings.stretch_seconds / 2 if input.is_row else 0
        ):
            return None
        try:
            return await self._host.activities.claim_item(input, self._claim_and_start)
        finally:
            slots.vacate()

    async def _claim_and_start(self, id: str, name: str, retry_failed: bool) -> FenceViolation | None:
        items, agent, slots = self._host.items, self._agents[name], self._slots[name]
        if items.leaving is not None:
            raise expected_error("This worker is stopping.")
        if self._host.is_cut_off:
            raise expected_error("This worker cannot reach the ledger.")
        claimed = await items.claim_for_worker(id, agent, self._versions[name], retry_failed, slots.vacate)
        if not isinstance(claimed, TemporalBackend):
            return claimed
        slots.occupy()
        claimed.attempt.lend_slot = slots.lent
        claimed.attempt.released.add_done_callback(lambda _: _log_ending(claimed))
        # The body gets what the program's interceptors have put in the context, such as the current span.
        program_context().run(spawn, self._start_when_allowed(agent, claimed))
        return None

    async def _start_when_allowed(self, agent: AgentSpec, backend: TemporalBackend) -> None:
        try:
            await self._host.items.wait_to_start(backend)
            if not backend.is_stopped:
                self._start_body(agent, backend)
        except Exception as error:  # For example, the process cannot start another thread.
            await asyncio.sleep(_RETRY_SECONDS)
            reason = f"its body could not be started: {error}"
            backend.attempt.stop(Ending(status=AttemptStatus.RELEASED, reason=reason))

    def _start_body(self, agent: AgentSpec, backend: TemporalBackend) -> None:
        attempt, call_style = backend.attempt, backend.row.call_style
        item = Item._on(attempt)

        def body() -> Any:
            return agent.body(item, *agent.arguments(attempt.checkpoint.input_snapshot, call_style))()

        def run_on_loop(work: Coroutine[Any, Any, Any]) -> None:
            task = program_context().run(self._bodies.submit, work, with_context=True)
            # Once the item is released, the body can do nothing more, whatever it is awaiting.
            attempt.released.add_done_callback(
                lambda ended: ended.result().status == ItemStatus.COMPLETED or task.cancel()
            )

        def run_in_thread() -> None:
            # A sync function may return a coroutine, which then goes on with the async bodies.
            if inspect.iscoroutine(rest := run_sync(partial(run_body, item, body))):
                run_on_loop(rest)

        if is_async(agent.fn):
            run_on_loop(run_body(item, body, Waiter(is_async=True)))
        else:
            in_thread(run_in_thread, name=f"papayya-{agent.name}")


def _tracked_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """Create a task, and tell the attempt if the body started it."""
    task = asyncio.Task(work, loop=loop, **options)
    # A task that a step starts, such as a connection's keep-alive, is not the body's own work.
    if (frame := active_context.current()) and frame.scope.call is None:
        frame.attempt.waits.tasks.add(task)
    return task


def _report_unless_suspended(loop: asyncio.AbstractEventLoop, problem: dict[str, Any]) -> None:
    if not isinstance(problem.get("exception"), Suspended):
        loop.default_exception_handler(problem)


def _log_ending(backend: TemporalBackend) -> None:
    row, ending = backend.row, backend.attempt.ending
    status: str = ending.status if ending else row.status
    if status == ItemStatus.COMPLETED and row.outcome != Outcome.OK:
        status = Outcome.DEGRADED
    reason = (ending.reason if ending else None) or row.reason or row.outcome_reason
    key = f" {shorten(row.item_id, 60)!r}" if row.item_id else ""
    step = row.outcome_step if status in (Outcome.DEGRADED, ItemStatus.FAILED) else None
    with active_context.logging_about(backend.attempt, step):
        logger.info("%s%s %s%s", row.agent, key, status, f": {shorten(reason, 200)!r}" if reason else "")
