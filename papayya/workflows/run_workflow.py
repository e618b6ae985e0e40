"""The workflow of a submitted run, which lets its items in; and the one that a schedule starts."""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError

from papayya.workflows import messages, signal_menu, web_ui
from papayya.workflows.callback_delivery import deliver_callback
from papayya.workflows.data_converter import decode
from papayya.workflows.messages import RunProgress, RunWorkflowInput
from papayya.workflows.signals import read_signal

_CONTINUE_AT_EVENTS = 2000
_MAX_IDLE_SECONDS = 30
_IGNORED_KEPT = 20
_KEEP_TRYING = RetryPolicy(initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=5))


@workflow.defn(name=messages.RUN_WORKFLOW, sandboxed=False)
class RunWorkflow:
    signals = signal_menu.RUN_SIGNALS

    @workflow.init
    def __init__(self, order: dict[str, Any]) -> None:
        self._order = RunWorkflowInput.model_validate(order)
        self._progress = RunProgress()
        self._ignored: list[str] = []
        self._woken = False

    @workflow.run
    async def run(self, order: dict[str, Any]) -> dict[str, Any]:
        try:
            await self._feed()
        except (asyncio.CancelledError, ActivityError):
            if workflow.cancellation_reason() is None:
                raise
            self._hear(await self._ask(messages.CANCEL_RUN, self._order))
        if self._progress.has_callback:
            await deliver_callback(self._order.ledger)
        if workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError
        return self.status()

    async def _feed(self) -> None:
        idle_seconds = 1
        while True:
            self._woken = False
            self._hear(await self._ask(messages.FEED, self._order))
            if self._progress.finished:
                return
            idle_seconds = (
                1 if self._progress.busy or self._woken else min(idle_seconds * 2, _MAX_IDLE_SECONDS)
            )
            if not self._progress.busy:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=idle_seconds)
            info = workflow.info()
            if info.get_current_history_length() > _CONTINUE_AT_EVENTS and workflow.all_handlers_finished():
                workflow.continue_as_new(self._order.to_wire())

    @workflow.signal(dynamic=True, unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON)
    async def signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        if name != messages.WAKE:
            decision = read_signal(name, decode(arguments), str(workflow.uuid4()), actions=[*self.signals])
            refusal = decision.malformed
            if refusal is None:
                order = self._order.model_copy(update={"budget_usd": decision.budget_usd})
                with contextlib.suppress(ActivityError):
                    refusal = await self._ask(messages.RESUME_RUN, order)
            if refusal is not None:
                self._ignored = [*self._ignored, refusal][-_IGNORED_KEPT:]
        self._woken = True

    @workflow.query(description="The run's state, its items by status, and its cost, as last seen")
    def status(self) -> dict[str, Any]:
        shown = self._progress.model_dump(include={"state", "reason", "counts", "cost_usd", "cost_priced"})
        return {**shown, "ignored_signals": self._ignored}

    def _ask(self, activity: str, order: RunWorkflowInput) -> asyncio.Task[Any]:
        return workflow.start_activity(
            activity,
            order.to_wire(),
            start_to_close_timeout=timedelta(days=1),
            heartbeat_timeout=timedelta(seconds=order.heartbeat_seconds),
            retry_policy=_KEEP_TRYING,
        )

    def _hear(self, answer: dict[str, Any]) -> None:
        before, self._progress = self._progress, RunProgress.model_validate(answer)
        workflow.set_current_details(web_ui.run_details(self._progress))
        if before.state != self._progress.state:
            workflow.upsert_memo(web_ui.run_memo(self._progress))


@workflow.defn(name=messages.SCHEDULE_WORKFLOW, sandboxed=False)
class ScheduleWorkflow:
    """It ends once the item is submitted. So fires are skipped only while no worker is up to take them."""

    @workflow.run
    async def run(self, order: dict[str, Any]) -> Any:
        return await workflow.execute_activity(
            messages.SUBMIT, order, start_to_close_timeout=timedelta(seconds=30), retry_policy=_KEEP_TRYING
        )
