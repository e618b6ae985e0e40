"""`client.schedules`."""

import builtins
import contextlib
import secrets
from typing import Any, TypedDict, Unpack

from temporalio.client import ScheduleUpdate
from temporalio.service import RPCError, RPCStatusCode

from papayya._control.workflow_client import RPC_TIMEOUT
from papayya._fences import to_nanos
from papayya._serialization import values
from papayya._util.clock import timestamp
from papayya.client.resources.base import Blocking, Resource, as_bad_request, blocking
from papayya.durable.cron_schedule import Cron
from papayya.durable.item_creation import check_agent_name
from papayya.errors import PapayyaAPIError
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
    """`@schedule` declares it."""
    next_run_at: str | None
    last_run_at: str | None
    created_at: str


class ScheduleChanges(TypedDict, total=False):
    cron: str
    timezone: str | None
    input: Any
    budget_cents: float | None
    enabled: bool


class AsyncSchedules(Resource):
    """Each fire of a schedule submits a run of one item."""

    async def create(
        self,
        agent_id: str,
        cron: str,
        *,
        timezone: str | None = None,
        input: Any = None,
        budget_cents: float | None = None,
    ) -> ScheduleRecord:
        """The time zone defaults to UTC. The input is kept in Temporal, as it is."""
        with as_bad_request():
            check_agent_name(agent_id)
        settings = _checked(cron, timezone, input, budget_cents)
        workflows, id = await self._workflows(), f"schedule-{secrets.token_hex(6)}"
        order = ScheduleInput(ledger=workflows.ledger.id, schedule=id, agent=agent_id, **settings)
        await self._call(_refusable(temporal_schedules.create(workflows, order)))
        return await self.get(id)

    async def get(self, schedule_id: str) -> ScheduleRecord:
        order, found = await self._call(
            temporal_schedules.describe(await self._workflows(), str(schedule_id))
        )
        enabled, info = not found.schedule.state.paused, found.info
        return ScheduleRecord(
            id=found.id,
            agent_id=order.agent,
            cron=order.cron,
            timezone=order.timezone,
            input=values.loads(order.input),
            budget_cents=order.budget_cents,
            enabled=enabled,
            in_code=order.in_code,
            next_run_at=timestamp(info.next_action_times[0].timestamp())
            if enabled and info.next_action_times
            else None,
            last_run_at=timestamp(info.recent_actions[-1].started_at.timestamp())
            if info.recent_actions
            else None,
            created_at=timestamp(info.created_at.timestamp()),
        )

    async def list(self, agent_id: str | None = None) -> builtins.list[ScheduleRecord]:
        """Newest first. Temporal lists a new schedule only after a moment."""
        records = []
        for id, agent, _ in await self._call(temporal_schedules.listing(await self._workflows())):
            if agent_id in (None, agent):
                with contextlib.suppress(PapayyaAPIError):  # It has just been deleted.
                    records.append(await self.get(id))
        return sorted(records, key=lambda record: record["created_at"], reverse=True)

    async def update(self, schedule_id: str, **changes: Unpack[ScheduleChanges]) -> ScheduleRecord:
        """Of a schedule that code declares, only `enabled` can be changed here."""
        if unknown := sorted(changes.keys() - ScheduleChanges.__optional_keys__):
            known = ", ".join(sorted(ScheduleChanges.__optional_keys__))
            raise PapayyaAPIError(400, f"A schedule has no setting {unknown[0]!r}. Its settings are {known}.")
        if not isinstance(changes.get("enabled", True), bool):
            raise PapayyaAPIError(400, f"enabled must be True or False, not {changes['enabled']!r}.")
        workflows, before = await self._workflows(), await self.get(schedule_id)
        if before["in_code"] and changes.keys() - {"enabled"}:
            raise PapayyaAPIError(
                409, f"@schedule declares {schedule_id!r}. Change it there, and restart a worker."
            )
        wanted: dict[str, Any] = {**before, **changes}
        order = ScheduleInput(
            ledger=workflows.ledger.id,
            schedule=before["id"],
            agent=before["agent_id"],
            in_code=before["in_code"],
            **_checked(wanted["cron"], wanted["timezone"], wanted["input"], wanted["budget_cents"]),
        )
        update = ScheduleUpdate(temporal_schedules.definition(workflows, order, enabled=wanted["enabled"]))
        handle = workflows.temporal.get_schedule_handle(before["id"])
        await self._call(_refusable(handle.update(lambda _: update, rpc_timeout=RPC_TIMEOUT)))
        return await self.get(schedule_id)

    async def enable(self, schedule_id: str) -> ScheduleRecord:
        return await self.update(schedule_id, enabled=True)

    async def disable(self, schedule_id: str) -> ScheduleRecord:
        return await self.update(schedule_id, enabled=False)

    async def delete(self, schedule_id: str) -> ScheduleRecord:
        """Gives what it was. One that code declares comes back when a worker starts."""
        workflows, record = await self._workflows(), await self.get(schedule_id)
        await self._call(workflows.temporal.get_schedule_handle(record["id"]).delete(rpc_timeout=RPC_TIMEOUT))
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


async def _refusable(request: Any) -> None:
    try:
        await request
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        raise PapayyaAPIError(400, f"Temporal refused the schedule: {error}") from None


class Schedules(Blocking):
    twin = AsyncSchedules
    create = blocking(AsyncSchedules.create)
    get = blocking(AsyncSchedules.get)
    list = blocking(AsyncSchedules.list)
    update = blocking(AsyncSchedules.update)
    enable = blocking(AsyncSchedules.enable)
    disable = blocking(AsyncSchedules.disable)
    delete = blocking(AsyncSchedules.delete)
