"""The workflow of one item. It decides when each of the item's steps may run.

The user's function, the *body*, never runs here. It runs in a *host*: a worker, or the process that
called it. The *ledger*, a database, stores the steps' results and is the authority on the item's status.
This workflow keeps only a copy of that status, in `ItemState`, and updates the copy from *reports*. A
report arrives with the workflow's start, as an activity's result, or as a signal. It may be lost, late
or doubled without harm. The ledger raises the item's *revision* at each change of status or host, so the
workflow can recognise a report that is out of date.

A *fence* is a limit that pauses the item when it is reached. `FenceInterceptor` decides the fences of one
item, such as its budget. The ledger decides those that span items, such as a run's cap, and its refusal
comes back here as an activity's result.

An item's life:

1. It gets a host. A caller claims the item itself, and then starts or signals the workflow. Otherwise
   the workflow schedules `claim_item` for any worker that has the agent, after first offering a new item
   to its own process. Each claim begins a new *epoch*: one attempt of the body, from the top.
2. The body calls a step and waits. Its host reports a request for the step.
3. The workflow schedules an activity for the step on the host's own task queue. A quick step is first tried
   as a local activity. `FenceInterceptor` puts `papayya.park` in their place if a fence has been reached.
4. The activity lets the body run the step. It returns a summary and the next report, which usually has
   the next request. If no step is pending, the workflow schedules `poll_item`, which waits for a report.
5. The body returns, raises, or *parks* to wait for a person, a timer, an event or its children. The host
   writes that to the ledger, releases the item and reports. A finished item ends the workflow. A parked
   item goes back to 1 when its wait is over. Its next attempt reuses the steps that are recorded.

So between workflow tasks, an item that has a host always has a step or a poll outstanding on that host's
queue. A timeout of that activity is how the workflow learns that the host may have died. It then runs
`sync_with_ledger` on any process. If the host's lease has expired, the ledger frees the item, which goes back
to 1. If not, the activities are scheduled again, and they attach to the steps that are still running.

Operators' signals, cancellation and the deadlines of waits also go through `sync_with_ledger`. The
workflow never changes the item's status itself: the ledger does, and the workflow follows its report.

An approval arrives as an `approve` or `reject` signal, and an event as an `event` signal. A client first
records either in the ledger, whereas a signal that was sent from Temporal's Web UI is recorded by
`sync_with_ledger`. The ledger's report then shows that the item needs a host again, and it goes back to 1.

Whenever a child item comes to rest, its workflow runs `follow_up`, which starts the next of its siblings or
wakes its parent.
"""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError, FailureError, TimeoutError, TimeoutType

from papayya._statuses import ItemStatus
from papayya.workflows import item_activity_calls as calls
from papayya.workflows import messages, patches, signals, web_ui
from papayya.workflows.callback_delivery import deliver
from papayya.workflows.data_converter import decode
from papayya.workflows.fence_interceptor import ItemNotRunning, StepFenced
from papayya.workflows.item_display import ItemDisplay
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import AttemptInput, Decision, Report, StepInput, StepRequest

_CONTINUE_AT_EVENTS = 2000


@workflow.defn(dynamic=True, sandboxed=False)
class ItemWorkflow:
    """The same class runs every agent. The workflow's type is the agent's name, and its id the item's."""

    signal_menu = signals.ITEM_SIGNALS

    @workflow.init
    def __init__(self, arguments: Sequence[RawValue]) -> None:
        self._agent = workflow.info().workflow_type
        # The background tasks. Each waits for an activity or a timer, and applies the result to `state`.
        self._step_tasks: dict[int, asyncio.Task[None]] = {}  # By request number.
        self._local_step: asyncio.Task[Any] | None = None  # The latest local activity of a step.
        self._host_task: asyncio.Task[None] | None = None  # It finds a host, or polls the current one.
        self._sync_task: asyncio.Task[None] | None = None
        self._follow_up_task: asyncio.Task[None] | None = None
        self._expiry_task: asyncio.Task[None] | None = None
        self._expires_at: float | None = None
        self._missed_pickups = 0
        self._state_changed = False  # Setting this wakes the main loop.
        self._cancel_requested = False
        self._fatal_error: ApplicationError | None = None  # It fails the workflow, whatever the ledger says.
        self._display = ItemDisplay(self._agent)

        # papayya passes the input and a state. Anyone else, such as Temporal's CLI, passes only the input.
        given = decode(arguments)
        self._input = given[0] if given else None
        self.state = ItemState(outside_input=self._input)
        if given and len(given) == 2 and isinstance(given[1], dict) and messages.ENVELOPE in given[1]:
            self.state = ItemState.model_validate(given[1][messages.ENVELOPE])
        elif given is None or len(given) > 1:
            message = "An item takes one input, as JSON. Put several values in one object."
            self._fatal_error = ApplicationError(message, type="InputError")

    @workflow.run
    async def run(self, arguments: Sequence[RawValue]) -> Any:
        """The main loop: start the tasks that the state calls for, and wait until the state changes."""
        while self._fatal_error is None:
            self._display.update_history(self.state)
            if self.state.finished and not (self.state.decisions or self.state.needs_follow_up):
                self._display.update_details(self.state)
                return await self._finish()
            self._continue_as_new_if_long()
            self._start_due_tasks()
            if self._local_step is None or self._local_step.done():  # No query is answered during one.
                self._display.update_details(self.state)
            self._state_changed = False
            try:
                await workflow.wait_condition(lambda: self._state_changed)
            except asyncio.CancelledError:
                if workflow.cancellation_reason() is None:
                    raise
                # The workflow goes on until the ledger has recorded the cancellation.
                self._cancel_requested = True
                self.state.decisions.append(Decision(action="cancel", request_id=str(workflow.uuid4())))
        raise self._fatal_error

    @workflow.signal(dynamic=True)
    def signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        """Apply a report at once. Queue any other signal, even a malformed one, for the ledger."""
        given = decode(arguments)
        self._state_changed = True
        if name == messages.REPORT and given:
            with contextlib.suppress(ValidationError):
                self._apply_report(Report.model_validate(given[0]))
                return
        self.state.decisions.append(signals.read_signal(name, given, str(workflow.uuid4())))

    @workflow.query(
        description="The item's state, what it is waiting for, its pending approvals and its cost"
    )
    def status(self) -> messages.ItemQueryResult:
        return web_ui.status(self.state, self._agent)

    def _start_due_tasks(self) -> None:
        """Start each task that the state calls for, unless it is already running."""
        state, snapshot = self.state, self.state.snapshot
        if self._sync_task is None and (state.decisions or state.needs_ledger_check or state.is_overdue):
            self._sync_task = self._start_task(self._sync_with_ledger())
        if self._follow_up_task is None and state.needs_follow_up:
            self._follow_up_task = self._start_task(self._follow_up())
        self._update_expiry_timer()
        if state.needs_ledger_check or state.finished or self._cancel_requested:
            return
        if snapshot.host is not None:
            self._schedule_steps()
        # `offered` means that any worker with the agent may claim the item, and `wake_at` that a timer is
        # due. An item that waits for a person or for its caller has neither, so it waits for a signal.
        has_or_needs_host = snapshot.host or snapshot.offered or snapshot.wake_at
        if has_or_needs_host and self._host_task is None and not self._step_tasks:
            self._host_task = self._start_task(self._find_or_poll_host())

    def _apply_report(self, report: Report) -> None:
        """Update the state, and cancel the activities that the report has made obsolete."""
        state = self.state
        # An old report either came late, or shows that the ledger was restored from a backup.
        # `sync_with_ledger` finds out which.
        # Histories from before this check replay without it.
        is_old = report.snapshot is not None and state.snapshot.is_ahead_of(report.snapshot)
        if is_old and not state.finished and workflow.patched(patches.SETTLE_OLD_REPORTS):
            state.needs_ledger_check = True
        activities_are_obsolete = state.apply_report(report)
        if activities_are_obsolete:
            for task in (*self._step_tasks.values(), self._host_task):
                if task is not None and task is not asyncio.current_task():
                    task.cancel()
            self._step_tasks, self._host_task, self._missed_pickups = {}, None, 0

    # Getting a host, and waiting for its next report.

    async def _find_or_poll_host(self) -> None:
        """Wait for one report: from the item's host, or else from a worker that claims the item."""
        state, snapshot = self.state, self.state.snapshot
        # Once one of its approvals is decided, a paused item is offered to workers without any wait.
        if snapshot.wake_at is not None and not (snapshot.offered and snapshot.status == ItemStatus.PAUSED):
            await workflow.sleep(max(snapshot.wake_at - workflow.time(), 0.001), summary=snapshot.reason)
        input = AttemptInput(
            origin=self._origin(),
            epoch=snapshot.epoch,
            last_request=state.last_request,
            wait_reason=state.wait_reason,
        )
        is_new = snapshot.epoch == 0 and not state.refusal
        if is_new and await self._offer_to_this_process(input):
            return
        if snapshot.host is None:
            activity = calls.claim(snapshot, input)
        else:
            summary = state.wait_reason or "code between steps"
            activity = calls.on_host(snapshot, messages.POLL_ITEM, input, summary, self._missed_pickups)
        try:
            self._apply_report(Report.model_validate(await activity))
        except ActivityError as error:
            if isinstance(error.cause, ApplicationError):
                self._set_fatal_error(error.cause)
            else:
                self._suspect_host_if_timed_out(error)
        except ValidationError:
            pass  # Someone completed the activity by hand. The main loop schedules it again.

    async def _offer_to_this_process(self, input: AttemptInput) -> bool:
        """Offer a new item to the process that is running this workflow task, which saves a round trip.

        Returns false if the item still needs a host.
        """
        try:
            answer = await calls.offer(self.state.snapshot, input)
        except FailureError:  # `claim_item` will meet the same error, and report it.
            answer = None
        if answer is not None:
            self._apply_report(Report.model_validate(answer))
        # A report that came meanwhile may have cancelled this task, which must then go no further.
        return answer is not None or self._host_task is not asyncio.current_task()

    # Running steps on the host.

    def _schedule_steps(self) -> None:
        """Schedule an activity for each request that has none. Each passes through `FenceInterceptor`."""
        state = self.state
        for request in state.requests:
            if request.number in self._step_tasks:
                continue
            input = StepInput(
                input=request.input,
                number=request.number,
                epoch=state.snapshot.epoch,
                last_request=state.last_request,
            )
            try:
                activity = self._start_step(request, input)
            except ItemNotRunning:
                return
            self._step_tasks[request.number] = self._start_task(self._await_step(request, activity))

    def _start_step(self, request: StepRequest, input: StepInput) -> asyncio.Task[Any]:
        state, summary = self.state, web_ui.step_summary(request)
        # Only one local activity runs at a time. Several may end in other groupings in a replay.
        is_alone = len(state.requests) == 1 and self._host_task is None
        # No request of version 0.1.0 is quick, so its histories replay.
        if is_alone and request.is_quick and not state.host_is_elsewhere:
            local = input if self._sync_task is None else input.model_copy(update={"may_wait": False})
            with contextlib.suppress(StepFenced):
                self._local_step = calls.local_step(request.label, local, summary)
                return self._local_step
        return calls.on_host(state.snapshot, request.label, input, summary, self._missed_pickups)

    async def _await_step(self, request: StepRequest, activity: asyncio.Task[Any]) -> None:
        """Apply a step's result. If its request stays in the state, the main loop schedules it again."""
        try:
            answer = await activity
        except FailureError as error:
            request.is_quick = False
            cause = error.cause if isinstance(error, ActivityError) else error
            if not (isinstance(cause, ApplicationError) and cause.details):
                self._suspect_host_if_timed_out(error)
                return
            # The step failed for good, and the body handles its exception. The activity fails so that the
            # Web UI shows a failure, and it puts its `StepResult` in the error's details.
            answer = cause.details[0]
        try:
            result = messages.StepResult.model_validate(answer)
        except ValidationError:
            return  # Someone completed the activity by hand. The step itself is still open.
        if self.state.apply_result(request, result):
            self._display.add_step(request, result)
        self._apply_report(result.workflow_report)

    def _suspect_host_if_timed_out(self, error: FailureError) -> None:
        if isinstance(error.cause, TimeoutError):
            self.state.needs_ledger_check = self.state.host_timed_out = True
            if error.cause.type == TimeoutType.SCHEDULE_TO_START:
                self._missed_pickups += 1

    # Asking the ledger.

    async def _sync_with_ledger(self) -> None:
        """Have the ledger apply the oldest signal, end overdue waits, and evict a dead host."""
        state, snapshot = self.state, self.state.snapshot
        decision, checks_lease = next(iter(state.decisions), None), state.needs_ledger_check
        known = messages.ItemSnapshot(**snapshot.model_dump(include={"revision", "epoch", "status", "host"}))
        summary = "check the host's lease" if checks_lease else "expire"
        input = messages.SyncInput(origin=self._origin(), decision=decision, known=known)
        try:
            result = await calls.sync_with_ledger(snapshot, input, decision.action if decision else summary)
        except ActivityError as error:
            self._set_fatal_error(error.cause)
            return
        if decision is not None:
            state.record_signal_result(decision, result.refusal)
        # Clear the flag only if it was set when this activity began. If it was set later, the ledger may
        # have been read before the host timed out, so another check must follow.
        if checks_lease:
            state.needs_ledger_check = state.host_timed_out = False
        state.is_overdue = False
        self._apply_report(result.report)

    async def _follow_up(self) -> None:
        revision = self.state.snapshot.revision
        with contextlib.suppress(ActivityError):  # It fails only if the item is not in the ledger.
            await calls.follow_up(self.state.snapshot, self._origin())
        self.state.followed_up = revision

    def _update_expiry_timer(self) -> None:
        """Keep one timer, for the pending approval or wait that expires first."""
        if (due := self.state.next_expiry) == self._expires_at:
            return
        if self._expiry_task is not None:
            self._expiry_task.cancel()
        self._expires_at = due
        self._expiry_task = None if due is None else self._start_task(self._await_expiry(due))

    async def _await_expiry(self, due: float) -> None:
        # The ledger's clock decides, and may be behind Temporal's. So ask until this task is cancelled.
        while True:
            await workflow.sleep(max(due - workflow.time(), 1), summary="an approval or a wait expires")
            self.state.is_overdue = self._state_changed = True
            await workflow.wait_condition(lambda: not self.state.is_overdue)

    # Ending.

    async def _finish(self) -> Any:
        """Deliver the callback, if there is one, and end the workflow in the way that the item ended."""
        if self.state.snapshot.has_callback:
            await deliver(messages.CALLBACK, self.state.snapshot.ledger)
        snapshot = self.state.snapshot
        if snapshot.status == ItemStatus.COMPLETED:
            return snapshot.output
        if snapshot.status == ItemStatus.FAILED:
            raise ApplicationError(snapshot.error or "failed", type=snapshot.error_code)
        if self._cancel_requested:
            raise asyncio.CancelledError
        raise ApplicationError(snapshot.reason or "cancelled", type="cancelled")

    def _set_fatal_error(self, cause: BaseException | None) -> None:
        if isinstance(cause, ApplicationError):
            self._fatal_error = ApplicationError(cause.message, type=cause.type)
        else:
            self._fatal_error = ApplicationError(str(cause))

    def _continue_as_new_if_long(self) -> None:
        """Restart the workflow with the same state and an empty history. The body is not disturbed."""
        info = workflow.info()
        # Waiting for a moment with no activity outstanding only makes the history easier to read.
        limit = _CONTINUE_AT_EVENTS * (2 if self._step_tasks or self._host_task else 1)
        is_long = info.get_current_history_length() > limit or info.is_continue_as_new_suggested()
        if is_long and not self._cancel_requested:
            workflow.continue_as_new(args=[self._input, {messages.ENVELOPE: self.state.to_wire()}])

    # Tasks.

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        """Forget the task and wake the main loop, which starts another if one is still needed."""
        self._state_changed = True
        self._step_tasks = {number: other for number, other in self._step_tasks.items() if other is not task}
        if self._host_task is task:
            self._host_task = None
        if self._sync_task is task:
            self._sync_task = None
        if self._follow_up_task is task:
            self._follow_up_task = None
        if not task.cancelled():
            task.result()  # This raises if the task had a bug, which would otherwise go unseen.

    def _origin(self) -> messages.Origin:
        info, state = workflow.info(), self.state
        tenant = info.priority.fairness_key or None
        return messages.Origin(
            task_queue=info.task_queue, ledger=state.snapshot.ledger, input=state.outside_input, tenant=tenant
        )
