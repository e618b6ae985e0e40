"""Keeps agents' schedules as Temporal Schedules."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta

from temporalio import client
from temporalio.service import RPCError, RPCStatusCode

from papayya._control.workflow_client import RPC_TIMEOUT, WorkflowClient, ignoring_status
from papayya._serialization import digests
from papayya._util.log import logger
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.cron_schedule import Cron
from papayya.errors import NotFound
from papayya.workflows.messages import SCHEDULE_WORKFLOW, ScheduleInput

_CATCH_UP = timedelta(minutes=10)


def definition(workflows: WorkflowClient, input: ScheduleInput, *, enabled: bool) -> client.Schedule:
    crons, queue = Cron(input.cron, input.timezone).for_temporal, workflows.task_queue
    start = client.ScheduleActionStartWorkflow(SCHEDULE_WORKFLOW, input, id=input.schedule, task_queue=queue)
    return client.Schedule(
        action=start,
        spec=client.ScheduleSpec(cron_expressions=crons, time_zone_name=input.timezone),
        policy=client.SchedulePolicy(overlap=client.ScheduleOverlapPolicy.SKIP, catchup_window=_CATCH_UP),
        state=client.ScheduleState(paused=not enabled),
    )


async def create(workflows: WorkflowClient, input: ScheduleInput) -> None:
    ledger_id, queue = workflows.ledger.id, workflows.task_queue
    memo = {"Ledger": ledger_id, "Queue": queue, "Agent": input.agent, "InCode": input.in_code}
    schedule = definition(workflows, input, enabled=True)
    await workflows.temporal.create_schedule(input.schedule, schedule, memo=memo, rpc_timeout=RPC_TIMEOUT)


async def describe(workflows: WorkflowClient, id: str) -> tuple[ScheduleInput, client.ScheduleDescription]:
    """A schedule's settings and Temporal's description. Raises `NotFound` unless it is one of papayya's."""
    with ignoring_status(RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
        found = await workflows.temporal.get_schedule_handle(id).describe(rpc_timeout=RPC_TIMEOUT)
        action = found.schedule.action
        if isinstance(action, client.ScheduleActionStartWorkflow) and action.workflow == SCHEDULE_WORKFLOW:
            [input] = await workflows.temporal.data_converter.decode(action.args, [ScheduleInput])
            return input, found
    raise NotFound(f"There is no schedule {id!r}. `papayya schedules list` shows them all.")


async def listing(workflows: WorkflowClient) -> list[tuple[str, str, bool]]:
    """The id and agent of each schedule of this task queue, and whether code declares it."""
    found = []
    async for schedule in await workflows.temporal.list_schedules(rpc_timeout=RPC_TIMEOUT):
        memo = await schedule.memo()
        if (memo.get("Ledger"), memo.get("Queue")) == (workflows.ledger.id, workflows.task_queue):
            found.append((schedule.id, memo["Agent"], memo["InCode"]))
    return found


async def declare(workflows: WorkflowClient, agents: Sequence[AgentSpec]) -> None:
    """Create the schedules that these agents' code declares, and delete those that it no longer does.

    A schedule's id is a digest of its settings, so one that has not changed keeps its state.
    """
    wanted = set()
    for agent in agents:
        for cron in agent.schedules:
            traits = [workflows.ledger.id, workflows.task_queue, agent.name, cron.expression, cron.timezone]
            wanted.add(id := f"schedule-{digests.digest(traits)[:12]}")
            input = ScheduleInput(
                ledger=workflows.ledger.id,
                schedule=id,
                agent=agent.name,
                cron=cron.expression,
                timezone=cron.timezone,
                in_code=True,
            )
            with contextlib.suppress(client.ScheduleAlreadyRunningError):
                await create(workflows, input)
    names = {agent.name for agent in agents}
    try:
        for id, name, in_code in await listing(workflows) if names else ():
            if in_code and name in names and id not in wanted:
                await workflows.temporal.get_schedule_handle(id).delete(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            logger.warning("Could not look for schedules that the code no longer declares (%s).", error)
