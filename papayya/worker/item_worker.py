"""The worker: a host that takes submitted items, and those whose callers have gone."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import PollerBehaviorSimpleMaximum

from papayya._fences import FenceViolation
from papayya._ledger.ownership import claims
from papayya._ledger.rows.item_rows import ItemRow
from papayya._redaction.credentials import shorten
from papayya._util.introspection import is_async
from papayya._util.threads import BackgroundLoop, done, in_thread, result_of, spawn
from papayya.activities._bridge.temporal_backend import TemporalBackend
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Ending
from papayya.durable._attempt.body_runner import run_body
from papayya.durable._steps.waiter import Waiter, run_sync
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item import Item
from papayya.durable.types import RunCheckpoint
from papayya.errors import Suspended
from papayya.worker import crash_isolation, temporal_schedules
from papayya.worker._upkeep.reconciler import sweep_forever
from papayya.worker.host import Host
from papayya.worker.slots import POLLS, ItemSlots
from papayya.workflows import messages

logger = logging.getLogger("papayya")

DEFAULT_CONCURRENCY = 50
_RETRY_SECONDS = 1


class ItemWorker:
    """Runs on the host's loop. Sync bodies get a thread each, and async bodies share one other loop."""

    def __init__(
        self, host: Host, background: BackgroundLoop, agents: Sequence[AgentSpec], concurrency: int
    ) -> None:
        self._host, self._background = host, background
        self._concurrency = concurrency
        self._agents = {agent.name: agent for agent in agents}
        self._slots = {name: ItemSlots(concurrency, background.loop) for name in self._agents}
        self._versions = {name: agent.version for name, agent in self._agents.items()}
        self._bodies = BackgroundLoop("papayya-bodies")
        self._bodies.loop.set_task_factory(_tracked_task)
        self._bodies.loop.set_exception_handler(_report_unless_suspended)

    async def start(self) -> None:
        host = self._host
        await temporal_schedules.declare(host.workflows, list(self._agents.values()))
        queues = (messages.agent_queue(host.workflows.task_queue, name) for name in self._agents)
        host.agent_queues = dict.fromkeys(queues, self._concurrency)
        await host.renewal.renew()
        polls = PollerBehaviorSimpleMaximum(POLLS)
        self._pollers = [
            host.poll(
                queue, activities=[self.attempt], tuner=slots.tuner(), activity_task_poller_behavior=polls
            )
            for queue, slots in zip(host.agent_queues, self._slots.values(), strict=True)
        ]
        host.on_offer = self._offer
        self._sweep = host.supervise(
            sweep_forever(host.workflows), "the check of open items against Temporal"
        )

    async def stop(self) -> None:
        """Take no more items, finish the steps in flight, and hand the items over."""
        host = self._host
        ending = host.leaving = host.leaving or Ending(status="released", reason="the worker is stopping")
        host.agent_queues = {}
        self._sweep.cancel()
        if not host.failure.done():
            stopped = asyncio.gather(host.hand_over(ending), *(poller.shutdown() for poller in self._pollers))
            either: list[asyncio.Future[Any]] = [stopped, spawn(result_of(host.failure))]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            either[1].cancel()

    @activity.defn(name=messages.DRIVE)
    async def attempt(self, order: dict[str, Any]) -> dict[str, Any]:
        """`drive` on an agent's queue."""
        return await self._host.activities.take(order, self._claim)

    async def _offer(self, order: dict[str, Any]) -> dict[str, Any] | None:
        """Take a new item without the queue, if there is room to spare, and so nothing queued before it."""
        slots = self._slots.get(str(activity.info().workflow_type))
        if slots is None or not slots.spare:
            return None
        slots.occupy()
        try:
            return await self.attempt(order)
        finally:
            slots.vacate()

    async def _claim(self, id: str, name: str, again: bool) -> FenceViolation | None:
        host, agent = self._host, self._agents[name]
        if host.leaving is not None:
            raise ApplicationError("This worker is stopping.", category=ApplicationErrorCategory.BENIGN)
        if id in host.backends:
            return None
        link = TemporalBackend(self._background, lambda link, checkpoint: done(checkpoint))
        with host.reserve(id, link):
            ledger, version = host.workflows.ledger, self._versions[name]
            claim = await result_of(
                ledger.write_with_retry(
                    claims.for_worker, id, host.id, version, agent.tenant_limits, again=again
                )
            )
            if isinstance(claim, FenceViolation):
                return claim
            row = claim.row
            if row.host_id != host.id or row.status != "running":
                return None
            checkpoint = await host.load(row)
            attempt = ItemAttempt(checkpoint, link, limits=agent.limits, on_worker=True)
            await host.offer_reuse(attempt, row)
            run_sync(attempt.open)
            self._slots[name].occupy()
            host.bind(link, claim, self._slots[name].vacate)
        attempt.has_body = True
        attempt.released.add_done_callback(lambda _: _log_ending(link))
        if host.leaving is not None:
            attempt.stop(host.leaving)
        spawn(self._start_in_turn(agent, link, row, checkpoint))
        return None

    async def _start_in_turn(
        self, agent: AgentSpec, link: TemporalBackend, row: ItemRow, checkpoint: RunCheckpoint
    ) -> None:
        try:
            await crash_isolation.wait_for_turn(self._host.workflows.ledger, link, row)
            if link.attempt.ending is None:
                self._start(agent, link.attempt, row, checkpoint)
        except Exception as error:  # Such as there being no room for another thread.
            await asyncio.sleep(_RETRY_SECONDS)
            link.attempt.stop(Ending(status="released", reason=f"its body could not be started: {error}"))

    def _start(self, agent: AgentSpec, attempt: ItemAttempt, row: ItemRow, checkpoint: RunCheckpoint) -> None:
        item = Item._on(attempt)

        def body() -> Any:
            return agent.body(item, *agent.arguments(checkpoint.input_snapshot, row.call_style))()

        def run_on_loop(work: Coroutine[Any, Any, Any]) -> None:
            task = self._bodies.submit(work)
            # A body that has been let go can do nothing more, whatever it is awaiting.
            attempt.released.add_done_callback(
                lambda ended: ended.result().status == "completed" or task.cancel()
            )

        def run_in_thread(work: Callable[[Waiter], Coroutine[Any, Any, Any]]) -> None:
            if inspect.iscoroutine(rest := run_sync(work)):
                run_on_loop(rest)

        if is_async(agent.fn):
            run_on_loop(run_body(item, body, Waiter(is_async=True)))
        else:
            in_thread(partial(run_in_thread, partial(run_body, item, body)), name=f"papayya-{agent.name}")


def _tracked_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(work, loop=loop, **options)
    # What a step starts, such as a connection's keep-alive, is not the body's own work.
    if (frame := active_context.current()) and frame.scope.call is None:
        frame.attempt.tasks.add(task)
    return task


def _report_unless_suspended(loop: asyncio.AbstractEventLoop, problem: dict[str, Any]) -> None:
    if not isinstance(problem.get("exception"), Suspended):
        loop.default_exception_handler(problem)


def _log_ending(link: TemporalBackend) -> None:
    row, ending = link.reports.row, link.attempt.ending
    status = ending.status if ending else row.status
    if status == "completed" and row.outcome != "ok":
        status = "degraded"
    reason = (ending.reason if ending else None) or row.reason or row.outcome_reason
    key = f" {shorten(row.item_id, 60)!r}" if row.item_id else ""
    with active_context.logging_about(
        link.attempt, row.outcome_step if status in ("degraded", "failed") else None
    ):
        logger.info("%s%s %s%s", row.agent, key, status, f": {shorten(reason, 200)!r}" if reason else "")
