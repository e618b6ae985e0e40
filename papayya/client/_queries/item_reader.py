"""Reads items from the ledger, and asks Temporal about those that are still open."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.service import RPCError

from papayya._control.workflow_client import is_open
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._util.threads import result_of
from papayya.errors import PapayyaAPIError, SetupError
from papayya.worker._upkeep.reconciler import reconcile
from papayya.worker.connections import Connections
from papayya.workflows import messages, web_ui

if TYPE_CHECKING:
    from temporalio.client import WorkflowExecutionDescription

logger = logging.getLogger("papayya")

MAX_RECONCILED = 200
"""How many open items of one listing are checked against Temporal."""
_AT_ONCE = 20
_RECONCILE_SECONDS = 2


@dataclass(frozen=True)
class ItemReading:
    row: ItemRow
    waiting: str | None = None
    """What an open item is waiting for, where the ledger alone does not say."""
    has_worker: bool = False
    in_ledger: bool = True
    in_paused_run: bool = False
    """It awaits its turn in a run that is paused."""

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing more can happen without a person."""
        moving = self.row.status in ("queued", "running") or (self.row.offered and self.has_worker)
        return self.in_paused_run or not moving


async def read_item(project: Connections, key: str) -> ItemReading:
    """The item with this id or `item_id`. Raises a 404 if there is none."""
    ledger = await project.ledger()
    if row := await result_of(ledger.read(item_rows.find, key)):
        return (await refresh(project, [row]))[0]
    if row := await _started_outside(project, key):
        return ItemReading(row, web_ui.no_worker_reason(row.agent), in_ledger=False)
    raise PapayyaAPIError(
        404,
        f"There is no item {key!r} in the ledger at {ledger.location}. "
        "Check the id and PAPAYYA_DATABASE_URL.",
    )


async def _started_outside(project: Connections, id: str) -> ItemRow | None:
    """An item that Temporal's own tools started, which enters the ledger when a worker takes it."""
    if project.embedded and not (project.settings.home / "temporal").is_dir():
        return None
    with contextlib.suppress(SetupError, RPCError, UnicodeError):
        workflow = await (await project.workflows()).describe(id)
        ours = workflow is not None and workflow.task_queue == project.settings.task_queue
        if workflow and ours and is_open(workflow) and await workflow.memo_value("Ledger", None) is None:
            return ItemRow(id=id, run_id=id, agent=workflow.workflow_type, status="queued")
    return None


async def refresh(project: Connections, rows: Sequence[ItemRow]) -> list[ItemReading]:
    """The items as they truly stand. If Temporal cannot be reached, as the ledger has them."""
    readings = {row.id: ItemReading(row) for row in rows}
    open_rows = [row for row in rows if row.status in item_rows.OPEN and row.task_queue and row.turn is None]
    del open_rows[MAX_RECONCILED:]
    if waiting := [row for row in rows if row.status == "queued" and row.turn is not None]:
        readings.update(await _awaiting_turns(project, waiting))
    if open_rows:
        try:
            workflows = await project.workflows()
            served = await result_of(workflows.ledger.read(hosts.served_queues))
            for start in range(0, len(open_rows), _AT_ONCE):
                checks = (reconcile(workflows, row) for row in open_rows[start : start + _AT_ONCE])
                for row, workflow in await asyncio.gather(*checks):
                    has_worker = messages.agent_queue(row.task_queue or "", row.agent) in served
                    readings[row.id] = ItemReading(
                        row, _waiting(row, workflow, has_worker, served), has_worker
                    )
        except (SetupError, RPCError) as error:
            logger.warning("Open items are shown as the ledger last saw them. %s", error)
    return list(readings.values())


async def _awaiting_turns(project: Connections, rows: Sequence[ItemRow]) -> dict[str, ItemReading]:
    ledger = await project.ledger()
    served = await result_of(ledger.read(hosts.served_queues))
    their_runs = {id: await result_of(ledger.read(run_rows.get, id)) for id in {row.run_id for row in rows}}
    readings = {}
    for row in rows:
        run, has_worker = (
            their_runs[row.run_id],
            messages.agent_queue(row.task_queue or "", row.agent) in served,
        )
        why = (
            "waiting for its turn in its run" if has_worker else no_worker(row.agent, row.task_queue, served)
        )
        if run and run.fence:
            why = f"its run is paused: {run.pause_reason}"
        readings[row.id] = ItemReading(row, why, has_worker, in_paused_run=bool(run and run.fence))
    return readings


def no_worker(agent: str, task_queue: str | None, served: Mapping[str, int]) -> str:
    others = sorted(messages.slots_by_agent(task_queue or "", served))
    return web_ui.no_worker_reason(agent) + (
        f" (running workers have: {', '.join(others)})" if others else ""
    )


def _waiting(
    row: ItemRow, workflow: WorkflowExecutionDescription | None, has_worker: bool, served: Mapping[str, int]
) -> str | None:
    if row.status not in ("queued", "running"):
        return None
    pending = list(workflow.raw_description.pending_activities) if workflow else []
    if retrying := next((task for task in pending if task.last_failure.message), None):
        kind = retrying.last_failure.application_failure_info.type
        if kind == "WrongLedger" or not (
            kind == "Withdrawn" or retrying.activity_type.name.startswith("papayya.")
        ):
            said = retrying.last_failure.message
            return (
                said
                if kind == "WrongLedger"
                else f"retrying {retrying.activity_type.name} after {kind}: {said}"
            )
    if row.host_id is not None:
        names = list(dict.fromkeys(task.activity_type.name for task in pending))
        steps = [name for name in names if not name.startswith("papayya.")]
        doing = _last_note(pending) or (f"in step {', '.join(steps[:5])}" if steps else "between steps")
        return f"{doing}, on {row.host_id}"
    if row.wake_at is not None and row.wake_at > time.time():
        return None
    if has_worker:
        return "waiting for a worker to have room"
    return no_worker(row.agent, row.task_queue, served)


def _last_note(pending: Sequence[PendingActivityInfo]) -> str | None:
    """What the body says it is waiting for, which its activities put in their heartbeats."""
    notes = (json.loads(payload.data) for task in pending for payload in task.heartbeat_details.payloads)
    return next((str(note) for note in notes), None)


async def wait_until_at_rest(project: Connections, key: str, timeout: float | None) -> ItemReading:
    ledger = await project.ledger()
    started = checked = time.monotonic()
    reading, pause, warned = await read_item(project, key), 0.01, False
    while not reading.is_at_rest:
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            why = reading.waiting or reading.row.reason or "no reason is known"
            raise TimeoutError(
                f"Item {reading.row.id!r} is still {reading.row.status} after {timeout:g} s: {why}."
            )
        if waited > 3 and reading.row.status == "queued" and not reading.has_worker and not warned:
            warned = True
            logger.warning("Item %s is not running: %s", reading.row.id, reading.waiting)
        await asyncio.sleep(pause if timeout is None else min(pause, timeout - waited))
        pause = min(pause * 1.5, 0.25)
        row = await result_of(ledger.read(item_rows.get, reading.row.id))
        if (row and row.revision != reading.row.revision) or time.monotonic() - checked > _RECONCILE_SECONDS:
            reading, checked = await read_item(project, reading.row.id), time.monotonic()
    return reading
