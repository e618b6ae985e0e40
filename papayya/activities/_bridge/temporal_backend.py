"""The gate of an item that runs on Temporal: its workflow admits the steps, and the ledger stores them."""

import asyncio
import collections
import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from papayya._control.workflow_client import WorkflowClient
from papayya._fences import FenceViolation
from papayya._ledger.commands import decisions
from papayya._ledger.limits import run_budget
from papayya._ledger.ownership import leases
from papayya._ledger.ownership.leases import Lease, LeaseLost, Release
from papayya._ledger.rows import approval_rows
from papayya._ledger.rows.approval_rows import Approval
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._ledger.rows.step_rows import StepRow
from papayya._redaction import credentials
from papayya._redaction.active_policy import current_policy
from papayya._redaction.policy import Policy
from papayya._serialization import previews, values
from papayya._util.threads import BackgroundLoop, done, post, resolve, result_of, spawn
from papayya.activities._bridge.budget_client import BudgetClient
from papayya.activities._bridge.report_sender import ReportSender
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Ending, Retry
from papayya.durable._records import ledger_rows
from papayya.durable._records.entries import noted
from papayya.durable._steps.step_call import Call
from papayya.durable.types import RunCheckpoint, TaskEntry
from papayya.errors import SetupError

MAX_OPEN_STEPS = 200
"""Per item and level of nesting. Further async steps wait their turn."""
_SUMMARIES_KEPT = 16

Opener = Callable[["TemporalBackend", RunCheckpoint], Future[RunCheckpoint]]


@dataclass(frozen=True)
class Summary:
    """A step that is over, as its activity shows it."""

    shown: dict[str, Any]
    failure: str | None = None


@dataclass(eq=False)
class OpenStep:
    """A step between the body's asking and its activity's ending."""

    call: Call
    ticket: Future[None]
    number: int | None = None
    not_before: float = 0.0
    begun: bool = False
    """An attempt has been let go, so the fences have had their say."""
    payment: asyncio.Task[FenceViolation | None] | None = None
    """The asking for the next attempt's money."""
    attempt: asyncio.Future[Retry | Summary] = field(default_factory=asyncio.Future)

    @property
    def waiting(self) -> str | None:
        asking = self.payment is not None and not self.payment.done()
        return "waiting for its run's other calls to settle, to see if the cap covers it" if asking else None


class TemporalBackend:
    """Its `Gate` methods are called from any thread. The rest runs on the host's loop."""

    accepts_decisions = True
    attempt: ItemAttempt
    reports: ReportSender
    lease: Lease

    def __init__(self, background: BackgroundLoop, opener: Opener) -> None:
        self.bound = False
        self.steps: dict[int, OpenStep] = {}
        self.summaries: dict[int, Summary] = {}
        self._background = background
        self._opener = opener
        self._signals_settled = False
        self._open: dict[Call, OpenStep] = {}
        self._in_flight: collections.Counter[int] = collections.Counter()
        self._waiting: dict[int, collections.deque[OpenStep]] = collections.defaultdict(collections.deque)

    def bind(self, workflows: WorkflowClient, row: ItemRow, on_release: Callable[[], None]) -> None:
        """The host has claimed the item."""
        assert row.host_id is not None
        self._workflows, self._on_release = (
            dataclasses.replace(workflows, rules=self.attempt.policy),
            on_release,
        )
        self.lease = Lease(row.id, row.host_id, row.epoch)
        self.reports = ReportSender(self._workflows, row, self.attempt.fence_inputs, self._refuse)
        self._budget = BudgetClient(workflows, row)
        self.bound = True
        attempt = self.attempt
        attempt.earlier_ms = row.active_ms
        own = {name: value for name in ("max_steps", "budget_nanos") if (value := getattr(row, name))}
        attempt.limits = dataclasses.replace(attempt.limits, **own)

    def open(self, attempt: ItemAttempt, new: RunCheckpoint) -> Future[RunCheckpoint]:
        self.attempt = attempt
        return self._opener(self, new)

    def admit(self, call: Call, ticket: Future[None], retry: Retry | None) -> None:
        if not call.inline:
            retry = retry and dataclasses.replace(retry, message=current_policy().clean_text(retry.message))
            post(self._background.loop, self._admit, call, ticket, retry)
        elif retry is None:
            self.attempt.apply_fences(call)
            resolve(ticket, None)
        else:
            post(self._background.loop, self._background.loop.call_later, retry.delay, resolve, ticket, None)

    def reserve_budget(self, call: Call, label: str) -> Future[bool]:
        async def ask() -> bool:
            refusal = await self._budget.obtain(call, label, over)
            return refusal is None and not over()

        def over() -> bool:
            return self.reports.closing or (
                self.attempt.ending is not None and self.attempt.ending.from_outside
            )

        return self._background.submit(ask())

    def approvals(self) -> Future[list[Approval]]:
        async def look() -> list[Approval]:
            ledger, id = self._workflows.ledger, self.lease.item
            if self.reports.row.approvals:
                # A signal that was sent while no process was up waits in the workflow.
                if not (self.attempt.on_worker or self._signals_settled):
                    await self.reports.signals_settled()
                    self._signals_settled = True
                self.reports.update(await result_of(ledger.write_with_retry(decisions.expire_approvals, id)))
            return await result_of(ledger.write_with_retry(approval_rows.of_item, id))

        # Requests are made by parking, so an item's first drive can have none.
        return done([]) if self.lease.epoch == 1 else self._background.submit(look())

    def apply_decision(self, call_id: str, problem: str | None) -> Future[None]:
        async def mark() -> None:
            marked = self._workflows.ledger.write_with_retry(
                decisions.consume_verdict, self.lease.item, call_id, problem
            )
            self.reports.update(await result_of(marked))

        return self._background.submit(mark())

    def save(self, entry: TaskEntry, active_ms: int) -> Future[None]:
        saved: Future[None] = Future()

        def committed(write: Future[ItemRow]) -> None:
            if (error := write.exception()) is None:
                if self.reports.committed(write.result()):
                    post(self._background.loop, self.reports.update, write.result())
                saved.set_result(None)
            elif isinstance(error, LeaseLost):
                if owed is not None:  # It may have been reserved after the drive's others were written off.
                    self._workflows.ledger.write_with_retry(
                        run_budget.close_reservation, owed[0], run_budget.LOST
                    )
                lost = Ending(status="lost")
                self.attempt.stop(lost, now=True)
                saved.set_exception(lost.error(self.lease.item))
            else:
                saved.set_exception(error)

        step = _step_row(entry, current_policy())
        owed = self._budget.take(step.execution) if step.outcome else None
        commit = self._workflows.ledger.write_with_retry(
            leases.commit_step, self.lease, step, active_ms, owed
        )
        commit.add_done_callback(committed)
        return saved

    def finish(self, call: Call, entry: TaskEntry | None, shown: Any) -> None:
        if entry is not None:
            self._workflows.metrics.step(self.reports.row.agent, entry)
        if not call.inline:
            post(self._background.loop, self._finish, call, _summarise(entry, shown))
        elif entry is None:
            post(self._background.loop, self._budget.settle, call)

    def show_waiting(self, reason: str | None) -> None:
        post(self._background.loop, self.reports.note, reason)

    def encode_output(self, output: Any) -> str:
        return values.dumps(output, "The item's output")

    def close(self, ending: Ending, active_ms: int) -> Future[Ending]:
        return self._background.submit(self._close(ending, active_ms))

    async def let_go(self, step: OpenStep, trip: FenceViolation | None) -> FenceViolation | Retry | Summary:
        """Let the body make the step's next attempt, or park it at a fence. A `Trip` is the run's refusal."""
        attempt = step.attempt
        if trip is not None and (trip.shared or not step.begun) and not step.ticket.done():
            self.attempt.park(trip)
            return await asyncio.shield(attempt)
        # An activity that was scheduled afresh, as after a continue-as-new, knows nothing of the delay.
        if (early := step.not_before - time.monotonic()) > 0:
            await asyncio.wait([attempt], timeout=early)
        must_pay = step.call.kind == "llm" and self._budget.has_run
        if must_pay and not attempt.done() and not step.ticket.done():
            payment = step.payment = step.payment or spawn(
                self._budget.obtain(step.call, step.call.label, attempt.done)
            )
            either: list[asyncio.Future[Any]] = [payment, attempt]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not attempt.done() and (refusal := payment.result()):
                return refusal
        if not attempt.done():
            step.begun = True
            resolve(step.ticket, None)
        return await asyncio.shield(attempt)

    async def check_lease(self) -> None:
        """The ledger no longer shows this drive as running. Find out why, and make way."""
        if self.reports.closing:
            return
        row = await result_of(self._workflows.ledger.write_with_retry(self._hold))
        if not self.lease.covers(row):
            self.attempt.stop(Ending(status="lost"), now=not self.reports.closing)
        elif row.status != "running":
            self.attempt.stop(Ending(status=row.status, reason=row.reason, from_outside=True))
        else:
            self.reports.update(row)

    def _hold(self, db: Any) -> ItemRow:
        # Once the drive has let go, asking again must not take the item back.
        return self.reports.row if self.reports.closing else leases.lock_for_lease(db, self.lease)

    def _refuse(self, message: str) -> None:
        self.attempt.stop(
            Ending(status="released", keep_from_workers=True, raises=lambda: SetupError(message))
        )

    def _admit(self, call: Call, ticket: Future[None], retry: Retry | None) -> None:
        if retry is None:
            step = self._open[call] = OpenStep(call, ticket)
            if call.blocking:  # It may be blocking the very loop that the open steps need.
                self._request(step)
            else:
                self._waiting[call.depth].append(step)
                self._request_steps(call.depth)
        else:
            step = self._open[call]
            self._budget.settle(call)
            step.ticket, step.not_before, step.payment = ticket, time.monotonic() + retry.delay, None
            failed, step.attempt = step.attempt, asyncio.Future()
            failed.set_result(retry)

    def _request_steps(self, depth: int) -> None:
        # Each level has its own limit, so outer steps cannot crowd out those they are waiting for.
        while self._waiting[depth] and self._in_flight[depth] < MAX_OPEN_STEPS:
            step = self._waiting[depth].popleft()
            if step.call in self._open:
                self._request(step)

    def _request(self, step: OpenStep) -> None:
        call = step.call
        self._in_flight[call.depth] += 1
        label, name = credentials.shorten(call.label, 150), credentials.shorten(call.name, 80)
        step.number = self.reports.request(label, name, call.kind, call.arguments)
        self.steps[step.number] = step

    def _finish(self, call: Call, summary: Summary) -> None:
        self._budget.settle(call)
        step = self._open.pop(call, None)
        if step is None or step.number is None:
            return
        step.attempt.set_result(summary)
        del self.steps[step.number]
        self.summaries[step.number] = summary
        if len(self.summaries) > _SUMMARIES_KEPT:
            del self.summaries[next(iter(self.summaries))]
        self._in_flight[call.depth] -= 1
        self._request_steps(call.depth)

    async def _close(self, ending: Ending, active_ms: int) -> Ending:
        self.reports.closing = True
        release = _release(ending, active_ms, self.attempt)
        try:
            row = await result_of(
                self._workflows.ledger.write_with_retry(leases.release, self.lease, release)
            )
        finally:
            self._on_release()
        for call in list(self._open):
            self._finish(call, _summarise(None, None))
        await self._budget.settled()
        if row.epoch != self.lease.epoch:
            self.reports.abandon()
            return ending if ending.status == "lost" else Ending(status="lost")
        stored = release.status in (None, row.status)
        if row.status not in ("queued", "running"):
            self._workflows.metrics.item(row)
        await self.reports.take_turn()
        self.reports.end(row, self._workflows.snapshot(row, release.result if stored else None))
        # A caller may exit next, and then nothing would be left to move the workflow on.
        await self.reports.acknowledged(by_workflow=not self.attempt.on_worker)
        self.reports.end_turn()
        if ending.from_outside or not stored or (release.status is None and row.status == "cancelled"):
            status = "released" if row.status == "queued" else row.status
            return dataclasses.replace(ending, status=status, reason=row.reason, raises=None)
        return ending


def _step_row(entry: TaskEntry, rules: Policy) -> StepRow:
    """Any process may tell Temporal a row's reason, so it is redacted here. The entry keeps it whole."""
    row = ledger_rows.step_row(entry)
    return dataclasses.replace(row, reason=rules.clean_text(row.reason)) if row.reason else row


def _release(ending: Ending, active_ms: int, attempt: ItemAttempt) -> Release:
    amended = [_step_row(entry, attempt.policy) for entry in ending.amended]
    if ending.from_outside or ending.status in ("released", "lost"):
        return Release(keep_from_workers=ending.keep_from_workers, amended=amended, active_ms=active_ms)
    failure = ending.failure
    result = ItemValues(output=ending.output) if ending.status == "completed" else None
    if failure is not None:
        result = ItemValues(error=failure.error, traceback=failure.traceback)
    return Release(
        status="running" if ending.status == "sleeping" else ending.status,
        reason=credentials.shorten(attempt.policy.clean_text(failure.error), 500)
        if failure
        else ending.reason,
        pause_reason=ending.pause_reason,
        violation=ending.violation,
        rate_rule=attempt.rate_rule,
        error_code=failure.code if failure else None,
        wake_at=ending.wake_at,
        result=result,
        amended=amended,
        requests=ending.approvals,
        active_ms=active_ms,
    )


def _summarise(entry: TaskEntry | None, result: Any) -> Summary:
    if entry is None:
        return Summary({"outcome": "unfinished", "reason": "the step was stopped, and nothing was recorded"})
    reason = entry.outcome_reason and credentials.shorten(
        current_policy().clean_text(entry.outcome_reason), 500
    )
    shown = {
        "result": previews.preview(values.encode_lossy(result), "output"),
        "outcome": entry.outcome_status,
        "reason": reason,
        "model": entry.llm_model and credentials.shorten(entry.llm_model),
        "tokens": entry.llm_total_tokens,
        "cost_usd": entry.cost_usd,
        "cost_priced": entry.cost_priced,
    }
    return Summary(shown, reason if noted(entry, "error") else None)
