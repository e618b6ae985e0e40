"""`client.schedules`: runs agents on cron schedules, which Temporal keeps."""

import builtins
import contextlib
import secrets
from typing import Annotated, Any, TypedDict, Unpack

from temporalio.client import ScheduleUpdate
from temporalio.service import RPCError, RPCStatusCode

from papayya._control.workflow_client import RPC_TIMEOUT, in_time
from papayya._fences import to_nanos
from papayya._serialization import values
from papayya._util.clock import timestamp
from papayya._util.options import MustBe, check_options
from papayya.client.resources.base import Blocking, Resource, as_bad_request, blocking
from papayya.durable.cron_schedule import Cron
from papayya.durable.item_creation import check_agent_name
from papayya.errors import BadArgument, PapayyaAPIError, WrongState
from papayya.worker import temporal_schedules
from papayya.workflows.messages import ScheduleInput

MAX_INPUT_BYTES = 256 * 1024


class ScheduleRecord(TypedDict):
    id: str
    agent_id: str
    cron: str
    timezone: str
    input: Any
    budget_cents: float | None
    enabled: bool
    in_code: bool
    """Whether `@schedule` declares it."""
    next_run_at: str | None
    last_run_at: str | None
    created_at: str


class ScheduleChanges(TypedDict, total=False):
    cron: str
    timezone: str | None
    input: Any
    budget_cents: float | None
    enabled: Annotated[bool, MustBe("True or False")]


class AsyncSchedules(Resource):
    """Runs agents on cron schedules. Its methods are those of `client.schedules`."""

    async def create(
        self,
        agent_id: str,
        cron: str,
        *,
        timezone: str | None = None,
        input: Any = None,
        budget_cents: float | None = None,
    ) -> ScheduleRecord:
        """Create a schedule that submits one item each time it fires. A worker must be up to run the item.

        Args:
            agent_id: The agent's name.
            cron: Minute, hour, day, month and weekday, such as `"30 6 * * MON"`.
            timezone: The time zone of that expression, such as `"Europe/Paris"`. The default is UTC.
            input: Each item's input, of up to 256 KiB. Temporal keeps it unredacted, under your codec if any.
            budget_cents: Each item's budget, in cents.

        Raises:
            PapayyaAPIError: 400 for a bad argument.
        """
        with as_bad_request():
            check_agent_name(agent_id)
        settings = _checked(cron, timezone, input, budget_cents)
        workflows, id = await self._workflows(), f"schedule-{secrets.token_hex(6)}"
        fire = ScheduleInput(ledger=workflows.ledger.id, schedule=id, agent=agent_id, **settings)
        await self._call(_report_refusal(temporal_schedules.create(workflows, fire)))
        return await self.get(id)

    async def get(self, schedule_id: str) -> ScheduleRecord:
        """Return a schedule's record, with the times of its last and next runs."""
        workflows = await self._workflows()
        fire, found = await self._call(temporal_schedules.describe(workflows, str(schedule_id)))
        enabled, info = not found.schedule.state.paused, found.info
        upcoming, recent = info.next_action_times if enabled else [], info.recent_actions
        return ScheduleRecord(
            id=found.id,
            agent_id=fire.agent,
            cron=fire.cron,
            timezone=fire.timezone,
            input=values.loads(fire.input),
            budget_cents=fire.budget_cents,
            enabled=enabled,
            in_code=fire.in_code,
            next_run_at=timestamp(upcoming[0].timestamp()) if upcoming else None,
            last_run_at=timestamp(recent[-1].started_at.timestamp()) if recent else None,
            created_at=timestamp(info.created_at.timestamp()),
        )

    async def list(self, agent_id: str | None = None) -> builtins.list[ScheduleRecord]:
        """Return all schedules or one agent's, newest first. A new schedule takes a moment to be listed."""
        records = []
        for id, agent, _ in await self._call(temporal_schedules.listing(await self._workflows())):
            if agent_id in (None, agent):
                with contextlib.suppress(PapayyaAPIError):  # It has just been deleted.
                    records.append(await self.get(id))
        return sorted(records, key=lambda record: record["created_at"], reverse=True)

    async def update(self, schedule_id: str, **changes: Unpack[ScheduleChanges]) -> ScheduleRecord:
        """Change a schedule's `enabled`, or any of the settings that `create` takes but its agent.

        Raises:
            PapayyaAPIError: 400 for a bad setting. 409 if `@schedule` declares the schedule, and the
                change is to anything but `enabled`.
        """
        if unknown := sorted(changes.keys() - ScheduleChanges.__optional_keys__):
            known = ", ".join(sorted(ScheduleChanges.__optional_keys__))
            raise BadArgument(f"A schedule has no setting {unknown[0]!r}. Its settings are {known}.")
        with as_bad_request():
            check_options("A schedule", changes, ScheduleChanges)
        workflows, before = await self._workflows(), await self.get(schedule_id)
        if before["in_code"] and changes.keys() - {"enabled"}:
            raise WrongState(f"@schedule declares {schedule_id!r}. Change it there, and restart a worker.")
        wanted: dict[str, Any] = {**before, **changes}
        fire = ScheduleInput(
            ledger=workflows.ledger.id,
            schedule=before["id"],
            agent=before["agent_id"],
            in_code=before["in_code"],
            **_checked(wanted["cron"], wanted["timezone"], wanted["input"], wanted["budget_cents"]),
        )
        update = ScheduleUpdate(temporal_schedules.definition(workflows, fire, enabled=wanted["enabled"]))
        handle = workflows.temporal.get_schedule_handle(before["id"])
        await self._call(_report_refusal(handle.update(lambda _: update, rpc_timeout=RPC_TIMEOUT)))
        return await self.get(schedule_id)

    async def enable(self, schedule_id: str) -> ScheduleRecord:
        """Let a disabled schedule fire again."""
        return await self.update(schedule_id, enabled=True)

    async def disable(self, schedule_id: str) -> ScheduleRecord:
        """Keep a schedule, but stop it from firing."""
        return await self.update(schedule_id, enabled=False)

    async def delete(self, schedule_id: str) -> ScheduleRecord:
        """Delete a schedule and return its last record. One from `@schedule` returns when a worker starts."""
        workflows, record = await self._workflows(), await self.get(schedule_id)
        await self._call(temporal_schedules.delete(workflows, record["id"]))
        return record


def _checked(cron: str, timezone: str | None, input: Any, budget_cents: float | None) -> dict[str, Any]:
    with as_bad_request():
        when = Cron(cron, timezone or "UTC")
        to_nanos("budget_cents", budget_cents, per_dollar=100)
        text = values.dumps(input, "The schedule's input")
        if len(text.encode()) > MAX_INPUT_BYTES:
            raise ValueError(
                "A schedule's input is limited to 256 KiB. Have the agent fetch the data instead."
            )
    return {"cron": when.expression, "timezone": when.timezone, "input": text, "budget_cents": budget_cents}


async def _report_refusal(request: Any) -> None:
    try:
        await in_time(request)
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        raise BadArgument(f"Temporal refused the schedule: {error}") from None


class Schedules(Blocking):
    """Runs agents on cron schedules. An unknown id raises `PapayyaAPIError` with the status 404."""

    _async_class = AsyncSchedules
    create = blocking(AsyncSchedules.create)
    get = blocking(AsyncSchedules.get)
    list = blocking(AsyncSchedules.list)
    update = blocking(AsyncSchedules.update)
    enable = blocking(AsyncSchedules.enable)
    disable = blocking(AsyncSchedules.disable)
    delete = blocking(AsyncSchedules.delete)
