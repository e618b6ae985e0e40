"""Keeps agents' schedules as Temporal Schedules."""

import contextlib
import logging
from collections.abc import Sequence
from datetime import timedelta

from temporalio import client
from temporalio.service import RPCError, RPCStatusCode

from papayya._control.workflow_client import RPC_TIMEOUT, WorkflowClient
from papayya._serialization import digests
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.cron_schedule import Cron
from papayya.errors import PapayyaAPIError
from papayya.workflows import messages
from papayya.workflows.messages import ScheduleInput

logger = logging.getLogger("papayya")

_CATCH_UP = timedelta(minutes=10)


def definition(workflows: WorkflowClient, order: ScheduleInput, *, enabled: bool) -> client.Schedule:
    crons = Cron(order.cron, order.timezone).for_temporal
    return client.Schedule(
        action=client.ScheduleActionStartWorkflow(
            messages.SCHEDULE_WORKFLOW, order.to_wire(), id=order.schedule, task_queue=workflows.task_queue
        ),
        spec=client.ScheduleSpec(cron_expressions=crons, time_zone_name=order.timezone),
        policy=client.SchedulePolicy(overlap=client.ScheduleOverlapPolicy.SKIP, catchup_window=_CATCH_UP),
        state=client.ScheduleState(paused=not enabled),
    )


async def create(workflows: WorkflowClient, order: ScheduleInput) -> None:
    memo = {
        "Ledger": workflows.ledger.id,
        "Queue": workflows.task_queue,
        "Agent": order.agent,
        "InCode": order.in_code,
    }
    schedule = definition(workflows, order, enabled=True)
    await workflows.temporal.create_schedule(order.schedule, schedule, memo=memo, rpc_timeout=RPC_TIMEOUT)


async def describe(workflows: WorkflowClient, id: str) -> tuple[ScheduleInput, client.ScheduleDescription]:
    try:
        found = await workflows.temporal.get_schedule_handle(id).describe(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
            raise
    else:
        action = found.schedule.action
        if (
            isinstance(action, client.ScheduleActionStartWorkflow)
            and action.workflow == messages.SCHEDULE_WORKFLOW
        ):
            [order] = await workflows.temporal.data_converter.decode(action.args)
            return ScheduleInput.model_validate(order), found
    raise PapayyaAPIError(404, f"There is no schedule {id!r}. `papayya schedules list` shows them all.")


async def listing(workflows: WorkflowClient) -> list[tuple[str, str, bool]]:
    """The id and agent of each schedule of this task queue, and whether code declares it."""
    found = []
    async for schedule in await workflows.temporal.list_schedules(rpc_timeout=RPC_TIMEOUT):
        memo = await schedule.memo()
        if (memo.get("Ledger"), memo.get("Queue")) == (workflows.ledger.id, workflows.task_queue):
            found.append((schedule.id, memo["Agent"], memo["InCode"]))
    return found


async def declare(workflows: WorkflowClient, agents: Sequence[AgentSpec]) -> None:
    """Replace these agents' code-declared schedules. One that has not changed keeps its state."""
    wanted = set()
    for agent in agents:
        for cron in agent.schedules:
            traits = [workflows.ledger.id, workflows.task_queue, agent.name, cron.expression, cron.timezone]
            wanted.add(id := f"schedule-{digests.digest(traits)[:12]}")
            order = ScheduleInput(
                ledger=workflows.ledger.id,
                schedule=id,
                agent=agent.name,
                cron=cron.expression,
                timezone=cron.timezone,
                in_code=True,
            )
            with contextlib.suppress(client.ScheduleAlreadyRunningError):
                await create(workflows, order)
    names = {agent.name for agent in agents}
    try:
        for id, name, in_code in await listing(workflows) if names else ():
            if in_code and name in names and id not in wanted:
                await workflows.temporal.get_schedule_handle(id).delete(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            logger.warning("Could not look for schedules that the code no longer declares (%s).", error)
