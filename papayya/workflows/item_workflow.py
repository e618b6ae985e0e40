"""The workflow of one item.

While a host holds the item, at least one activity is always out on that host's queue: the pending
steps, or else `drive`, which waits for the body's next move. Each returns the host's latest report,
and a timeout of any of them is how the workflow learns that the host may be dead.
"""

import asyncio
import collections
from collections.abc import Coroutine, Sequence
from datetime import timedelta
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError, TimeoutError, TimeoutType

from papayya.workflows import messages, signal_menu, web_ui
from papayya.workflows.callback_delivery import deliver_callback
from papayya.workflows.data_converter import decode
from papayya.workflows.fence_interceptor import StepHeld
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import (
    AttemptInput,
    Decision,
    ItemSnapshot,
    Origin,
    Report,
    StepInput,
    StepRequest,
    StepResult,
    SyncInput,
    SyncResult,
)
from papayya.workflows.signals import read_signal

_CONTINUE_AT_EVENTS = 2000
_STEPS_SHOWN = 20
_MAX_PICKUP_SECONDS = 120
_UNLIMITED = timedelta(days=3650)
_OFFER_TIMEOUT = timedelta(seconds=5)
_ONCE = RetryPolicy(maximum_attempts=1)
_KEEP_TRYING = RetryPolicy(initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=3))
# The host counts a step's attempts and sets their delays. Silence is not retried but looked into.
_UNTIL_SILENT = RetryPolicy(
    maximum_interval=timedelta(seconds=3), non_retryable_error_types=["TemporalTimeout:Heartbeat"]
)


@workflow.defn(dynamic=True, sandboxed=False)
class ItemWorkflow:
    signals = signal_menu.ITEM_SIGNALS

    @workflow.init
    def __init__(self, arguments: Sequence[RawValue]) -> None:
        self._agent = workflow.info().workflow_type
        self._failure: ApplicationError | None = None
        self._steps: dict[int, asyncio.Task[None]] = {}
        self._attempt: asyncio.Task[None] | None = None
        self._settle: asyncio.Task[None] | None = None
        self._expiry: asyncio.Task[None] | None = None
        self._expires_at: float | None = None
        self._missed_pickups = 0
        self._cancelled = False
        self._news = False
        self._shown = 0
        self._recent: collections.deque[str] = collections.deque(maxlen=_STEPS_SHOWN)
        given = decode(arguments)
        self._input = given[0] if given else None
        self.state = ItemState(outside_input=self._input)
        if given and len(given) == 2 and isinstance(given[1], dict) and messages.ENVELOPE in given[1]:
            self.state = ItemState.model_validate(given[1][messages.ENVELOPE])
        elif given is None or len(given) > 1:
            message = "An item takes one input, as JSON. Put several values in one object."
            self._failure = ApplicationError(message, type="InputError")

    @workflow.run
    async def run(self, arguments: Sequence[RawValue]) -> Any:
        while self._failure is None:
            self._show()
            if self.state.finished and not self.state.decisions:
                if self.state.standing.has_callback:
                    await deliver_callback(self.state.standing.ledger)
                return self._result()
            self._continue_if_long()
            self._dispatch()
            self._news = False
            try:
                await workflow.wait_condition(lambda: self._news)
            except asyncio.CancelledError:
                if workflow.cancellation_reason() is None:
                    raise
                self._cancelled = True
                self.state.decisions.append(Decision(action="cancel", request_id=str(workflow.uuid4())))
        raise self._failure

    @workflow.signal(dynamic=True)
    def signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        given = decode(arguments)
        self._news = True
        if name == messages.REPORT and given:
            try:
                return self._hear(Report.model_validate(given[0]))
            except ValidationError:
                pass
        self.state.decisions.append(read_signal(name, given, str(workflow.uuid4())))
        return None

    @workflow.query(
        description="The item's state, what it is waiting for, its pending approvals and its cost"
    )
    def status(self) -> dict[str, Any]:
        return web_ui.status(self.state, self._agent)

    def _hear(self, report: Report) -> None:
        before = self.state.standing
        # Either the report came late, or the ledger was restored from a backup. `settle` finds out which.
        is_behind = report.standing is not None and before.is_ahead_of(report.standing)
        if is_behind and not self.state.finished and workflow.patched("settle-old-reports"):
            self.state.doubts_host = True
        self.state.apply_report(report)
        after = self.state.standing
        moved = (before.epoch, before.host) != (after.epoch, after.host)
        if (moved or (after is not before and not after.host)) and not self.state.finished:
            for task in (*self._steps.values(), self._attempt):
                if task is not None and task is not asyncio.current_task():
                    task.cancel()
            self._steps, self._attempt = {}, None
            self._missed_pickups = 0

    def _dispatch(self) -> None:
        state = self.state
        standing = state.standing
        if self._settle is None and (state.decisions or state.doubts_host or state.overdue):
            self._settle = self._start(self._consult_ledger())
        self._watch_expiry()
        if state.doubts_host or state.finished or self._cancelled:
            return
        if standing.host is not None:
            for request in state.requests:
                if request.number not in self._steps and not self._schedule(request, standing.host):
                    break
        if (
            self._attempt is None
            and not self._steps
            and (standing.host or standing.offered or standing.wake_at)
        ):
            self._attempt = self._start(self._run_attempt())

    def _watch_expiry(self) -> None:
        if (due := self.state.next_expiry) == self._expires_at:
            return
        if self._expiry is not None:
            self._expiry.cancel()
        self._expires_at, self._expiry = due, None if due is None else self._start(self._expire(due))

    async def _expire(self, due: float) -> None:
        while True:  # The ledger's clock decides, and it may be behind Temporal's.
            await workflow.sleep(max(due - workflow.time(), 1), summary="an approval expires")
            self.state.overdue = self._news = True
            await workflow.wait_condition(lambda: not self.state.overdue)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._news = True
        self._steps = {number: step for number, step in self._steps.items() if step is not task}
        if self._attempt is task:
            self._attempt = None
        if self._settle is task:
            self._settle = None
        if not task.cancelled():
            task.result()

    def _schedule(self, request: StepRequest, host: str) -> bool:
        epoch, seen = self.state.standing.epoch, self.state.seen
        order = StepInput(input=request.input, number=request.number, epoch=epoch, seen=seen)
        try:
            activity = self._on_host(request.label, order, host, summary=web_ui.step_summary(request))
        except StepHeld:
            return False
        self._steps[request.number] = self._start(self._await_step(request, activity))
        return True

    def _on_host(self, name: str, order: messages.Message, host: str, summary: str) -> asyncio.Task[Any]:
        pickup_seconds = self.state.standing.pickup_seconds * 2**self._missed_pickups
        return workflow.start_activity(
            name,
            order.to_wire(),
            task_queue=host,
            summary=summary,
            schedule_to_start_timeout=timedelta(seconds=min(pickup_seconds, _MAX_PICKUP_SECONDS)),
            start_to_close_timeout=_UNLIMITED,
            heartbeat_timeout=timedelta(seconds=self.state.standing.heartbeat_seconds),
            retry_policy=_UNTIL_SILENT,
        )

    async def _await_step(self, request: StepRequest, activity: asyncio.Task[Any]) -> None:
        try:
            answer = await activity
        except ActivityError as error:
            if not (isinstance(error.cause, ApplicationError) and error.cause.details):
                return self._lost_contact(error)
            answer = error.cause.details[0]
        try:
            result = StepResult.model_validate(answer)
        except ValidationError:  # Someone completed the activity by hand. The step itself is still open.
            return None
        if result.workflow_report.refusal is None:  # Otherwise it is scheduled again, and meets the fence.
            self.state.requests = [other for other in self.state.requests if other is not request]
            self._recent.append(web_ui.step_line(request, result))
        return self._hear(result.workflow_report)

    async def _run_attempt(self) -> None:
        state = self.state
        standing = state.standing
        if standing.wake_at is not None and not (standing.offered and standing.status == "paused"):
            seconds = max(standing.wake_at - workflow.time(), 0.001)
            await workflow.sleep(seconds, summary=standing.reason)
        order = AttemptInput(origin=self._origin(), epoch=standing.epoch, seen=state.seen, note=state.note)
        if standing.epoch == 0 and not state.refusal and await self._take_here(order):
            return
        if standing.host is not None:
            activity = self._on_host(messages.DRIVE, order, standing.host, state.note or "code between steps")
        else:
            activity = workflow.start_activity(
                messages.DRIVE,
                order.to_wire(),
                task_queue=messages.agent_queue(workflow.info().task_queue, self._agent),
                summary=f"needs a worker that has {self._agent}"[:150],
                start_to_close_timeout=_UNLIMITED,
                heartbeat_timeout=timedelta(seconds=self.state.standing.heartbeat_seconds),
                retry_policy=_KEEP_TRYING,
            )
        try:
            self._hear(Report.model_validate(await activity))
        except ActivityError as error:
            if isinstance(error.cause, ApplicationError):
                self._fail_with(error.cause)
            else:
                self._lost_contact(error)
        except ValidationError:
            pass

    async def _take_here(self, order: AttemptInput) -> bool:
        """Offer a new item to the process that is running this workflow task, which saves a round trip."""
        try:
            answer = await workflow.execute_local_activity(
                messages.OFFER, order.to_wire(), start_to_close_timeout=_OFFER_TIMEOUT, retry_policy=_ONCE
            )
        except FailureError:  # The agent's queue will meet the same trouble, and report it.
            answer = None
        if answer is not None:
            self._hear(Report.model_validate(answer))
        # If the item moved on meanwhile, this task was cancelled, and must not offer it further.
        return answer is not None or self._attempt is not asyncio.current_task()

    def _lost_contact(self, error: ActivityError) -> None:
        if isinstance(error.cause, TimeoutError):
            self.state.doubts_host = True
            if error.cause.type == TimeoutType.SCHEDULE_TO_START:
                # If the host is only busy, going to the back of its queue again and again would not help.
                self._missed_pickups += 1

    async def _consult_ledger(self) -> None:
        """Settle the oldest signal and any overdue approval, and free the item if its host is dead."""
        state = self.state
        decision, doubted = next(iter(state.decisions), None), state.doubts_host
        known = ItemSnapshot(**state.standing.model_dump(include={"revision", "epoch", "status", "host"}))
        try:
            answer = await workflow.execute_activity(
                messages.SETTLE,
                SyncInput(origin=self._origin(), decision=decision, known=known).to_wire(),
                summary=decision.action if decision else "check the host's lease" if doubted else "expire",
                start_to_close_timeout=timedelta(seconds=min(5, state.standing.heartbeat_seconds)),
                retry_policy=_KEEP_TRYING,
            )
        except ActivityError as error:
            return self._fail_with(error.cause)
        settlement = SyncResult.model_validate(answer)
        if decision is not None:
            state.record_signal_result(decision, settlement.refusal)
        state.doubts_host, state.overdue = state.doubts_host and not doubted, False
        return self._hear(settlement.report)

    def _fail_with(self, cause: BaseException | None) -> None:
        if isinstance(cause, ApplicationError):
            self._failure = ApplicationError(cause.message, type=cause.type)
        else:
            self._failure = ApplicationError(str(cause))

    def _origin(self) -> Origin:
        info, state = workflow.info(), self.state
        tenant = info.priority.fairness_key or None
        return Origin(
            task_queue=info.task_queue, ledger=state.standing.ledger, input=state.outside_input, tenant=tenant
        )

    def _show(self) -> None:
        state = self.state
        workflow.set_current_details(web_ui.details(state, self._agent, self._recent))
        if self._shown == state.standing.revision:
            return
        self._shown = state.standing.revision
        current = workflow.info().typed_search_attributes
        changed = [pair for pair in web_ui.search_attributes(state) if current.get(pair.key) != pair.value]
        if changed:
            workflow.upsert_search_attributes([pair.key.value_set(pair.value) for pair in changed])
        if state.finished or state.standing.reason:
            workflow.upsert_memo(web_ui.memo(state))
        elif workflow.memo_value("Outcome", None) is not None:
            workflow.upsert_memo(dict.fromkeys(web_ui.memo(state)))

    def _continue_if_long(self) -> None:
        info = workflow.info()
        length = info.get_current_history_length()
        quiet = not self._steps and self._attempt is None
        # Steps in flight belong to the host, and the next run picks them up; waiting for a quiet
        # moment only keeps the history easier to read.
        due = length > _CONTINUE_AT_EVENTS * (1 if quiet else 2) or info.is_continue_as_new_suggested()
        if due and not self._cancelled:
            workflow.continue_as_new(args=[self._input, {messages.ENVELOPE: self.state.to_wire()}])

    def _result(self) -> Any:
        standing = self.state.standing
        if standing.status == "completed":
            return standing.output
        if standing.status == "failed":
            raise ApplicationError(standing.error or "failed", type=standing.error_code)
        if self._cancelled:
            raise asyncio.CancelledError
        raise ApplicationError(standing.reason or "cancelled", type="cancelled")
