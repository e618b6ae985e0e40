"""The backend of an item that runs on Temporal: its workflow admits the steps, and the ledger stores them."""

import asyncio
import dataclasses
import json
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any

from papayya._control.workflow_client import WorkflowClient
from papayya._fences import FenceViolation
from papayya._ledger.commands import decisions
from papayya._ledger.limits import run_budget
from papayya._ledger.ownership import leases
from papayya._ledger.ownership.leases import LeaseLost, Release
from papayya._ledger.rows import approval_rows, item_rows, step_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.reply_rows import ReplyRow
from papayya._redaction.active_policy import current_policy
from papayya._redaction.credentials import shorten
from papayya._redaction.policy import Policy
from papayya._serialization import previews, values
from papayya._statuses import ACTIVE, PARKED, ItemStatus, Outcome
from papayya._util.threads import done, post, resolve, submit
from papayya.activities._bridge.budget_client import BudgetClient
from papayya.activities._bridge.ledger_link import TemporalLink
from papayya.activities._bridge.open_steps import UNFINISHED, EndedStep, OpenSteps
from papayya.activities._bridge.quick_steps import QuickSteps
from papayya.activities._bridge.report_sender import ReportSender
from papayya.activities._bridge.stream_writer import StreamWriter
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import LOST, AttemptStatus, Ending, Retry
from papayya.durable._records import call_notes, ledger_rows
from papayya.durable._steps.step_call import RESERVED_PREFIX, Call, Hold
from papayya.durable.types import TaskEntry
from papayya.workflows.messages import StepSummary

_RUN_CANCELLED = Ending(status=ItemStatus.CANCELLED, reason=decisions.RUN_CANCELLED)


class TemporalBackend:
    """The `Backend` of one attempt, built on the host's loop once the item is claimed.

    The body calls `Backend`'s methods from any thread, and they pass the work to the host's loop. There,
    the item's activities use `steps` and `reports`. `on_release` is called once the ledger has the ending.
    """

    accepts_decisions = True

    def __init__(
        self,
        workflows: WorkflowClient,
        attempt: ItemAttempt,
        row: ItemRow,
        streams: StreamWriter,
        quick: QuickSteps,
        on_release: Callable[[], None],
    ) -> None:
        assert row.host_id is not None
        self.attempt, self.ledger = attempt, workflows.ledger
        self.lease = leases.Lease(row.id, row.host_id, row.epoch)
        self._budget = BudgetClient(workflows.ledger, row)
        self.reports = ReportSender(workflows, attempt, row)
        self.steps = OpenSteps(attempt, self.reports, self._budget, quick)
        self._write, self._metrics = workflows.ledger.write_with_retry, workflows.metrics
        self._loop, self._on_release = asyncio.get_running_loop(), on_release
        self._streams = streams
        # It has the labels of all the item's rows only if there were none before, and no batch adds any.
        self._saved_labels: set[str] | None = None if row.last_position or attempt.batches else set()
        self.checked_revision = row.revision
        """The revision that the attempt's waits were last told of."""
        self.link = TemporalLink(workflows, attempt, self.lease, self.reports, streams)
        attempt.count_children(row.child_nanos)

    @property
    def row(self) -> ItemRow:
        return self.reports.row

    @property
    def is_stopped(self) -> bool:
        return self.attempt.ending is not None

    def admit(self, call: Call, permit: Future[None], retry: Retry | None) -> None:
        if (
            (batches := self.attempt.batches)
            and batches.use.is_cancelled
            and _is_new_work(call, self.attempt)
        ):
            self.attempt.stop(_RUN_CANCELLED)
        elif call.inline and retry is None:  # An inline step has no activity, so no interceptor checks it.
            self.attempt.apply_fences(call)
            resolve(permit, None)
        elif retry is None:
            post(self._loop, self.steps.add, call, permit)
        elif call.inline:
            post(self._loop, self._loop.call_later, retry.delay, resolve, permit, None)
        else:
            retry = dataclasses.replace(retry, message=current_policy().clean_text(retry.message))
            post(self._loop, self.steps.retry, call, permit, retry)

    def reserve_budget(self, hold: Hold) -> Future[FenceViolation | bool]:
        def gave_up() -> bool:
            if self.reports.closing:
                return True
            if (ending := self.attempt.ending) is None:
                return False
            return ending.status == ItemStatus.CANCELLED or (ending.from_outside and self._budget.is_capped)

        async def reserve() -> FenceViolation | bool:
            return await self._budget.reserve(hold, gave_up) or not gave_up()

        return done(True) if self._budget.lets_through(hold) else submit(self._loop, reserve())

    def settle(self, hold: Hold, bill: run_budget.Bill, *, now: bool) -> None:
        if self._budget.settle(hold, bill) and now:
            post(self._loop, self._budget.close_settled)

    def has_cap(self) -> Future[bool]:
        return submit(self._loop, self._budget.has_cap()) if self._budget.has_run else done(False)

    def approvals(self) -> Future[list[approval_rows.Approval]]:
        # An item asks for approval by parking, so its first attempt can have no requests.
        return done([]) if self.lease.epoch == 1 else submit(self._loop, self._read_approvals())

    async def _read_approvals(self) -> list[approval_rows.Approval]:
        if self.row.approvals:
            await self.link.wait_for_signals()
            await self.report_write(self._write(decisions.expire_approvals, self.lease.item))
        return await self._write(approval_rows.of_item, self.lease.item)

    def apply_decision(self, call_id: str, problem: str | None) -> Future[None]:
        write = self._write(decisions.consume_verdict, self.lease.item, call_id, problem)
        return submit(self._loop, self.report_write(write))

    async def report_write(self, write: Awaitable[ItemRow]) -> None:
        """Wait for a write to the item's row, and tell the workflow what it changed."""
        self.reports.update(await write)

    def save(self, entry: TaskEntry, active_ms: int, replies: Sequence[ReplyRow] = ()) -> Future[None]:
        saved: Future[None] = Future()

        def committed(commit: Future[ItemRow]) -> None:
            if (error := commit.exception()) is None:
                self.attempt.count_children(commit.result().child_nanos)
                if self.reports.note_commit(commit.result()):
                    post(self._loop, self.reports.update, commit.result())
                if owed:
                    post(self._loop, self._budget.wake_queue)
                saved.set_result(None)
            elif isinstance(error, LeaseLost):
                for reservation, _ in owed:  # It may have been made after the eviction closed the others.
                    self._write(run_budget.close_reservation, reservation, run_budget.LOST)
                self.attempt.stop(LOST, now=True)
                saved.set_exception(LOST.error(self.lease.item))
            else:
                saved.set_exception(error)

        step = _step_row(entry, current_policy())
        step = dataclasses.replace(step, replies=replies, new_at=self._known_new_at(step.label))
        owed = self._budget.take_settled()
        self._write(leases.commit_step, self.lease, step, active_ms, owed).add_done_callback(committed)
        return saved

    def _known_new_at(self, label: str) -> int | None:
        """The `StepRow.new_at` for a step that is about to be saved, which spares the ledger a query."""
        position = self.row.last_position  # A rival thread's commit of the label can only come after this.
        if self._saved_labels is None or label in self._saved_labels:
            return None
        self._saved_labels.add(label)
        return position

    def finish(self, call: Call, entry: TaskEntry | None, shown: Any) -> None:
        if entry is not None:
            self._metrics.count_step(self.row.agent, entry)
        if not call.inline:
            post(self._loop, self.steps.finish, call, _summarise(entry, shown) if entry else UNFINISHED)
        elif entry is None:
            post(self._loop, self._budget.close_settled)

    def show_waiting(self, reason: str | None) -> None:
        post(self._loop, self.reports.set_wait_reason, reason)

    def encode_output(self, output: Any) -> str:
        return values.dumps(output, "The item's output")

    def close(self, ending: Ending, active_ms: int) -> Future[Ending]:
        return submit(self._loop, self._close(ending, active_ms))

    async def _close(self, ending: Ending, active_ms: int) -> Ending:
        self.reports.begin_closing()
        if (batches := self.attempt.batches) and batches.use.is_cancelled and not batches.waiting:
            ending = _RUN_CANCELLED if ending.status in (*PARKED, AttemptStatus.WAITING) else ending
        release = _release(ending, active_ms, self.attempt, is_child=self.row.parent_id is not None)
        try:
            await self._streams.close(self.lease)  # A reader must have every token before it sees the ending.
            row = await self._write(leases.release, self.lease, release)
        finally:
            self._on_release()
        self.steps.finish_all()
        await self._budget.wait_until_closed()
        if row.epoch != self.lease.epoch:
            self.reports.abandon()
            return ending if ending.status == AttemptStatus.LOST else LOST
        was_stored = release.status in (None, row.status)
        if row.status not in ACTIVE:
            self._metrics.count_item(row)
        await self.reports.send_ending(row, release.result if was_stored else None)
        was_cancelled = release.status is None and row.status == ItemStatus.CANCELLED
        if ending.from_outside or was_cancelled or not was_stored:  # What an operator decided wins.
            status = AttemptStatus.RELEASED if row.status == ItemStatus.QUEUED else row.status
            return dataclasses.replace(ending, status=status, reason=row.reason, raises=None)
        return ending

    async def check_lease(self) -> None:
        """Find out how the item's row has changed. Stop the attempt, or tell its waits, as need be."""

        def lock(db: Any) -> ItemRow:
            # Locking takes back an item that has no host, which must not happen once it is being released.
            return self.row if self.reports.closing else leases.lock_for_lease(db, self.lease)

        if self.reports.closing:
            return
        row = await self._write(lock)
        if not self.lease.covers(row):
            self.attempt.stop(LOST, now=not self.reports.closing)
        elif row.status != ItemStatus.RUNNING:
            self.attempt.stop(Ending(status=row.status, reason=row.reason, from_outside=True))
        else:
            self.reports.update(row)
            self.attempt.waits.wake(has_news=True)
        self.checked_revision = row.revision


def _is_new_work(call: Call, attempt: ItemAttempt) -> bool:
    """Whether a step does more than take up, or check, a reply that a batch was asked for."""
    was_started = call.recorded is not None and call_notes.call_notes(call.recorded).started
    is_own = call.label.startswith(RESERVED_PREFIX) or call.kind == "guardrail"
    return not (was_started or is_own or attempt.records.receipts_of(call.key))


def _step_row(entry: TaskEntry, policy: Policy) -> step_rows.StepRow:
    """The entry as a row. Any process may send the row's reason to Temporal, so it is redacted here."""
    row = ledger_rows.step_row(entry)
    return dataclasses.replace(row, reason=policy.clean_text(row.reason)) if row.reason else row


def _release(ending: Ending, active_ms: int, attempt: ItemAttempt, *, is_child: bool) -> Release:
    """What the ledger is to store for an ending."""
    amended = [_step_row(entry, attempt.policy) for entry in ending.amended]
    if ending.from_outside or ending.status in (AttemptStatus.RELEASED, AttemptStatus.LOST):
        return Release(keep_from_workers=ending.keep_from_workers, amended=amended, active_ms=active_ms)
    failure, reason = ending.failure, ending.reason
    result = item_rows.ItemValues(output=ending.output) if ending.status == ItemStatus.COMPLETED else None
    if failure is not None:
        exception = json.dumps(failure.exception) if is_child and failure.exception else None
        result = item_rows.ItemValues(error=failure.error, traceback=failure.traceback, exception=exception)
        reason = shorten(attempt.policy.clean_text(failure.error), 500)
    batches = attempt.batches
    return Release(
        batch_run=batches.use.run_id if batches else None,
        waits_for_batch=bool(batches and batches.waiting and ending.status == AttemptStatus.WAITING),
        batch_objection=batches.objection if batches else None,
        status=ItemStatus.RUNNING if ending.status == AttemptStatus.WAITING else ItemStatus(ending.status),
        reason=reason,
        pause_reason=ending.pause_reason,
        violation=ending.violation,
        rate_rule=attempt.rate_rule,
        error_code=failure.code if failure else None,
        root_cause=failure.root_cause if failure else None,
        wake_at=ending.wake_at,
        result=result,
        amended=amended,
        requests=ending.approvals,
        waits=ending.waits,
        active_ms=active_ms,
    )


def _summarise(entry: TaskEntry, result: Any) -> EndedStep:
    reason = entry.outcome_reason and shorten(current_policy().clean_text(entry.outcome_reason), 500)
    summary = StepSummary(
        result=previews.preview(values.encode_lossy(result), "output"),
        outcome=Outcome(entry.outcome_status),
        reason=reason,
        model=entry.llm_model and shorten(entry.llm_model),
        tokens=entry.llm_total_tokens,
        cost_usd=entry.cost_usd,
        cost_priced=entry.cost_priced,
    )
    return EndedStep(summary, reason if call_notes.call_notes(entry).error else None)
