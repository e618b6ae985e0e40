"""Sends an attempt's reports to its workflow, by the cheapest way that is open.

A report goes with the workflow's start, or as the result of an activity that is waiting to return one:
the *carrier*. It goes by signal only if neither will come soon.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Iterator
from typing import Any

from temporalio.client import WorkflowHistoryEventFilterType, WorkflowQueryFailedError
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from papayya._control import child_workflows
from papayya._control.operator_actions import record_cancellation
from papayya._control.workflow_client import WorkflowClient, stopped_from_outside, totals_of
from papayya._ledger.rows import item_rows
from papayya._statuses import FINISHED, ItemStatus
from papayya._util.log import logger
from papayya._util.threads import program_context, resolve, spawn
from papayya.activities._bridge.report_buffer import ReportBuffer
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import AttemptStatus, Ending
from papayya.errors import SetupError
from papayya.workflows.messages import REPORT, Report

_LINGER_SECONDS = 0.25
"""How long a start, a claim or a finished step waits for the body's next request, to save a message."""
_BATCH_SECONDS = 0.005
"""How long a signal waits for more requests, such as those of the same `gather`, or for a carrier."""
_ENDING_SECONDS = 10
_SIGNALS_SECONDS = 30
_PERMIT_SECONDS = 5
_CLOSING_SECONDS = 60
_MIN_SILENCE_SECONDS = 20
_MAX_SILENCE_SECONDS = 600
_WARN_EVERY_SECONDS = 30
_CUT_OFF = Ending(status=AttemptStatus.RELEASED, reason="its worker cannot reach Temporal")

_last_warning = -math.inf


class ReportSender:
    """Sends the reports of one attempt. It runs on the host's loop, except for `note_commit`."""

    def __init__(self, workflows: WorkflowClient, attempt: ItemAttempt, row: item_rows.ItemRow) -> None:
        self._workflows, self._attempt, self._loop = workflows, attempt, asyncio.get_running_loop()
        self._epoch = row.epoch
        self._context = program_context()
        """The context of whoever claimed the item, for the interceptors that see its workflow start."""
        self._row = self._committed_row = row
        self._buffer = ReportBuffer(workflows.snapshot(row, attempt.policy))
        self.closing = False
        """Whether the attempt has begun to write its ending to the ledger."""
        self._ending_sent = asyncio.Event()
        self._carrier: asyncio.Future[None] | None = None
        self._sender: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._must_send = self._needs_start = False
        self._shown_input: Any = None
        self._permit_timer: asyncio.TimerHandle | None = None
        self._handover_timer: asyncio.TimerHandle | None = None
        self._may_have_signals = row.epoch > 1
        """A signal that is still on its way keeps the workflow from ending in its current task."""
        self._attached_activities = 0
        self._silence_seconds = _MIN_SILENCE_SECONDS
        self._silent_since = self._loop.time()

    @property
    def row(self) -> item_rows.ItemRow:
        """The item's newest row that this process has seen."""
        return max(self._row, self._committed_row, key=_version)

    @property
    def wait_reason(self) -> str | None:
        return self._buffer.wait_reason

    # What the attempt has to report.

    def start_workflow_soon(self, shown_input: Any) -> None:
        """Start the workflow with the first step's request, or without one if that does not come soon."""

        def start_anyway() -> None:
            if self._needs_start and self._sender is None:
                self._force_report()

        self._needs_start, self._shown_input = True, shown_input
        self._loop.call_later(_LINGER_SECONDS, start_anyway)

    def request_step(self, label: str, name: str, kind: str | None, input: Any, *, is_quick: bool) -> int:
        """Ask the workflow to schedule a step. Returns the request's number."""
        number = self._buffer.add_request(label, name, kind, input, is_quick=is_quick)
        self._flush()
        return number

    def set_wait_reason(self, reason: str | None) -> None:
        self._buffer.wait_reason = reason
        self._flush()

    def note_commit(self, row: item_rows.ItemRow) -> bool:
        """Keep the row that a step's commit returned. Returns whether `update` must be called with it too.

        It is safe on the ledger's thread, which spares the loop a wake-up for each step.
        """
        self._committed_row = max(self._committed_row, row, key=_version)
        return row.revision > self._buffer.snapshot.revision

    def update(self, row: item_rows.ItemRow) -> None:
        """Keep a row that the ledger returned, and report it if its revision is new."""
        self._row = max(self._row, row, key=_version)
        if row.revision > self._buffer.snapshot.revision:
            self._buffer.snapshot = self._workflows.snapshot(row, self._attempt.policy)
            self._flush()

    def begin_closing(self) -> None:
        """Have carriers wait for the ending, which is about to be written."""
        self.closing = True

    async def send_ending(self, row: item_rows.ItemRow, result: item_rows.ItemValues | None) -> None:
        """Report the row that the attempt has left, and wait a limited time for the report to go out."""
        await self._acquire_permit()
        self._row, self._buffer.snapshot = row, self._workflows.snapshot(row, self._attempt.policy, result)
        self._buffer.end()
        is_in_last_task = self._is_in_last_task()
        self._flush()
        with contextlib.suppress(TimeoutError, RPCError, WorkflowQueryFailedError):
            async with asyncio.timeout(_ENDING_SECONDS):
                await self._ending_sent.wait()
                # A caller may exit next, and then no process would be left to run the workflow.
                if not (self._attempt.on_worker or self._needs_start or is_in_last_task):
                    await self._wait_until_applied()
        self._release_permit()

    def _is_in_last_task(self) -> bool:
        """Whether a local activity will carry the ending, and its workflow task will close the workflow.

        A process that exits waits for that task, so the caller need not.
        """
        snapshot = self._buffer.snapshot
        is_carried = self._carrier is not None and self._buffer.is_local
        has_more_to_do = snapshot.has_callback or snapshot.needs_follow_up or self._may_have_signals
        return is_carried and snapshot.status == ItemStatus.COMPLETED and not has_more_to_do

    async def _wait_until_applied(self) -> None:
        if self.row.status in FINISHED:
            handle = self._workflows.temporal.get_workflow_handle(self.row.id)
            close = WorkflowHistoryEventFilterType.CLOSE_EVENT
            await anext(handle.fetch_history_events(wait_new_event=True, event_filter_type=close), None)
        else:
            await self._workflows.wait_for_status(self.row.id, lambda now: now.revision >= self.row.revision)

    def abandon(self) -> None:
        """Send nothing more, and let the carrier return, because a later attempt has the item."""
        self._buffer.end()
        self._needs_start = self._must_send = False
        self._wake_carrier()

    async def wait_for_signals(self) -> None:
        """Wait, for a limited time, until the ledger has every signal that the workflow has received."""
        with contextlib.suppress(TimeoutError, RPCError, WorkflowQueryFailedError):
            async with asyncio.timeout(_SIGNALS_SECONDS):
                await self._workflows.wait_for_status(self.row.id, lambda now: not now.unapplied_signals)

    # Reports that activities carry.

    @contextlib.contextmanager
    def attached(self, last_request: int, *, is_local: bool = False) -> Iterator[None]:
        """Each activity of the attempt runs in this block. `last_request` acknowledges requests."""
        self._buffer.note_activity(last_request, is_local=is_local)
        self._attached_activities += 1
        self._end_handover()
        # The workflow is open. A start could arrive after it has ended, and would open a second one.
        self._needs_start = False
        self._release_permit()
        self._silence_seconds = _MIN_SILENCE_SECONDS
        try:
            yield
        except asyncio.CancelledError:
            self._force_report()  # The workflow may have been terminated, which a signal will reveal.
            raise
        finally:
            self._attached_activities -= 1
            self._silent_since = self._loop.time()

    async def first_report(self) -> Report:
        """The result of `claim_item`."""
        with self.attached(0):
            self._buffer.rewind(0, None)
            return await self.next_report(_LINGER_SECONDS, with_snapshot=True)

    async def poll(self, last_request: int, wait_reason: str | None) -> Report:
        """The result of `poll_item`. The arguments say how much the workflow knows."""
        with self.attached(last_request):
            self._buffer.rewind(last_request, wait_reason)
            return await self.next_report(None)

    async def report_after_step(self, number: int, seconds: float | None = None) -> Report:
        """The report that goes with a finished step's result. A local activity says how long to wait."""
        closing_seconds = seconds or _CLOSING_SECONDS
        report = await self.next_report(seconds or _LINGER_SECONDS, closing_seconds=closing_seconds)
        self._buffer.remove_request(number)
        return report

    async def next_report(
        self, seconds: float | None, *, with_snapshot: bool = False, closing_seconds: float = _CLOSING_SECONDS
    ) -> Report:
        """Become the carrier, until there is news, the time is up, or another activity takes over."""
        if not self._buffer.has_news:
            with self._carrying() as carrier:
                await asyncio.wait([carrier], timeout=seconds)
                if self.closing and not carrier.done():
                    await asyncio.wait([carrier], timeout=closing_seconds)
        return self.report_now(with_snapshot=with_snapshot)

    def report_now(self, *, with_snapshot: bool = False) -> Report:
        """The report for an activity that is about to return."""
        if self._buffer.ended:
            self._ending_sent.set()
        return self._take_report(with_snapshot=with_snapshot)

    def report_before_handover(self) -> Report:
        """The report of a local activity that leaves its step running.

        No signal is sent until the step's ordinary activity has come. The item's ending could otherwise get
        there first, and the history would lack the step's result.
        """
        self._end_handover()
        seconds = self._buffer.snapshot.pickup_seconds
        self._handover_timer = self._loop.call_later(seconds, self._end_handover)
        return self.report_now()

    def _end_handover(self) -> None:
        if self._handover_timer is not None:
            self._handover_timer.cancel()
            self._handover_timer = None
            self._flush()

    async def wait_for_news(self, last_request: int, ended: asyncio.Future[Any]) -> None:
        """For a local activity, be the carrier until there is news or its step's try has ended."""
        if not (self._buffer.has_news or self._buffer.last_request > last_request or ended.done()):
            with self._carrying() as carrier:
                await asyncio.wait([carrier, ended], return_when=asyncio.FIRST_COMPLETED)

    @contextlib.contextmanager
    def _carrying(self) -> Iterator[asyncio.Future[None]]:
        self._wake_carrier()
        carrier = self._carrier = self._loop.create_future()
        try:
            yield carrier
        finally:
            if self._carrier is carrier:
                self._carrier = None

    def _wake_carrier(self) -> None:
        if self._carrier is not None:
            resolve(self._carrier, None)

    def _take_report(self, *, with_snapshot: bool) -> Report:
        self._silent_since, totals = self._loop.time(), totals_of(self.row)
        return self._buffer.take_report(totals, self._attempt.fence_inputs(), with_snapshot=with_snapshot)

    # Reports that go by signal, or with the workflow's start.

    def resend_if_silent(self) -> None:
        """Send a report if no activity has come for a long time, or if a request may have been lost."""
        is_waiting = not self._attached_activities or self._buffer.may_have_lost_request
        is_overdue = self._loop.time() - self._silent_since > self._silence_seconds
        if is_waiting and is_overdue and self._sender is None and not self._buffer.ended:
            self._silence_seconds = min(self._silence_seconds * 2, _MAX_SILENCE_SECONDS)
            self._silent_since = self._loop.time()
            self._force_report()

    def _force_report(self) -> None:
        self._must_send = self._must_send or not self._buffer.ended
        self._flush()

    def _flush(self) -> None:
        if self._buffer.has_news:
            self._wake_carrier()
        if self._sender is None and self._needs_sending():
            self._sender = self._loop.call_later(_BATCH_SECONDS, self._start_sending)

    def _needs_sending(self) -> bool:
        has_no_carrier = self._buffer.has_news and self._carrier is None and self._handover_timer is None
        return self._must_send or (has_no_carrier and (self._needs_start or self._buffer.is_urgent))

    def _start_sending(self) -> None:
        self._sender = self._context.run(spawn, self._send_until_done()) if self._needs_sending() else None

    async def _send_until_done(self) -> None:
        began = self._loop.time()
        try:
            while self._needs_sending():
                self._must_send, has_ending = False, self._buffer.ended
                try:
                    await self._send()
                except RPCError as error:
                    _warn_unreachable(error)
                    self._must_send, patience = True, 2 * self._workflows.timings.heartbeat_seconds
                    if self._attempt.on_worker and self._loop.time() - began > patience:
                        self._attempt.stop(_CUT_OFF)  # Another worker may be able to reach Temporal.
                    await asyncio.sleep(1)
                else:
                    began = self._loop.time()
                    if has_ending:
                        self._ending_sent.set()
        finally:
            self._sender = None

    async def _send(self) -> None:
        if self._needs_start:
            await self._acquire_permit()
        self._may_have_signals |= not self._needs_start
        has_ending, last_request = self._buffer.ended, self._buffer.last_request
        report = self._take_report(with_snapshot=True)
        if self._needs_start:
            if await self._start_workflow(report):
                self._needs_start = False
                self._buffer.acknowledge(last_request)
        elif await self._workflows.signal(self.row.id, REPORT, report):
            self._buffer.acknowledge(last_request)
        elif not has_ending:
            await self._handle_missing_workflow()

    async def _start_workflow(self, report: Report) -> bool:
        """Start the workflow, or signal the one that is open. Returns whether it has the report."""
        workflows, row = self._workflows, self.row
        with contextlib.suppress(WorkflowAlreadyStartedError):
            await workflows.start_workflow(row, self._shown_input, report, eager=True)
            return True
        if await workflows.has_foreign_workflow(row):
            message = (
                f"Temporal already has an open workflow {row.id!r} that is not in this ledger "
                f"({workflows.ledger.location}). Use a new run_id, or correct PAPAYYA_DATABASE_URL."
            )
            error = functools.partial(SetupError, message)
            self._attempt.stop(Ending(status=AttemptStatus.RELEASED, keep_from_workers=True, raises=error))
            return False
        if not (is_open := await workflows.signal(row.id, REPORT, report)):
            self._must_send = True  # The workflow has closed since, so start another.
        return is_open

    async def _handle_missing_workflow(self) -> None:
        """Cancel the item if its workflow was terminated. If Temporal lost the workflow, start another."""
        write, id = self._workflows.ledger.write_with_retry, self.row.id
        if reason := stopped_from_outside(await self._workflows.describe(id)):
            await child_workflows.follow_up(self._workflows, await write(record_cancellation, id, reason))
            return
        row = await write(item_rows.lock, id)
        if row.epoch == self._epoch and row.status == ItemStatus.RUNNING:
            self._needs_start = self._must_send = True
            self._buffer.rewind(0, None)

    async def _acquire_permit(self) -> None:
        """Wait for one of `WorkflowClient.permits`. It is held until an activity comes, or a time limit."""
        if self._permit_timer is None:
            await self._workflows.permits.acquire()
            self._release_permit()  # Another task of this attempt may have got one meanwhile.
            self._permit_timer = self._loop.call_later(_PERMIT_SECONDS, self._release_permit)

    def _release_permit(self) -> None:
        if self._permit_timer is not None:
            self._permit_timer.cancel()
            self._permit_timer = None
            self._workflows.permits.release()


def _version(row: item_rows.ItemRow) -> tuple[int, int]:
    return row.revision, row.last_position


def _warn_unreachable(error: RPCError) -> None:
    """Warn now and then for the whole process, since every item meets the same outage."""
    global _last_warning
    if time.monotonic() - _last_warning > _WARN_EVERY_SECONDS:
        _last_warning = time.monotonic()
        logger.warning(
            "Temporal is not taking this process's requests (%s). Items wait until it does.", error
        )
