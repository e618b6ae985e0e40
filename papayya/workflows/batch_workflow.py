"""The workflow that looks after one run's batches at providers.

It repeats one activity on timers, for as long as the run has requests stored or batches out. Its id derives
from the run's, and whoever has news for it starts it again if it has ended.
"""

import contextlib
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as TemporalTimeout

from papayya.workflows import messages, web_ui
from papayya.workflows.messages import BatchProgress, BatchWorkflowInput

_CONTINUE_AT_EVENTS = 1000
_PICKUP = timedelta(seconds=5)
_RETRY_FOREVER = RetryPolicy(initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=10))


@workflow.defn(name=messages.BATCH_WORKFLOW, sandboxed=False)
class BatchWorkflow:
    def __init__(self) -> None:
        self._woken = False
        self._caller: str | None = None

    @workflow.run
    async def run(self, input: BatchWorkflowInput) -> None:
        while workflow.info().get_current_history_length() < _CONTINUE_AT_EVENTS:
            self._woken = False
            progress = await self._advance(input)
            workflow.set_current_details(web_ui.code(progress.reason) if progress.reason else "")
            troubled = input.troubled_rounds + 1 if progress.is_troubled else 0
            input = input.model_copy(update={"troubled_rounds": troubled})
            if progress.seconds is None and not self._woken:
                return
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._woken, timeout=progress.seconds)
        workflow.continue_as_new(input)

    async def _advance(self, input: BatchWorkflowInput) -> BatchProgress:
        """Run one round: on the run's caller while that answers, and otherwise on any host."""
        while True:
            caller = self._caller
            try:
                progress: BatchProgress = await workflow.execute_activity(
                    messages.ADVANCE_BATCHES,
                    input,
                    result_type=BatchProgress,
                    task_queue=caller,
                    schedule_to_start_timeout=_PICKUP if caller else None,
                    start_to_close_timeout=timedelta(days=1),
                    heartbeat_timeout=timedelta(seconds=input.heartbeat_seconds),
                    retry_policy=_RETRY_FOREVER,
                )
            except ActivityError as error:
                if caller is None or not isinstance(error.cause, TemporalTimeout):
                    raise
                self._caller = None
                continue
            self._caller = progress.caller
            return progress

    @workflow.signal(name=messages.WAKE)
    def wake(self) -> None:
        self._woken = True
