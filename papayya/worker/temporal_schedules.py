"""Keeps agents' schedules as Temporal Schedules."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio import client
from temporalio.service import RPCError, RPCStatusCode

from papayya._control.operator_actions import for_each
from papayya._control.workflow_client import RPC_TIMEOUT, WorkflowClient, ignoring_status
from papayya._serialization import digests
from papayya._util.log import logger
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.cron_schedule import Cron
from papayya.errors import NotFound
from papayya.workflows.messages import SCHEDULE_WORKFLOW, ScheduleInput

_CATCH_UP = timedelta(minutes=10)
_EPOCH = datetime.fromtimestamp(0, UTC)
_PLANNED = "allows for clock changes"


def spec(cron: Cron) -> client.ScheduleSpec:
    """When a schedule fires. If the timetable allows for clock changes, a comment has its digest."""
    timetable = cron.for_temporal(datetime.now(UTC).year)
    first, *others = timetable.expressions
    if len(first.split()) > 5:
        traits = [timetable.expressions, [moment.isoformat() for moment in timetable.moments]]
        first += f" # {_PLANNED} ({digests.digest(traits)[:12]})"
    return client.ScheduleSpec(
        cron_expressions=[first, *others],
        # Temporal has no single times, but its intervals count from 1970. Each recurs only after 2080.
        intervals=[client.ScheduleIntervalSpec(moment - _EPOCH) for moment in timetable.moments],
        time_zone_name=timetable.timezone,
    )


def definition(workflows: WorkflowClient, input: ScheduleInput, *, enabled: bool) -> client.Schedule:
    queue = workflows.task_queue
    start = client.ScheduleActionStartWorkflow(SCHEDULE_WORKFLOW, input, id=input.schedule, task_queue=queue)
    return client.Schedule(
        action=start,
        spec=spec(Cron(input.cron, input.timezone)),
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
    return [(each.id, memo["Agent"], memo["InCode"]) async for each, memo in _own_schedules(workflows)]


async def _own_schedules(
    workflows: WorkflowClient,
) -> AsyncIterator[tuple[client.ScheduleListDescription, Mapping[str, Any]]]:
    async for schedule in await workflows.temporal.list_schedules(rpc_timeout=RPC_TIMEOUT):
        memo = await schedule.memo()
        if (memo.get("Ledger"), memo.get("Queue")) == (workflows.ledger.id, workflows.task_queue):
            yield schedule, memo


async def declare(workflows: WorkflowClient, agents: Sequence[AgentSpec]) -> None:
    """Create the schedules that these agents' code declares, and delete those that it no longer does.

    A schedule's id is a digest of its settings, so one that has not changed keeps its state. The times of
    the task queue's other schedules are brought up to date as well.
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

    async def keep_up(found: tuple[client.ScheduleListDescription, Mapping[str, Any]]) -> None:
        schedule, memo = found
        with ignoring_status(RPCStatusCode.NOT_FOUND), contextlib.suppress(NotFound):
            if memo["InCode"] and memo["Agent"] in names and schedule.id not in wanted:
                await workflows.temporal.get_schedule_handle(schedule.id).delete(rpc_timeout=RPC_TIMEOUT)
            elif schedule.schedule is None or schedule.schedule.spec.time_zone_name != "UTC":
                await _plan_for_clock_changes(workflows, schedule.id)

    try:
        await for_each([each async for each in _own_schedules(workflows)] if names else [], keep_up)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            logger.warning("Could not bring the stored schedules up to date (%s).", error)


async def _plan_for_clock_changes(workflows: WorkflowClient, id: str) -> None:
    """Renew a stored schedule's times, if they date from an earlier release, year or time zone rule."""
    input, found = await describe(workflows, id)
    try:
        cron = Cron(input.cron, input.timezone)
    except ValueError as error:  # This machine may know fewer time zones than the one that made it.
        logger.warning("Could not check schedule %s against clock changes. %s", id, error)
        return
    wanted = spec(cron)
    zone, comment = wanted.time_zone_name, wanted.cron_expressions[0].partition(" # ")[2]

    def renewed(stored: client.Schedule) -> client.ScheduleUpdate | None:
        if not _comes_from(stored.spec, cron):
            return None
        if (stored.spec.time_zone_name, stored.spec.calendars[0].comment or "") == (zone, comment):
            return None
        times = dataclasses.replace(
            stored.spec,
            calendars=[],
            cron_expressions=wanted.cron_expressions,
            intervals=wanted.intervals,
            time_zone_name=zone,
        )
        return client.ScheduleUpdate(dataclasses.replace(stored, spec=times))

    if renewed(found.schedule):
        handle = workflows.temporal.get_schedule_handle(id)
        await handle.update(lambda latest: renewed(latest.description.schedule), rpc_timeout=RPC_TIMEOUT)


def _comes_from(stored: client.ScheduleSpec, cron: Cron) -> bool:
    """Whether papayya wrote these times. If someone changed them with Temporal's own tools, they stay."""
    if not stored.calendars or stored.time_zone_name != cron.timezone:
        return False
    first, last = stored.calendars[0], stored.calendars[-1]
    if (first.comment or "").startswith(_PLANNED):
        return True
    fields = (first.minute, first.hour, first.day_of_month, first.month, last.day_of_week)
    values = [
        {n for each in field for n in range(each.start, each.end + 1, each.step or 1)} for field in fields
    ]
    return values == cron.values and len(stored.calendars) <= 2 and not stored.intervals
