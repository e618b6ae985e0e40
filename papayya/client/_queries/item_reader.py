"""Reads items from the ledger, and asks Temporal about those that are still open."""

import asyncio
import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.service import RPCError

from papayya._control.workflow_client import is_open, ledger_of
from papayya._fences import Fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._statuses import ACTIVE, OPEN, ItemStatus
from papayya._util.log import logger
from papayya.errors import NotFound, SetupError
from papayya.worker._upkeep.reconciler import reconcile
from papayya.worker.connections import Connections
from papayya.workflows import messages, web_ui

MAX_RECONCILED = 200
"""How many open items of one listing are checked against Temporal."""
_AT_ONCE = 20
_RECONCILE_SECONDS = 2


@dataclass(frozen=True)
class ItemReading:
    """An item's row, with what Temporal and the list of workers add to it."""

    row: ItemRow
    waiting: str | None = None
    """What an open item is waiting for, where the ledger alone does not say."""
    has_worker: bool = False
    in_ledger: bool = True
    in_paused_run: bool = False
    """The item has not been admitted to its run, and that run is paused."""

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing more can happen without a person."""
        is_moving = self.row.status in ACTIVE or (self.row.offered and self.has_worker)
        return self.in_paused_run or not is_moving


async def read_item(connections: Connections, key: str) -> ItemReading:
    """Read the item with this id or `item_id`. Raises `NotFound` if there is none."""
    ledger = await connections.ledger()
    if row := await ledger.read(item_rows.find, key):
        return (await refresh(connections, [row]))[0]
    if row := await _started_outside(connections, key):
        return ItemReading(row, web_ui.no_worker_reason(row.agent), in_ledger=False)
    remedy = "Check the id and PAPAYYA_DATABASE_URL."
    raise NotFound(f"There is no item {key!r} in the ledger at {ledger.location}. {remedy}")


async def _started_outside(connections: Connections, id: str) -> ItemRow | None:
    """Look for an item that Temporal's own tools started. It enters the ledger when a worker takes it."""
    if connections.embedded and not (connections.settings.home / "temporal").is_dir():
        return None
    with contextlib.suppress(SetupError, RPCError, UnicodeError):
        workflow = await (await connections.workflows()).describe(id)
        is_ours = workflow is not None and workflow.task_queue == connections.settings.task_queue
        if workflow and is_ours and is_open(workflow) and await ledger_of(workflow) is None:
            return ItemRow(id=id, run_id=id, agent=workflow.workflow_type, status=ItemStatus.QUEUED)
    return None


async def refresh(connections: Connections, rows: Sequence[ItemRow]) -> list[ItemReading]:
    """Check the open items against Temporal. If it cannot be reached, return them as the ledger has them."""
    readings = {row.id: ItemReading(row) for row in rows}
    open_rows = [row for row in rows if row.status in OPEN and row.task_queue and not row.awaits_admission]
    del open_rows[MAX_RECONCILED:]
    if unadmitted := [row for row in rows if row.status == ItemStatus.QUEUED and row.awaits_admission]:
        readings.update(await _read_unadmitted(connections, unadmitted))
    if open_rows:
        try:
            workflows = await connections.workflows()
            served = await workflows.ledger.read(hosts.served_queues)
            for start in range(0, len(open_rows), _AT_ONCE):
                checks = (reconcile(workflows, row) for row in open_rows[start : start + _AT_ONCE])
                for row, workflow in await asyncio.gather(*checks):
                    pending = workflow.raw_description.pending_activities if workflow else ()
                    waiting = _waiting(row, pending, served)
                    readings[row.id] = ItemReading(row, waiting, _is_served(row, served))
        except (SetupError, RPCError) as error:
            logger.warning("Open items are shown as the ledger last saw them. %s", error)
    return list(readings.values())


async def _read_unadmitted(connections: Connections, rows: Sequence[ItemRow]) -> dict[str, ItemReading]:
    """These items have no workflows yet, so their runs and the list of workers say why they wait."""
    ledger = await connections.ledger()
    served = await ledger.read(hosts.served_queues)
    runs = {id: await ledger.read(run_rows.get, id) for id in {row.run_id for row in rows}}
    readings = {}
    for row in rows:
        run, has_worker = runs[row.run_id], _is_served(row, served)
        if run and run.fence:
            why = f"its run is paused: {run.pause_reason}"
        elif has_worker:
            why = "waiting for its turn in its run"
        else:
            why = no_worker(row.agent, row.task_queue, served)
        readings[row.id] = ItemReading(row, why, has_worker, in_paused_run=bool(run and run.fence))
    return readings


def _is_served(row: ItemRow, served: Mapping[str, int]) -> bool:
    return messages.agent_queue(row.task_queue or "", row.agent) in served


def no_worker(agent: str, task_queue: str | None, served: Mapping[str, int]) -> str:
    """Say that no worker has the agent, and name the agents that workers do have."""
    others = ", ".join(sorted(messages.slots_by_agent(task_queue or "", served)))
    return web_ui.no_worker_reason(agent) + (f" (running workers have: {others})" if others else "")


def _waiting(row: ItemRow, pending: Sequence[PendingActivityInfo], served: Mapping[str, int]) -> str | None:
    """Say what a queued or running item is doing, from its workflow's pending activities."""
    if row.status not in ACTIVE:
        return None
    if retrying := next((task for task in pending if task.last_failure.message), None):
        failure, name = retrying.last_failure, retrying.activity_type.name
        if (kind := failure.application_failure_info.type) == "WrongLedger":
            return failure.message
        if kind != "Withdrawn" and not name.startswith("papayya."):
            return f"retrying {name} after {kind}: {failure.message}"
    if row.host_id is not None:
        names = dict.fromkeys(task.activity_type.name for task in pending)
        steps = [name for name in names if not name.startswith("papayya.")]
        # A poll is pending between steps. Temporal shows nothing of a local activity until it has ended.
        stepless = "between steps" if pending else "running quick steps"
        doing = _heartbeat_note(pending) or (f"in step {', '.join(steps[:5])}" if steps else stepless)
        return f"{doing}, on {row.host_id}"
    if row.wake_at > time.time() if row.wake_at is not None else row.fence == Fence.WAIT:
        return None
    if _is_served(row, served):
        return "waiting for a worker to have room"
    return no_worker(row.agent, row.task_queue, served)


def _heartbeat_note(pending: Sequence[PendingActivityInfo]) -> str | None:
    """Return what the body says it is waiting for, which its activities put in their heartbeats."""
    notes = (json.loads(payload.data) for task in pending for payload in task.heartbeat_details.payloads)
    return next((str(note) for note in notes), None)


async def wait_until_at_rest(connections: Connections, key: str, timeout: float | None) -> ItemReading:
    """Poll the ledger often, and ask Temporal only when the item has changed or every few seconds."""
    ledger = await connections.ledger()
    started = checked = time.monotonic()
    reading, pause, warned = await read_item(connections, key), 0.01, False
    while not reading.is_at_rest:
        row, waited = reading.row, time.monotonic() - started
        if timeout is not None and waited >= timeout:
            why = reading.waiting or row.reason or "no reason is known"
            raise TimeoutError(f"Item {row.id!r} is still {row.status} after {timeout:g} s: {why}.")
        if waited > 3 and row.status == ItemStatus.QUEUED and not reading.has_worker and not warned:
            warned = True
            logger.warning("Item %s is not running: %s", row.id, reading.waiting)
        await asyncio.sleep(pause if timeout is None else min(pause, timeout - waited))
        pause = min(pause * 1.5, 0.25)
        now = await ledger.read(item_rows.get, row.id)
        if (now and now.revision != row.revision) or time.monotonic() - checked > _RECONCILE_SECONDS:
            reading, checked = await read_item(connections, row.id), time.monotonic()
    return reading
