"""Pairs each step that the body has called with the activity that lets it run."""

import asyncio
import collections
import dataclasses
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from papayya._fences import FenceViolation
from papayya._redaction.credentials import shorten
from papayya._util.recent import Recent
from papayya._util.threads import resolve, spawn
from papayya.activities._bridge.budget_client import BudgetClient
from papayya.activities._bridge.quick_steps import QuickSteps, Stretch
from papayya.activities._bridge.report_sender import ReportSender
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Retry
from papayya.durable._steps.step_call import Call
from papayya.workflows.messages import Report, StepResult, StepSummary

MAX_REQUESTED_STEPS = 200
"""The limit for each item and level of nesting. Further async steps wait until earlier ones end."""


@dataclass(frozen=True)
class EndedStep:
    summary: StepSummary
    error: str | None = None
    """What the step raised, as "Type: message"."""

    def to_result(self, report: Report, input: Any = None) -> StepResult:
        return StepResult(**vars(self.summary) | {"input": input}, workflow_report=report)


ENDED_EARLIER = EndedStep(StepSummary(reason="this step had already ended; `papayya logs` shows it"))
UNFINISHED = EndedStep(
    StepSummary(outcome="unfinished", reason="the step was stopped, and nothing was recorded")
)


@dataclass(eq=False)
class _OpenStep:
    call: Call
    permit: Future[None]
    """The body waits for this before it makes the next try."""
    number: int | None = None
    """The number of its request, once it has been requested."""
    not_before: float = 0.0
    started_at: float | None = None
    is_local: bool = False
    """Whether the latest activity that came for it was a local one."""
    unshown_retry: Retry | None = None
    """A try that failed under a local activity. The next ordinary one fails for it, to show that."""
    reserving: asyncio.Task[FenceViolation | None] | None = None
    """The task that reserves budget for the next try."""
    try_ended: asyncio.Future[Retry | EndedStep] = field(default_factory=asyncio.Future)


class OpenSteps:
    """The steps of one attempt that have been called and have not ended. It runs on the host's loop."""

    def __init__(
        self, attempt: ItemAttempt, reports: ReportSender, budget: BudgetClient, quick: QuickSteps
    ) -> None:
        self._attempt, self._reports, self._budget = attempt, reports, budget
        self.stretch = Stretch(quick, reports.row.agent)
        self._by_call: dict[Call, _OpenStep] = {}
        self._by_number: dict[int, _OpenStep] = {}
        self._ended = Recent[int, EndedStep](16)
        """The latest steps that have ended, for activities that are scheduled again."""
        self._requested_by_depth: collections.Counter[int] = collections.Counter()
        self._queued_by_depth = collections.defaultdict[int, collections.deque[_OpenStep]](collections.deque)

    def add(self, call: Call, permit: Future[None]) -> None:
        """Request a step that the body has called."""
        step = self._by_call[call] = _OpenStep(call, permit)
        if call.blocking:  # A sync step cannot queue: it may be blocking the loop that the open steps need.
            self._request(step)
        else:
            self._queued_by_depth[call.depth].append(step)
            self._request_queued(call.depth)

    def retry(self, call: Call, permit: Future[None], retry: Retry) -> None:
        """Fail the step's activity, so that Temporal runs it again after the delay."""
        step = self._by_call[call]
        self._budget.close_settled()
        step.permit, step.not_before, step.reserving = permit, time.monotonic() + retry.delay, None
        step.unshown_retry = retry if step.is_local else None
        failed_try, step.try_ended = step.try_ended, asyncio.Future()
        failed_try.set_result(retry)

    def finish(self, call: Call, ended: EndedStep) -> None:
        """Let the step's activity return."""
        self._budget.close_call(call)
        step = self._by_call.pop(call, None)
        if step is None or step.number is None:
            return
        step.try_ended.set_result(ended)
        if step.started_at is not None:
            self.stretch.note_duration(_label_of(call), time.monotonic() - step.started_at)
        del self._by_number[step.number]
        self._ended.put(step.number, ended)
        self._requested_by_depth[call.depth] -= 1
        self._request_queued(call.depth)

    def finish_all(self) -> None:
        for call in list(self._by_call):
            self.finish(call, UNFINISHED)

    def is_open(self, number: int) -> bool:
        return number in self._by_number

    def wait_reason(self, number: int) -> str | None:
        if (step := self._by_number.get(number)) is None:
            return None
        if self._budget.is_waiting(step.call):
            return "waiting for its run's other calls to settle, to see if the cap covers it"
        waits = self._attempt.waits.snapshot()
        return next((each.reason for each in waits if each.is_quiet and step.call in each.enclosing), None)

    async def start_try(
        self, number: int, violation: FenceViolation | None, *, is_local: bool = False
    ) -> asyncio.Future[EndedStep | Retry] | FenceViolation:
        """Let the body make the step's next try, unless one is running. Given a `violation`, park the item.

        The future has the ended step, or a `Retry` if the try fails and another is due. It is shared, so do
        not cancel it. A `FenceViolation` means that the step is a model call, and that the item's run is
        paused or has reached its cap. The call has then not been made.
        """
        if (step := self._by_number.get(number)) is None:
            return _resolved(self._ended.get(number) or ENDED_EARLIER)
        ended, step.is_local, delay = step.try_ended, is_local, step.not_before - time.monotonic()
        # A step that has started may be retried past the item's own fences, but not past its run's.
        if violation is not None and (violation.shared or step.started_at is None) and not step.permit.done():
            self._attempt.park(violation)
            return ended
        if retry := step.unshown_retry:
            step.unshown_retry = retry if is_local else None
            return _resolved(dataclasses.replace(retry, delay=delay))
        # An activity that was scheduled afresh, as after a continue-as-new, has not waited out the delay.
        if delay > 0:
            await asyncio.wait([ended], timeout=delay)
        if (hold := step.call.hold) and self._budget.has_run and not ended.done() and not step.permit.done():
            reserving = step.reserving or spawn(self._budget.reserve(hold, ended.done))
            step.reserving = reserving
            await asyncio.wait((reserving, ended), return_when=asyncio.FIRST_COMPLETED)
            if not ended.done() and (refusal := reserving.result()):
                return refusal
        if not ended.done():
            step.started_at = step.started_at or time.monotonic()
            resolve(step.permit, None)
        return ended

    def _request_queued(self, depth: int) -> None:
        # Each level has its own limit, so outer steps cannot crowd out the inner ones that they wait for.
        queued = self._queued_by_depth[depth]
        while queued and self._requested_by_depth[depth] < MAX_REQUESTED_STEPS:
            if (step := queued.popleft()).call in self._by_call:
                self._request(step)

    def _request(self, step: _OpenStep) -> None:
        call = step.call
        self._requested_by_depth[call.depth] += 1
        label, name = _label_of(call), shorten(call.name, 80)
        is_quick = self.stretch.has_room_for(label)
        step.number = self._reports.request_step(label, name, call.kind, call.arguments, is_quick=is_quick)
        self._by_number[step.number] = step


def _label_of(call: Call) -> str:
    """The type of the call's activity."""
    return shorten(call.label, 150)


def _resolved(ended: EndedStep | Retry) -> asyncio.Future[EndedStep | Retry]:
    future: asyncio.Future[EndedStep | Retry] = asyncio.Future()
    future.set_result(ended)
    return future
