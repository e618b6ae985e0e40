"""A host and its workflow agree, however the messages between them are dropped, doubled or reordered.

The workflow, the activities, `OpenSteps` and `ReportSender` are the real ones. `FakeTemporal` stands
between them, and delivers nothing until the test tells it to.
"""

import asyncio
import collections
import contextvars
import dataclasses
import itertools
import operator
import uuid
from concurrent.futures import Future
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import virtual_time
from hypothesis import given
from hypothesis import strategies as st
from temporalio import activity, exceptions, workflow
from temporalio.common import Priority, RawValue, TypedSearchAttributes
from temporalio.service import RPCError, RPCStatusCode

from papayya._control.workflow_client import WorkflowClient
from papayya._fences import FenceInputs
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._redaction.policy import Policy
from papayya._statuses import ItemStatus, Outcome
from papayya._timings import Timings
from papayya._util.threads import done
from papayya.activities._bridge.open_steps import EndedStep, OpenSteps
from papayya.activities._bridge.quick_steps import QuickSteps
from papayya.activities._bridge.report_sender import ReportSender
from papayya.activities.item_activities import ItemActivities
from papayya.activities.step_activities import StepActivities
from papayya.workflows import messages
from papayya.workflows.data_converter import DATA_CONVERTER
from papayya.workflows.item_workflow import ItemWorkflow

CONVERTER = DATA_CONVERTER.payload_converter
OUTPUT = ItemValues(output='"the output"')
INFO = SimpleNamespace(
    namespace="default",
    workflow_id="item",
    workflow_run_id="run",
    workflow_type="job",
    task_queue="queue",
    attempt=1,
    heartbeat_timeout=None,
    task_timeout=timedelta(seconds=10),
    activity_type="work",
    priority=Priority(),
    typed_search_attributes=TypedSearchAttributes.empty,
    get_current_history_length=lambda: 0,
    is_continue_as_new_suggested=lambda: False,
)
IS_LOCAL = contextvars.ContextVar("is_local")


def raw(*values):
    return [RawValue(payload) for payload in CONVERTER.to_payloads(values)]


def over_the_wire(value, type=None):
    return CONVERTER.from_payload(CONVERTER.to_payload(value), type)


def pop(waiting, choice):
    return waiting.pop(choice % len(waiting)) if waiting else None


@dataclasses.dataclass(eq=False)
class Activity:
    name: str
    input: messages.Message
    result_type: type | None
    result: asyncio.Future
    is_local: bool = False
    on_host: asyncio.Task | None = None


class FakeTemporal:
    """The server, as both the host's client and the workflow's SDK see it."""

    def __init__(self):
        self.workflow = self.run = None
        self.starts = 0
        self.requests = []
        """The host's calls that have no answer yet, each with its effect on the workflow."""
        self.signals = []
        """Every signal that was ever sent, delivered or not."""
        self.activities = []
        self.scheduled, self.timed_out = collections.Counter(), collections.Counter()
        self.shown = set()
        """The steps whose results the history has."""
        self.before_stretch = None
        """The workflow's state and `shown`, as they were when its open workflow task began."""
        self.held_signals = []

    @property
    def local_activity(self):
        return next((each for each in self.activities if each.is_local), None)

    def open_workflow(self, arguments):
        self.workflow = ItemWorkflow(arguments)
        self.run = asyncio.create_task(self.workflow.run(arguments))

    def end_workflow_task(self):
        """Unless a local activity keeps it open, the task is over, and the signals that it held up arrive."""
        if self.local_activity is None:
            self.before_stretch = None
            while self.held_signals:
                self.held_signals.pop(0)()

    async def start_workflow(self, agent, args, **options):
        arguments = raw(*args)
        self.starts += 1

        def start():
            if self.workflow:
                raise exceptions.WorkflowAlreadyStartedError("item", agent)
            self.open_workflow(arguments)

        await self._request(start)

    def get_workflow_handle(self, id):
        return self

    async def describe(self, **options):
        return None

    async def signal(self, name, body, **options):
        arguments = raw(body)

        def deliver():
            if self.local_activity:
                self.held_signals.append(deliver)
            elif not self.run.done():
                self.workflow.signal(name, arguments)

        self.signals.append(deliver)
        await self._request(deliver)

    async def _request(self, effect):
        self.requests.append((effect, answer := asyncio.Future()))
        await answer

    def answer_request(self, *, has_effect=True, succeeds=True):
        if not self.requests:
            return
        effect, answer = self.requests.pop()
        error = None if succeeds else RPCError("unreachable", RPCStatusCode.UNAVAILABLE, b"")
        try:
            has_effect and effect()
        except exceptions.WorkflowAlreadyStartedError as refusal:
            error = error or refusal
        if not answer.done():  # The host may have given up waiting.
            answer.set_exception(error) if error else answer.set_result(None)

    def start_activity(self, name, input, result_type=None, **options):
        if isinstance(input, messages.StepInput):
            self.scheduled[input.number] += 1
        self.activities.append(Activity(name, input, result_type, asyncio.Future()))
        return self.activities[-1].result

    def start_local_activity(self, name, input, **options):
        assert self.local_activity is None
        self.before_stretch = self.before_stretch or (self.workflow.state.to_wire(), set(self.shown))
        self.activities.append(Activity(name, input, None, asyncio.Future(), is_local=True))
        return self.activities[-1].result

    def complete(self, each):
        self.activities.remove(each)
        if not each.result.done():
            if getattr(each.on_host.result(), "outcome", None) == Outcome.OK:
                self.shown.add(each.input.number)
            each.result.set_result(over_the_wire(each.on_host.result(), each.result_type))

    def time_out(self, each):
        self.activities.remove(each)
        if isinstance(each.input, messages.StepInput):
            self.timed_out[each.input.number] += 1
        error = exceptions.ActivityError.__new__(exceptions.ActivityError)
        kind = exceptions.TimeoutType.HEARTBEAT
        error.__cause__ = exceptions.TimeoutError("silent", type=kind, last_heartbeat_details=[])
        if not each.result.done():
            each.result.set_exception(error)

    def in_place_of_the_sdk(self):
        async def wait_condition(condition):
            while not condition():
                await asyncio.sleep(0)

        def ignore(*arguments):
            return None

        return mock.patch.multiple(
            workflow,
            info=lambda: INFO,
            payload_converter=lambda: CONVERTER,
            start_activity=self.start_activity,
            start_local_activity=self.start_local_activity,
            execute_activity=self.start_activity,
            wait_condition=wait_condition,
            patched=lambda name: True,
            uuid4=uuid.uuid4,
            **dict.fromkeys(("set_current_details", "upsert_memo", "memo_value"), ignore),
            cancellation_reason=ignore,
        )


class Call:
    """The little that `OpenSteps` reads of a call."""

    label = name = "work"
    kind = arguments = hold = None
    depth, blocking = 0, False


class Backend(SimpleNamespace):
    """Unlike its base class, it can be referred to weakly."""


class World:
    """One item with a live host. Each method in `MOVES` is something that may happen next."""

    def __init__(self, is_local):
        self.temporal = FakeTemporal()
        self.row = ItemRow(
            id="item",
            run_id="item",
            agent="job",
            status=ItemStatus.RUNNING,
            host_id="host",
            epoch=1,
            revision=1,
        )
        ledger = SimpleNamespace(id="ledger", write=lambda *_: done(self.row), read=lambda *_: done(OUTPUT))
        self.workflows = workflows = WorkflowClient(
            ledger=ledger,
            temporal=self.temporal,
            task_queue="queue",
            indexed=False,
            metrics=None,
            timings=Timings(),
        )
        attempt = SimpleNamespace(
            policy=Policy(), fence_inputs=FenceInputs, on_worker=True, stop=lambda ending: None
        )
        attempt.waits = SimpleNamespace(snapshot=list)
        budget = SimpleNamespace(has_run=False, close_call=lambda call: None, is_waiting=lambda call: False)
        self.reports = ReportSender(workflows, attempt, self.row)
        quick = QuickSteps(Timings())
        quick.runs_workflows = is_local
        self.steps = OpenSteps(attempt, self.reports, budget, quick)
        lease = SimpleNamespace(epoch=1)
        self.backends = {"item": Backend(steps=self.steps, reports=self.reports, lease=lease)}
        self.backend = self.backends["item"]  # The real one, too, lives until its ending has been sent.
        self.activities = ItemActivities(workflows, "host", self.backends)
        self.step_activities = StepActivities(self.activities, quick)
        self.calls, self.called, self.ending = {}, 0, None
        self.abandoned = []
        """Activities that have timed out, but that the host is still running."""
        self.reports.start_workflow_soon(None)

    # The body.

    def call_step(self, choice):
        if self.ending is None:
            call, self.called = Call(), self.called + 1
            self.calls[call] = Future()
            self.steps.add(call, self.calls[call])

    def finish_step(self, choice):
        if call := pop([call for call, permit in self.calls.items() if permit.done()], choice):
            del self.calls[call]
            count = self.row.step_count + 1
            self.row = dataclasses.replace(self.row, step_count=count, last_position=count, tokens=10 * count)
            self.reports.note_commit(self.row)
            self.steps.finish(call, EndedStep(messages.StepSummary(outcome=Outcome.OK)))

    def change_wait_reason(self, choice):
        self.reports.set_wait_reason([None, "a lock", "a timer"][choice % 3])

    def change_row(self, choice):
        if self.ending is None:
            self.row = dataclasses.replace(
                self.row, revision=self.row.revision + 1, reason=f"reason {choice}"
            )
            self.reports.update(self.row)

    def return_from_body(self):
        if self.ending is None and not self.calls:
            self.reports.begin_closing()
            revision = self.row.revision + 1
            self.row = dataclasses.replace(
                self.row, status=ItemStatus.COMPLETED, host_id=None, revision=revision
            )
            del self.backends["item"]
            self.ending = asyncio.create_task(self.reports.send_ending(self.row, OUTPUT))

    # Temporal, working.

    def start_from_the_ledger(self, choice):
        """As a resumed item's workflow may, it learns who the host is before the host has told it."""
        self.starting = asyncio.create_task(self.workflows.ensure_workflow(self.row, None))

    def deliver_request(self, choice):
        self.temporal.answer_request()

    def start_activity(self, choice):
        if each := pop([each for each in self.temporal.activities if not each.on_host], choice):
            input = over_the_wire(each.input, type(each.input))
            if each.name == messages.POLL_ITEM:
                work = self.activities.poll_item(input)
            elif each.name == messages.SYNC_WITH_LEDGER:
                work = self.activities.sync_with_ledger(input)
            else:
                work = self.step_activities.run_step(raw(input))
            context = contextvars.copy_context()
            context.run(IS_LOCAL.set, each.is_local)
            each.on_host = asyncio.create_task(work, context=context)

    def deliver_result(self, choice):
        local = self.temporal.local_activity
        waiting = [local] if local else self.temporal.activities
        if each := pop([each for each in waiting if each.on_host and each.on_host.done()], choice):
            self.temporal.complete(each)

    def pass_time(self, choice):
        asyncio.get_running_loop().now += [0.01, 0.3, 1.5, 30][choice % 4]
        self.reports.resend_if_silent()

    # Temporal, failing.

    def drop_request(self, choice):
        self.temporal.answer_request(has_effect=False, succeeds=False)

    def drop_answer(self, choice):
        self.temporal.answer_request(succeeds=False)

    def deliver_old_signal(self, choice):
        if deliver := pop(list(self.temporal.signals), choice):
            deliver()

    def drop_activity(self, choice):
        """Time out a step or a poll that has not started, is running, or has a result on its way."""
        on_host = [each for each in self.temporal.activities if each.name != messages.SYNC_WITH_LEDGER]
        if not self.temporal.local_activity and (each := pop(on_host, choice)):
            self.temporal.time_out(each)
            self.abandoned += filter(None, [each.on_host])

    def fail_workflow_task(self, choice):
        """The workflow forgets its whole stretch of local activities, and begins it again."""
        temporal = self.temporal
        if (each := temporal.local_activity) and len(temporal.activities) == 1:
            temporal.activities.clear()
            self.abandoned += filter(None, [each.on_host])
            state, shown = temporal.before_stretch
            temporal.shown = set(shown)
            temporal.open_workflow(raw(None, {messages.ENVELOPE: state}))

    def cancel_abandoned_activity(self, choice):
        if task := pop(self.abandoned, choice):
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())


WORKING = ["finish_step", "deliver_request", "start_activity", "deliver_result", "pass_time"]
FAILING = ["drop_request", "drop_answer", "deliver_old_signal", "drop_activity", "cancel_abandoned_activity"]
FAILING += ["fail_workflow_task"]
MOVES = [*WORKING * 3, *FAILING, "call_step", "call_step", "change_wait_reason", "change_row"]


async def play(moves, moves_after_return, is_local=False):
    world = World(is_local)
    temporal = world.temporal

    def progress():
        state = temporal.workflow and temporal.workflow.state
        return (state.snapshot.revision, state.totals.steps, state.last_report) if state else (0, 0, 0)

    async def make(moves):
        for move, choice in moves:
            before = progress()
            getattr(world, move)(choice)
            await virtual_time.advance(0.003)
            temporal.end_workflow_task()
            has_kept_up = all(map(operator.le, before, progress()))
            assert has_kept_up or move == "fail_workflow_task", "The workflow went back to older news."

    async def work_until(condition):
        for move in itertools.islice(itertools.cycle(WORKING), 2000):
            if condition():
                return
            await make([(move, 1)])
        raise AssertionError("The item is stuck.")

    def info():
        return SimpleNamespace(**vars(INFO), is_local=IS_LOCAL.get(False))

    in_activity = {"info": info, "payload_converter": lambda: CONVERTER, "heartbeat": lambda *_: None}
    with temporal.in_place_of_the_sdk(), mock.patch.multiple(activity, **in_activity):
        await make(moves)
        await work_until(lambda: not world.calls)
        world.return_from_body()
        await make(moves_after_return)
        await work_until(lambda: temporal.run and temporal.run.done())
    return world


def some_moves(least, most):
    return st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 11)), min_size=least, max_size=most)


@given(some_moves(40, 120), some_moves(0, 15))
def test_each_step_is_scheduled_once_and_the_workflow_ends_up_to_date(moves, moves_after_return):
    world = virtual_time.run(play(moves, moves_after_return))
    temporal, state = world.temporal, world.temporal.workflow.state

    # A step is scheduled again only in place of an activity that timed out.
    assert sorted(temporal.scheduled) == list(range(1, world.called + 1))
    assert all(times - temporal.timed_out[number] <= 1 for number, times in temporal.scheduled.items())
    assert temporal.run.result() == "the output"
    assert (state.snapshot.status, state.snapshot.revision) == ("completed", world.row.revision)
    assert (state.totals.steps, state.totals.tokens) == (world.called, 10 * world.called)


@given(some_moves(40, 120), some_moves(0, 15))
def test_local_activities_leave_the_workflow_up_to_date_too(moves, moves_after_return):
    world = virtual_time.run(play(moves, moves_after_return, is_local=True))
    temporal, state = world.temporal, world.temporal.workflow.state

    assert all(times - temporal.timed_out[number] <= 1 for number, times in temporal.scheduled.items())
    assert temporal.run.result() == "the output"
    assert (state.snapshot.status, state.snapshot.revision) == ("completed", world.row.revision)
    assert (state.totals.steps, state.totals.tokens) == (world.called, 10 * world.called)


QUICK_STEP = ["start_activity", "finish_step", "call_step", "deliver_result"]
START = ["call_step", "pass_time", "deliver_request"]


def play_locally(moves, moves_after_return=()):
    numbered = (
        [each if isinstance(each, tuple) else (each, 0) for each in some]
        for some in (moves, moves_after_return)
    )
    return virtual_time.run(play(*numbered, is_local=True)).temporal


def test_quick_steps_need_no_ordinary_activity():
    temporal = play_locally([*START, *QUICK_STEP * 5, "start_activity", "finish_step"])

    assert (temporal.scheduled, temporal.signals, temporal.shown) == ({}, [], set(range(1, 7)))


def test_a_failed_workflow_task_loses_no_result_of_its_stretch():
    again = ["start_activity", "deliver_result"] * 3
    temporal = play_locally(
        [*START, *QUICK_STEP * 3, "fail_workflow_task", *again, "start_activity", "finish_step"]
    )

    assert (temporal.scheduled, temporal.shown) == ({}, {1, 2, 3, 4})


def test_a_slow_step_goes_on_under_an_ordinary_activity_which_the_ending_does_not_overtake():
    slow = ["start_activity", ("pass_time", 2), "deliver_result", "finish_step"]
    temporal = play_locally([*START, *slow], ["pass_time", "deliver_request"])

    assert (temporal.scheduled, temporal.signals, temporal.shown) == ({1: 1}, [], {1})


def test_a_stretch_ends_after_a_hundred_steps():
    temporal = play_locally([*START, *QUICK_STEP * 120, "start_activity", "finish_step"])

    assert (temporal.scheduled, temporal.shown) == ({101: 1}, set(range(1, 122)))


def test_steps_one_after_another_need_no_signal():
    step = ["start_activity", "finish_step", "call_step", "deliver_result"]
    moves = ["call_step", "pass_time", "deliver_request", *step * 5]
    world = virtual_time.run(play([(move, 0) for move in moves], []))

    assert world.temporal.scheduled == dict.fromkeys(range(1, 7), 1)
    assert world.temporal.signals == []


def test_a_host_starts_no_workflow_once_one_has_reached_it():
    """Its start could arrive after that workflow has ended, and would then open a second, empty one."""
    moves = ["start_from_the_ledger", "deliver_request", "start_activity", "call_step", "pass_time"]
    world = virtual_time.run(play([(move, 1) for move in moves], []))

    assert (world.temporal.starts, world.temporal.run.result()) == (1, "the output")
