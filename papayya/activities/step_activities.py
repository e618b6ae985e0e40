"""The activity of a step, in its two forms: local and ordinary."""

import asyncio
import weakref
from collections.abc import Sequence
from datetime import timedelta

from temporalio import activity
from temporalio.common import RawValue

from papayya._fences import FenceViolation
from papayya._redaction.credentials import shorten
from papayya._util.recent import Recent
from papayya.activities._bridge.open_steps import ENDED_EARLIER, EndedStep
from papayya.activities._bridge.quick_steps import QuickSteps
from papayya.activities._bridge.temporal_backend import TemporalBackend
from papayya.activities.expected_errors import expected_error
from papayya.activities.heartbeat import heartbeating
from papayya.activities.item_activities import ItemActivities
from papayya.durable._attempt.backend import Retry
from papayya.workflows.messages import Handover, Report, StepInput, StepResult, StepSummary

_TAKEN_OVER = "the next activity with this name has the step's result"

_StepId = tuple[str | None, int, int]
"""The workflow's run id, the epoch and the request's number. An item's id may be used again."""
_Answer = tuple[EndedStep, Report]


class StepActivities:
    def __init__(self, items: ItemActivities, quick: QuickSteps) -> None:
        self._items, self._quick = items, quick
        self._answers = Recent[_StepId, _Answer](1000)
        """Local activities' results. If their workflow task fails, the workflow asks for them again."""
        self._left_running = weakref.WeakValueDictionary[_StepId, TemporalBackend]()
        """The attempts of the steps that a local activity has left running.

        The step's ordinary activity finds its attempt here, even if the attempt has ended in the meantime.
        """

    @activity.defn(dynamic=True)
    async def run_step(self, arguments: Sequence[RawValue]) -> StepResult:
        """Let the body make one try of a step, and return the step's summary with the next report.

        It is dynamic because a step's activity type is its label. So it also receives the `papayya.park`
        that the fence interceptor sends in place of a step.
        """
        input = activity.payload_converter().from_payload(arguments[0].payload, StepInput)
        is_local = activity.info().is_local
        run = self._run_locally if is_local else self._run
        ended, report = self._earlier_answer(input) or await run(input)
        result = ended.to_result(report, input.input if is_local else None)
        if ended.error is None:
            return result
        kind, _, message = ended.error.partition(": ")
        raise expected_error(message or kind, result, type=kind, non_retryable=True)

    async def _run(self, input: StepInput) -> _Answer:
        """Wait for the try for as long as it takes. If another is due, fail so that Temporal retries."""
        backend = self._left_running.pop(_id_of(input), None) or self._items.backend(input.epoch)
        if backend is None:
            return ENDED_EARLIER, await self._items.report_from_ledger()
        steps, reports = backend.steps, backend.reports
        steps.stretch.end()
        beating = heartbeating(lambda: steps.wait_reason(input.number) or reports.wait_reason)
        with beating, reports.attached(input.last_request):
            started = await steps.start_try(input.number, input.violation)
            if isinstance(started, FenceViolation):
                return _refused(backend, started)
            if isinstance(ended := await asyncio.shield(started), Retry):
                message, delay = shorten(ended.message, 500), timedelta(seconds=max(ended.delay, 0.001))
                raise expected_error(message, type=ended.error_type, next_retry_delay=delay)
            return ended, await reports.report_after_step(input.number)

    async def _run_locally(self, input: StepInput) -> _Answer:
        """Wait a short time for the try. A step that needs longer, or another try, is left running."""
        if (backend := self._items.backend(input.epoch)) is None:
            return _left_open("elsewhere"), Report()
        if not input.may_wait:
            return _left_open("deferred"), Report()
        self._quick.running += 1
        try:
            with backend.reports.attached(input.last_request, is_local=True):
                return await self._wait_briefly(backend, input)
        finally:
            self._quick.running -= 1

    def _earlier_answer(self, input: StepInput) -> _Answer | None:
        backend = self._items.backend(input.epoch)  # A ledger that was restored gives out epochs again.
        return None if backend and backend.steps.is_open(input.number) else self._answers.get(_id_of(input))

    async def _wait_briefly(self, backend: TemporalBackend, input: StepInput) -> _Answer:
        steps, reports, started = backend.steps, backend.reports, None
        label = activity.info().activity_type
        try:
            async with asyncio.timeout(steps.stretch.extend(label)):
                started = await steps.start_try(input.number, None, is_local=True)
                if isinstance(started, FenceViolation):
                    return _refused(backend, started)
                await reports.wait_for_news(input.last_request, started)
        except TimeoutError:
            steps.stretch.note_overrun(label)
        if not isinstance(started, asyncio.Future):
            return _left_open("deferred"), reports.report_now()
        if not started.done() or isinstance(ended := started.result(), Retry):
            self._left_running[_id_of(input)] = backend
            return _left_open("running"), reports.report_before_handover()
        answer = ended, await reports.report_after_step(input.number, steps.stretch.grace_seconds)
        self._answers.put(_id_of(input), answer)
        return answer


def _id_of(input: StepInput) -> _StepId:
    return activity.info().workflow_run_id, input.epoch, input.number


def _refused(backend: TemporalBackend, violation: FenceViolation) -> _Answer:
    report = backend.reports.report_now().model_copy(update={"refusal": violation})
    return EndedStep(StepSummary(outcome="refused", reason=violation.reason)), report


def _left_open(outcome: Handover) -> EndedStep:
    return EndedStep(StepSummary(outcome=outcome, reason=_TAKEN_OVER))
