"""Gets a drive's news to its workflow by the cheapest way that is open.

A report rides on the workflow's start, or on the result of an activity that is about to return (the
carrier). Only when neither will come soon does it go by signal. It runs on the host's loop.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from temporalio.client import WorkflowHistoryEventFilterType, WorkflowQueryFailedError
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from papayya._control.workflow_client import WorkflowClient, stopped_from_outside
from papayya._fences import FenceInputs
from papayya._ledger.commands import decisions
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._util.threads import resolve, result_of, spawn
from papayya.workflows import messages
from papayya.workflows.messages import ItemSnapshot, Report, StepRequest

logger = logging.getLogger("papayya")

LINGER_SECONDS = 0.25
"""How long a finished step's activity waits for the body's next move, to save a message."""
_GATHER_SECONDS = 0.005
_ACKNOWLEDGE_SECONDS = 10
_SIGNALS_SECONDS = 30
_TURN_SECONDS = 5
_CLOSING_SECONDS = 60
_SILENCE_SECONDS = 20
_WARN_EVERY_SECONDS = 30

_last_warning = -math.inf


class ReportSender:
    def __init__(
        self,
        workflows: WorkflowClient,
        row: ItemRow,
        gauges: Callable[[], FenceInputs],
        refuse: Callable[[str], None],
    ) -> None:
        self._row = self._committed = row
        self.closing = False
        self._workflows = workflows
        self._epoch = row.epoch
        self._gauges, self._refuse = gauges, refuse
        self._requests: dict[int, StepRequest] = {}
        """Those whose activities have not ended."""
        self._highest = self._sent = self._acknowledged = self._reports = 0
        self._note: str | None = None
        self._note_sent: str | None = None
        self._standing: ItemSnapshot = workflows.snapshot(row)
        self._revision_sent = row.revision
        self._ended = False
        self._delivered = asyncio.Event()
        self._carrier: asyncio.Future[None] | None = None
        self._sender: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._must_send = False
        self._needs_start = False
        self._turn: asyncio.TimerHandle | None = None
        self._input: Any = None
        self._attached = 0
        self._silence = _SILENCE_SECONDS
        self._quiet_since = time.monotonic()

    @property
    def row(self) -> ItemRow:
        return max(self._row, self._committed, key=_age)

    def committed(self, row: ItemRow) -> bool:
        """From the ledger's thread, to spare the loop a wake-up for each step. True if it needs `update`."""
        self._committed = max(self._committed, row, key=_age)
        return row.revision > self._standing.revision

    def announce(self, input: Any) -> None:
        """Start the workflow, with the first step if that comes soon."""
        self._needs_start, self._input = True, input
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self._start_anyway)

    def _start_anyway(self) -> None:
        if self._needs_start and self._sender is None:
            self.probe()

    def request(self, label: str, name: str, kind: str | None, input: Any) -> int:
        self._highest += 1
        number = self._highest
        self._requests[number] = StepRequest(number=number, label=label, name=name, kind=kind, input=input)
        self._flush()
        return number

    def answered(self, number: int) -> None:
        self._requests.pop(number, None)

    def note(self, note: str | None) -> None:
        self._note = note
        self._flush()

    def update(self, row: ItemRow) -> None:
        self._row = max(self._row, row, key=_age)
        if row.revision > self._standing.revision:
            self._standing = self._workflows.snapshot(row)
            self._flush()

    def end(self, row: ItemRow, standing: ItemSnapshot) -> None:
        self._row, self._standing, self._ended = row, standing, True
        self._revision_sent = 0
        self._flush()

    def abandon(self) -> None:
        """Another drive speaks for the item now, so activities that wait here have nothing to wait for."""
        self._ended, self._needs_start, self._must_send = True, False, False
        self._revision_sent = 0
        if self._carrier is not None:
            resolve(self._carrier, None)

    async def acknowledged(self, *, by_workflow: bool) -> None:
        """Wait, for a while, until the ending is on its way, or has taken effect in the workflow."""
        handle = self._workflows.temporal.get_workflow_handle(self.row.id)
        with contextlib.suppress(TimeoutError, RPCError, WorkflowQueryFailedError):
            async with asyncio.timeout(_ACKNOWLEDGE_SECONDS):
                await self._delivered.wait()
                if not by_workflow or self._needs_start:
                    return
                if self.row.status in item_rows.FINISHED:
                    close = WorkflowHistoryEventFilterType.CLOSE_EVENT
                    await anext(
                        handle.fetch_history_events(wait_new_event=True, event_filter_type=close), None
                    )
                    return
                while (await handle.query("status"))["revision"] < self.row.revision:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def signals_settled(self) -> None:
        """Wait, for a while, until the ledger has every signal that the workflow has been sent."""
        handle = self._workflows.temporal.get_workflow_handle(self.row.id)
        with contextlib.suppress(TimeoutError, RPCError, WorkflowQueryFailedError):
            async with asyncio.timeout(_SIGNALS_SECONDS):
                while (await handle.query("status"))["unsettled_signals"]:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    @contextlib.contextmanager
    def attached(self, seen: int) -> Iterator[None]:
        """Held by each activity of this drive. `seen` is the highest request that the workflow had."""
        self._acknowledged = max(self._acknowledged, seen)
        self._attached += 1
        self.end_turn()
        self._silence = _SILENCE_SECONDS
        try:
            yield
        except asyncio.CancelledError:
            self.probe()  # The workflow may have been terminated.
            raise
        finally:
            self._attached -= 1
            self._quiet_since = time.monotonic()

    def rewind(self, seen: int, note: str | None) -> None:
        """The workflow has nothing out, and knows only this much: after a reset, less than it once did."""
        self._sent, self._acknowledged, self._note_sent = seen, seen, note

    async def carry(self, seconds: float | None, *, with_standing: bool = False) -> Report:
        """Wait, as an activity, for something to report."""
        if not self._has_news():
            if self._carrier is not None:
                resolve(self._carrier, None)
            carrier = self._carrier = asyncio.get_running_loop().create_future()
            try:
                await asyncio.wait([carrier], timeout=seconds)
                if self.closing:
                    await asyncio.wait([carrier], timeout=_CLOSING_SECONDS)
            finally:
                if self._carrier is carrier:
                    self._carrier = None
        report = self._report(with_standing)
        if self._ended:
            self._delivered.set()
        return report

    async def take_turn(self) -> None:
        """Wait until the server is not already busy with many of this process's other items."""
        if self._turn is None:
            await self._workflows.permits.acquire()
            self.end_turn()
            self._turn = asyncio.get_running_loop().call_later(_TURN_SECONDS, self.end_turn)

    def end_turn(self) -> None:
        if self._turn is not None:
            self._turn.cancel()
            self._turn = None
            self._workflows.permits.release()

    def watch(self) -> None:
        """Called now and then. Speaks up if the workflow has gone quiet, or a report may have been lost."""
        waiting = self._sender is None and (not self._attached or self._acknowledged < self._sent)
        if waiting and not self._ended and time.monotonic() - self._quiet_since > self._silence:
            self._silence = min(self._silence * 2, 600)
            self._quiet_since = time.monotonic()
            self.probe()

    def probe(self) -> None:
        if not self._ended:
            self._must_send = True
        self._flush()

    def _has_news(self) -> bool:
        return (
            self._highest > self._sent
            or self._note != self._note_sent
            or self._standing.revision > self._revision_sent
        )

    def _report(self, with_standing: bool) -> Report:
        with_standing = with_standing or self._ended or self._standing.revision > self._revision_sent
        self._sent, self._note_sent, self._revision_sent = self._highest, self._note, self._standing.revision
        self._quiet_since = time.monotonic()
        self._reports += 1
        return Report(
            epoch=self._epoch,
            number=self._reports,
            steps=[] if self._ended else [r for n, r in self._requests.items() if n > self._acknowledged],
            totals=self._workflows.totals(self.row),
            gauges=self._gauges(),
            note=self._note,
            standing=self._standing if with_standing else None,
        )

    def _flush(self) -> None:
        if self._carrier is not None and self._has_news():
            resolve(self._carrier, None)
        if self._sender is None and self._needs_sending():
            # An activity that is just waking may yet carry the news, and a gather's other steps may join it.
            self._sender = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._start_sending)

    def _start_sending(self) -> None:
        self._sender = spawn(self._send()) if self._needs_sending() else None

    def _needs_sending(self) -> bool:
        if self._must_send:
            return True
        if not self._has_news() or self._carrier is not None:
            return False
        # With no step out, the workflow is about to ask by itself.
        steps_out = next(iter(self._requests), math.inf) <= self._sent
        return self._needs_start or steps_out or self._standing.revision > self._revision_sent

    async def _send(self) -> None:
        try:
            while self._needs_sending():
                self._must_send, ended = False, self._ended
                try:
                    await self._deliver()
                except RPCError as error:
                    _warn_unreachable(error)
                    self._must_send = True
                    await asyncio.sleep(1)
                else:
                    if ended:
                        self._delivered.set()
        finally:
            self._sender = None

    async def _deliver(self) -> None:
        if self._needs_start:
            await self.take_turn()
        workflows, row, ended = self._workflows, self.row, self._ended
        report, highest = self._report(True), self._highest
        if self._needs_start:
            try:
                await workflows.start_workflow(row, self._input, report, eager=True)
            except WorkflowAlreadyStartedError:
                if await self._is_foreign():
                    return
                if not await workflows.signal(row.id, messages.REPORT, report.to_wire()):
                    self._must_send = True
                    return
            self._needs_start = False
        elif not await workflows.signal(row.id, messages.REPORT, report.to_wire()):
            if not ended:
                await self._workflow_is_gone()
            return
        self._acknowledged = max(self._acknowledged, highest)

    async def _is_foreign(self) -> bool:
        workflow = await self._workflows.describe(self.row.id)
        ours = self._workflows.ledger.id
        if workflow is None or (workflow.workflow_type, await workflow.memo_value("Ledger", ours)) == (
            self.row.agent,
            ours,
        ):
            return False
        self._refuse(
            f"Temporal already has an open workflow {self.row.id!r} that is not in this ledger "
            f"({self._workflows.ledger.location}). Use a new run_id, or correct PAPAYYA_DATABASE_URL."
        )
        return True

    async def _workflow_is_gone(self) -> None:
        workflows, id = self._workflows, self.row.id
        if reason := stopped_from_outside(await workflows.describe(id)):
            cancel = workflows.ledger.write_with_retry(
                decisions.apply_signal, id, action="cancel", request_id=reason, reason=reason
            )
            await result_of(cancel)
            return
        row = await result_of(workflows.ledger.write_with_retry(item_rows.lock, id))
        if row.epoch == self._epoch and row.status == "running":  # Temporal lost it; the ledger did not.
            self._needs_start = self._must_send = True
            self._acknowledged = 0


def _age(row: ItemRow) -> tuple[int, int]:
    return row.revision, row.last_position


def _warn_unreachable(error: RPCError) -> None:
    global _last_warning
    if time.monotonic() - _last_warning > _WARN_EVERY_SECONDS:
        _last_warning = time.monotonic()
        logger.warning(
            "Temporal is not taking this process's requests (%s). Items wait until it does.", error
        )
