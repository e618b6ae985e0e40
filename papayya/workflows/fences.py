"""The interceptor that decides whether a step may run."""

from collections.abc import Callable, Sequence
from typing import Any

from temporalio import worker, workflow

from papayya.workflows.messages import DRIVE, SETTLE, StepRequest
from papayya.workflows.state import ItemState

Fence = Callable[[ItemState, StepRequest], str | None]
"""Gives the reason that a step may not run now, or `None`. It must be a pure function."""


def held(state: ItemState, step: StepRequest) -> str | None:
    """No step starts while an operator holds the item, even before its host has heard."""
    standing = state.standing
    return None if standing.status == "running" else standing.reason or standing.status


FENCES: Sequence[Fence] = (held,)


class StepRefused(Exception):
    """Raised in the workflow in place of scheduling a step's activity."""


class FenceInterceptor(worker.Interceptor):
    """Puts the fences in front of every step of an item. Other workflows pass through untouched."""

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
        if isinstance(state, ItemState) and input.activity not in (DRIVE, SETTLE):
            step = next(request for request in state.requests if request.number == input.args[0]["number"])
            for fence in FENCES:
                if reason := fence(state, step):
                    raise StepRefused(reason)
        return super().start_activity(input)
