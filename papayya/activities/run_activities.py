"""The activities of the run workflow and the schedule workflow. Any host may run them."""

import asyncio
import json
import time

from temporalio import activity

from papayya._control import operator_actions
from papayya._control.workflow_client import IN_THE_LEDGER, WorkflowClient, stopped_from_outside
from papayya._fences import to_nanos
from papayya._ledger.commands import run_notifications, submissions
from papayya._ledger.reports import summaries
from papayya._ledger.rows import decision_rows, item_rows, run_rows
from papayya._redaction import credentials
from papayya._serialization import digests, previews, values
from papayya._settings import has_webhook
from papayya._statuses import RUN_FINISHED, RunStatus
from papayya._util.threads import spawn
from papayya.activities.expected_errors import check_ledger, missing_from_ledger
from papayya.activities.heartbeat import heartbeating
from papayya.activities.item_activities import submitted_row
from papayya.errors import PapayyaAPIError
from papayya.workflows import messages, web_ui
from papayya.workflows.messages import RunProgress, RunWorkflowInput

_FEED_SECONDS = 30
_MIN_PAUSE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 0.4


class RunActivities:
    def __init__(self, workflows: WorkflowClient) -> None:
        self._workflows, self._ledger = workflows, workflows.ledger

    @activity.defn(name=messages.FEED)
    async def feed_run(self, input: RunWorkflowInput) -> RunProgress:
        """Start the run's items as capacity allows, until none is active or half a minute has passed."""
        id = await self._find_run(input)
        with heartbeating():
            try:
                busy = await self._admit_items(id)
            except asyncio.CancelledError:
                spawn(self._cancel_if_terminated(id))
                raise
            return await self._progress(id, busy=busy)

    @activity.defn(name=messages.RESUME_RUN)
    async def resume_run(self, input: RunWorkflowInput) -> str | None:
        """Resume a paused run. Returns the reason if the ledger refuses."""
        id, cap_nanos = await self._find_run(input), to_nanos("budget_usd", input.budget_usd)
        with heartbeating():
            run = await self._ledger.read(run_rows.get, id)
            assert run is not None
            decided = run.agent, id, "resume", input.by, input.budget_usd
            request_id = await self._ledger.write(decision_rows.add_for_run, *decided)
            try:
                await operator_actions.resume_run(self._workflows, id, cap_nanos)
            except PapayyaAPIError as error:
                await self._ledger.write(decision_rows.refuse_for_run, request_id, error.message)
                return error.message
        return None

    @activity.defn(name=messages.CANCEL_RUN)
    async def cancel_run(self, input: RunWorkflowInput) -> RunProgress:
        id = await self._find_run(input)
        with heartbeating():
            await operator_actions.cancel_run(self._workflows, id)
            return await self._progress(id, busy=False)

    @activity.defn(name=messages.SUBMIT)
    async def submit_scheduled_item(self, input: messages.ScheduleInput) -> dict[str, str]:
        """Submit a schedule's item. Its id comes from the workflow's, so a retry creates no second one."""
        info = activity.info()
        check_ledger(self._ledger, input.ledger, str(info.workflow_id))
        id = digests.id_for(info.workflow_id, info.workflow_run_id)
        metadata = values.dumps({"schedule_id": input.schedule})
        budget = to_nanos("budget_cents", input.budget_cents, per_dollar=100)
        row = submitted_row(id, input.agent, info.task_queue, metadata=metadata, budget_nanos=budget)
        await self._ledger.write(item_rows.create, row, input.input)
        await self._start_item(row, input.input)
        return {"run_id": id}

    async def _find_run(self, input: RunWorkflowInput) -> str:
        """Check that the run is in this ledger, and return its id."""
        id = str(activity.info().workflow_id)
        check_ledger(self._ledger, input.ledger, id)
        if await self._ledger.read(run_rows.get, id) is None:
            raise missing_from_ledger(self._ledger, "run", id)
        return id

    async def _admit_items(self, id: str) -> bool:
        """Returns whether the run still had active items when the time was up."""
        ledger, deadline, pause = self._ledger, time.monotonic() + _FEED_SECONDS, _MIN_PAUSE_SECONDS
        run = await ledger.write(run_rows.lock, id)
        queue = messages.agent_queue(run.task_queue or "", run.agent)
        while time.monotonic() < deadline:
            plan = await ledger.read(submissions.plan_admissions, id, queue)
            if plan.rate_fenced:
                await ledger.write(run_rows.check_start_fences, id, run.agent)
            elif not plan.active:
                return False
            pause = _MIN_PAUSE_SECONDS if plan.next else min(pause * 1.1, _MAX_PAUSE_SECONDS)
            if plan.next:
                # In this order a crash loses nothing, because starting a workflow twice is harmless.
                await operator_actions.for_each(plan.next, lambda item: self._start_item(*item))
                await ledger.write(submissions.admit, [row.id for row, _ in plan.next])
            await asyncio.sleep(pause)
        return True

    async def _start_item(self, row: item_rows.ItemRow, input: str | None) -> None:
        shown = IN_THE_LEDGER if input is None else previews.preview(json.loads(input), "input")
        if not await self._workflows.ensure_workflow(row, shown):
            # After a restore from a backup, the existing workflow may be parked at a later point.
            await self._workflows.send_snapshot(row)

    async def _cancel_if_terminated(self, id: str) -> None:
        if stopped_from_outside(await self._workflows.describe(id)):
            await operator_actions.cancel_run(self._workflows, id)

    async def _progress(self, id: str, *, busy: bool) -> RunProgress:
        summary = await self._ledger.read(summaries.summary, id)
        assert summary is not None
        if summary.run.cancelled and not summary.run.delivered:
            # The process that began the cancellation may have died, so finish it.
            await operator_actions.cancel_run(self._workflows, id)
            return await self._progress(id, busy=False)
        if has_webhook():
            await self._ledger.write(run_notifications.note, id)
        if finished := summary.status in RUN_FINISHED:
            await self._ledger.write(run_rows.update, id, delivered=True)
        lacks_worker = summary.status == RunStatus.QUEUED and not busy
        waiting = web_ui.no_worker_reason(summary.run.agent) if lacks_worker else None
        return RunProgress(
            state=summary.status,
            reason=credentials.shorten(summary.reason, 1000) if summary.reason else waiting,
            counts=summary.counts,
            cost_usd=summary.total.cost_usd,
            cost_priced=not summary.total.unpriced_steps,
            finished=finished,
            busy=busy,
            has_callback=summary.run.callback_url is not None,
        )
