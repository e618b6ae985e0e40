"""The workflow of a submitted run, and the workflow that a schedule starts.

All of a run's items are in the ledger before its workflow starts. The workflow repeats the `feed`
activity, which starts the items' own workflows as capacity allows, until the run has finished. Those
are not child workflows, so the run's history does not grow with the number of items.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError

from papayya.workflows import messages, signals, web_ui
from papayya.workflows.callback_delivery import deliver
from papayya.workflows.data_converter import decode
from papayya.workflows.item_state import SIGNALS_KEPT
from papayya.workflows.messages import RunProgress, RunQueryResult, RunWorkflowInput

_CONTINUE_AT_EVENTS = 2000
_SETTLING_SECONDS = 8
_IDLE_SECONDS = 24 * 3600
_RETRY_FOREVER = RetryPolicy(initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=5))


@workflow.defn(name=messages.RUN_WORKFLOW, sandboxed=False)
class RunWorkflow:
    signal_menu = signals.RUN_SIGNALS

    @workflow.init
    def __init__(self, input: RunWorkflowInput) -> None:
        self._input = input
        self._progress = RunProgress()
        self._ignored_signals: list[str] = []
        self._woken = False

    @workflow.run
    async def run(self, input: RunWorkflowInput) -> RunQueryResult:
        try:
            await self._feed_until_finished()
        except (asyncio.CancelledError, ActivityError):
            if workflow.cancellation_reason() is None:
                raise
            await self._update_progress(messages.CANCEL_RUN)
        if self._progress.has_callback:
            await deliver(messages.CALLBACK, input.ledger)
        if workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError
        return self.status()

    async def _feed_until_finished(self) -> None:
        """Feed the run. Once nothing moves, look again a few times, and then wait for a signal.

        Temporal Cloud bills each timer and activity. So it is a worker's sweep, which costs nothing, that
        watches the ledger for an idle run, and signals when there is something to do.
        """
        idle_seconds = 1
        while True:
            self._woken = False
            await self._update_progress(messages.FEED)
            if self._progress.finished:
                return
            is_moving = self._progress.busy or self._woken
            idle_seconds = 1 if is_moving else idle_seconds * 2
            if idle_seconds > _SETTLING_SECONDS:
                idle_seconds = _IDLE_SECONDS
            if not self._progress.busy:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=idle_seconds)
            info = workflow.info()
            if info.get_current_history_length() > _CONTINUE_AT_EVENTS and workflow.all_handlers_finished():
                workflow.continue_as_new(self._input)

    @workflow.signal(dynamic=True, unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON)
    async def signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        """Resume the run if the signal asks for that. Every signal has the run fed again."""
        if name != messages.WAKE:
            decision = signals.read_signal(name, decode(arguments), str(workflow.uuid4()), self.signal_menu)
            refusal = decision.malformed
            if refusal is None:
                input = self._input.model_copy(update={"budget_usd": decision.budget_usd, "by": decision.by})
                with contextlib.suppress(ActivityError):
                    refusal = await self._start_activity(messages.RESUME_RUN, input)
            if refusal is not None:
                self._ignored_signals = [*self._ignored_signals, refusal][-SIGNALS_KEPT:]
        self._woken = True

    @workflow.query(description="The run's state, its items by status, and its cost, as last seen")
    def status(self) -> RunQueryResult:
        return RunQueryResult(**self._progress.model_dump(), ignored_signals=self._ignored_signals)

    async def _update_progress(self, activity: str) -> None:
        """Run an activity that returns the run's progress, and show that in the Web UI."""
        progress = RunProgress.model_validate(await self._start_activity(activity, self._input))
        workflow.set_current_details(web_ui.run_details(progress))
        if progress.state != self._progress.state:
            workflow.upsert_memo(web_ui.run_memo(progress))
        self._progress = progress

    def _start_activity(self, activity: str, input: RunWorkflowInput) -> asyncio.Task[Any]:
        return workflow.start_activity(
            activity,
            input,
            start_to_close_timeout=timedelta(days=1),
            heartbeat_timeout=timedelta(seconds=input.heartbeat_seconds),
            retry_policy=_RETRY_FOREVER,
        )


@workflow.defn(name=messages.SCHEDULE_WORKFLOW, sandboxed=False)
class ScheduleWorkflow:
    """Submits one item for a schedule, and ends without waiting for it.

    Temporal skips a scheduled time while the previous workflow is open. So times are skipped only while
    no worker is up, and never because an item is slow.
    """

    @workflow.run
    async def run(self, input: messages.ScheduleInput) -> Any:
        return await workflow.execute_activity(
            messages.SUBMIT, input, start_to_close_timeout=timedelta(seconds=30), retry_policy=_RETRY_FOREVER
        )
