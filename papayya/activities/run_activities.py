"""What any host does for the workflows of runs and schedules."""

import asyncio
import json
import time
from typing import Any

from temporalio import activity

from papayya._control import operator_actions
from papayya._control.workflow_client import IN_THE_LEDGER, WorkflowClient, stopped_from_outside
from papayya._fences import to_nanos
from papayya._ledger.commands import submissions
from papayya._ledger.reports import summaries
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._redaction import credentials
from papayya._serialization import digests, previews, values
from papayya._util.threads import result_of, spawn
from papayya.activities.heartbeat import heartbeating
from papayya.errors import PapayyaAPIError
from papayya.workflows import messages, web_ui
from papayya.workflows.messages import RunProgress, RunWorkflowInput, ScheduleInput

_FEED_SECONDS = 30
_LOOK_SECONDS = 0.1
_MAX_LOOK_SECONDS = 0.4


class RunActivities:
    def __init__(self, workflows: WorkflowClient) -> None:
        self._workflows = workflows

    @activity.defn(name=messages.FEED)
    async def feed(self, wire: dict[str, Any]) -> dict[str, Any]:
        """Let items in as there is room, for as long as the run is moving, up to a limit."""
        id = await self._run_id(RunWorkflowInput.model_validate(wire))
        with heartbeating():
            try:
                busy = await self._feed(id)
            except asyncio.CancelledError:
                spawn(self._cancel_if_terminated(id))
                raise
            return await self._progress(id, busy=busy)

    @activity.defn(name=messages.RESUME_RUN)
    async def resume(self, wire: dict[str, Any]) -> str | None:
        """Gives the refusal, if there is one."""
        order = RunWorkflowInput.model_validate(wire)
        id = await self._run_id(order)
        with heartbeating():
            try:
                await operator_actions.resume_run(
                    self._workflows, id, to_nanos("budget_usd", order.budget_usd)
                )
            except PapayyaAPIError as error:
                return error.message
        return None

    @activity.defn(name=messages.CANCEL_RUN)
    async def cancel(self, wire: dict[str, Any]) -> dict[str, Any]:
        id = await self._run_id(RunWorkflowInput.model_validate(wire))
        with heartbeating():
            await operator_actions.cancel_run(self._workflows, id)
            return await self._progress(id, busy=False)

    @activity.defn(name=messages.SUBMIT)
    async def submit(self, wire: dict[str, Any]) -> dict[str, str]:
        """Submit the item of one fire of a schedule."""
        order, info, workflows = ScheduleInput.model_validate(wire), activity.info(), self._workflows
        workflows.check_ledger(order.ledger, str(info.workflow_id))
        id = digests.id_for(info.workflow_id, info.workflow_run_id)
        row = ItemRow(
            id=id,
            run_id=id,
            agent=order.agent,
            metadata=values.dumps({"schedule_id": order.schedule}),
            status="queued",
            submitted=True,
            call_style="input",
            task_queue=info.task_queue,
            budget_nanos=to_nanos("budget_cents", order.budget_cents, per_dollar=100),
        )
        await result_of(workflows.ledger.write(item_rows.create, row, order.input))
        await self._start((row, order.input))
        return {"run_id": id}

    async def _run_id(self, order: RunWorkflowInput) -> str:
        id = str(activity.info().workflow_id)
        self._workflows.check_ledger(order.ledger, id)
        if await result_of(self._workflows.ledger.read(run_rows.get, id)) is None:
            raise self._workflows.missing_from_ledger("run", id)
        return id

    async def _feed(self, id: str) -> bool:
        """True if the run is still moving."""
        ledger, deadline, pause = self._workflows.ledger, time.monotonic() + _FEED_SECONDS, _LOOK_SECONDS
        run = await result_of(ledger.write(run_rows.lock, id))
        queue = messages.agent_queue(run.task_queue or "", run.agent)
        while time.monotonic() < deadline:
            outlook = await result_of(ledger.read(submissions.plan_admissions, id, queue))
            if outlook.rate_fenced:
                await result_of(ledger.write(run_rows.check_start_fences, id, run.agent))
            elif not outlook.active:
                return False
            pause = _LOOK_SECONDS if outlook.next else min(pause * 1.1, _MAX_LOOK_SECONDS)
            if outlook.next:
                # In this order a crash loses nothing, since starting a workflow twice is harmless.
                await operator_actions.for_each(outlook.next, self._start)
                await result_of(ledger.write(submissions.admit, [row.id for row, _ in outlook.next]))
            await asyncio.sleep(pause)
        return True

    async def _start(self, item: tuple[ItemRow, str | None]) -> None:
        row, input = item
        shown = IN_THE_LEDGER if input is None else previews.preview(json.loads(input), "input")
        if not await self._workflows.ensure_workflow(row, shown):
            await self._workflows.send_snapshot(
                row
            )  # After a restore, its workflow may be parked further on.

    async def _cancel_if_terminated(self, id: str) -> None:
        if stopped_from_outside(await self._workflows.describe(id)):
            await operator_actions.cancel_run(self._workflows, id)

    async def _progress(self, id: str, *, busy: bool) -> dict[str, Any]:
        ledger = self._workflows.ledger
        summary = await result_of(ledger.read(summaries.summary, id))
        assert summary is not None
        finished = summary.status in summaries.FINISHED
        if summary.run.cancelled and not summary.run.delivered:  # Whoever began that may have died.
            await operator_actions.cancel_run(self._workflows, id)
            return await self._progress(id, busy=False)
        if finished:
            await result_of(ledger.write(run_rows.update, id, delivered=True))
        waiting = (
            web_ui.no_worker_reason(summary.run.agent) if summary.status == "queued" and not busy else None
        )
        return RunProgress(
            state=summary.status,
            reason=credentials.shorten(summary.reason, 1000) if summary.reason else waiting,
            counts=summary.counts,
            cost_usd=summary.total.cost_usd,
            cost_priced=not summary.total.unpriced_steps,
            finished=finished,
            busy=busy,
            has_callback=summary.run.callback_url is not None,
        ).to_wire()
