"""The activity of the workflow that looks after a run's batches. Any host may run it."""

import asyncio
import time

from temporalio import activity

from papayya import _runtime
from papayya._control import operator_actions
from papayya._control.workflow_client import WorkflowClient
from papayya._ledger.commands import batch_waits, batches, run_notifications
from papayya._ledger.commands.batches import Backlog
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import batch_progress
from papayya._ledger.rows import endpoint_rows
from papayya._ledger.rows.endpoint_rows import Delay
from papayya._ledger.rows.item_rows import ItemRow
from papayya._redaction import credentials
from papayya._settings import has_webhook
from papayya._util.log import logger
from papayya._util.threads import AwaitableFuture, in_thread
from papayya.activities._batches.batch_round import BatchRound, RoundResult, seconds_until_due
from papayya.activities.expected_errors import check_ledger
from papayya.activities.heartbeat import heartbeating
from papayya.workflows import messages
from papayya.workflows.messages import BatchProgress, BatchWorkflowInput

_WAKING_SECONDS = 10
_WOKEN_AT_ONCE = 100
_NO_KEY = "waiting for a process that has the key to its batches, such as a worker or its own command"


class BatchActivities:
    def __init__(self, workflows: WorkflowClient, host_id: str) -> None:
        self._workflows, self._ledger, self._host_id = workflows, workflows.ledger, host_id
        self._rounds: dict[str, AwaitableFuture[RoundResult]] = {}
        """By run. A round outlives an activity that has timed out, and must not run twice at once."""
        self._logged: dict[str, str | None] = {}

    @activity.defn(name=messages.ADVANCE_BATCHES)
    async def advance_batches(self, input: BatchWorkflowInput) -> BatchProgress:
        """Do what is due for the run's batches, wake the items that have news, and say when to come back."""
        run_id, write = input.run, self._ledger.write
        check_ledger(self._ledger, input.ledger, run_id)
        with heartbeating():
            if (before := await write(batches.review, run_id)) is None:
                return BatchProgress()
            result = await self._round(before)
            caller = await self._caller_queue(before) if result.keyless or self._is_routed else None
            if caller is not None and before.run.host_id != self._host_id:
                return BatchProgress(seconds=0.001, caller=caller)
            for destination in result.keyless:
                if row := await write(batch_waits.call_for_key, run_id, destination):
                    await self._signal(row)
            await self._wake_items(run_id)
            if (backlog := await write(batches.review, run_id)) is None:
                return BatchProgress()
            if backlog.run.fence and has_webhook():
                await write(run_notifications.note, run_id)
            problem = _NO_KEY if result.keyless else result.problem
            seconds = _seconds_to_wait(backlog, input.troubled_rounds + 1 if problem else 0)
            await self._show(run_id, problem, seconds)
            reason = problem or await self._ledger.read(batch_progress.describe, backlog.run)
        return BatchProgress(
            seconds=seconds,
            reason=reason and credentials.shorten(reason, 1000),
            is_troubled=bool(problem),
            caller=caller,
        )

    @property
    def _is_routed(self) -> bool:
        """Whether this activity was sent to this host in particular."""
        return activity.info().task_queue != self._workflows.task_queue

    async def _caller_queue(self, backlog: Backlog) -> str | None:
        host = backlog.run.host_id
        if host is None or not await self._ledger.read(hosts.is_alive, host):
            return None
        return messages.host_queue(self._workflows.task_queue, host)

    async def _round(self, backlog: Backlog) -> RoundResult:
        id = backlog.run.id
        if id not in self._rounds or self._rounds[id].done():
            self._rounds[id] = in_thread(
                BatchRound(self._ledger, backlog, self._host_id).run, name="papayya-batches"
            )
        result = await self._rounds[id]
        self._rounds.pop(id, None)
        return result

    async def _wake_items(self, run_id: str) -> None:
        """Wake items in the order of their requests, so that failed ones do not all finish together."""
        deadline, write = time.monotonic() + _WAKING_SECONDS, self._ledger.write
        while time.monotonic() < deadline:
            news = await write(batch_waits.announce, run_id, _WOKEN_AT_ONCE)
            if not news.requests:
                return
            await operator_actions.for_each(news.to_signal, self._signal)
            await operator_actions.for_each(
                news.cancelled, lambda pair: operator_actions.send(self._workflows, *pair)
            )
            await write(batch_waits.forget, news.requests)
            await operator_actions.wake_run(self._workflows, run_id, with_batches=False)
            await asyncio.sleep(0)

    async def _signal(self, row: ItemRow) -> None:
        if not await self._workflows.send_snapshot(row):
            await self._workflows.restart_workflow(row.id)

    async def _show(self, run_id: str, problem: str | None, seconds: float | None) -> None:
        earlier = self._logged.pop(run_id, None)
        if problem is not None and problem != _NO_KEY:
            self._logged[run_id] = problem
            if problem != earlier:
                logger.warning("Run %s is %s.", run_id, problem)
        if problem is not None:
            delay = Delay(problem, stops_admission=False)
            await self._ledger.write(endpoint_rows.note_delay, run_id, delay, (seconds or 0) + 2)


def _seconds_to_wait(backlog: Backlog, troubled_rounds: int) -> float | None:
    """The time until the next round, or `None` if nothing is left to do until someone asks."""
    now, run, longest = backlog.now, backlog.run, _runtime.current().timings.batch_poll_seconds
    waits = [seconds_until_due(batch, now) for batch in backlog.batches]
    if backlog.has_news:
        return 0.5
    if backlog.stored and not run.fence:
        # Requests that are gathered but not sent wait for the provider's queue, or for the cap.
        waits.append(min(waits) if waits and backlog.is_gathered else 1)
    if waits and run.batch_seconds is not None and not backlog.is_past_deadline:
        waits.append((run.batch_since or 0) + run.batch_seconds - now)
    return min(max(min(waits), 0.5, troubled_rounds / 2), longest) if waits else None
