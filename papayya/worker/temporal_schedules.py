"""Keeps agents' schedules as Temporal Schedules."""

import contextlib
import dataclasses
import json
from collections.abc import Awaitable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from temporalio import client
from temporalio.api.common.v1 import Payload
from temporalio.converter import WorkflowSerializationContext
from temporalio.service import RPCError, RPCStatusCode

from papayya._control.operator_actions import for_each
from papayya._control.workflow_client import RPC_TIMEOUT, WorkflowClient, ignoring_status, in_time
from papayya._serialization import digests
from papayya._util.log import logger
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.cron_schedule import Cron
from papayya.errors import NotFound, SetupError
from papayya.workflows.data_converter import CODEC_REMEDY
from papayya.workflows.messages import SCHEDULE_WORKFLOW, ScheduleInput

T = TypeVar("T")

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
    memo[_owner_key(workflows)] = True
    schedule = definition(workflows, input, enabled=True)
    creating = workflows.temporal.create_schedule(
        input.schedule, schedule, memo=memo, rpc_timeout=RPC_TIMEOUT
    )
    await in_time(creating)


async def describe(workflows: WorkflowClient, id: str) -> tuple[ScheduleInput, client.ScheduleDescription]:
    """A schedule's settings and Temporal's description. Raises `NotFound` unless it is one of papayya's."""
    with ignoring_status(RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
        found = await in_time(workflows.temporal.get_schedule_handle(id).describe(rpc_timeout=RPC_TIMEOUT))
        action = found.schedule.action
        if isinstance(action, client.ScheduleActionStartWorkflow) and action.workflow == SCHEDULE_WORKFLOW:
            # The SDK encoded the input in this context, by which a codec may choose its key.
            context = WorkflowSerializationContext(
                namespace=workflows.temporal.namespace, workflow_id=action.id
            )
            converter = workflows.temporal.data_converter.with_context(context)
            [input] = await _decoded(id, converter.decode(action.args, [ScheduleInput]))
            return input, found
    raise NotFound(f"There is no schedule {id!r}. `papayya schedules list` shows them all.")


async def delete(workflows: WorkflowClient, id: str) -> None:
    await in_time(workflows.temporal.get_schedule_handle(id).delete(rpc_timeout=RPC_TIMEOUT))


async def listing(workflows: WorkflowClient) -> list[tuple[str, str, bool]]:
    """The id and agent of each schedule of this task queue, and whether code declares it."""
    memos = {each.id: await _decoded(each.id, each.memo()) for each in await _own_schedules(workflows)}
    return [(id, memo["Agent"], memo["InCode"]) for id, memo in memos.items()]


def _owner_key(workflows: WorkflowClient) -> str:
    """A memo's key that marks the schedules of this ledger and task queue. No codec encodes a key."""
    return f"Owner-{digests.digest([workflows.ledger.id, workflows.task_queue])[:16]}"


async def _own_schedules(workflows: WorkflowClient) -> list[client.ScheduleListDescription]:
    """This task queue's schedules. It decodes nothing, since other teams' memos may need their own codecs."""
    key, owner = _owner_key(workflows), {"Ledger": workflows.ledger.id, "Queue": workflows.task_queue}

    def is_own(memo: Mapping[str, Payload]) -> bool:
        # Version 0.1.0 wrote no such key, and its memos are plain JSON.
        return key in memo or all(
            name in memo and memo[name].data == json.dumps(value).encode() for name, value in owner.items()
        )

    found = await workflows.temporal.list_schedules(rpc_timeout=RPC_TIMEOUT)
    await in_time(found.fetch_next_page())
    return [each async for each in found if is_own(each.raw_entry.memo.fields)]


async def _decoded(id: str, decoding: Awaitable[T]) -> T:
    try:
        return await decoding
    except Exception as error:  # A codec is the user's code, and may raise anything for a key that it lacks.
        raise SetupError(
            f"This process cannot decode the schedule {id!r} ({type(error).__name__}). {CODEC_REMEDY} "
            "If the key is lost, remove the schedule with `temporal schedule delete`."
        ) from error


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

    async def keep_up(schedule: client.ScheduleListDescription) -> None:
        try:
            with ignoring_status(RPCStatusCode.NOT_FOUND), contextlib.suppress(NotFound):
                memo = await _decoded(schedule.id, schedule.memo())
                if memo["InCode"] and memo["Agent"] in names and schedule.id not in wanted:
                    await delete(workflows, schedule.id)
                elif schedule.schedule is None or schedule.schedule.spec.time_zone_name != "UTC":
                    await _plan_for_clock_changes(workflows, schedule.id)
        except SetupError as error:
            logger.warning("%s", error)

    try:
        await for_each(await _own_schedules(workflows) if names else [], keep_up)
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
        await in_time(handle.update(lambda now: renewed(now.description.schedule), rpc_timeout=RPC_TIMEOUT))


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
