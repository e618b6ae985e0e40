"""The interceptor that decides whether an item may start, and whether each of its steps may run."""

import dataclasses
from typing import Any

from temporalio import worker, workflow

from papayya._fences import find_violation
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import DRIVE, PARK


class StepHeld(Exception):
    """Raised in the workflow in place of scheduling a step, while an operator holds the item."""


class FenceInterceptor(worker.Interceptor):
    """Schedules `papayya.park` in place of what a fence objects to. Other workflows pass untouched.

    The item's own fences go by the gauges in its host's reports. Those that span items go by the
    ledger, whose refusal comes back as an activity's result.
    """

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return _Inbound


class _Inbound(worker.WorkflowInboundInterceptor):
    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        super().init(_Outbound(outbound))


class _Outbound(worker.WorkflowOutboundInterceptor):
    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        state = getattr(workflow.instance(), "state", None)
        return super().start_activity(_fenced(state, input) if isinstance(state, ItemState) else input)


def _fenced(state: ItemState, input: worker.StartActivityInput) -> worker.StartActivityInput:
    host = state.standing.host
    if host is None and input.activity == DRIVE and state.refusal:
        trip, state.refusal = state.refusal, None
        queue = workflow.info().task_queue
        return dataclasses.replace(input, activity=PARK, task_queue=queue, summary=trip.reason[:150])
    if host is None or input.task_queue != host or input.activity == DRIVE:
        return input
    if state.standing.status != "running":  # Its host may not have heard yet.
        raise StepHeld
    if objection := find_violation(state.gauges) or state.refusal:
        order = {**input.args[0], "trip": dataclasses.asdict(objection)}
        summary = f"before {input.activity}: {objection.reason}"[:150]
        return dataclasses.replace(input, activity=PARK, args=[order], summary=summary)
    return input
