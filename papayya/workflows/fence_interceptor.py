"""The interceptor that decides whether an item may start, and whether each of its steps may run."""

import dataclasses
from typing import Any

from temporalio import worker, workflow

from papayya._fences import FenceViolation, find_violation
from papayya._statuses import ItemStatus
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import CLAIM_ITEM, OFFER_ITEM, PARK, POLL_ITEM, StepInput


class ItemNotRunning(Exception):
    """Raised in the workflow in place of scheduling a step, when an operator has stopped the item."""


class StepFenced(Exception):
    """Raised in place of starting a local activity. The step's ordinary activity then parks the item."""


class FenceInterceptor(worker.Interceptor):
    """Replaces an activity with `papayya.park` if a fence forbids it. It leaves other workflows alone.

    It applies the item's own fences (budget, unpriced calls and degraded streak) to the `FenceInputs` of
    the host's latest report. The ledger applies the fences that span items, such as a run's cap. Its
    refusal arrives in a report, and this interceptor parks the item when the workflow tries again.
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
        if isinstance(state := getattr(workflow.instance(), "state", None), ItemState):
            host = state.snapshot.host
            if host is None and input.activity == CLAIM_ITEM:
                input = _check_claim(state, input)
            elif host is not None and input.task_queue == host and input.activity != POLL_ITEM:
                input = _check_step(state, input)
        return super().start_activity(input)

    def start_local_activity(self, input: worker.StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        state = getattr(workflow.instance(), "state", None)
        if isinstance(state, ItemState) and input.activity != OFFER_ITEM and _violation(state, input.args[0]):
            raise StepFenced
        return super().start_local_activity(input)


def _check_claim(state: ItemState, claim: worker.StartActivityInput) -> worker.StartActivityInput:
    if (violation := state.refusal) is None:
        return claim
    state.refusal, shared_queue = None, workflow.info().task_queue
    return dataclasses.replace(claim, activity=PARK, task_queue=shared_queue, summary=violation.reason[:150])


def _check_step(state: ItemState, step: worker.StartActivityInput) -> worker.StartActivityInput:
    if (violation := _violation(state, step.args[0])) is None:
        return step
    arguments = [step.args[0].model_copy(update={"violation": violation})]
    summary = f"before {step.activity}: {violation.reason}"[:150]
    return dataclasses.replace(step, activity=PARK, args=arguments, summary=summary)


def _violation(state: ItemState, step: StepInput) -> FenceViolation | None:
    if state.snapshot.status != ItemStatus.RUNNING:  # The host may not have noticed yet.
        raise ItemNotRunning
    was_admitted = any(each.was_admitted and each.number == step.number for each in state.requests)
    return (None if was_admitted else find_violation(state.fence_inputs)) or state.refusal
