"""How the item workflow schedules each of its activities: on which queue, with which timeouts and retries."""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

from papayya.workflows import messages
from papayya.workflows.messages import AttemptInput, ItemSnapshot

_MAX_PICKUP_SECONDS = 120
_LEDGER_SECONDS = 5
_UNLIMITED = timedelta(days=3650)
_NO_RETRY = RetryPolicy(maximum_attempts=1)
_RETRY_FOREVER = RetryPolicy(initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=3))
# The host counts a step's tries and sets the delay before each retry. A heartbeat timeout is not
# retried, because the workflow must first check whether the host's lease has expired.
_RETRY_UNLESS_SILENT = RetryPolicy(
    maximum_interval=timedelta(seconds=3), non_retryable_error_types=["TemporalTimeout:Heartbeat"]
)


async def offer(snapshot: ItemSnapshot, input: AttemptInput) -> Any:
    """Run `offer_item` in the process that has this workflow task."""
    is_row = snapshot.run not in (None, workflow.info().workflow_id)
    return await workflow.execute_local_activity(
        messages.OFFER_ITEM,
        input.model_copy(update={"is_row": is_row}),
        start_to_close_timeout=timedelta(seconds=_LEDGER_SECONDS),
        retry_policy=_NO_RETRY,
    )


def claim(snapshot: ItemSnapshot, input: AttemptInput) -> asyncio.Task[Any]:
    """Schedule `claim_item`, which waits on the agent's queue for as long as no worker is free."""
    info = workflow.info()
    return workflow.start_activity(
        messages.CLAIM_ITEM,
        input,
        task_queue=messages.agent_queue(info.task_queue, info.workflow_type),
        summary=f"needs a worker that has {info.workflow_type}"[:150],
        start_to_close_timeout=_UNLIMITED,
        heartbeat_timeout=timedelta(seconds=snapshot.heartbeat_seconds),
        retry_policy=_RETRY_FOREVER,
    )


def on_host(
    snapshot: ItemSnapshot, activity: str, input: messages.Message, summary: str, missed_pickups: int
) -> asyncio.Task[Any]:
    """Schedule a step or a poll. It may take any time, but the host must start it and heartbeat."""
    # The limit doubles after each miss, so that a host that is only busy gets to start the activity.
    pickup_seconds = min(snapshot.pickup_seconds * 2**missed_pickups, _MAX_PICKUP_SECONDS)
    return workflow.start_activity(
        activity,
        input,
        task_queue=snapshot.host,
        summary=summary,
        schedule_to_start_timeout=timedelta(seconds=pickup_seconds),
        start_to_close_timeout=_UNLIMITED,
        heartbeat_timeout=timedelta(seconds=snapshot.heartbeat_seconds),
        retry_policy=_RETRY_UNLESS_SILENT,
    )


def local_step(label: str, input: messages.StepInput, summary: str) -> asyncio.Task[Any]:
    """Start a step as a local activity. Its host returns well within the timeout, unless it is stalled."""
    timeout = 0.7 * workflow.info().task_timeout
    return workflow.start_local_activity(
        label, input, summary=summary, start_to_close_timeout=timeout, retry_policy=_NO_RETRY
    )


async def sync_with_ledger(
    snapshot: ItemSnapshot, input: messages.SyncInput, summary: str
) -> messages.SyncResult:
    result: messages.SyncResult = await workflow.execute_activity(
        messages.SYNC_WITH_LEDGER,
        input,
        result_type=messages.SyncResult,
        summary=summary,
        start_to_close_timeout=timedelta(seconds=min(_LEDGER_SECONDS, snapshot.heartbeat_seconds)),
        retry_policy=_RETRY_FOREVER,
    )
    return result


async def follow_up(snapshot: ItemSnapshot, origin: messages.Origin) -> None:
    await workflow.execute_activity(
        messages.FOLLOW_UP,
        origin,
        start_to_close_timeout=timedelta(hours=1),
        heartbeat_timeout=timedelta(seconds=snapshot.heartbeat_seconds),
        retry_policy=_RETRY_FOREVER,
    )
